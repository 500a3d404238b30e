"""Writes that leave either the whole new file or what was there before."""

import contextlib
import os
import pathlib
import secrets
from collections.abc import Iterator
from typing import BinaryIO

from jaxdata.errors import DataError, WriteError


@contextlib.contextmanager
def atomic_write(path: str, *, durable: bool = True, is_locked: bool = False) -> Iterator[BinaryIO]:
    """Yields a hidden file beside `path`, which takes its place if the block raises nothing.

    A file that is not `durable` may be lost or cut if the machine crashes. Under a lock the
    hidden name is always the same, so that this write replaces what a killed one left.
    """
    folder, name = os.path.split(os.path.abspath(path))
    partial = os.path.join(folder, f".{name}.{0 if is_locked else secrets.token_hex(4)}.partial")
    with writing(path):
        os.makedirs(folder, exist_ok=True)
        pathlib.Path(partial).unlink(missing_ok=True)
        stream = open(partial, "xb")  # noqa: SIM115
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
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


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
