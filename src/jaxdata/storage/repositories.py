"""The files of a data set on the hub: from its cache, or by ranges."""

import dataclasses
import functools
import os
import urllib.parse
from collections.abc import Callable
from typing import Any, TypeVar

from jaxdata.errors import DataError
from jaxdata.storage import remote
from jaxdata.storage.access import Access
from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.files import File, find_file
from jaxdata.storage.hub import HubUnreachable, client, promptly
from jaxdata.storage.retries import retrying

T = TypeVar("T")


def _cache_of(name: str) -> str:
    return os.path.join(client().constants.HF_HUB_CACHE, f"datasets/{name}".replace("/", "--"))


def cached_snapshot(name: str, revision: str) -> str | None:
    """The folder with those files of a revision that were downloaded."""
    if reference := find_file(f"{_cache_of(name)}/refs/{revision}"):
        revision = reference.read().decode(errors="replace").strip()
    folder = f"{_cache_of(name)}/snapshots/{revision}"
    return folder if os.path.isdir(folder) else None


def _ask(name: str, question: Callable[[], T]) -> T | None:
    try:
        return retrying(name, question)
    except FileNotFoundError:
        return None
    except PermissionError as error:
        raise DataError(
            f"The hub refuses {name} ({error}). Check the name. For a gated or private data set, "
            "accept its terms and run `hf auth login`."
        ) from error


class Repository:
    """At one commit, so that a push cannot mix two versions."""

    is_remote = True

    def __init__(self, name: str, revision: str, access: Access, download: bool) -> None:
        if client().constants.HF_HUB_OFFLINE:
            raise HubUnreachable(f"{name} is not cached. Unset HF_HUB_OFFLINE, or give a folder.")
        self.name = name
        self._revision = revision
        self._endpoint = client().constants.ENDPOINT
        self._access = access
        self._download = download
        self._sizes: dict[str, int] = {}
        describe = functools.partial(self._api().dataset_info, name, revision=revision)
        if (about := promptly(name, lambda: _ask(name, describe))) is None:
            raise DataError(
                f"The hub has no data set {name} with the revision {revision!r}, and no such "
                "folder is here. Check the name; if it is private, run `hf auth login`."
            )
        self._commit = about.sha

    def _api(self) -> Any:
        return client().HfApi(self._endpoint, token=self._access.storage_options.get("token"))

    def _call(self, method: str, path: str) -> Any:
        call = getattr(self._api(), method)
        return call(self.name, path, repo_type="dataset", revision=self._commit)

    def names(self, folder: str) -> list[str]:
        entries = _ask(self.name, lambda: list(self._call("list_repo_tree", folder))) or []
        self._sizes.update({each.path: each.size for each in entries if hasattr(each, "size")})
        return [os.path.basename(each.path) for each in entries]

    def _cached(self, path: str) -> object:
        return client().try_to_load_from_cache(
            self.name, path, revision=self._commit, repo_type="dataset"
        )

    def download_size(self, path: str) -> int:
        needed = self._download and not isinstance(self._cached(path), str)
        return self._sizes.get(path, 0) if needed else 0

    def file(self, path: str) -> File:
        cached = self._cached(path)
        if self._download and not isinstance(cached, str):
            cached = _ask(
                f"{self.name}/{path}", functools.partial(self._call, "hf_hub_download", path)
            )
            self._note_revision()
        if isinstance(cached, str) and (file := find_file(cached)):
            return file
        if path not in self._sizes or self._download:
            raise DataError(
                f"{self.name} lists {path}, and does not have it. Try another revision."
            )
        folder = f"{self._endpoint}/datasets/{self.name}/resolve/{self._commit}"
        url = f"{folder}/{urllib.parse.quote(path)}"
        return _HubFile(url, self._sizes[path], self._commit, self._access)

    def _note_revision(self) -> None:
        """A download by commit leaves no trace of the branch, by which it is found offline."""
        if self._revision != self._commit:
            with atomic_write(f"{_cache_of(self.name)}/refs/{self._revision}") as stream:
                stream.write(self._commit.encode())


_redirects: dict[str, str] = {}
"""The hub limits its requests by the minute, and the servers that it redirects to do not."""


@dataclasses.dataclass(frozen=True)
class _HubFile(remote.RemoteFile):
    def request(self, start: int, stop: int) -> bytes:
        if signed := _redirects.get(self.path):
            try:
                return self._get(signed, {}, start, stop)
            except Exception:  # Such an address expires.
                _redirects.pop(self.path, None)
        token = self.access.storage_options.get("token")
        return self._get(self.path, client().utils.build_hf_headers(token=token), start, stop)

    def _get(self, url: str, headers: dict[str, str], start: int, stop: int) -> bytes:
        headers = headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        session = client().get_session()
        with session.stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=60
        ) as reply:
            reply.raise_for_status()
            whole = (reply.status_code, start, stop) == (200, 0, self.size)
            if not whole and not reply.headers.get("Content-Range", "").startswith(
                f"bytes {start}-"
            ):
                raise OSError("the server did not send the range that was asked for")
            if reply.history and "Authorization" not in reply.request.headers:
                _redirects[self.path] = str(reply.url)
            return reply.read()
