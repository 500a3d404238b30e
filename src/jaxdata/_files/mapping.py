"""Many files mapped into one address range, so that one NumPy gather reads from them all.

Python's `mmap` keeps a descriptor for each file and picks the address itself. The C call does
neither, so thousands of shards cost no descriptors and read as fast as one file.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Sequence

import numpy as np

from jaxdata._files.file import File, written_in_place
from jaxdata._files.mapping_budget import reserve_mappings
from jaxdata._util.ranges import offsets_of

_MAP_FIXED = 0x10  # The same on Linux and macOS; the mmap module leaves it out.
_HUGE_PAGE = 2 << 20  # Files aligned to this can be mapped with far fewer page table entries.
_MOMENT_SECONDS = 1.0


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
    if not reserve_mappings(region, 2 * len(files)):  # Each file, and the gap after it.
        return None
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

    A mapping shows such a write at once, but keeps a file that was replaced or deleted. A write
    sets the file's mtime before it changes any byte, so checking after a read catches any mix of
    old and new bytes. Checking before it catches a truncated file, which would cause a SIGBUS.
    """

    def __init__(self, files: Sequence[File], at_once: int = 16) -> None:
        """Before a read of more than `at_once` files, those checked just now are skipped."""
        self._files, self._at_once = files, at_once
        self._all = range(len(files))
        self._seen = [-_MOMENT_SECONDS] * len(files)
        self._changed: File | None = None

    def __enter__(self) -> None:
        self.before(self._all)

    def __exit__(self, *_: object) -> None:
        self.after(self._all)

    def before(self, numbers: Sequence[int]) -> None:
        """For a read of only these files."""
        if len(numbers) > self._at_once:
            recently = time.monotonic() - _MOMENT_SECONDS
            numbers = [each for each in numbers if self._seen[each] < recently]
        self.after(numbers)

    def after(self, numbers: Sequence[int]) -> None:
        now = time.monotonic()
        for number in numbers:
            file, self._seen[number] = self._files[number], now
            try:
                status = os.stat(file.path)
            except OSError:
                continue
            if file.inode and status.st_ino == file.inode[0] and file.is_written(status):
                self._changed = file
        if self._changed:
            raise written_in_place(self._changed.path)
