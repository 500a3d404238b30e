"""Brings scattered rows of mapped Arrow columns from the disk, all at once."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata._files.paging import Pager
from jaxdata._sources.arrow_values import arrow


class ArrayLayout(NamedTuple):
    """Where an array's items are in memory: its values, or its offsets into `children`."""

    address: int = 0
    width: int = 0
    children: tuple["ArrayLayout", ...] = ()
    offsets: memoryview | None = None
    repeats: int = 1
    """Without offsets: how many items of each child belong to one of this array."""


Items: TypeAlias = tuple[ArrayLayout, int, int]
"""Those of an array from a start to a stop."""


def layout_of(array: Any) -> ArrayLayout:
    """Where an array is in memory. Bitmaps and rare types are left out, and paged in on demand."""
    pa, kind = arrow(), array.type
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return layout_of(array.storage)
    if types.is_struct(kind):
        return ArrayLayout(
            children=tuple(layout_of(array.field(i)) for i in range(kind.num_fields))
        )
    if types.is_fixed_size_list(kind):
        values = array.values.slice(array.offset * kind.list_size)
        return ArrayLayout(children=(layout_of(values),), repeats=kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind):
        return _with_offsets(array, types.is_large_list(kind), layout_of(array.values))
    is_large = kind in (pa.large_string(), pa.large_binary())
    if is_large or kind in (pa.string(), pa.binary()):
        data = array.buffers()[2]
        return _with_offsets(
            array, is_large, ArrayLayout(data.address, 1) if data else ArrayLayout()
        )
    if (types.is_primitive(kind) or types.is_fixed_size_binary(kind)) and array.buffers()[1:]:
        data, width = array.buffers()[1], kind.bit_width // 8
        return ArrayLayout(data.address + array.offset * width, width) if data else ArrayLayout()
    return ArrayLayout()


def _with_offsets(array: Any, is_large: bool, child: ArrayLayout) -> ArrayLayout:
    if not len(array):
        return ArrayLayout()
    stored = np.frombuffer(
        array.buffers()[1], "i8" if is_large else "i4", array.offset + len(array) + 1
    )
    offsets = stored[array.offset :]
    aligned = np.require(offsets, requirements="A")
    return ArrayLayout(offsets.ctypes.data, offsets.itemsize, (child,), aligned.data)


def is_on_disk(items: list[Items]) -> bool:
    """Whether any of the items is not in the page cache. It touches each, so give only a few."""
    ranges = [each for level in _levels(items) for each in level]
    return sys.platform != "win32" and bool(ranges) and _Ranges(ranges).are_missing()


def request(items: list[Items]) -> bool:
    """Asks the disk for the items. Returns whether any was not yet in the page cache."""
    were_missing = [_Ranges(level).fetch() for level in _levels(items) if level]
    return any(were_missing)


def _levels(items: list[Items]) -> Iterator[list[tuple[int, int]]]:
    """Addresses and sizes. Each level's offsets are asked for before they are looked at."""
    while items:
        yield [
            (at.address + start * at.width, (stop - start + (at.offsets is not None)) * at.width)
            for at, start, stop in items
            if at.width and stop > start
        ]
        items = [
            (child, start * at.repeats, stop * at.repeats)
            if at.offsets is None
            else (child, at.offsets[start], at.offsets[stop])
            for at, start, stop in items
            for child in at.children
        ]


class _Ranges(Pager):
    """Ranges of many mappings, as parts of one span of addresses. The gaps are never touched."""

    def __init__(self, ranges: list[tuple[int, int]]) -> None:
        addresses, self._sizes = np.array(ranges, np.int64).T
        first, end = int(addresses.min()), int((addresses + self._sizes).max())
        super().__init__(np.frombuffer(arrow().foreign_buffer(first, end - first), np.uint8))
        self._starts = addresses - first

    def are_missing(self) -> bool:
        return self._any_is_missing(self._starts + self._sizes // 2)

    def fetch(self) -> bool:
        self._was_cold = True  # So that it does not touch them to find out.
        self.request(self._starts, self._sizes)
        return self._was_cold
