"""`huggingface_hub`, what its failures mean, and the first request for a repository."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxdata._files.access import Access
from jaxdata._files.remote.clients import AccessDenied, call_client, status_of
from jaxdata._files.remote.retries import TransientError, is_transient
from jaxdata.errors import DataError, require


class HubUnreachable(DataError):
    """There is no network, or the client is set to stay offline."""


def client() -> Any:
    """`huggingface_hub`. It is lazy, and has these modules only once they are imported."""
    for module in "constants", "errors", "utils":
        require(f"huggingface_hub.{module}", "hf", "Reading from the hub")
    return require("huggingface_hub", "hf", "Reading from the hub")


def hub_api(access: Access) -> Any:
    options = access.storage_options
    endpoint = options.get("endpoint") or client().constants.ENDPOINT
    return client().HfApi(endpoint, token=options.get("token"))


@contextlib.contextmanager
def retried_by_us() -> Iterator[None]:
    """Marks temporary failures for `retrying`, around calls that the client does not retry."""
    errors = client().errors
    try:
        yield
    except errors.HfHubHTTPError as error:
        if is_transient(status_of(error)):
            raise TransientError(str(error), error.response.headers) from error
        raise
    except errors.HTTPError as error:
        raise TransientError(str(error)) from error


def commit_of(kind: str, name: str, revision: str | None, access: Access) -> str:
    """The commit that a branch or tag stands for now. With no network, this fails at once."""
    hub, api = client(), hub_api(access)

    def request() -> str:
        with retried_by_us():
            try:
                return api.repo_info(name, repo_type=kind, revision=revision, timeout=10).sha
            except (hub.errors.HTTPError, hub.errors.OfflineModeIsEnabled) as error:
                if not type(error).__name__.startswith(("Connect", "Proxy", "Offline")):
                    raise  # The hub answered, so we are not offline.
                raise HubUnreachable(
                    f"{name} does not exist here; check the path. If it is a hub id: it is not "
                    f"cached, and {api.endpoint} cannot be reached ({type(error).__name__}). Check "
                    "the network, any proxy and HF_HUB_OFFLINE, or give local files."
                ) from error

    return call_client(name, request)


def note_commit(kind: str, name: str, revision: str | None, access: Access) -> str:
    """Writes a branch's commit to the client's cache, by which its files are found offline."""

    def request() -> str:
        with retried_by_us():
            return (
                hub_api(access).resolve_revision(name, repo_type=kind, revision=revision).resolved
            )

    return call_client(name, request)


def cached_snapshot(kind: str, name: str, revision: str | None) -> str | None:
    """The folder with those files of a revision that were downloaded."""
    try:
        return client().snapshot_download(
            name, repo_type=kind, revision=revision, local_files_only=True
        )
    except client().errors.LocalEntryNotFoundError as error:
        return getattr(error, "snapshot_path", None)  # It has one if only some files are cached.


def dataset_commit(name: str, revision: str | None, access: Access) -> str:
    try:
        return commit_of("dataset", name, revision, access)
    except FileNotFoundError as error:
        raise DataError(
            f"The hub has no data set {name} with the revision {revision or 'main'!r}, and that "
            "path does not exist here. Check both; if it is private, run `hf auth login`."
        ) from error
    except AccessDenied as error:
        raise DataError(
            f"The hub refuses {name}, and that path does not exist here. Check the name. For a "
            "gated or private data set, accept its terms and run `hf auth login`."
        ) from error
