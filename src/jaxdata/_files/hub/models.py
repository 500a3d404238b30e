"""Downloads a model's files into the client's cache."""

import os
from collections.abc import Sequence

from jaxdata._files.access import Access
from jaxdata._files.hub.client import client
from jaxdata._files.paths import natural_order
from jaxdata.errors import DataError


def model_files(hub_id: str, folder: str) -> list[str]:
    """The names at the top of a repository, from the list that a download into `folder` cached."""
    hub = client()
    try:
        tree = hub.get_cached_repo_tree(hub_id.partition("@")[0], revision=os.path.basename(folder))
    except hub.errors.CachedRepoTreeNotFoundError:  # Offline, with what another program cached.
        return natural_order(os.listdir(folder))
    return natural_order(each.path for each in tree if "/" not in each.path)


def download_model(hub_id: str, patterns: Sequence[str], access: Access) -> str:
    """Fetches the files at the top of the repository that match, and returns their folder."""
    hub = client()

    class Bar(hub.utils.tqdm):  # type: ignore[name-defined]
        """Shows only on a terminal, and only for a download that takes a while."""

        def __init__(self, *arguments: object, **options: object) -> None:
            quiet = {"disable": options.get("disable") or None, "delay": 1, "leave": False}
            super().__init__(*arguments, **options | quiet)

    name, _, revision = hub_id.partition("@")
    try:
        return hub.snapshot_download(
            name,
            revision=revision or None,
            allow_patterns=list(patterns),
            ignore_patterns="*/*",
            token=access.storage_options.get("token"),
            tqdm_class=Bar,
        )
    except Exception as error:  # The client's exceptions share no other base class.
        raise DataError(
            f"{hub_id} does not exist here, and cannot be downloaded from the hub: "
            f"{' '.join(str(error).split())[:200]} Check the path, or the name and the network, "
            "and for a gated model run `hf auth login`."
        ) from error
