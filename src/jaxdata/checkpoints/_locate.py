"""From what users type to the one file that a checkpoint begins at."""

import os
import re

from jaxdata.checkpoints._formats import orbax
from jaxdata.errors import DataError
from jaxdata.storage.access import Access
from jaxdata.storage.files import File, find_file
from jaxdata.storage.hub import client, is_hub_id
from jaxdata.storage.paths import is_folder, list_folder, match_glob

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_USUAL_NAMES = (
    orbax.MARK,
    ".metadata",
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


class SeveralCheckpoints(DataError):
    def __init__(self, folder: str, names: list[str]) -> None:
        super().__init__(f"{folder} holds several checkpoints: {', '.join(names)}. Name one.")
        self.names = names


def locate(path: str, access: Access) -> File:
    path = _download(path) if is_hub_id(path) else path
    if file := find_file(path, access):
        return file
    if not is_folder(path, access):
        raise DataError(f"{path} does not exist. Give a checkpoint, or a hub id as owner/name.")
    path = path.rstrip("/")
    if file := _entry(path, access):
        return file
    weights = [each for each in list_folder(path, access) if each.endswith(WEIGHT_SUFFIXES)]
    pattern = re.sub(r"([*?[])", r"[\1]", path)
    inner = match_glob(f"{pattern}/*/{orbax.MARK}", access)  # The items of one of Orbax's steps.
    inner = inner or match_glob(f"{pattern}/*/*/{orbax.MARK}", access)
    if len(found := weights or inner) == 1 and (file := find_file(found[0], access)):
        return file
    if found:
        names = [each[len(path) + 1 :].removesuffix(f"/{orbax.MARK}") for each in found[:20]]
        raise SeveralCheckpoints(path, names)
    raise DataError(f"{path} holds no checkpoint, or an unfinished one. Check the folder.")


def _entry(folder: str, access: Access) -> File | None:
    for name in _USUAL_NAMES:
        if file := find_file(f"{folder}/{name}", access, optional=True):
            return file
    indexes = [each for each in list_folder(folder, access) if each.endswith(".index.json")]
    return find_file(indexes[0], access) if len(indexes) == 1 else None


def _download(hub_id: str) -> str:
    """The small files, and the weights in the best of the formats that are there."""
    hub = client()

    class Bar(hub.utils.tqdm):  # type: ignore[name-defined]
        """Shows only on a terminal, and only for a download that takes a while."""

        def __init__(self, *arguments: object, **options: object) -> None:
            quiet = {"disable": options.get("disable") or None, "delay": 1, "leave": False}
            super().__init__(*arguments, **options | quiet)

    name, _, revision = hub_id.partition("@")
    for weights in (["model*.safetensors"], ["pytorch_model*.bin"], ["*.safetensors"], ["*.pt*"]):
        try:
            folder = hub.snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=[*_SMALL_FILES, *weights],
                ignore_patterns="*/*",
                tqdm_class=Bar,
            )
        except Exception as error:
            raise DataError(
                f"{hub_id} is no path here, and cannot be downloaded from the hub: "
                f"{' '.join(str(error).split())[:200]} Check the name and the network, and for a "
                "gated model run `hf auth login`."
            ) from error
        if any(each.endswith(WEIGHT_SUFFIXES) for each in os.listdir(folder)):
            break
    return folder
