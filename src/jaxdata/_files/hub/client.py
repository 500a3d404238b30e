"""`huggingface_hub`, and the first request for a data set."""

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
    return client().HfApi(client().constants.ENDPOINT, token=access.storage_options.get("token"))


def dataset_commit(name: str, revision: str | None, access: Access) -> str:
    """The commit that a branch or tag stands for now. With no network, this fails at once."""
    hub, api = client(), hub_api(access)

    def request() -> str:
        try:
            return api.dataset_info(name, revision=revision, timeout=10).sha
        except hub.errors.HfHubHTTPError as error:
            if is_transient(status_of(error)):  # The client does not retry this call.
                raise TransientError(str(error)) from error
            raise
        except (hub.errors.HTTPError, hub.errors.OfflineModeIsEnabled) as error:
            if not type(error).__name__.startswith(("Connect", "Proxy", "Offline")):
                raise TransientError(str(error)) from error  # It was reached, and then cut off.
            raise HubUnreachable(
                f"{name} does not exist here; check the path. If it is a hub id: it is not cached, "
                f"and {api.endpoint} cannot be reached ({type(error).__name__}). Check the "
                "network, any proxy and HF_HUB_OFFLINE, or give local files."
            ) from error

    try:
        return call_client(name, request)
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
