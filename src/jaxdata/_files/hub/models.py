"""Downloads a model's files into the client's cache."""

import contextlib
import fnmatch
import functools
import os
from collections.abc import Iterator, Sequence

from jaxdata._files.access import Access
from jaxdata._files.hub.client import (
    HubUnreachable,
    cached_snapshot,
    client,
    commit_of,
    hub_api,
    note_commit,
)
from jaxdata._files.paths import natural_order
from jaxdata._files.remote.clients import call_client
from jaxdata._files.remote.waiting import interruptibly
from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError

_DOWNLOADS = 8


class HubModel:
    """The files at the top of a repository, at one commit.

    The client's `snapshot_download` is not used: it takes a 429 for being offline, refuses a cache
    that lacks any small file, and waits for its threads after Ctrl-C.
    """

    def __init__(self, hub_id: str, access: Access) -> None:
        self._id, self._access = hub_id, access
        self._name, _, revision = hub_id.partition("@")
        self.is_offline = False
        with self._explaining_errors():
            cached = cached_snapshot("model", self._name, revision or None)
            try:
                self._commit = commit_of("model", self._name, revision or None, access)
            except (DataError, FileNotFoundError) as error:
                if cached is None or not _leaves_the_cache_valid(error):
                    raise
                self._commit, self.is_offline = os.path.basename(cached), True
            if self._commit != os.path.basename(cached or ""):
                self._commit = note_commit("model", self._name, revision or None, access)
            cache = os.path.realpath(os.path.expanduser(client().constants.HF_HUB_CACHE))
            repository = client().file_download.repo_folder_name(
                repo_id=self._name, repo_type="model"
            )
            self.folder = os.path.join(cache, repository, "snapshots", self._commit)
            self.names = natural_order(name for name in self._listed() if "/" not in name)

    def cached_names(self) -> list[str]:
        return [name for name in self.names if os.path.exists(os.path.join(self.folder, name))]

    def download(self, patterns: Sequence[str]) -> None:
        """Fetches the files that match. Offline, those that are not cached stay absent."""
        wanted = {name for pattern in patterns for name in fnmatch.filter(self.names, pattern)}
        missing = [] if self.is_offline else sorted(wanted - set(self.cached_names()))
        with self._explaining_errors():
            list(map_ahead(self._fetch, missing, ahead=len(missing), threads=_DOWNLOADS))

    def _listed(self) -> list[str]:
        with contextlib.suppress(client().errors.CachedRepoTreeNotFoundError):
            tree = client().get_cached_repo_tree(self._name, revision=self._commit)
            return [each.path for each in tree]
        if self.is_offline:
            return os.listdir(self.folder)
        entries = hub_api(self._access).list_repo_tree(self._name, revision=self._commit)
        return call_client(self._id, lambda: [e.path for e in entries if hasattr(e, "size")])

    def _fetch(self, name: str) -> None:
        class Bar(client().utils.tqdm):  # type: ignore[misc]
            """Shows only on a terminal, and only for a download that takes a while."""

            def __init__(self, *arguments: object, **options: object) -> None:
                quiet = {"disable": options.get("disable") or None, "delay": 1, "leave": False}
                super().__init__(*arguments, **options | quiet)

        fetch = functools.partial(hub_api(self._access).hf_hub_download, self._name, name)
        interruptibly(lambda: fetch(revision=self._commit, tqdm_class=Bar))

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except HubUnreachable:
            raise
        except Exception as error:  # The client's exceptions share no other base class.
            is_ours = isinstance(error, DataError | FileNotFoundError)
            cause = (error.__cause__ if is_ours else None) or error
            raise DataError(
                f"{self._id} does not exist here, and cannot be downloaded from the hub: "
                f"{' '.join(str(cause).split())[:200]} Check the path, or the name and the "
                "network, and for a gated model run `hf auth login`."
            ) from error


def _leaves_the_cache_valid(error: Exception) -> bool:
    """As in the client, a cached model loads after any failure but a revision that is gone."""
    return not isinstance(error.__cause__, client().errors.RevisionNotFoundError)


def download_model(hub_id: str, patterns: Sequence[str], access: Access) -> str:
    """Fetches the files at the top of the repository that match, and returns their folder."""
    model = HubModel(hub_id, access)
    model.download(patterns)
    return model.folder
