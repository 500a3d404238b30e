"""Turns a path, a folder or a glob into the files of records to read."""

import os
import re

from jaxdata._files.access import Access, is_url
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.paths import (
    is_folder,
    is_glob,
    list_folder,
    match_glob,
    natural_order,
    train_and_held_out,
    walk,
)
from jaxdata._text.records.formats.saved_dataset import STATE_NAME
from jaxdata._text.records.formats.table import FORMATS, format_of, is_plain_text, is_source
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_(infos?|dict))(\.(txt|json|md))?", re.IGNORECASE
)


def chosen_files(path: str, access: Access, document: str | None) -> list[File]:
    """The files of record formats if there are any, and otherwise source code and Markdown.

    With `document`, plain text and source code are preferred instead.
    """
    if not (is_url(path) and is_glob(path)) and (file := find_file(path, access)):
        return [file]
    if not (folder := is_folder(path, access)) and not is_glob(path):
        raise DataError(
            f"{path} does not exist, or is not a regular file. Give a file, a folder, a glob, or "
            "a hub data set as owner/name."
        )
    everything = list_folder(path, access) if folder else match_glob(path, access)
    listed = _data_among(everything)
    wanted = list(filter(format_of, listed))
    kinds = f"of a known format ({', '.join(FORMATS)})"
    if document is not None or not wanted:
        if folder and (document is not None or any(map(is_source, listed))):
            everything = _tree(path, access)
        listed, texts = _texts_among(everything, document, folder)
        if texts:
            wanted, kinds = texts, "of text, source code or Markdown"
    files = map_waiting(lambda each: find_file(each, access), wanted, remote=is_url(path))
    found = {each: file for each, file in zip(wanted, files, strict=True) if file}
    if not found:
        raise DataError(
            f"{path} has no files of text ({', '.join(FORMATS)}, source code or Markdown). Check "
            "the path; in a glob, ** searches subfolders."
            + " With document (--document), a folder's subfolders are searched for plain text."
            * (folder and document is None)
        )
    # A program has a train.py and a test.py, and neither is held out.
    if mixed := train_and_held_out([f for f in found.values() if not is_source(f.path)]):
        problem = f"both training and held-out files, such as {mixed}. Choose with a"
        if folder:
            example = os.path.join(path, "*train*")
            raise DataError(f"{path} holds {problem} glob, such as {example}.")
        warn(f"{path} matches {problem} narrower glob, or list the files.")
    if left := [each for each in listed if each not in found]:
        warn(
            f"{path} has files that are left out, as they are not files {kinds}: "
            f"{', '.join(left[:3])}{', ...' * (len(left) > 3)} ({len(left):,} in all). Rename "
            "them, or choose with a glob that omits them."
            + " To read source code and Markdown, give document='file' (--document file)."
            * any(map(is_source, left))
        )
    return list(found.values())


def _data_among(paths: list[str]) -> list[str]:
    listed = [each for each in paths if not _NOT_DATA.fullmatch(os.path.basename(each))]
    # The state.json of a saved Dataset stands for its Arrow files.
    saved = {os.path.dirname(each) for each in listed if os.path.basename(each) == STATE_NAME}
    return [e for e in listed if not e.endswith(".arrow") or os.path.dirname(e) not in saved]


def _tree(folder: str, access: Access) -> list[str]:
    below = (each for each in walk(folder, access)[0] if "__pycache__" not in each.split("/"))
    return natural_order(f"{folder.rstrip('/')}/{each}" for each in below)


def _texts_among(
    paths: list[str], document: str | None, is_folder: bool
) -> tuple[list[str], list[str]]:
    """The paths that may be data, and those of them that are plain text."""
    listed = _data_among(paths)
    if any(map(is_source, listed)):  # Then a README.md is a document, not a data set's card.
        kept = set(listed)
        listed = [each for each in paths if each in kept or is_source(each)]
    texts = list(filter(is_source if document is None else is_plain_text, listed))
    if document is not None and not texts and not is_folder:  # The glob names another suffix.
        texts = [each for each in listed if not format_of(each)]
    return listed, texts
