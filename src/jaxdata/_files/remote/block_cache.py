"""Blocks of remote files on the local disk, within a size, shared by any number of processes."""

import contextlib
import os
import zlib

import filelock

from jaxdata._files.atomic import atomic_write, remove_abandoned
from jaxdata.errors import warn

BLOCK_BYTES = 1 << 20
_PAGE_BYTES = 1 << 14  # Each page has its own checksum, so that a small read checks little.
_CRC_BYTES = 4


class BlockCache:
    """Readers take no lock: a block appears whole, and never changes until it is deleted.

    A file holds the block, and then the CRC-32 of each of its pages.
    """

    def __init__(self, folder: str, capacity: int) -> None:
        self._folder = folder
        self._capacity = capacity

    def get(self, name: str, size: int, start: int, stop: int) -> bytes | None:
        """Part of a block of `size` bytes, if it is there and that part is not damaged."""
        path = os.path.join(self._folder, name)
        page = start // _PAGE_BYTES
        first, end = page * _PAGE_BYTES, min(stop + -stop % _PAGE_BYTES, size)
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as stream:
            stream.seek(first)
            pages = stream.read(end - first)
            checksums = _checksums(name, page, pages)
            stream.seek(size + page * _CRC_BYTES)
            if len(pages) == end - first and stream.read(len(checksums)) == checksums:
                with contextlib.suppress(OSError):
                    os.utime(path)  # Marks it as recently used.
                return pages[start - first : stop - first]
        return None

    def put(self, name: str, block: bytes) -> None:
        checksums = _checksums(name, 0, block)
        try:
            os.makedirs(self._folder, exist_ok=True)
            with filelock.FileLock(self._folder + ".lock", poll_interval=0.005):
                remove_abandoned(self._folder)
                self._reserve(len(block) + len(checksums))
                with atomic_write(os.path.join(self._folder, name)) as stream:
                    stream.writelines([block, checksums])
        except OSError as error:
            warn(
                f"{self._folder} cannot be written: {error.strerror}. Reads go on without it. "
                "Set JAXDATA_CACHE to a writable folder with room for cache_bytes."
            )

    def _reserve(self, size: int) -> None:
        """Makes room. A stored total, which may be too high, saves listing the folder each time."""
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


def _checksums(name: str, first_page: int, pages: bytes) -> bytes:
    """Each covers the block's name and the page's number too, so a misplaced page fails."""
    view = memoryview(pages)
    crcs = (
        zlib.crc32(view[at : at + _PAGE_BYTES], zlib.crc32(f"{name} {page}".encode()))
        for page, at in enumerate(range(0, len(pages), _PAGE_BYTES), first_page)
    )
    return b"".join(crc.to_bytes(_CRC_BYTES, "little") for crc in crcs)
