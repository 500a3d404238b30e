"""Dicts and tuples of arrays, in memory or in files."""

import contextlib
import dataclasses
import importlib
import math
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata._files.columns import Extent, FileColumn
from jaxdata._files.file import File, rewritten
from jaxdata._loading.rows.converting import as_array, item_names
from jaxdata._loading.rows.ragged import Ragged, stack_ragged
from jaxdata._loading.rows.stacking import stack_values
from jaxdata._loading.rows.trees import Path, dotted, leaves_of, tree_of
from jaxdata._loading.source import Arrays, BaseSource, Pending, Request, then
from jaxdata._sources.mapped_arrays import MappedRows, mapping_of
from jaxdata._sources.objects import ObjectSource
from jaxdata._sources.options import SourceOptions
from jaxdata._tensors.given import is_tensor
from jaxdata._util import buffers
from jaxdata._util.fingerprint import spread
from jaxdata._util.threads import read_ahead
from jaxdata.errors import DataError

_SAMPLED_ROWS, _SAMPLED_BYTES = 256, 1 << 22


class FileArray:
    """An array in C order in a file: mapped on a disk, and read by ranges at a URL."""

    def __init__(self, file: File, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self._width = math.prod(shape[1:]) * dtype.itemsize
        self._bytes = FileColumn([Extent(file, offset, shape[0] * self._width, np.dtype("u1"))])

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, indices: np.ndarray) -> np.ndarray:
        if not self._width or not len(indices):
            return np.empty((len(indices), *self.shape[1:]), self.dtype)
        rows = self._bytes.windows(indices * self._width, self._width)
        return rows.view(self.dtype).reshape(len(indices), *self.shape[1:])


