"""Which records a path, a hub id, a `datasets` object or a list stands for."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_url
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.paths import (
    as_paths,
    is_folder,
    is_glob,
    list_folder,
    match_glob,
    train_and_held_out,
)
from jaxdata._text.records.file_piece import FilePiece
from jaxdata._text.records.formats.saved_dataset import (
    SPLITS_NAME,
    STATE_NAME,
    ArrowStream,
    is_state,
    saved_files,
    state_of_split,
)
from jaxdata._text.records.formats.table import FORMATS, format_of, open_piece
from jaxdata._text.records.hub import hub_records
from jaxdata._text.records.pieces import StreamPiece
from jaxdata._text.records.records import Records
from jaxdata.errors import DataError, warn

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_(infos?|dict))(\.(txt|json|md))?", re.IGNORECASE
)


def open_records(
    data: Any,
    *,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    access: Access = DEFAULT_ACCESS,
) -> Records:
    """Finds the records, and reads none yet.

    Args:
        data: A file, folder or glob, or a list of them; a hub id (`owner/name`); a `datasets`
            object or its `save_to_disk` folder; or any iterable of strings or dicts. A list of
            strings is taken for paths only if each ends like a file of a known format.
        config, split, revision: Of a hub data set. `split` is `train` by default, and also
            chooses within a `DatasetDict`, saved or not.
        encoding: Of text files with no byte-order mark; UTF-8 by default.
        quoting: Whether quotes in CSV and TSV enclose cells. By default they do, unless in doubt.
        access: How URLs and the hub are reached.

    >>> [record.text("text") for record in open_records(["one", {"text": "two"}]).read()]
    ['one', 'two']
    """
    if isinstance(data, str) and is_hub_id(data):
        return hub_records(data, config, split or "train", revision, access)
    datasets = sys.modules.get("datasets")  # Whoever holds one of its objects has imported it.
    if datasets and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        if (split := split or "train") not in data:
            raise DataError(f"There is no split {split!r}. Choose among: {', '.join(data)}.")
        data, split = data[split], None
    paths = as_paths(data) if names_files(data) else []
    saved_dicts = [_saved_dict(path, access) for path in paths]
    if config or revision or (split and not (paths and all(saved_dicts))):
        raise DataError(
            "config, split and revision are for hub data sets, and this input is none; split is "
            "also for a DatasetDict. Leave them out, and choose files with a glob."
        )
    if not paths:
        piece = _stream(data)
        return Records(piece.name, [piece])
    _check_encoding(encoding)
    pieces: list[FilePiece] = []
    for path, saved in zip(paths, saved_dicts, strict=True):
        for file in [state_of_split(saved, split or "train")] if saved else _expand(path, access):
            if is_state(file):
                pieces += [ArrowStream(each, None, None) for each in saved_files(file)]
            else:
                pieces.append(open_piece(file, encoding, quoting))
    others = f" and {len(pieces) - 1:,} more" if len(pieces) > 1 else ""
    return Records(pieces[0].name + others, pieces)


def names_files(data: Any) -> bool:
    def is_path(item: object) -> bool:
        if isinstance(item, str):
            return "\n" not in item and format_of(item) is not None
        return isinstance(item, os.PathLike)

    if isinstance(data, list | tuple):
        return bool(data) and all(map(is_path, data))
    return isinstance(data, str | os.PathLike)


def _saved_dict(path: str, access: Access) -> File | None:
    """The list of splits, if `path` is a saved DatasetDict or that list."""
    if os.path.basename(path) != SPLITS_NAME:
        if format_of(path) or (is_url(path) and is_glob(path)):
            return None
        path = os.path.join(path, SPLITS_NAME)
    return find_file(path, access, optional=True)


def _expand(path: str, access: Access) -> list[File]:
    if not (is_url(path) and is_glob(path)) and (file := find_file(path, access)):
        return [file]
    if not is_folder(path, access) and not is_glob(path):
        raise DataError(
            f"{path} does not exist, or is no regular file. Give a file, a folder, a glob, or a "
            "hub data set as owner/name."
        )
    folder = is_folder(path, access)
    listed = list_folder(path, access) if folder else match_glob(path, access)
    listed = [each for each in listed if not _NOT_DATA.fullmatch(os.path.basename(each))]
    # The state.json of a saved Dataset stands for its Arrow files.
    saved = {os.path.dirname(each) for each in listed if os.path.basename(each) == STATE_NAME}
    listed = [e for e in listed if not e.endswith(".arrow") or os.path.dirname(e) not in saved]
    found = {each: file for each in filter(format_of, listed) if (file := find_file(each, access))}
    files = list(found.values())
    if not files:
        raise DataError(
            f"{path} has no files of text ({', '.join(FORMATS)}). Check the path; in a glob, ** "
            "searches subfolders."
        )
    if mixed := train_and_held_out(files):
        problem = f"both training and held-out files, such as {mixed}. Choose with a"
        if folder:
            example = os.path.join(path, "*train*")
            raise DataError(f"{path} holds {problem} glob, such as {example}.")
        warn(f"{path} matches {problem} narrower glob, or list the files.")
    if left := [each for each in listed if each not in found]:
        warn(
            f"{path} has files that are left out, as they are no files of a known format "
            f"({', '.join(FORMATS)}): {', '.join(left[:3])}{', ...' * (len(left) > 3)} "
            f"({len(left):,} in all). Rename them, or choose with a glob that omits them."
        )
    return files


def _stream(data: Any) -> StreamPiece:
    kind = type(data).__name__
    # Iterating over a dict or a data frame would give the names of its columns as documents.
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes | set) or "Frame" in kind:
        raise DataError(
            f"A {kind} cannot be read as records. Give files, a hub id, a `datasets` object, or "
            "a list of strings or dicts."
        )
    size = len(data) if isinstance(data, Sized) else None
    if not isinstance(data, Iterator):
        return StreamPiece(f"The {kind}", lambda: data, size, size)
    head = []  # An iterator is read once, so what `Records.first` looks at is kept.
    for item in data:
        head.append(item)
        if isinstance(item, str | Mapping):
            break
    return StreamPiece(f"The {kind}", lambda: itertools.chain(head, data), size, None)


def _check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, TypeError):
        raise DataError(f"{encoding!r} is no text encoding. Try utf-8, cp1252 or utf-16.") from None
