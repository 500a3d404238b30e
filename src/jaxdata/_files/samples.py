"""Compares a few blocks, to tell a file that was touched or appended to from a rewritten one."""

import contextlib
import os
import time
import zlib

from jaxdata.errors import warn

_SETTLED_SECONDS = 300  # A long write sets the mtime first, and may reach a block much later.


class Samples:
    """Checksums of blocks of a local file, from when it was opened."""

    def __init__(self) -> None:
        self._crcs: dict[tuple[int, int], int] = {}
        self._settled: tuple[int, int] | None = None
        self._has_warned = False

    def add(self, offset: int, block: bytes | bytearray) -> None:
        self._crcs[offset, len(block)] = zlib.crc32(block)

    def vouch_for(self, path: str, status: os.stat_result) -> bool:
        """Whether there are samples, and the file still has them."""
        version = status.st_size, status.st_mtime_ns
        if version == self._settled:
            return True
        if not self._crcs or not self._are_in(path):
            return False
        if time.time() - status.st_ctime > _SETTLED_SECONDS:
            self._settled = version
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"A file in {os.path.dirname(path)} has a new time of writing since it was opened. "
                "Its sampled bytes are the same, as after touch or an append, so reading goes on. "
                "If it was edited, open it again."
            )
        return True

    def _are_in(self, path: str) -> bool:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as stream:
            for (offset, size), crc in self._crcs.items():
                stream.seek(offset)
                if zlib.crc32(stream.read(size)) != crc:
                    return False
            return True
        return False
