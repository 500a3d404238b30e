"""Files and folders that appear whole or not at all, on a disk or in a bucket."""

import contextlib
import ctypes
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO

import filelock

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_url
from jaxdata._files.atomic import atomic_write, writing
from jaxdata._files.claims import Claim
from jaxdata._files.find import find_file
from jaxdata._files.paths import is_folder
from jaxdata._files.remote.uploads import upload
from jaxdata._util.threads import raise_if_abandoned
from jaxdata.errors import DataError


class Folder:
    """A folder that is being written. Names in it may have slashes."""

    def __init__(self, path: str, claim: Claim | None = None) -> None:
        """One in a bucket has a `claim`."""
        self.path = path
        self._claim = claim

    def inner(self, name: str) -> "Folder":
        return Folder(f"{self.path}/{name}", self._claim)

    def write(self, name: str, data: bytes | memoryview) -> None:
        raise_if_abandoned()  # The folder may by now be deleted, or belong to another attempt.
        if self._claim:
            self._claim.upload(f"{self.path}/{name}", bytes(data))
        else:
            with self.create(name) as stream:
                stream.write(data)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        path = f"{self.path}/{name}"
        if self._claim:
            with _staged(functools.partial(self._claim.upload, path)) as stream:
                yield stream
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())


def check_new_file(path: str, *, overwrite: bool, access: Access = DEFAULT_ACCESS) -> None:
    """Raises what `new_file` would, so that long work can fail before it starts."""
    if is_folder(path, access):
        raise DataError(f"{path} is a folder. Give another name.")
    if not overwrite and find_file(path, access):
        raise _exists(path)


@contextlib.contextmanager
def new_file(path: str, *, overwrite: bool, access: Access = DEFAULT_ACCESS) -> Iterator[BinaryIO]:
    def send(local: str) -> None:
        if not upload(path, access, local, overwrite=overwrite):
            raise _exists(path)

    check_new_file(path, overwrite=overwrite, access=access)
    with writing(path):
        if is_url(path):
            with _staged(send) as stream:
                yield stream
            return
        with _locked(os.path.abspath(path), waits=True):
            check_new_file(path, overwrite=overwrite)  # Another writer may have come first.
            with atomic_write(path, is_locked=True) as stream:
                yield stream


@contextlib.contextmanager
def _locked(path: str, *, waits: bool) -> Iterator[None]:
    parent, name = os.path.split(path)
    os.makedirs(parent, exist_ok=True)
    lock = os.path.join(parent, f".{name}.partial.lock")
    try:
        held = filelock.FileLock(lock).acquire(blocking=waits)
    except filelock.Timeout:
        raise DataError(f"Another process is writing {path}. Wait for it.") from None
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.remove(lock)


@contextlib.contextmanager
def new_folder(
    path: str,
    *,
    overwrite: bool,
    is_result: Callable[[set[str]], bool],
    access: Access = DEFAULT_ACCESS,
) -> Iterator[Folder]:
    """An existing folder is replaced only if `is_result` is true of the names in it."""
    path = path.rstrip("/") if is_url(path) else os.path.realpath(path)
    if find_file(path, access):
        raise DataError(f"{path} is a file, and a folder is needed. Give another name.")
    with writing(path):
        if is_url(path):
            claim = Claim(path, access, is_result)
            yield Folder(path, claim)
            claim.finish()
        else:
            yield from _on_disk(path, overwrite, is_result)


def _on_disk(path: str, overwrite: bool, is_result: Callable[[set[str]], bool]) -> Iterator[Folder]:
    parent, name = os.path.split(path)
    partial = os.path.join(parent, f".{name}.partial")
    with _locked(path, waits=False):
        try:
            replaces = os.path.isdir(path) and bool(os.listdir(path))
            if replaces and not is_result(set(os.listdir(path))):
                raise DataError(f"{path} holds other files, so it is kept. Give a new folder.")
            if replaces and not overwrite:
                raise _exists(path)
            shutil.rmtree(partial, ignore_errors=True)  # What a killed run left.
            os.mkdir(partial)
            yield Folder(partial)
            (_exchange if replaces else os.rename)(partial, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _exchange(new: str, old: str) -> None:
    """Swaps two folders: in one step on Linux, and elsewhere by way of a third name."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2
    if rename is None or rename(here, os.fsencode(new), here, os.fsencode(old), exchange):
        aside = f"{old}.replaced"
        os.rename(old, aside)
        os.rename(new, old)
        os.rename(aside, new)


@contextlib.contextmanager
def _staged(send: Callable[[str], None]) -> Iterator[BinaryIO]:
    """A temporary file, whose path is given to `send` once it is complete."""
    handle, local = tempfile.mkstemp(prefix="jaxdata-")
    try:
        with open(handle, "wb") as stream:
            yield stream
        send(local)
    finally:
        with contextlib.suppress(OSError):
            os.remove(local)


def _exists(path: str) -> DataError:
    return DataError(f"{path} exists. Give another name, or overwrite=True (--overwrite).")
