"""The right to write a folder in a bucket, which can neither lock a folder nor rename one.

A marker is in the folder until it is complete. Nothing tells a killed writer from a slow one, so a
writer that finds the marker takes the folder over: it puts its own token in a second file, and
deletes what was written. The earlier writer stops when it sees that token, and what it still has on
the way cannot replace a file, since every upload is conditional.

A writer that takes over writes its token and then looks for the marker. A writer that finishes
deletes the marker and then checks the token. So in any order of requests, at most one goes on.
"""

import glob
import os
import re
import secrets
from collections.abc import Callable, Collection

from jaxdata._files.access import Access
from jaxdata._files.find import files_below
from jaxdata._files.paths import is_folder, match_glob
from jaxdata._files.remote.clients import call_client, file_system
from jaxdata._files.remote.uploads import delete, upload
from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError

_MARKER, _OWNER = "_UNFINISHED", "_UNFINISHED.owner"
_OF_AN_ORBAX_SAVE = re.compile(
    r".+/(\.zarray|[0-9.]+)|(default/)?(_METADATA|_CHECKPOINT_METADATA|commit_success\.txt)"
)
_ATTEMPTS = 4


def refuse_unfinished(folder: str, access: Access) -> None:
    """Raises if the folder, or a folder directly in it such as a step, is only half written."""
    for below in "", "*/":
        if markers := match_glob(f"{glob.escape(folder)}/{below}{_MARKER}", access):
            raise DataError(
                f"{os.path.dirname(markers[0])} is unfinished: a write to it was interrupted, or "
                "is still going on. Wait for that write, or run it again."
            )


class Claim:
    """Claims the folder when it is constructed.

    `is_result` is given the names in an unfinished folder, and returns whether they all belong
    to this kind of write, and so may be deleted.
    """

    def __init__(self, url: str, access: Access, is_result: Callable[[set[str]], bool]) -> None:
        self._url, self._access, self._is_result = url, access, is_result
        self._token = secrets.token_hex(16).encode()
        self._written: set[str] = set()
        names = self._names()
        if was_marked := _MARKER in names:
            self._check_leftovers(names)
        else:
            self._mark(names)
        upload(f"{url}/{_OWNER}", access, self._token, overwrite=True)
        if _MARKER not in (names := self._names()):  # Another writer has just finished.
            self._delete(_OWNER)
            raise self._exists()
        self._takes_over = was_marked or bool(names - {_MARKER, _OWNER})
        self._clear(names)

    def upload(self, url: str, content: bytes | str) -> None:
        for attempt in range(_ATTEMPTS):
            if attempt:  # An earlier writer's upload has landed late, or the client repeated ours.
                self._check_token()
                delete(url, self._access)
            self._check_token()
            if upload(url, self._access, content, overwrite=False):
                self._written.add(url.removeprefix(f"{self._url}/"))
                return
        raise self._contested()

    def finish(self) -> None:
        if self._takes_over:
            names = self._names()
            if not names >= self._written:
                raise self._contested()
            self._clear(names - self._written)
        self._check_token()
        self._delete(_MARKER)
        self._check_token()
        self._delete(_OWNER)

    def _mark(self, names: set[str]) -> None:
        if names - {_OWNER}:
            raise self._exists()
        if not upload(f"{self._url}/{_MARKER}", self._access, b"", overwrite=False):
            raise self._contested()
        names = self._names()
        if names - {_MARKER} and _OWNER not in names:  # A write has begun and ended meanwhile.
            self._delete(_MARKER)
            raise self._exists()

    def _names(self) -> set[str]:
        files = files_below(self._url, self._access)
        if files is None and is_folder(self._url, self._access):
            raise self._exists()
        return set(files or ())

    def _check_leftovers(self, names: set[str]) -> None:
        others = [each for each in names if not _OF_AN_ORBAX_SAVE.fullmatch(each)]
        tops = {each.partition("/")[0] for each in others} - {_MARKER, _OWNER}
        if tops and not self._is_result(tops):
            raise DataError(
                f"{self._url} holds an unfinished write and other files, such as {min(tops)}, so "
                "it is kept. Give a new name, or delete it first."
            )

    def _clear(self, names: set[str]) -> None:
        self._check_leftovers(names)
        names = names - {_MARKER, _OWNER}
        metadata = {each for each in names if each.endswith("_METADATA")}
        self._delete_all(metadata)  # First, since to readers it means a complete checkpoint.
        self._delete_all(names - metadata)

    def _delete_all(self, names: Collection[str]) -> None:
        def delete_one(name: str) -> None:
            self._check_token()
            self._delete(name)

        list(map_ahead(delete_one, names, ahead=32, threads=16, wait=True))

    def _delete(self, name: str) -> None:
        delete(f"{self._url}/{name}", self._access)

    def _check_token(self) -> None:
        url = f"{self._url}/{_OWNER}"
        system = file_system(url, self._access)
        try:
            token = call_client(url, lambda: system.cat_file(url, start=0, end=len(self._token)))
        except FileNotFoundError:
            token = None
        if token != self._token:
            raise self._contested()

    def _contested(self) -> DataError:
        return DataError(
            f"Another process has begun to write {self._url}, so this write is given up. Wait for "
            "that one, or give another name."
        )

    def _exists(self) -> DataError:
        return DataError(
            f"{self._url} exists, and a bucket cannot replace a folder safely. Give a new name, or "
            "delete it first."
        )
