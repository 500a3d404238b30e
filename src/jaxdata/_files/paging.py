"""Brings the pages that a gather needs from the disk, all at once.

A gather from a mapped file that is not in the page cache would wait for one page after another,
and for each the kernel would read ahead a hundred more that a shuffle has no use for.
"""

import ctypes
import mmap
import sys

import numpy as np

from jaxdata._util.ranges import covering_spans, join_ranges

_PROBES = 32
_LARGEST_ADVICE = 1 << 17  # Linux cuts longer advice to the disk's read-ahead, by default this.

if sys.platform != "win32":
    import resource

    _WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    # It keeps the interpreter's lock: getting that back after each call would cost far more.
    _madvise = ctypes.PyDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Pager:
    """For one contiguous array. While its pages are in memory, it costs a few microseconds."""

    def __init__(self, values: np.ndarray) -> None:
        self._bytes = values.reshape(-1).view(np.uint8)
        self._width = values.nbytes // max(len(values), 1)
        self._was_cold = False

    def stop_reading_ahead(self) -> None:
        """For a mapping of our own, which is read only after `request`."""
        if sys.platform != "win32":
            before = self._bytes.ctypes.data % mmap.PAGESIZE
            _madvise(self._bytes.ctypes.data - before, self._bytes.size + before, mmap.MADV_RANDOM)

    def request(self, starts: np.ndarray, lengths: np.ndarray | int) -> None:
        """Starts reading those of the ranges, on the first axis, that are still on the disk."""
        if sys.platform == "win32" or not (len(starts) and self._bytes.size):
            return
        starts, lengths = starts * self._width, lengths * self._width
        if not (self._was_cold or self._any_is_missing(starts + lengths // 2)):
            return
        firsts = starts + self._bytes.ctypes.data
        before = firsts % mmap.PAGESIZE
        firsts, sizes, _ = covering_spans(firsts - before, lengths + before, mmap.PAGESIZE - 1)
        counts = -(-sizes // _LARGEST_ADVICE)
        skipped = join_ranges(0, counts) * _LARGEST_ADVICE
        sizes = np.minimum(sizes.repeat(counts) - skipped, _LARGEST_ADVICE)
        blocks_read = resource.getrusage(_WHO).ru_inblock
        for first, size in zip(
            (firsts.repeat(counts) + skipped).tolist(), sizes.tolist(), strict=True
        ):
            _madvise(first, size, mmap.MADV_WILLNEED)
        self._was_cold = resource.getrusage(_WHO).ru_inblock > blocks_read

    def _any_is_missing(self, places: np.ndarray) -> bool:
        """Reads a few places, and counts page faults. `mincore` is wrong for read-only files."""
        faults = resource.getrusage(_WHO).ru_majflt
        for sample in places[-1:], places[:: -(-len(places) // _PROBES)]:
            self._bytes.take(sample, mode="clip")
            if resource.getrusage(_WHO).ru_majflt > faults:
                return True
        return False
