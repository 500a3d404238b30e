"""Arrays that the user has mapped, with `np.memmap` or `np.load(mmap_mode=...)`."""

import dataclasses
import mmap
import os
from typing import Any

import numpy as np

from jaxdata._files.find import find_file
from jaxdata._files.mapping import Watch
from jaxdata._files.paging import Pager

_SHORTEST_SCAN = 128


def is_scan(rows: np.ndarray) -> bool:
    """Whether many rows follow each other. The system's own reading ahead is faster for those."""
    return len(rows) >= _SHORTEST_SCAN and int(rows[-1]) - int(rows[0]) == len(rows) - 1


def mapping_of(array: Any) -> np.memmap | None:
    """The `np.memmap` that an array is, or is a view of."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


class MappedRows:
    """Watches the file of one mapped array, and asks the disk for rows before they are read.

    The readahead setting of the user's mapping is left alone.
    """

    def __init__(self, array: np.ndarray, mapping: np.memmap) -> None:
        self.file = find_file(os.fspath(mapping.filename)) if mapping.filename else None
        """The version that another process must find, if it is to read the same rows."""
        is_writable = mapping.mode in ("r+", "w+")  # Then its owner may well write to it.
        if self.file and is_writable:
            self.file = dataclasses.replace(self.file, may_be_written=True)
        self.watch = Watch([self.file] if self.file and not is_writable else [])
        self._pager = Pager(mapping.reshape(-1, order="A").view(np.uint8))
        first, end = np.lib.array_utils.byte_bounds(array[:1])
        self._first, self._width = first - mapping.ctypes.data, end - first
        self._stride = array.strides[0]

    def request(self, indices: np.ndarray) -> None:
        are_apart = self._width <= abs(self._stride)  # In Fortran's order, each spans the file.
        if are_apart and not is_scan(indices):
            self._pager.request(self._first + indices.astype(np.int64) * self._stride, self._width)
