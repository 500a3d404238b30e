"""The files of a data set on the hub: from the client's cache, or by ranges."""

import contextlib
import dataclasses
import os
from typing import Any

from jaxdata._files.access import Access
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.hub.client import client, dataset_commit, hub_api
from jaxdata._files.remote.clients import call_client
from jaxdata._files.remote.ranged import RemoteFile
from jaxdata._files.remote.retries import TransientError
from jaxdata.errors import DataError

_redirects: dict[str, str] = {}
"""The hub limits the rate of requests, and the servers that it redirects to do not."""


def cached_snapshot(name: str, revision: str) -> str | None:
    """The folder with those files of a revision that were downloaded."""
    try:
        return client().snapshot_download(
            name, repo_type="dataset", revision=revision, local_files_only=True
        )
    except client().errors.LocalEntryNotFoundError as error:
        return getattr(error, "snapshot_path", None)  # It has one if only some files are cached.


class Repository:
    """Reads one commit, so that a push cannot mix two versions."""

    is_remote = True

    def __init__(self, name: str, revision: str, access: Access, download: bool) -> None:
        self.name = name
        self._access = access
        self._download = download
        self._sizes: dict[str, int] = {}
        self._place = {"repo_type": "dataset", "revision": dataset_commit(name, revision, access)}
        if (
            download
        ):  # Notes the branch's commit in the cache, by which the files are found offline.
            resolve = hub_api(access).resolve_revision
            noted = call_client(name, lambda: resolve(name, repo_type="dataset", revision=revision))
            self._place["revision"] = noted.resolved

    def names(self, folder: str) -> list[str]:
        entries = hub_api(self._access).list_repo_tree(self.name, folder, **self._place)
        try:
            entries = call_client(f"{self.name}/{folder}", lambda: list(entries))
        except FileNotFoundError:
            return []
        self._sizes.update({each.path: each.size for each in entries if hasattr(each, "size")})
        return [os.path.basename(each.path) for each in entries]

    def download_size(self, path: str) -> int:
        return self._sizes.get(path, 0) if self._download and not self._cached(path) else 0

    def file(self, path: str) -> File:
        if cached := self._cached(path):
            return cached
        if self._download:
            fetch = hub_api(self._access).hf_hub_download
            with contextlib.suppress(FileNotFoundError):
                call_client(f"{self.name}/{path}", lambda: fetch(self.name, path, **self._place))
            if cached := self._cached(path):
                return cached
        elif path in self._sizes:
            url = client().hf_hub_url(self.name, path, **self._place)
            return _HubFile(url, self._sizes[path], self._place["revision"], self._access)
        raise DataError(f"{self.name} lists {path}, and does not have it. Try another revision.")

    def _cached(self, path: str) -> File | None:
        found = client().try_to_load_from_cache(self.name, path, **self._place)
        return find_file(found) if isinstance(found, str) else None


@dataclasses.dataclass(frozen=True)
class _HubFile(RemoteFile):
    def request(self, start: int, stop: int) -> bytes:
        hub = client()
        if signed := _redirects.get(self.path):
            with contextlib.suppress(hub.errors.HfHubHTTPError):  # A signed address expires.
                return self._get(signed, {}, start, stop).content
            _redirects.pop(self.path, None)
        headers = hub.utils.build_hf_headers(token=self.access.storage_options.get("token"))
        reply = self._get(self.path, headers, start, stop)
        if reply.history and "Authorization" not in reply.request.headers:
            _redirects[self.path] = str(reply.url)
        return reply.content

    def _get(self, url: str, headers: dict[str, str], start: int, stop: int) -> Any:
        headers = headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        reply = client().utils.http_backoff("GET", url, headers=headers, timeout=60)
        client().utils.hf_raise_for_status(reply)
        whole = (reply.status_code, start, stop) == (200, 0, self.size)
        if not whole and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise TransientError("the server did not send the range that was asked for")
        return reply
