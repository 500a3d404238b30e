"""A folder for unpacked copies of data, which can then be mapped and read at random."""

import contextlib
import dataclasses
import os
import re
import secrets
import shutil
import socket
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO

from jaxdata._files.access import cache_folder
from jaxdata._files.atomic import atomic_write, writing
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError, WriteError


class Scratch:
    """Lasts as long as this object. Its pickled copies, as in workers, use the same files."""

    def __init__(self) -> None:
        name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._folder = os.path.join(cache_folder(), "scratch", name)
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def find(self, name: str) -> str | None:
        path = os.path.join(self._folder, name)
        return path if os.path.exists(path) else None

    def file(self, name: str, write: Callable[[BinaryIO], Any]) -> str:
        """The path of the file of that name, which `write` fills if it is not there yet."""
        path = os.path.join(self._folder, name)
        if not os.path.exists(path):
            if not os.path.isdir(self._folder) or not os.listdir(self._folder):
                _remove_abandoned(os.path.dirname(self._folder))
            try:
                with atomic_write(path, durable=False) as stream, writing(path):
                    write(stream)
            except WriteError as error:
                error.args = (f"{error} Or set JAXDATA_CACHE to a folder with room for the data.",)
                raise
        return path

    def local(self, file: File) -> str:
        """The path of a file, after it is downloaded if it is remote."""
        if not file.is_remote:
            return file.path

        def download(stream: BinaryIO) -> None:
            for start in range(0, file.size, 1 << 26):
                stream.write(file.read(start, 1 << 26))

        return self.file(fingerprint(file.path, file.stamp), download)

    def has_room(self, size: int) -> bool:
        """Whether writing that much would leave a gigabyte of the disk free."""
        try:
            os.makedirs(self._folder, exist_ok=True)
            return shutil.disk_usage(self._folder).free > size + (1 << 30)
        except OSError:
            return False


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # And not a fork of it.
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: str) -> None:
    """Removes the folders of this machine's processes that were killed."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            match = re.fullmatch(rf"{re.escape(socket.gethostname())}-([0-9]{{1,7}})-\w+", name)
            try:
                if match:
                    os.kill(int(match[1]), 0)  # Sends nothing, and only asks whether it exists.
            except ProcessLookupError:
                shutil.rmtree(os.path.join(parent, name), ignore_errors=True)


def scratch_file(path: str) -> File:
    if (file := find_file(path)) is None:
        raise DataError(f"{path} was deleted while it was in use. Open the data again.")
    return dataclasses.replace(file, inode=None)  # Two workers may each write the same bytes.
