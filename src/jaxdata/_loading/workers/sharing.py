"""Passes objects between processes, with their large arrays in a file that lives in memory.

On Linux that file does not count against /dev/shm, which containers keep small.
"""

import mmap
import os
import pickle
import tempfile
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from jaxdata._util import buffers

_SMALLEST = 1 << 14
_ALIGNMENT = 64


class Parcel(NamedTuple):
    pickled: bytes
    spans: list[tuple[int, int]]
    """Where each of the large buffers starts and stops in the file."""


def shared_file() -> int:
    """The descriptor of an empty file with no name, which goes when its last user closes it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("jaxdata")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def pack(value: object, file: int) -> Parcel:
    spans: list[tuple[int, int]] = []

    def write(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes < _SMALLEST:
            return True  # It stays in the pickle.
        at = -(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT if spans else 0
        spans.append((at, at + data.nbytes))
        while data.nbytes:
            count = os.pwrite(file, data, at)
            data, at = data[count:], at + count
        return False

    return Parcel(cloudpickle.dumps(value, 5, write), spans)


def unpack(parcel: Parcel, file: int, *, mapped: bool = False) -> Any:
    """Unpickles a parcel. Unless `mapped`, buffers are copied, so the file can be used again."""
    size = parcel.spans[-1][1] if parcel.spans else 0
    if mapped and size:
        memory = memoryview(mmap.mmap(file, size, access=mmap.ACCESS_COPY))
    else:
        memory, done = buffers.empty((size,), np.dtype(np.uint8)).data, 0
        while done < size:
            done += os.preadv(file, [memory[done:]], done)
    return pickle.loads(parcel.pickled, buffers=[memory[a:b] for a, b in parcel.spans])
