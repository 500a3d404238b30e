"""The folders that `save_to_disk` writes: Arrow streams, and a `state.json` that lists them."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np

from jaxdata._files.decoding import read_json
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import find_file, find_sidecar
from jaxdata._text.records.file_piece import FilePiece, Values
from jaxdata._text.records.record import Only
from jaxdata._util.parsing import damage_on, expect, parsing
from jaxdata.errors import DataError, require

STATE_NAME, SPLITS_NAME = "state.json", "dataset_dict.json"
_ROWS_AT_ONCE = 256


class _SavedFile(TypedDict):
    filename: str


class _SavedState(TypedDict):
    _data_files: list[_SavedFile]


class _SavedSplits(TypedDict):
    splits: list[str]


def is_state(file: File) -> bool:
    info = os.path.join(os.path.dirname(file.path), "dataset_info.json")
    return file.name == STATE_NAME and find_sidecar(file, info) is not None


def saved_files(state: File) -> list[File]:
    """The files that a `state.json` lists. Others beside them are caches of `map`."""
    folder, files = os.path.dirname(state.path), []
    with parsing(state.path, "the state of a saved Dataset"):
        listed = read_json(state, _SavedState)["_data_files"]
    for each in listed:
        path = f"{folder}/{os.path.basename(each['filename'])}"
        if (file := find_file(path, state.access)) is None:
            raise DataError(f"{path} is missing, though state.json lists it. Copy it again.")
        files.append(file)
    if not files:
        raise DataError(f"{folder} holds a Dataset with no rows. Save it again.")
    return files


def state_of_split(splits: File, split: str) -> File:
    """Finds the `state.json` of one split, from a DatasetDict's `dataset_dict.json`."""
    folder = os.path.dirname(splits.path)
    with parsing(splits.path, "the list of a DatasetDict's splits"):
        names = read_json(splits, _SavedSplits)["splits"]
    if split not in names:
        raise DataError(f"{folder} has no split {split!r}. Choose among: {', '.join(names)}.")
    if (state := find_file(path := f"{folder}/{split}/{STATE_NAME}", splits.access)) is None:
        raise DataError(f"{path} is missing, though {SPLITS_NAME} lists it. Copy it again.")
    return state


class ArrowStream(FilePiece):
    format = "arrow"
    unit = "row"

    def values(self, raw: Any, only: Only) -> Values:
        with self._batches(raw) as batches:
            yield from enumerate((row for batch in batches for row in _rows(batch, only)), 1)

    def count(self) -> int:
        refuse_lfs_pointer(self.file)
        with self.file.opened() as raw, self._batches(raw) as batches:
            return sum(map(len, batches))

    def picked_values(self, raw: Any, ordinals: np.ndarray, only: Only) -> Values:
        first = 0
        with self._batches(raw) as batches:
            for batch in batches:
                wanted = ordinals[slice(*ordinals.searchsorted([first, first + len(batch)]))]
                if len(wanted):
                    batch.validate(full=True)
                    rows = _rows(batch.take(wanted - first), only)
                    yield from zip((wanted + 1).tolist(), rows, strict=True)
                first += len(batch)

    @contextlib.contextmanager
    def _batches(self, raw: Any) -> Iterator[Any]:
        arrow = require("pyarrow", "hf", "Reading a saved Dataset")
        errors = arrow.ArrowException, OSError, UnicodeError
        with parsing(self.name, "an Arrow stream"), damage_on(*errors):
            # A stream that is cut between two batches would otherwise just end early.
            expect(self.file.read(max(self.file.size - 4, 0)) == bytes(4), "it ends too soon")
            # With its size known, no read can ask for more than the file has.
            yield arrow.ipc.open_stream(arrow.PythonFile(raw, "r").get_stream(0, self.file.size))


def _rows(batch: Any, only: Only) -> Iterator[dict[str, Any]]:
    batch.validate(full=True)  # Arrow trusts offsets, and damaged ones would crash it.
    names: Sequence[Any] = batch.schema.names
    wanted = only if isinstance(only, tuple) else (only,)
    if wanted[0] in names:
        batch = batch.select([n for n in names if n == wanted[0] or n.lower() in wanted[1:]])
    with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
    for start in range(0, len(batch), _ROWS_AT_ONCE):
        with damage_on(ValueError, OverflowError, KeyError, RecursionError):
            rows = batch.slice(start, _ROWS_AT_ONCE).to_pylist(maps_as_pydicts="strict")
            for row in rows:
                row.update({each.name: _parsed(row[each.name], each.type) for each in with_json})
        yield from rows


def _parsed(value: Any, type: Any) -> Any:
    """The value with its `Json` features decoded, as a `Dataset` gives it."""
    if getattr(type, "extension_name", None) == "arrow.json" and value is not None:
        return json.loads(value)
    if isinstance(value, list) and hasattr(type, "value_type"):
        return [_parsed(each, type.value_type) for each in value]
    if isinstance(value, dict) and hasattr(type, "fields"):
        return {each.name: _parsed(value[each.name], each.type) for each in type.fields}
    return value
