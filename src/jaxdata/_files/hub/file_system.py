"""Repositories at `hf://`, each as it was when this process first looked at it.

The client's own file system follows the branch, so a push would blend two versions. A commit never
changes, so here each folder is listed once.
"""

import dataclasses
import os
import posixpath
import threading
from typing import Any, TypeAlias

from fsspec import AbstractFileSystem

from jaxdata._files.access import Access
from jaxdata._files.hub.client import client, commit_of, hub_api
from jaxdata._files.hub.files import HubFile
from jaxdata._files.remote.clients import call_client
from jaxdata.errors import DataError

_Listing: TypeAlias = dict[str, dict[str, Any]]
"""The entries of a folder by name, in fsspec's form."""


@dataclasses.dataclass
class _Commit:
    sha: str
    folders: dict[str, _Listing] = dataclasses.field(default_factory=dict)
    """A folder that does not exist is empty, since git keeps no empty folders."""
    trees: set[str] = dataclasses.field(default_factory=set)
    """The folders that were listed with all that is below them."""


def is_in_repository(url: str) -> bool:
    """Whether it is an `hf://` URL with commits. The hub's buckets have none."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


class PinnedHub(AbstractFileSystem):
    """A file system that only lists. To read a file, get a `HubFile` from `file`."""

    protocol = "hf"
    cachable = False

    def __init__(self, access: Access) -> None:
        super().__init__()
        self._access = access
        self._commits: dict[tuple[str, str, str], _Commit] = {}
        self._lock = threading.Lock()

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        folder, name = posixpath.split(_parsed(path).path_in_repo)
        entries = self._listing(path, folder)
        if name and name not in entries:
            raise FileNotFoundError(path)
        return {"name": path, **(entries[name] if name else {"type": "directory", "size": 0})}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        entries = self._listing(path, _parsed(path).path_in_repo)
        listed = [entry | {"name": f"{path}/{name}"} for name, entry in entries.items()]
        listed = listed or [self.info(path)]
        return listed if detail else [entry["name"] for entry in listed]

    def find(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        # The base class takes a listing that fails for an empty one, so all are made here first.
        path = self._strip_protocol(path)
        self._listing(path, _parsed(path).path_in_repo, deep=maxdepth != 1)
        return super().find(path, maxdepth, **options)

    def file(self, url: str, info: dict[str, Any], access: Access) -> HubFile:
        """Its path names the commit, so its sidecars and other processes get the same version."""
        uri = _parsed(self._strip_protocol(url))
        sha = self._commits[uri.type, uri.id, uri.revision or "main"].sha
        path = f"hf://{'' if uri.type == 'model' else f'{uri.type}s/'}{uri.id}@{sha}"
        address = client().hf_hub_url(
            uri.id,
            uri.path_in_repo,
            repo_type=uri.type,
            revision=sha,
            endpoint=hub_api(access).endpoint,
        )
        return HubFile(f"{path}/{uri.path_in_repo}", info["size"], info["blob_id"], access, address)

    def _listing(self, path: str, folder: str, *, deep: bool = False) -> _Listing:
        uri = _parsed(path)
        with self._lock:
            key = uri.type, uri.id, uri.revision or "main"
            if key not in self._commits:
                sha = commit_of(*key, self._access)
                self._commits[key] = self._commits.setdefault((*key[:2], sha), _Commit(sha))
            commit = self._commits[key]
            is_in_tree = any(not top or f"{folder}/".startswith(f"{top}/") for top in commit.trees)
            if not is_in_tree and (deep or folder not in commit.folders):
                commit.folders |= self._fetch(uri, commit.sha, folder, deep)
                if deep:
                    commit.trees.add(folder)
            return commit.folders.get(folder, {})

    def _fetch(self, uri: Any, sha: str, folder: str, deep: bool) -> dict[str, _Listing]:
        entries = hub_api(self._access).list_repo_tree(
            uri.id, folder, recursive=deep, repo_type=uri.type, revision=sha
        )
        folders: dict[str, _Listing] = {folder: {}}
        try:
            entries = call_client(uri.to_uri(), lambda: list(entries))
        except FileNotFoundError:
            return folders
        for entry in entries:
            parent, name = posixpath.split(entry.path)
            folders.setdefault(parent, {})[name] = (
                {"type": "file", "size": entry.size, "blob_id": entry.blob_id}
                if hasattr(entry, "size")
                else {"type": "directory", "size": 0}
            )
        return folders


def _parsed(path: str) -> Any:
    try:
        return client().parse_hf_uri(f"hf://{path}")
    except ValueError as error:
        raise DataError(
            f"hf://{path} is in no repository: {error} Write hf://datasets/owner/name/path."
        ) from error


_pinned: dict[tuple[int, str, Any], PinnedHub] = {}


def pinned_hub(access: Access) -> PinnedHub:
    api = hub_api(access)
    return _pinned.setdefault((os.getpid(), api.endpoint, api.token), PinnedHub(access))


def forget_commits() -> None:
    """After a write, so that it can be read back. Files that are open keep their commits."""
    _pinned.clear()
