"""Blocks of remote files on the local disk, within a size, shared by any number of processes."""

import contextlib
import os

import filelock

from jaxdata._files.atomic import atomic_write
from jaxdata.errors import warn

BLOCK_BYTES = 1 << 20


class BlockCache:
    """Readers take no lock: a block appears whole, and never changes until it is deleted."""

    def __init__(self, folder: str, capacity: int) -> None:
        self._folder = folder
        self._capacity = capacity

    def get(self, name: str, size: int, start: int, stop: int) -> bytes | None:
        """Part of a block, if it is there with the right `size`."""
        path = os.path.join(self._folder, name)
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as stream:
            if os.fstat(stream.fileno()).st_size == size:
                with contextlib.suppress(OSError):
                    os.utime(path)  # Marks it as recently used.
                stream.seek(start)
                return stream.read(stop - start)
        return None

    def put(self, name: str, block: bytes) -> None:
        try:
            os.makedirs(self._folder, exist_ok=True)
            with filelock.FileLock(self._folder + ".lock", poll_interval=0.005):
                self._reserve(len(block))
                with atomic_write(os.path.join(self._folder, name)) as stream:
                    stream.write(block)
        except OSError as error:
            warn(
                f"{self._folder} cannot be written: {error.strerror}. Reads go on without it. "
                "Set JAXDATA_CACHE to a writable folder with room for cache_bytes."
            )

    def _reserve(self, size: int) -> None:
        """Keeps a count that can only be too high, and lists the folder when it says full."""
        with open(self._folder + ".size", "a+b", buffering=0) as counter:
            counter.seek(0)
            count = counter.read()
            used = int(count) if count.isdigit() else self._capacity
            if used + size > self._capacity:
                used = self._evict(self._capacity * 9 // 10 - size)
            counter.truncate(0)
            counter.write(b"%d" % (used + size))

    def _evict(self, target: int) -> int:
        with os.scandir(self._folder) as entries:
            blocks = sorted((e.stat().st_mtime_ns, e.stat().st_size, e.path) for e in entries)
        used = sum(size for _, size, _ in blocks)
        for _, size, path in blocks:
            if used <= target:
                break
            os.remove(path)
            used -= size
        return used
