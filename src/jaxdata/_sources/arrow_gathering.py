"""Copies scattered rows of numbers, or of lists of numbers, out of many Arrow arrays at once.

Arrow's own `take` copies a list item by item, and needs a call for each array. Here all the arrays
are seen as parts of one span of addresses, so one NumPy gather serves any number of them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._loading.rows.ragged import Ragged
from jaxdata._sources.arrow_values import arrow
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError

_LONGEST_GATHERED = 1 << 12  # Bytes. For longer rows, a Python loop costs little beside the copy.


class Numbers(NamedTuple):
    """Where an array of numbers is in memory."""

    array: np.ndarray
    """It keeps the memory alive."""
    address: int
    size: int


class Flat(NamedTuple):
    """A column of numbers, or of lists of them, with no nulls."""

    values: Numbers
    offsets: Numbers | None
    """For lists."""


def as_flat(array: Any) -> Flat | None:
    types, offsets = arrow().types, None
    if (types.is_list(array.type) or types.is_large_list(array.type)) and not array.null_count:
        array, offsets = array.values, _numbers(array.offsets)
    if array.null_count or not (types.is_integer(array.type) or types.is_floating(array.type)):
        return None
    return Flat(_numbers(array), offsets)


def _numbers(array: Any) -> Numbers:
    values = array.to_numpy()
    return Numbers(values, values.ctypes.data, len(values))


class _Span:
    """Several arrays of one dtype. The addresses between them are never touched."""

    def __init__(self, parts: Sequence[Numbers]) -> None:
        self._arrays, addresses, sizes = zip(*parts, strict=True)
        self.dtype, self.sizes = self._arrays[0].dtype, np.array(sizes, np.int64)
        starts = np.array(addresses, np.int64)
        first, end = starts.min(), (starts + self.sizes * self.dtype.itemsize).max()
        self._starts = starts - first
        self._bytes = memoryview(arrow().foreign_buffer(int(first), int(end - first)))

    def take(self, places: np.ndarray, starts: np.ndarray, count: int) -> np.ndarray:
        """Joins `count` values from each start, in the array of that place."""
        return self._everywhere(count)[self._at(places, starts)].view(self.dtype)

    def lists(
        self, places: np.ndarray, starts: np.ndarray, counts: np.ndarray, size: int
    ) -> Iterator[Ragged]:
        """Yields `size` lists at a time, each with its own count of values."""
        firsts = self._at(places, starts).reshape(-1, size)
        is_short = 0 < counts[0] * self.dtype.itemsize <= _LONGEST_GATHERED
        if is_short and (counts == counts[0]).all():
            everywhere, offsets = self._everywhere(int(counts[0])), offsets_of(counts[:size])
            return (Ragged(everywhere[batch].view(self.dtype), offsets) for batch in firsts)
        return map(self._joined, firsts, counts.reshape(-1, size))

    def _joined(self, firsts: np.ndarray, counts: np.ndarray) -> Ragged:
        ends = firsts + counts * self.dtype.itemsize
        parts = map(self._bytes.__getitem__, map(slice, firsts.tolist(), ends.tolist()))
        return Ragged(np.frombuffer(bytearray().join(parts), self.dtype), offsets_of(counts))

    def _everywhere(self, count: int) -> np.ndarray:
        """A view with an item of `count` values at every byte."""
        width = count * self.dtype.itemsize
        return np.ndarray(len(self._bytes) - width + 1, f"V{width}", self._bytes, strides=[1])

    def _at(self, places: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self._starts[places] + starts * self.dtype.itemsize


class Gatherer:
    """Reads one column of several chunks."""

    def __init__(self, flats: Sequence[Flat], name: str) -> None:
        values, offsets = zip(*flats, strict=True)
        self._values, self._name = _Span(values), name
        self._offsets = None if offsets[0] is None else _Span(offsets)

    def batches(self, places: np.ndarray, rows: np.ndarray, size: int) -> Iterator[Any]:
        """Yields `size` rows at a time. `places` says which of the `flats` each row is in."""
        if self._offsets is None:
            return map(np.array, self._values.take(places, rows, 1).reshape(-1, size))
        starts, stops = self._offsets.take(places, rows, 2).reshape(-1, 2).T.astype(np.int64)
        # The offsets come from a file, and must not lead to other memory.
        if ((starts < 0) | (stops < starts) | (stops > self._values.sizes[places])).any():
            raise DataError(f"{self._name} has lists with damaged offsets. Write the data again.")
        return self._values.lists(places, starts, stops - starts, size)
