"""Turns a path, a folder or a glob into the files of records to read."""

import contextlib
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
    subfolders,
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
_FOLDERS_TO_LOOK_IN = 64  # It is only for a warning, and a tree may be huge.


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
    below: list[str] = []
    if document is None and wanted:
        below = _text_below(path, access) if folder else []
    else:
        if folder:
            everything = _tree(path, access)
        elif document is None and not is_source(path):
            below = match_glob(f"{path.rstrip('/')}/**/*", access)  # In the folders that match.
        if document is None:
            _refuse_records_below(path, [*everything, *below])
        below = list(filter(is_source, _data_among(below)))
        listed, texts = _texts_among(everything, document, path, folder)
        if texts:
            wanted, kinds = texts, "of text, source code or Markdown"
    files = map_waiting(lambda each: find_file(each, access), wanted, remote=is_url(path))
    found = {each: file for each, file in zip(wanted, files, strict=True) if file}
    if not found:
        raise DataError(
            f"{path} has no files of text ({', '.join(FORMATS)}, source code or Markdown). Check "
            "the path; in a glob, ** searches subfolders."
            + " A README or a licence alone is not taken for data; to read it, give its own path."
            * any(_NOT_DATA.fullmatch(os.path.basename(each)) for each in everything)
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
            f"{_some(left)}. Rename them, or choose with a glob that omits them."
            + " To read source code and Markdown, give document='file' (--document file)."
            * any(map(is_source, left))
        )
    if below := [each for each in below if each not in found]:
        warn(
            f"{path} is read as {_some(list(found))}, and its subfolders are left out, though they "
            f"hold text such as {below[0]}. Choose with a glob, in which ** searches subfolders."
            + " To read a folder of source code, give document='file' (--document file)."
            * any(map(is_source, below))
        )
    return list(found.values())


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + f", ... ({len(paths):,} in all)" * (len(paths) > 3)


def _refuse_records_below(path: str, tree: list[str]) -> None:
    """A data set's repository has a card and scripts at its top, and the data further down."""
    if records := list(filter(format_of, _data_among(tree))):
        raise DataError(
            f"{path} has files of records only in its subfolders: {_some(records)}. To read those, "
            "give their folder or a glob, in which ** searches subfolders. To read the source code "
            "and plain text of the whole tree, give document='file' (--document file)."
        )


def _text_below(folder: str, access: Access) -> list[str]:
    """The files of text in the nearest subfolder that has any."""

    def is_text(path: str) -> bool:
        # Most JSON files in a subfolder are settings, such as a tokenizer's or a corpus's.
        name = os.path.basename(path)
        is_setting = name.endswith(".json") and "train" not in name and name != STATE_NAME
        return not is_setting and bool(format_of(path) or is_source(path))

    queue = [folder.rstrip("/")]
    for number, each in zip(range(_FOLDERS_TO_LOOK_IN), queue, strict=False):  # The queue grows.
        with contextlib.suppress(DataError):  # What cannot be listed was not asked for either.
            if number and (found := [*filter(is_text, _data_among(list_folder(each, access)))]):
                return found
            queue += natural_order(f"{each}/{name}" for name in subfolders(each, access))
    return []


def _data_among(paths: list[str]) -> list[str]:
    listed = [each for each in paths if not _NOT_DATA.fullmatch(os.path.basename(each))]
    # The state.json of a saved Dataset stands for its Arrow files.
    saved = {os.path.dirname(each) for each in listed if os.path.basename(each) == STATE_NAME}
    return [e for e in listed if not e.endswith(".arrow") or os.path.dirname(e) not in saved]


def _tree(folder: str, access: Access) -> list[str]:
    below = (each for each in walk(folder, access)[0] if "__pycache__" not in each.split("/"))
    return natural_order(f"{folder.rstrip('/')}/{each}" for each in below)


def _texts_among(
    paths: list[str], document: str | None, given: str, is_folder: bool
) -> tuple[list[str], list[str]]:
    """The paths that may be data, and those of them that are plain text."""
    listed = _data_among(paths)
    # Among other pages, or for a glob such as `*.md`, a README.md is a page and not a card.
    if any(map(is_source, listed)) or (is_source(given) and not is_folder):
        kept = set(listed)
        listed = [each for each in paths if each in kept or is_source(each)]
    texts = list(filter(is_source if document is None else is_plain_text, listed))
    if document is not None and not texts and not is_folder:  # The glob names another suffix.
        texts = [each for each in listed if not format_of(each)]
    return listed, texts
