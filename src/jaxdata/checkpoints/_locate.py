"""Finds the file at which a checkpoint starts, from a path, a folder or a hub id."""

import contextlib
import fnmatch
import glob
import os
from typing import Any

from jaxdata._files.access import Access
from jaxdata._files.claims import refuse_unfinished
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.hub.models import HubModel
from jaxdata._files.paths import is_folder, list_folder, match_glob
from jaxdata._tensors import file_names
from jaxdata._tensors.formats import FORMATS, MARKERS, format_of_parts
from jaxdata._tensors.orbax.reader import MARKER, STEP_MARKER, UNFINISHED, finished_items
from jaxdata._tensors.shard_index import listed_shards
from jaxdata._tensors.torch import deepspeed
from jaxdata._util.parsing import parsing
from jaxdata.errors import DataError, warn

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_UNFINISHED_FILES = f"*{UNFINISHED}*/*", f"*{UNFINISHED}*/*/*"


class SeveralCheckpoints(DataError):
    def __init__(self, folder: str, names: list[str], fix: str = "Name one.") -> None:
        super().__init__(f"{folder} holds several checkpoints: {', '.join(names[:20])}. {fix}")
        self.names = names


class UnusableCheckpoint(DataError):
    """The path certainly holds a checkpoint, but it cannot be read as it is."""


def locate(path: str, access: Access) -> File:
    if is_hub_id(path):
        return _download(path, access)
    file = find_file(path, access)
    if file is None and not is_folder(path, access):
        raise DataError(f"{path} does not exist. Give a checkpoint, or a hub id as owner/name.")
    if UNFINISHED in path:
        raise UnusableCheckpoint(
            f"{path} is unfinished: Orbax is still saving it, or was stopped. Give a finished step."
        )
    return file or _in_folder(path.rstrip("/"), access)


def _in_folder(folder: str, access: Access) -> File:
    # These are asked for by name, since a web server need not list its folders.
    for name in MARKERS:
        if file := find_file(f"{folder}/{name}", access, optional=True):
            return file
    if configured := _configured_name(folder, access):
        return _file(folder, configured, access)
    for name in file_names.TRANSFORMERS_NAMES:
        if file := find_file(f"{folder}/{name}", access, optional=True):
            return file
    names = [os.path.basename(each) for each in list_folder(folder, access)]
    found = file_names.weights_among(names)
    _refuse_zero_shards(folder, names, found, access)
    found = found or _orbax_below(folder, access) or file_names.others_among(names)
    if not found:
        refuse_unfinished(folder, access)
    if not found and any(_has_below(folder, each, access) for each in _UNFINISHED_FILES):
        raise UnusableCheckpoint(
            f"{folder} holds only an unfinished Orbax checkpoint. Wait for it, or save it again."
        )
    return _file(folder, _only(folder, found, names), access)


def _configured_name(folder: str, access: Access) -> str | None:
    """`config.json` may name the weights, and transformers then looks for no others."""
    config: dict[str, Any] = {}
    if file := find_file(f"{folder}/config.json", access, optional=True):
        with (
            contextlib.suppress(DataError),
            parsing(file.path, "JSON"),
        ):  # It need not be a model's.
            config = read_json(file, dict[str, Any])
    name = config.get("transformers_weights")
    if name is not None and (not isinstance(name, str) or {"", ".."} & set(name.split("/"))):
        raise UnusableCheckpoint(
            f"{folder}/config.json has transformers_weights {name!r:.80}, which is no file in that "
            "folder. Correct it, or name the file to read."
        )
    return name


def _refuse_zero_shards(folder: str, names: list[str], found: list[str], access: Access) -> None:
    has_weights = not all(map(file_names.is_of_a_run, found))
    if any(map(deepspeed.ZERO_FILE.fullmatch, names)) or (
        "latest" in names and not has_weights and _has_below(folder, "*/*_model_states.pt", access)
    ):
        raise UnusableCheckpoint(
            f"{folder} holds {deepspeed.ZERO_SHARDS}, which jaxdata does not support. "
            f"{deepspeed.ZERO_FIX} After stage 1 or 2 you may instead name the file "
            "mp_rank_00_model_states.pt, which has the weights in the dtype of training."
        )


def _has_below(folder: str, pattern: str, access: Access) -> bool:
    return bool(match_glob(f"{glob.escape(folder)}/{pattern}", access))


def _orbax_below(folder: str, access: Access) -> list[str]:
    """Finds Orbax checkpoints in subfolders. The items of one step count as one."""
    found = finished_items(folder, 1, access) or finished_items(folder, 2, access)
    steps = {os.path.dirname(os.path.dirname(name)) for name in found}
    if len(found) > 1 and len(steps) == 1:
        marker = os.path.join(steps.pop(), STEP_MARKER)
        if find_file(f"{folder}/{marker}", access):
            return [marker]
    return found


def _only(folder: str, found: list[str], names: list[str], fix: str = "Name one.") -> str:
    """The one name in `found`. None, several or a lone shard is an error."""
    if not found:
        raise DataError(
            f"{folder} holds no checkpoint in a format that jaxdata reads "
            f"({', '.join(each.name for each in FORMATS)}), or an unfinished one. Its files are: "
            f"{', '.join(names[:10]) or 'none'}. A local folder hides a hub id of the same name."
        )
    if len(found) > 1:
        raise SeveralCheckpoints(folder, [name.removesuffix(f"/{MARKER}") for name in found], fix)
    if file_names.is_shard(found[0]):
        raise DataError(
            f"{folder} holds only the shard {found[0]}. Copy the others, and their index."
        )
    return found[0]


def _file(folder: str, name: str, access: Access) -> File:
    if (file := find_file(f"{folder}/{name}", access)) is None:
        raise UnusableCheckpoint(
            f"{folder}/{name} should hold the weights, and is missing. Copy it again."
        )
    return file


def _download(hub_id: str, access: Access) -> File:
    """Fetches the small files, and then only the weights that will be read."""
    model = HubModel(hub_id, access)
    model.download(_SMALL_FILES)
    folder, names = model.folder, model.names
    name = _configured_name(folder, access) or _choose(hub_id, names)
    cached = model.cached_names()
    if model.is_offline and name not in cached and file_names.weights_among(cached):
        preferred, name = name, _choose(hub_id, cached)
        warn(
            f"The hub is out of reach and has {preferred} for {hub_id}. The cached {name} is read."
        )
    if file_names.is_index(name):
        wanted = list(listed_shards(_file(folder, name, access)))
    elif format_of_parts(name):
        wanted = [each for each in names if format_of_parts(each) or each.endswith(".distcp")]
    else:
        wanted = [name]
    model.download(list(map(glob.escape, wanted)))
    if missing := sorted((set(wanted) & set(names)) - set(model.cached_names())):
        raise UnusableCheckpoint(
            f"{missing[0]} of {hub_id} is not cached, and the hub cannot be reached. Check the "
            "network, any proxy and HF_HUB_OFFLINE."
        )
    return _file(folder, name, access)


def _choose(hub_id: str, names: list[str]) -> str:
    found = file_names.weights_among(names) or file_names.others_among(names)
    for pattern in (pattern for each in FORMATS for pattern in each.hub_globs):
        found = fnmatch.filter(found, pattern) or found
    return _only(hub_id, found, names, "Download one, and give its path.")
