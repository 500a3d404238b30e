"""Files as sized, random-access bytes. None is held open, so any number of them can be in use."""

import contextlib
import dataclasses
import errno
import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, ClassVar, TypeAlias

from jaxdata._files.access import Access
from jaxdata._files.samples import Samples
from jaxdata.errors import DataError

Range: TypeAlias = tuple[int, memoryview]
"""An offset in a file, and the buffer for the bytes from there."""

_LFS_POINTER = b"version https://git-lfs."
_FEWEST_ANNOUNCED = 8
_GONE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR


class ChangedError(DataError):
    """A file changed while it was in use. No row is at fault, so none may be skipped for it."""


@dataclasses.dataclass(frozen=True)
class File:
    """A file as it was when it was found."""

    path: str
    size: int
    stamp: str
    """Changes when the file is rewritten. For cache keys; never part of a fingerprint."""
    access: Access = dataclasses.field(compare=False)
    inode: tuple[int, int] | None = dataclasses.field(default=None, compare=False, kw_only=True)
    """A local file's inode number and ctime, which show whether it has been replaced."""
    may_be_written: bool = dataclasses.field(default=False, compare=False, kw_only=True)
    """If True, writes in place are allowed, and only replacing or truncating it is an error."""
    samples: Samples = dataclasses.field(
        default_factory=Samples, init=False, compare=False, repr=False
    )

    is_remote: ClassVar[bool] = False
    stream_buffer: ClassVar[int] = 1 << 18

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def read(self, offset: int = 0, count: int | None = None) -> bytearray:
        """Reads `count` bytes from `offset`, or as many as the file has left."""
        left = max(self.size - offset, 0) if offset >= 0 else 0
        data = bytearray(left if count is None else min(count, left))
        if data:
            self.read_into([(offset, memoryview(data))])
        return data

    def read_into(self, ranges: Sequence[Range]) -> None:
        """Fills each buffer with the bytes at its offset."""
        with self._checked_around(io.FileIO) as stream:
            if len(ranges) >= _FEWEST_ANNOUNCED:
                _announce(stream, ((offset, buffer.nbytes) for offset, buffer in ranges))
            for offset, buffer in ranges:
                self._fill(stream, offset, buffer)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int, memoryview], None]]:
        """Keeps the file open for many reads. Yields a function of an offset and a buffer."""
        with self._checked_around(io.FileIO) if type(self) is File else self.stream() as stream:
            yield functools.partial(self._fill, stream)

    def keep_samples(self, starts: Iterable[int], size: int) -> None:
        """Checksums these blocks. While they match, touching or appending is not an error."""
        if type(self) is File and self.inode:
            with self.reading() as fill:
                for start in starts:
                    fill(start, memoryview(block := bytearray(size)))
                    self.samples.add(start, block)

    def announce(self, starts: Sequence[int], size: int) -> None:
        """Asks the kernel to prefetch ranges of `size` bytes that will soon be read."""
        if type(self) is File:
            with self._checked_around(io.FileIO) as stream:
                _announce(stream, ((start, size) for start in starts))

    def _fill(self, stream: Any, offset: int, buffer: memoryview) -> None:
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

    def stream(self) -> IO[bytes]:
        """For parsers that want a seekable binary file."""
        return _BufferedStream(_RawStream(self))

    def part(self, offset: int, size: int) -> "File":
        """Some of the bytes, as a file of their own."""
        if not 0 <= offset <= offset + size <= self.size:
            raise DataError(
                f"{self.path} is cut: it ends before byte {offset + size:,}. Copy it again."
            )
        return _PartOfFile(self.path, size, self.stamp, self.access, self, offset)

    def loaded(self) -> "File":
        """The same file, with its content in memory."""
        return self.holding(self.read())

    def holding(self, content: bytes | bytearray) -> "File":
        """A file whose bytes are `content`, and whose errors name this file's path."""
        return _LoadedFile(self.path, len(content), self.stamp, self.access, content)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """An open stream that checks for changes after each read, and not only when it closes."""
        with self._checked_around(lambda _: _CheckedReads(self)) as stream:
            yield stream

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Checks for changes before and after a call into a library that opens the path itself."""
        self.check()
        try:
            yield
        finally:  # A change also explains any error that the library raised.
            self.check()

    def check(self) -> None:
        """Raises if a local path no longer leads to this version of the file."""
        if not self.is_remote:
            try:
                self._check(os.stat(self.path))
            except OSError as error:
                raise self._failure(error) from error

    @contextlib.contextmanager
    def _checked_around(self, open: Callable[[str], io.FileIO]) -> Iterator[io.FileIO]:
        try:
            with open(self.path) as stream:
                self._check(os.fstat(stream.fileno()))
                yield stream
                if not stream.closed:  # It may have been written meanwhile.
                    self._check(os.fstat(stream.fileno()))
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> DataError:
        is_gone = error.errno in _GONE and error.filename == self.path
        # NFS calls a file stale that another machine has deleted or replaced.
        is_stale = error.errno == errno.ESTALE
        return gone(self.path) if is_gone or is_stale else unreadable(self.path, error)

    def _check(self, status: os.stat_result) -> None:
        is_another = is_written = False
        if self.inode:
            # Both must differ: FUSE can renumber a file, and chmod changes its ctime.
            is_another = status.st_ino != self.inode[0] and status.st_ctime_ns != self.inode[1]
            is_written = self.is_written(status)
        if status.st_size != self.size and (is_another or is_written or not self.inode):
            raise self._changed()
        if is_another:
            raise rewritten(self.path)
        if is_written:
            raise written_in_place(self.path)

    def is_written(self, status: os.stat_result) -> bool:
        """Whether the same local file, which now has that status, has been written in place."""
        if status.st_size == self.size and str(status.st_mtime_ns) == self.stamp:
            return False
        is_replaced = self.inode is None or status.st_ino != self.inode[0]
        if is_replaced or status.st_size < self.size:
            return True
        return not (self.may_be_written or self.samples.vouch_for(self.path, status))

    def _changed(self) -> DataError:
        return ChangedError(
            f"{self.path} no longer has the {self.size:,} bytes that it had when it was opened. "
            "Wait until it is fully written, then load it again."
        )


@dataclasses.dataclass(frozen=True)
class _LoadedFile(File):
    content: bytes | bytearray = dataclasses.field(repr=False)

    def read_into(self, ranges: Sequence[Range]) -> None:
        for offset, buffer in ranges:
            buffer[:] = memoryview(self.content)[offset : offset + buffer.nbytes]


@dataclasses.dataclass(frozen=True)
class _PartOfFile(File):
    whole: File
    start: int

    stream_buffer = 1 << 12

    def read_into(self, ranges: Sequence[Range]) -> None:
        self.whole.read_into([(self.start + offset, buffer) for offset, buffer in ranges])


class _CheckedReads(io.FileIO):
    """Returns no byte that was written after the file was found."""

    def __init__(self, file: File) -> None:
        super().__init__(file.path)
        self._file = file

    def read(self, size: int | None = -1, /) -> bytes:
        return self._checked(super().read(size))

    def readall(self) -> bytes:
        return self._checked(super().readall())

    def readinto(self, buffer: Any, /) -> int:
        return self._checked(super().readinto(buffer))

    def _checked(self, result: Any) -> Any:
        self._file._check(os.fstat(self.fileno()))
        return result


class _RawStream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(self.file.size - self._position, 0)]
        if wanted.nbytes:
            self.file.read_into([(self._position, wanted)])
        self._position += wanted.nbytes
        return wanted.nbytes


class _BufferedStream(io.BufferedReader):
    def __init__(self, raw: _RawStream) -> None:
        super().__init__(raw, raw.file.stream_buffer)
        self._size = raw.file.size

    def read(self, size: int | None = -1, /) -> bytes:
        # The base class allocates first, whatever size a damaged header asks for.
        left = max(self._size - self.tell(), 0)
        return super().read(left if size is None or size < 0 else min(size, left))


def _announce(stream: io.FileIO, ranges: Iterable[tuple[int, int]]) -> None:
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            for start, size in ranges:
                if size:  # Zero would mean the rest of the file.
                    os.posix_fadvise(stream.fileno(), start, size, os.POSIX_FADV_WILLNEED)


def rewritten(path: str) -> DataError:
    return ChangedError(
        f"{path} was rewritten after it was opened, and two versions must not be blended. Open it "
        "again; or if it keeps changing, work on a copy."
    )


def written_in_place(path: str) -> DataError:
    return ChangedError(
        f"{rewritten(path)} This goes by the time of writing, which `touch` also sets. To keep a "
        "file from being purged, use `touch -a`."
    )


def gone(path: str) -> DataError:
    return ChangedError(
        f"{path} is gone since it was opened, or was replaced. Restore it, or open it again."
    )


def unreadable(path: str, error: OSError) -> DataError:
    return DataError(
        f"{path} cannot be read: {error.strerror or error}. Check the path and its permissions."
    )


def refuse_lfs_pointer(file: File) -> None:
    """For readers that have no use for the first bytes, which `File.head` checks as it reads."""
    file.head(0)