class ArraySource(BaseSource):
    """A batch is one gather from each column."""

    def __init__(
        self, columns: dict[Path, Any], origin: str | None = None, kept: object = None
    ) -> None:
        """Each column is an array, a `FileArray` or a `Ragged`. `kept` lives as long as they do."""
        super().__init__(len(next(iter(columns.values()))))
        self._columns = columns
        self._origin = origin
        self._kept = kept
        self._row_bytes = sum(map(_row_bytes, columns.values()))
        self.may_be_ragged = any(type(each) is Ragged for each in columns.values())
        self._mapped = {
            path: MappedRows(each, mapping)
            for path, each in columns.items()
            if (mapping := mapping_of(each)) is not None and each.size
        }

    def read_ragged(self, indices: np.ndarray) -> Iterator[Arrays]:
        return read_ahead(
            lambda some: list(map(tree_of, self._gathered(indices[some]))),
            len(indices),
            indices.shape[1] * self._row_bytes,
        )

    def _gathered(self, batches: np.ndarray) -> list[dict[Path, Any]]:
        with contextlib.ExitStack() as watches:
            for mapped in self._mapped.values():
                watches.enter_context(mapped.watch)
                mapped.request(batches.ravel())
            columns = self._columns.items()
            return [{path: _take(each, batch) for path, each in columns} for batch in batches]

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        if not self.may_be_ragged:
            return self.read_ragged(indices)
        return map(stack_ragged, self.read_ragged(indices), map(self.row_names, indices))

    def fetch(self, request: Request) -> list[Pending]:
        pending = super().fetch(request)
        if request.use != "collate" or not self.may_be_ragged:
            return pending
        return [then(row, self._with_lists) for row in pending]

    def _with_lists(self, row: Arrays) -> Arrays:
        leaves = leaves_of(row)
        for path, column in self._columns.items():
            if type(column) is Ragged and column.were_lists:
                leaves[path] = leaves[path].tolist()
        return tree_of(leaves)

    def origin(self, index: int) -> str | None:
        return self._origin

    def only(self, key: str) -> BaseSource:
        columns = {path: each for path, each in self._columns.items() if dotted(path) == key}
        if not columns:
            return self
        part = ArraySource(columns, self._origin, self._kept)
        part._mapped = {path: each for path, each in self._mapped.items() if path in columns}
        return part

    def _identity(self) -> tuple[object, ...]:
        count = min(max(_SAMPLED_BYTES // max(self._row_bytes, 1), 8), _SAMPLED_ROWS)
        indices, samples = spread(len(self), count), {}
        for path, rows in self._gathered(indices[None])[0].items():
            samples[dotted(path)] = [rows.values, rows.offsets] if type(rows) is Ragged else rows
        return "arrays", len(self), samples

    def __getstate__(self) -> dict[str, Any]:
        columns = {p: _by_path(self._columns[p], each) for p, each in self._mapped.items()}
        return self.__dict__ | {"_columns": self._columns | columns, "_mapped": {}}


class TensorSource(ArraySource):
    """torch's `TensorDataset`."""

    def __init__(self, dataset: Any, options: SourceOptions) -> None:
        options.decoders((), "a TensorDataset")
        names = item_names(len(dataset.tensors), options.columns)
        both = zip(names, dataset.tensors, strict=True)
        super().__init__({(name,): as_array(tensor) for name, tensor in both})
        self._gives_tuples = options.columns is None

    def fetch(self, request: Request) -> list[Pending]:
        pending = super().fetch(request)
        if request.use == "collate" and self._gives_tuples:
            return [then(row, _as_tensors) for row in pending]
        return pending


def _as_tensors(row: Arrays) -> tuple[Any, ...]:
    torch = importlib.import_module("torch")  # Only for one who holds a TensorDataset.

    def tensor(value: np.ndarray) -> Any:
        # By its bytes, since torch takes no bfloat16 from NumPy.
        data = torch.from_numpy(np.array(value, ndmin=1).view(np.uint8))
        return data.view(getattr(torch, value.dtype.name)).reshape(value.shape)

    return tuple(map(tensor, row.values()))


def open_arrays(data: Mapping[Any, Any] | tuple[Any, ...], options: SourceOptions) -> BaseSource:
    if isinstance(data, tuple):
        names = options.columns or getattr(data, "_fields", None)
        data = dict(zip(item_names(len(data), names), data, strict=True))
    leaves = leaves_of(_plain({key: data[key] for key in options.chosen(list(data), "The dict")}))
    if not leaves:
        raise DataError("The dict has no columns. Give it at least one array.")
    for path, column in leaves.items():
        if (
            isinstance(column, str | bytes)
            or not hasattr(column, "__getitem__")
            or getattr(column, "shape", None) == ()
        ):
            raise DataError(
                f"{dotted(path)!r} is a single {type(column).__name__}, and not a column. Give "
                "each key an array or a list with a value for each row."
            )
        if hasattr(column, "toarray"):
            raise DataError(f"{dotted(path)!r} is a sparse matrix. Give its toarray().")
    sizes = {dotted(path): len(each) for path, each in leaves.items()}
    if len(set(sizes.values())) > 1:
        raise DataError(f"The columns differ in their numbers of rows: {sizes}. Give all the same.")
    columns = {path: _as_column(each) for path, each in leaves.items()}
    if any(each is None for each in columns.values()):
        mixed = {path: leaves[path] if each is None else each for path, each in columns.items()}
        return ObjectSource(_Zipped(mixed), dataclasses.replace(options, columns=None))
    options.decoders((), "the dict")
    return ArraySource(columns)


@dataclasses.dataclass(frozen=True)
class _Zipped:
    """Rows of columns that are no arrays, such as a list of images or an HDF5 data set."""

    columns: dict[Path, Any]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int) -> Arrays:
        return tree_of({path: each[index] for path, each in self.columns.items()})


def _plain(tree: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: _plain(each) if isinstance(each, Mapping) else each for key, each in tree.items()}


def _as_column(values: Any) -> Any:
    """A column as an array or a `Ragged`, or None if it can only be read row by row."""
    if hasattr(values, "to_numpy") and not isinstance(values, np.ndarray):  # pandas, Polars, Arrow
        values = np.asarray(values)
    jax = sys.modules.get("jax")
    if is_tensor(values) or (jax and isinstance(values, jax.Array)):
        return as_array(values)
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise DataError("A column is a masked array with missing values. Give its filled(value).")
    if isinstance(values, np.ndarray) and not values.dtype.hasobject:
        return values.astype(object) if values.dtype.kind in "SUT" else values
    if not isinstance(values, list | tuple | range | np.ndarray):
        return None
    kinds = set(map(type, values))
    if kinds <= {str, bytes, type(None)}:
        return np.array(values, object)
    try:
        if all(issubclass(kind, numbers.Number | np.bool_) for kind in kinds):
            return stack_values(list(values), "row {}".format, ("A column",))
        if not all(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
            return None
        ragged = Ragged.of([as_array(row) for row in values])
    except (TypeError, ValueError):
        return None
    if ragged.values.dtype.hasobject and not set(map(type, ragged.values.flat)) <= {str, bytes}:
        return None
    return dataclasses.replace(ragged, were_lists=np.ndarray not in kinds)


def _take(column: Any, indices: np.ndarray) -> Any:
    if not isinstance(column, np.ndarray):
        return column.take(indices)
    if not column.flags.c_contiguous:  # `take` would first copy all of it.
        return np.ascontiguousarray(column[indices])
    rows = buffers.empty((len(indices), *column.shape[1:]), column.dtype)
    return np.asarray(column).take(indices, 0, rows, "clip")  # Any other mode copies twice.


def _row_bytes(column: Any) -> int:
    if type(column) is Ragged:
        return column.values.nbytes // max(len(column), 1)
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def _by_path(column: Any, mapped: MappedRows) -> Any:
    """A mapped column in a form that pickles as its path. A `np.memmap` would copy its file."""
    mapping, file = mapping_of(column), mapped.file
    with mapped.watch:
        if file and mapping is not None and mapping.mode != "c" and column.flags.c_contiguous:
            offset = mapping.offset + column.ctypes.data - mapping.ctypes.data
            if os.path.exists(file.path):
                stored = FileArray(file, offset, column.shape, column.dtype)
                # The path may have led to another file already when we were given the array.
                rows = spread(len(column), 8)
                is_whole = offset + column.nbytes <= file.size
                if not is_whole or stored.take(rows).tobytes() != column[rows].tobytes():
                    raise rewritten(file.path)
                return stored
        return np.array(column)
