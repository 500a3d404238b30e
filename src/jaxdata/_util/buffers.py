"""Aligned, recycled memory for batches.

The C allocator gives a batch's memory back to the system and faults it in again, which can cost
ten times as much as filling it. And JAX copies any host array that is not aligned to 64 bytes.
"""

import collections
import contextlib
import math
import mmap
import weakref

import numpy as np

_SMALLEST, _LARGEST = 1 << 16, 1 << 27
_MOST_IDLE_BYTES = 1 << 25  # For each size, a power of two. One buffer is always kept.
_HUGE_FROM = 1 << 22

_idle: collections.defaultdict[int, list[mmap.mmap]] = collections.defaultdict(list)
_in_use: dict[int, tuple[weakref.ref, mmap.mmap]] = {}


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`. The memory is used again once the array and all its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST or dtype.hasobject:
        return np.empty(shape, dtype)
    size = 1 << (size - 1).bit_length()
    try:
        memory = _idle[size].pop()
    except IndexError:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        if size >= _HUGE_FROM:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.ndarray(shape, dtype, memory)
    reference = weakref.ref(array, _recycle)
    _in_use[id(reference)] = reference, memory
    return array


def _recycle(reference: weakref.ref) -> None:
    _, memory = _in_use.pop(id(reference))
    idle = _idle[len(memory)]
    if len(idle) * len(memory) < _MOST_IDLE_BYTES:
        idle.append(memory)
