"""Files as sized, random-access bytes. None is held open, so any number of them can be in use."""

import contextlib
import dataclasses
import os
import stat
from collections.abc import Iterable, Iterator
from io import FileIO

from jaxdata.errors import DataError

_LFS_POINTER = b"version https://git-lfs."


@dataclasses.dataclass(frozen=True)
class File:
    """A file as it was when it was found."""

    path: str
    size: int
    stamp: str
    """Changes when the file is rewritten. For cache keys; never part of a fingerprint."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def read(self, offset: int = 0, count: int | None = None) -> bytearray:
        """Reads `count` bytes from `offset`, or as many as the file has left."""
        left = max(self.size - offset, 0)
        data = bytearray(left if count is None else min(count, left))
        self.read_into([(offset, memoryview(data))])
        return data

    def read_into(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        """Fills each buffer with the bytes at its offset."""
        with self.opened() as stream:
            for offset, buffer in ranges:
                stream.seek(offset)
                while buffer.nbytes:
                    count = stream.readinto(buffer)
                    if not count:
                        raise self._changed()
                    buffer = buffer[count:]

    def head(self, count: int) -> bytes:
        """The first bytes, for telling formats apart. Refuses a Git LFS pointer."""
        data = bytes(self.read(0, max(count, len(_LFS_POINTER))))
        if data.startswith(_LFS_POINTER):
            raise DataError(
                f"{self.path} is a Git LFS pointer, not the data that it points to. "
                "Run `git lfs pull` in its repository."
            )
        return data[:count]

    @contextlib.contextmanager
    def opened(self) -> Iterator[FileIO]:
        try:
            with FileIO(self.path) as stream:
                if os.fstat(stream.fileno()).st_size != self.size:
                    raise self._changed()
                yield stream
        except OSError as error:
            raise unreadable(self.path, error) from error

    def _changed(self) -> DataError:
        return DataError(
            f"{self.path} no longer has the {self.size:,} bytes that it had when it was opened. "
            "Wait until it is fully written, then load it again."
        )


def find_file(path: str) -> File | None:
    """The file at `path`, or None if there is none."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise DataError(
                f"{path} is a link to {os.readlink(path)}, which does not exist. "
                "Restore its target, or remove the link."
            ) from None
        return None
    except OSError as error:
        raise unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        return None
    return File(os.path.abspath(path), status.st_size, str(status.st_mtime_ns))


def unreadable(path: str, error: OSError) -> DataError:
    return DataError(
        f"{path} cannot be read: {error.strerror or error}. Check the path and its permissions."
    )
