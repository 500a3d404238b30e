"""Many files mapped into one address range, so that one NumPy gather reads from them all.

Python's `mmap` keeps a descriptor for each file and picks the address itself. The C call does
neither, so thousands of shards cost no descriptors and read as fast as one file.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from jaxdata._files.file import File, rewritten
from jaxdata._util.ranges import offsets_of

_MAP_FIXED = 0x10  # The same on Linux and macOS; the mmap module leaves it out.
_HUGE_PAGE = 2 << 20  # Files aligned to this can be mapped with far fewer page table entries.
# In the whole process. Linux allows 65,530 mappings, each file takes two, and JAX needs its share.
_MOST_FILES = 16_384
_mapped: "weakref.WeakKeyDictionary[mmap.mmap, int]" = weakref.WeakKeyDictionary()
_counting = threading.Lock()


def map_files(files: Sequence[File]) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns read-only bytes and each file's offset in them, or None if they can't be mapped."""
    allowed = all(file.access.mmap and not file.is_remote for file in files)
    if not allowed or os.name != "posix":
        return None
    offsets = offsets_of([-(-file.size // _HUGE_PAGE) * _HUGE_PAGE for file in files])
    try:
        # Only reserves addresses. When it is collected, the files go with it.
        region = mmap.mmap(-1, int(offsets[-1]) + _HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    except OSError:
        return None
    with _counting:
        if sum(_mapped.values()) + len(files) > _MOST_FILES:
            return None
        _mapped[region] = len(files)
    memory = np.frombuffer(region, np.uint8)
    memory = memory[-memory.ctypes.data % _HUGE_PAGE :]

    c_mmap = ctypes.CDLL(None).mmap
    c_mmap.restype = ctypes.c_void_p
    c_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    flags = mmap.MAP_SHARED | _MAP_FIXED
    for file, offset in zip(files, offsets[:-1].tolist(), strict=True):
        if file.size:
            address = memory.ctypes.data + offset
            with file.opened() as stream:
                if c_mmap(address, file.size, mmap.PROT_READ, flags, stream.fileno(), 0) != address:
                    return None
    return memory, offsets[:-1]


class Watch:
    """Around a read of mapped files, raises if one has been written in place.

    A mapping shows such a write at once, but keeps a file that was replaced or deleted. Looking at
    every one of many files would cost more than the read, so they take turns.
    """

    def __init__(self, files: Sequence[File], at_once: int = 4) -> None:
        self._turns = itertools.cycle(files)
        self._count = min(len(files), at_once)
        self._changed: File | None = None

    def __enter__(self) -> None:
        self._check()

    def __exit__(self, *_: object) -> None:
        self._check()

    def _check(self) -> None:
        for file in itertools.islice(self._turns, self._count):
            with contextlib.suppress(OSError):
                status = os.stat(file.path)
                is_same = file.inode is not None and status.st_ino == file.inode[0]
                if is_same and (status.st_size, str(status.st_mtime_ns)) != (file.size, file.stamp):
                    self._changed = file
        if self._changed:
            raise rewritten(self._changed.path)
