"""Writes that leave either the whole new file or what was there before."""

import contextlib
import functools
import os
import pathlib
import re
import secrets
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from jaxdata.errors import DataError, WriteError

if sys.platform != "win32":
    import fcntl

_PARTIAL = re.compile(r"\..+\.([0-9a-f]{8,})\.partial")
_ABANDONED_SECONDS = 24 * 3600


@contextlib.contextmanager
def atomic_write(path: str, *, durable: bool = True, is_locked: bool = False) -> Iterator[BinaryIO]:
    """Yields a hidden file beside `path`, which takes its place if the block raises nothing.

    A file that is not `durable` may be lost or cut if the machine crashes. If the caller holds
    a lock (`is_locked`), the hidden name is fixed, so this write replaces what a killed one left.
    """
    folder, name = os.path.split(os.path.abspath(path))
    token = "0" if is_locked else _host() + secrets.token_hex(4)
    partial = os.path.join(folder, f".{name}.{token}.partial")
    with writing(path):
        os.makedirs(folder, exist_ok=True)
        pathlib.Path(partial).unlink(missing_ok=True)
        stream, lock = _created_and_locked(partial)
    try:
        yield stream
        with writing(path):
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
            stream.close()
            os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):  # After a failed write, closing fails in the same way.
            stream.close()
        with lock, contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def _created_and_locked(partial: str) -> tuple[BinaryIO, contextlib.ExitStack]:
    """The lock tells `remove_abandoned` that the writer is alive. It outlasts the stream."""
    while True:
        stream, lock = open(partial, "xb"), contextlib.ExitStack()  # noqa: SIM115
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # Not every file system has locks.
                lock.callback(os.close, handle := os.dup(stream.fileno()))
                fcntl.flock(handle, fcntl.LOCK_EX)
        if os.path.exists(partial):  # `remove_abandoned` may have come before the lock.
            return stream, lock
        with lock:
            stream.close()


@functools.cache
def remove_abandoned(folder: str) -> None:
    """Removes the hidden files of writes that were killed. A process looks only once."""
    with contextlib.suppress(OSError):
        for match in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            path = os.path.join(folder, match[0])
            with contextlib.suppress(OSError), open(path, "r+b") as stream:
                if time.time() - os.stat(path).st_mtime > _ABANDONED_SECONDS:
                    os.remove(path)
                elif sys.platform != "win32" and match[1].startswith(_host()):
                    # On a shared disk, a lock may be seen only by the machine that holds it.
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.remove(path)


def remove_in_owner(path: str, owner: int) -> None:
    """Removes a temporary file, unless this is a fork of the process `owner`, which needs it."""
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(path)


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns the system's errors into a `WriteError` that names the destination."""
    try:
        yield
    except DataError:
        raise
    except OSError as error:
        cause = error.strerror or str(error)
        fix = "It is left as it was. Make room or fix the permissions, and run again."
        if isinstance(error, FileExistsError | NotADirectoryError):
            cause = (
                f"{_file_above(str(error.filename))} is in the way, a file where a folder is needed"
            )
            fix = "Give another name."
        raise WriteError.of(path, f"{path} cannot be written: {cause}. {fix}", error) from error


def _file_above(path: str) -> str:
    return next((str(each) for each in pathlib.Path(path).parents if each.is_file()), path)
