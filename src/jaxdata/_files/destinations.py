"""Files and folders that appear whole or not at all, on a disk or in a bucket."""

import contextlib
import ctypes
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import filelock

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_url
from jaxdata._files.atomic import atomic_write, writing
from jaxdata._files.find import files_below, find_file
from jaxdata._files.hub.file_system import forget_commits, is_in_repository
from jaxdata._files.paths import is_folder, list_folder
from jaxdata._files.remote.clients import change
from jaxdata._util.threads import raise_if_abandoned
from jaxdata.errors import DataError

_UNFINISHED = "_UNFINISHED"


class Folder:
    """A folder that is being written. Names in it may have slashes."""

    def __init__(self, path: str, access: Access) -> None:
        self.path = path
        self._access = access

    def inner(self, name: str) -> "Folder":
        return Folder(f"{self.path}/{name}", self._access)

    def write(self, name: str, data: bytes | memoryview) -> None:
        raise_if_abandoned()  # The folder may by now be deleted, or belong to another attempt.
        if is_url(self.path):
            url = f"{self.path}/{name}"
            _change(url, self._access, lambda system: system.pipe_file(url, bytes(data)))
        else:
            with self.create(name) as stream:
                stream.write(data)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        path = f"{self.path}/{name}"
        if is_url(path):
            with _uploaded(path, self._access) as stream:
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
    check_new_file(path, overwrite=overwrite, access=access)
    with writing(path):
        if is_url(path):
            with _uploaded(path, access) as stream:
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
            yield from _in_bucket(path, access)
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
            yield Folder(partial, DEFAULT_ACCESS)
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


def _in_bucket(url: str, access: Access) -> Iterator[Folder]:
    """A bucket cannot rename a folder, so a marker file is in it until it is complete."""
    marker = f"{url}/{_UNFINISHED}"
    is_free = not is_folder(url, access) or list_folder(url, access) == [marker]
    if not is_free and files_below(url, access) != {}:
        raise DataError(
            f"{url} exists, and a bucket cannot replace a folder safely. Give a new name, or "
            "delete it first."
        )
    folder = Folder(url, access)
    folder.write(_UNFINISHED, b"")
    yield folder
    _change(marker, access, lambda system: system.rm_file(marker))


@contextlib.contextmanager
def _uploaded(url: str, access: Access) -> Iterator[BinaryIO]:
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, "upload")
        with open(local, "xb") as stream:
            yield stream
        _change(url, access, lambda system: system.put_file(local, url))


def _change(url: str, access: Access, request: Callable[[Any], object]) -> None:
    change(url, access, request)
    if is_in_repository(url):
        forget_commits()


def _exists(path: str) -> DataError:
    return DataError(f"{path} exists. Give another name, or overwrite=True (--overwrite).")
