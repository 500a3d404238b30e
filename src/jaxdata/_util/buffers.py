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


class _Loan(weakref.ref):
    """A weak reference to an array, which holds that array's memory."""

    memory: mmap.mmap
    __hash__ = object.__hash__  # An array has none.


_idle: dict[int, collections.deque[_Loan]] = {}
_in_use: dict[_Loan, _Loan] = {}


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`. The memory is used again once the array and all its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST or dtype.hasobject:
        return np.empty(shape, dtype)
    size = 1 << (size - 1).bit_length()
    if (idle := _idle.get(size)) is None:
        idle = _idle[size] = collections.deque(maxlen=max(_MOST_IDLE_BYTES // size, 1))
    try:
        memory = idle.pop().memory
    except (IndexError, AttributeError):  # None is idle, or Ctrl-C came before `memory` was set.
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        if size >= _HUGE_FROM:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.ndarray(shape, dtype, memory)
    # The callbacks are C functions, since Ctrl-C within a callback in Python would be lost.
    loan = _in_use[_Loan(array, _in_use.pop)] = _Loan(array, idle.append)
    loan.memory = memory
    return array
