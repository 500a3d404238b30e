"""The one abstraction: numbered rows of fixed shape."""

import abc
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jaxdata._util.fingerprint import fingerprint, spread
from jaxdata.errors import DataError

Arrays: TypeAlias = dict[str, np.ndarray]
"""One row, or rows stacked on a leading axis."""

_SAMPLED_ROWS = 8


class RandomAccess(Protocol):
    """What Grain asks of a source."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@runtime_checkable
class Source(Protocol):
    """Numbered rows, each a dict of NumPy arrays of fixed shape. Also a valid Grain source.

    A source may have a `blank` too: the row that fills up a short last batch.
    """

    @property
    def fingerprint(self) -> str:
        """Depends on content and options, never on paths or file times."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: SupportsIndex, /) -> Arrays:
        """One row. Raises `IndexError` out of range."""

    def read(self, indices: ArrayLike, /) -> Arrays:
        """The same rows stacked, read in one go."""


class BaseSource(abc.ABC):
    """What our sources share: they check indices here and implement only the batched read."""

    is_shuffled = False
    """Whether the source has an order of its own, which a loader's seed would spoil."""

    def __init__(self, size: int, blank: Arrays | None = None) -> None:
        self._size = size
        self.blank = blank

    @abc.abstractmethod
    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        """Reads each line of int64 `[batches, rows]` indices, which are known to be in range.

        Seeing many batches at once, a source can do its index arithmetic for all of them.
        """

    @abc.abstractmethod
    def _identity(self) -> tuple[object, ...]:
        """All that decides the rows."""

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(*self._identity())

    def fingerprint_before(self, position: int) -> str:
        """Of all that decides a run's first `position` rows."""
        return self.fingerprint

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: SupportsIndex) -> Arrays:
        rows = self.read([operator.index(index)])
        return {key: value[0, ...] for key, value in rows.items()}

    def read(self, indices: ArrayLike) -> Arrays:
        return next(self.read_batches(checked_indices(indices, self._size)[None]))

    def __repr__(self) -> str:
        # Grain's DataLoader compares this text when it restores a checkpoint.
        return f"{type(self).__name__}({self._size:,} rows, fingerprint {self.fingerprint})"


def checked_indices(indices: ArrayLike, size: int) -> np.ndarray:
    """Returns int64 indices from 0. Negative ones count from the end, as in a list."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise IndexError(
            f"Indices must be a list of integers, not {array.dtype} of shape {array.shape}."
        )
    outside = array[(array < -size) | (array >= size)]
    if outside.size:
        raise IndexError(f"Index {outside[0]} is out of range for {size:,} rows.")
    array = array.astype(np.int64)
    array[array < 0] += size
    return array


def as_source(data: RandomAccess) -> BaseSource:
    """Gives a user's `Source`, or any Grain source of dicts, the methods of ours."""
    if isinstance(data, BaseSource):
        return data
    if hint := getattr(data, "not_a_source", None):
        raise DataError(hint)
    indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not indexable or isinstance(data, str | bytes | Mapping):
        raise DataError(
            f"A {type(data).__name__} is not a source. Pass numbered rows: something with a "
            "length whose items are dicts, such as tokens.blocks(tokens.load(path), length)."
        )
    return Adapted(data)


class Adapted(BaseSource):
    """Uses what a foreign source has of `read`, `fingerprint` and `blank`; supplies the rest."""

    def __init__(self, data: RandomAccess) -> None:
        blank = getattr(data, "blank", None)
        if blank is not None:
            blank = {key: as_array(value) for key, value in blank.items()}
        super().__init__(len(data), blank)
        self._data = data
        self._source = data if isinstance(data, Source) else None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        for batch in indices:
            rows = self._read(batch)
            shapes = {key: value.shape[1:] for key, value in rows.items()}
            self._shapes = self._shapes or shapes
            if shapes != self._shapes:
                raise DataError(
                    f"Rows {batch[:4].tolist()} have the shapes {shapes}, and earlier ones had "
                    f"{self._shapes}. Give every row the same keys, and pad them to one shape."
                )
            yield rows

    def _read(self, indices: np.ndarray) -> Arrays:
        if self._source is not None:
            return {key: np.asarray(value) for key, value in self._source.read(indices).items()}
        if not len(indices):
            return {key: value[:0] for key, value in self.read([0]).items()}
        return _stack([self._data[index] for index in indices.tolist()], indices)

    def _identity(self) -> tuple[object, ...]:
        if hasattr(self._data, "fingerprint"):
            return "source", len(self), self._data.fingerprint
        return "sampled", len(self), self.read(spread(len(self), _SAMPLED_ROWS))


def as_array(value: object) -> np.ndarray:
    """Keeps text as objects, since NumPy's own string types drop trailing NULs."""
    array = np.asarray(value)
    return np.asarray(value, object) if array.dtype.kind in "SU" else array


def _stack(rows: Sequence[Any], indices: np.ndarray) -> Arrays:
    for index, row in zip(indices, rows, strict=True):
        if not isinstance(row, Mapping):
            raise DataError(
                f"Row {index} is a {type(row).__name__}, not a dict. Map the rows to dicts of "
                "arrays, and filter after the loader rather than before it."
            )
        if row.keys() != rows[0].keys():
            raise DataError(
                f"Row {index} has the keys {list(row)}, but row {indices[0]} has {list(rows[0])}. "
                "Give every row the same keys."
            )
    return {key: _stack_values(key, [row[key] for row in rows], indices) for key in rows[0]}


def _stack_values(key: str, values: Sequence[Any], indices: np.ndarray) -> np.ndarray:
    if isinstance(values[0], Mapping):
        raise DataError(f"{key!r} in row {indices[0]} is a nested dict. Flatten the rows.")
    try:
        arrays = [as_array(value) for value in values]
    except ValueError:
        raise DataError(f"{key!r} is ragged in one of rows {indices.tolist()}. Pad it.") from None
    first = arrays[0]
    for index, array in zip(indices, arrays, strict=True):
        if array.shape != first.shape or (array.dtype == object) != (first.dtype == object):
            raise DataError(
                f"{key!r} is {array.dtype} of shape {array.shape} in row {index}, but "
                f"{first.dtype} of shape {first.shape} in row {indices[0]}. Pad the rows to one "
                "shape, and fill in missing values."
            )
    stacked = np.stack(arrays)
    if stacked.dtype.kind == "f" and all(array.dtype.kind in "iu" for array in arrays):
        raise DataError(
            f"{key!r} mixes uint64 and signed integers in rows {indices.tolist()}, and no dtype "
            "holds both. Give it one dtype, such as np.uint64."
        )
    return stacked
