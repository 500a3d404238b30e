"""Turns a path, a hub id, a `datasets` object or a list into `Records`."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_http, is_url
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.paths import as_paths, is_glob, match_glob
from jaxdata._text.records.choosing import chosen_files
from jaxdata._text.records.file_piece import FilePiece
from jaxdata._text.records.formats.saved_dataset import (
    SPLITS_NAME,
    ArrowStream,
    is_state,
    saved_files,
    state_of_split,
)
from jaxdata._text.records.formats.table import DOCUMENTS, format_of, is_source, open_piece
from jaxdata._text.records.hub import hub_records
from jaxdata._text.records.pieces import StreamPiece
from jaxdata._text.records.records import Records
from jaxdata.errors import DataError, check_choice


def open_records(
    data: Any,
    *,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    document: str | None = None,
    access: Access = DEFAULT_ACCESS,
) -> Records:
    """Finds the records, and reads none yet.

    Args:
        data: A file, folder or glob, or a list of them; a hub id (`owner/name`); a `datasets`
            object or its `save_to_disk` folder; or any iterable of strings or dicts. A list of
            strings is taken for paths only if each ends like a file of a known format.
        config, split, revision: Which part and version of a hub data set to read. `split` is
            `train` by default, and also chooses within a `DatasetDict`, saved or not.
        encoding: The encoding of text files with no byte-order mark. The default is UTF-8.
        quoting: Whether quotes in CSV and TSV enclose cells. By default they do, and a file in
            which that is doubtful is an error.
        document: What a record of plain text is: a `line`, a `paragraph` or a `file`. By default
            it is a line of a `.txt`, and a whole file of source code or Markdown.
        access: How URLs and the hub are reached.

    >>> [record.text("text") for record in open_records(["one", {"text": "two"}]).read()]
    ['one', 'two']
    """
    if document is not None:
        check_choice("document", document, DOCUMENTS)
    if isinstance(data, str) and is_hub_id(data):
        _refuse_document(document, f"{data}, which is not a local path,")
        return hub_records(data, config, split or "train", revision, access)
    datasets = sys.modules.get("datasets")  # Whoever holds one of its objects has imported it.
    if datasets and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        if (split := split or "train") not in data:
            raise DataError(f"There is no split {split!r}. Choose among: {', '.join(data)}.")
        data, split = data[split], None
    paths = as_paths(data) if names_files(data, document) else []
    saved_dicts = [_saved_dict(path, access) for path in paths]
    if config or revision or (split and not (paths and all(saved_dicts))):
        raise DataError(
            "config, split and revision are for hub data sets, and this input is not one; split is "
            "also for a DatasetDict. Leave them out, and choose files with a glob."
        )
    if not paths:
        _refuse_document(document, f"a {type(data).__name__}")
        piece = _stream(data)
        return Records(piece.name, [piece])
    _check_encoding(encoding)
    pieces: list[FilePiece] = []
    for path, saved in zip(paths, saved_dicts, strict=True):
        state = saved and state_of_split(saved, split or "train")
        for file in [state] if state else chosen_files(path, access, document):
            if is_state(file):
                pieces += [ArrowStream(each, None, None) for each in saved_files(file)]
            else:
                pieces.append(open_piece(file, encoding, quoting, document))
    if not any(type(piece) in DOCUMENTS.values() for piece in pieces):
        _refuse_document(document, pieces[0].name)
    others = f" and {len(pieces) - 1:,} more" if len(pieces) > 1 else ""
    return Records(pieces[0].name + others, pieces)


def _refuse_document(document: str | None, name: str) -> None:
    if document is not None:
        raise DataError(
            f"document={document!r} divides files of plain text, and {name} has records of its "
            "own. Leave it out; in a mixture, give it only to the parts that are plain text."
        )


def names_files(data: Any, document: str | None = None) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, str | os.PathLike)
    unsure = []
    for item in data:
        if isinstance(item, str) and "\n" not in item:
            if not format_of(item):
                if document is None and not is_source(item):
                    return False
                unsure.append(item)
        elif not isinstance(item, os.PathLike):
            return False
    # A text such as "see main.py" also ends like a file's name, so one of them must exist.
    return bool(data) and (not unsure or any(map(_leads_to_files, unsure)))


def _leads_to_files(text: str) -> bool:
    if is_url(text):
        return not is_http(text)
    path = os.path.expanduser(text) if "\0" not in text else ""
    return os.path.exists(path) or (is_glob(path) and bool(match_glob(path)))


def _saved_dict(path: str, access: Access) -> File | None:
    """The `dataset_dict.json` of a saved DatasetDict, if `path` is that file or its folder."""
    if os.path.basename(path) != SPLITS_NAME:
        if format_of(path) or (is_url(path) and is_glob(path)):
            return None
        path = os.path.join(path, SPLITS_NAME)
    return find_file(path, access, optional=True)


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
