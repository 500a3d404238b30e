"""A model on the hub with a revision for each step, which is how EleutherAI published Pythia."""

import fnmatch
from collections.abc import Collection

from jaxdata._files.access import Access
from jaxdata._files.hub.client import HubUnreachable, commit_of, hub_api, retried_by_us
from jaxdata._files.paths import is_folder, is_glob
from jaxdata._files.remote.clients import AccessDenied, call_client
from jaxdata._util.path_numbers import number_after
from jaxdata.errors import DataError
from jaxdata.pythia._runs.choosing import Key
from jaxdata.pythia._runs.saved import CheckpointRun


class HubRun(CheckpointRun):
    """A run named `owner/name`, or `owner/name@glob` for only some of its revisions."""

    def __init__(self, hub_id: str, key: str | None, access: Access, download: bool) -> None:
        super().__init__(hub_id, {}, key, access)
        self._model, _, self._glob = hub_id.partition("@")
        self.title, self.is_remote = self._model.partition("/")[2], True
        self._download = download
        self._is_listed = False

    def _keys_at(self, kind: str, steps: set[int] | None) -> Collection[Key]:
        # Chosen steps are first asked for by name, which also works offline and with mirrors.
        if not self._is_listed and (not steps or self._glob or not self._has_all(steps)):
            self.paths |= {step: self._path(name) for step, name in self._listed().items()}
            self._is_listed = True
        return super()._keys_at(kind, steps)

    def _path(self, revision: str) -> str:
        """A hub id is downloaded whole, and an `hf://` folder is read by ranges."""
        name = revision if self._download else revision.replace("/", "%2F")
        return f"{'' if self._download else 'hf://'}{self._model}@{name}"

    def _has_all(self, steps: set[int]) -> bool:
        for step in sorted(steps - self.paths.keys()):
            try:
                if not is_folder(f"hf://{self._model}@step{step}", self._access):
                    return False
            except HubUnreachable:
                if not self._download:  # Otherwise it may be in the cache.
                    raise
            except AccessDenied:
                return False
            self.paths[step] = self._path(f"step{step}")
        return True

    def _listed(self) -> dict[int, str]:
        found: dict[int, str] = {}
        for name in self._revisions():
            number = number_after("step", name)
            if number is None or number % 1 or not fnmatch.fnmatchcase(name, self._glob or "*"):
                continue
            if found.setdefault(step := int(number), name) != name:
                raise DataError(
                    f"{self._model} has both {found[step]} and {name} at step {step}. "
                    f"Choose one series with a glob, such as {self._model}@{name[:4]}*."
                )
        if not found:
            chosen = f" that matches {self._glob!r}" if is_glob(self._glob) else ""
            raise DataError(
                f"{self.name} has no revision{chosen} with a step in its name, such as step1000. "
                "Give a model that was published with its checkpoints."
            )
        return found

    def _revisions(self) -> list[str]:
        def request() -> list[str]:
            with retried_by_us():
                refs = hub_api(self._access).list_repo_refs(self._model)
            return [each.name for each in (*refs.branches, *refs.tags)]

        try:
            commit_of("model", self._model, None, self._access)  # Offline, this fails at once.
        except (FileNotFoundError, AccessDenied) as error:
            raise DataError(
                f"{self._model} does not exist here, and the hub has no such model or refuses it. "
                "Check the path or the name, and for a gated model run `hf auth login`."
            ) from error
        try:
            return call_client(self._model, request)
        except (FileNotFoundError, AccessDenied) as error:
            raise DataError(
                f"The hub does not list the revisions of {self._model}. Give steps that it has, "
                "such as steps=[0, 1000] for the revisions step0 and step1000."
            ) from error
