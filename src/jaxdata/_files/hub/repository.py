"""The files of a data set on the hub: from the client's cache, or by ranges."""

import contextlib
import os

from jaxdata._files.access import Access
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.hub.client import client, dataset_commit, hub_api, note_commit
from jaxdata._files.hub.files import HubFile
from jaxdata._files.remote.clients import call_client
from jaxdata.errors import DataError


class Repository:
    """Reads one commit, so that a push cannot mix two versions."""

    is_remote = True

    def __init__(self, name: str, revision: str, access: Access, download: bool) -> None:
        self.name = name
        self._access = access
        self._download = download
        self._sizes: dict[str, int] = {}
        self._place = {"repo_type": "dataset", "revision": dataset_commit(name, revision, access)}
        if download:
            self._place["revision"] = note_commit("dataset", name, revision, access)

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
            endpoint = hub_api(self._access).endpoint
            url = client().hf_hub_url(self.name, path, endpoint=endpoint, **self._place)
            return HubFile(url, self._sizes[path], self._place["revision"], self._access, url)
        raise DataError(f"{self.name} lists {path}, and does not have it. Try another revision.")

    def _cached(self, path: str) -> File | None:
        found = client().try_to_load_from_cache(self.name, path, **self._place)
        return find_file(found) if isinstance(found, str) else None
