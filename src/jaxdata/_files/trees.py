"""One interface to a local folder, a folder in a bucket, and a data set on the hub."""

import os
from typing import Protocol

from jaxdata._files.access import Access, is_url
from jaxdata._files.file import File, unreadable
from jaxdata._files.find import find_file
from jaxdata._files.hub.client import HubUnreachable, cached_snapshot
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.hub.repository import Repository
from jaxdata._files.paths import PathLike, as_path, is_folder
from jaxdata._files.remote import listing
from jaxdata.errors import DataError, warn

_HUB_URL = "hf://datasets/"


class Tree(Protocol):
    name: str
    is_remote: bool

    def names(self, folder: str) -> list[str]:
        """The names of the files and folders in a folder; none if it does not exist."""

    def file(self, path: str) -> File: ...

    def download_size(self, path: str) -> int:
        """The bytes that `file` would fetch."""


def open_tree(root: PathLike, revision: str | None, access: Access, *, download: bool) -> Tree:
    """With `download`, files of the hub are fetched whole into its cache when first used."""
    path = as_path(root)
    if not isinstance(revision, str | None):
        raise DataError(f"revision must name a branch, a tag or a commit, and is {revision!r}.")
    name = path.removeprefix(_HUB_URL).rstrip("/")
    is_hub_url = path.startswith(_HUB_URL) and name.partition("@")[0].count("/") == 1
    if is_hub_url or (isinstance(root, str) and is_hub_id(name)):
        name, _, named_revision = name.partition("@")
        return _on_the_hub(name, revision or named_revision or "main", access, download)
    if revision:
        raise DataError(f"revision is for the hub, and {path} is not on it. Leave it out.")
    if not is_url(path) and not is_folder(path):
        raise DataError(f"{path} is no folder. Give a folder, a URL, or a hub id as owner/name.")
    return _FolderTree(path.rstrip("/") if is_url(path) else os.path.abspath(path), access)


def _on_the_hub(name: str, revision: str, access: Access, download: bool) -> Tree:
    try:
        return Repository(name, revision, access, download)
    except HubUnreachable:
        if (folder := cached_snapshot("dataset", name, revision)) is None:
            raise
    warn(f"The hub is out of reach, so {name} is only the files of it that are in {folder}.")
    return _FolderTree(folder, access)


class _FolderTree:
    def __init__(self, name: str, access: Access) -> None:
        self.name = name
        self.is_remote = is_url(name)
        self._access = access

    def names(self, folder: str) -> list[str]:
        path = f"{self.name}/{folder}".rstrip("/")
        if self.is_remote:
            return listing.list_names(path, self._access)
        try:
            return os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreadable(path, error) from error

    def file(self, path: str) -> File:
        if (file := find_file(f"{self.name}/{path}", self._access)) is None:
            raise DataError(f"{self.name}/{path} is gone, or is no file. Restore it.")
        return file

    def download_size(self, path: str) -> int:
        return 0
