"""Sources made from another: some of its rows, or its rows with more keys."""

import numbers
from collections.abc import Iterator
from typing import Any, Protocol, Self, TypeVar, overload, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jaxdata._loading.permutation import keys_for, permute
from jaxdata._loading.source import (
    Arrays,
    BaseSource,
    RandomAccess,
    Source,
    as_array,
    as_source,
    checked_indices,
)
from jaxdata._util.ranges import Runs
from jaxdata.errors import DataError, whole_number


@runtime_checkable
class Documents(Protocol):
    """Data that is split by document and not by row, such as a corpus."""

    def __len__(self) -> int: ...

    def keep_runs(self, runs: Runs) -> Self: ...


DocumentsT = TypeVar("DocumentsT", bound=Documents)


def select(source: RandomAccess, indices: ArrayLike) -> Source:
    """A source of the given rows, in the given order.

    >>> select([{"x": 10}, {"x": 11}, {"x": 12}], [2, 0]).read([0, 1])
    {'x': array([12, 10])}
    """
    parent = as_source(source)
    try:
        chosen = checked_indices(indices, len(parent))
    except IndexError as error:
        raise DataError(
            f"{error} Pass row numbers; np.flatnonzero turns a mask into them."
        ) from None
    return SelectedRows(parent, _runs_of(chosen))


def attach(source: RandomAccess, /, **columns: ArrayLike) -> Source:
    """A source with more keys. Each column has one value, or one array, for each row.

    >>> attach([{"x": 10}, {"x": 11}], score=[0.5, 0.25]).read([1])
    {'x': array([11]), 'score': array([0.25])}
    """
    parent = as_source(source)
    taken = parent.read([]).keys() if len(parent) else ()
    arrays = {}
    for key, column in columns.items():
        if key in taken:
            raise DataError(f"The source already has the key {key!r}. Choose another name.")
        try:
            arrays[key] = as_array(column).copy()
        except ValueError:
            raise DataError(f"The rows of column {key!r} differ in shape. Pad them.") from None
        if arrays[key].shape[:1] != (len(parent),):
            raise DataError(
                f"Column {key!r} has the shape {arrays[key].shape}, but the source has "
                f"{len(parent):,} rows. Give one value for each row."
            )
    return Attached(parent, arrays)


@overload
def split(data: DocumentsT, held_out: float, *, seed: int = 0) -> tuple[DocumentsT, DocumentsT]: ...
@overload
def split(data: RandomAccess, held_out: float, *, seed: int = 0) -> tuple[Source, Source]: ...
def split(data: Any, held_out: float, *, seed: int = 0) -> tuple[Any, Any]:
    """Splits at random into (train, held out): a source by row, a corpus by document.

    `held_out` is a count, or a share between 0 and 1. Both parts keep the data's order.

    >>> train, held = split([{"x": i} for i in range(10)], 0.2)
    >>> len(train), len(held)
    (8, 2)
    """
    by_document = isinstance(data, Documents)
    data = data if by_document else as_source(data)
    size = len(data)
    count = _held_out_count(held_out, size, "documents" if by_document else "rows")
    keys = keys_for("split", whole_number("seed", seed, 0))
    held = _runs_of(np.sort(permute(np.arange(count), size, keys)))
    gap_starts = np.append(0, held.starts + held.lengths)
    gap_lengths = np.append(held.starts, size) - gap_starts
    rest = Runs(gap_starts[gap_lengths > 0], gap_lengths[gap_lengths > 0])
    if by_document:
        return data.keep_runs(rest), data.keep_runs(held)
    return SelectedRows(data, rest), SelectedRows(data, held)


def _held_out_count(held_out: float, size: int, unit: str) -> int:
    if isinstance(held_out, numbers.Integral):
        count = whole_number("held_out", held_out)
    elif isinstance(held_out, numbers.Real) and 0 < held_out < 1:
        count = max(round(float(held_out) * size), 1)
    else:
        raise DataError(f"held_out must be a count or a share between 0 and 1, not {held_out!r}.")
    if count >= size:
        one_document = unit == "documents" and size == 1
        fix = "Load it with eos_id, or split its rows." if one_document else "Hold out fewer."
        raise DataError(f"Holding out {count:,} of {size:,} {unit} leaves none to train on. {fix}")
    return count


def _runs_of(indices: np.ndarray) -> Runs:
    firsts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    return Runs(indices[firsts], np.diff(firsts, append=len(indices)))


class SelectedRows(BaseSource):
    def __init__(self, parent: BaseSource, runs: Runs) -> None:
        super().__init__(runs.total, parent.blank)
        self._parent = parent
        self._runs = runs

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return self._parent.read_batches(self._runs.origin(indices))

    def _identity(self) -> tuple[object, ...]:
        return "select", self._parent.fingerprint, self._runs.starts, self._runs.lengths


class Attached(BaseSource):
    def __init__(self, parent: BaseSource, columns: Arrays) -> None:
        blank = None
        if parent.blank is not None:
            blank = parent.blank | {
                key: np.full(column.shape[1:], "" if column.dtype == object else 0, column.dtype)
                for key, column in columns.items()
            }
        super().__init__(len(parent), blank)
        self._parent = parent
        self._columns = columns
        self.is_shuffled = parent.is_shuffled

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        for batch, rows in zip(indices, self._parent.read_batches(indices), strict=True):
            yield rows | {key: column[batch] for key, column in self._columns.items()}

    def _identity(self) -> tuple[object, ...]:
        return "attach", self._parent.fingerprint, self._columns
