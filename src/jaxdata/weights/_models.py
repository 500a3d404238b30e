"""The members of a zoo: finding them, opening them, and holding them to one set of tensors."""

import dataclasses
import fnmatch
import glob
import itertools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata import checkpoints
from jaxdata._files.access import Access, is_url
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.paths import (
    as_path,
    is_folder,
    is_glob,
    list_folder,
    match_glob,
    natural_order,
    subfolders,
)
from jaxdata._files.remote.listing import match_folders
from jaxdata._tensors.formats import INDEX_SUFFIX, MARKERS
from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError
from jaxdata.weights._trees import Structure, as_array, flatten

_INDEXES = tuple(suffix + INDEX_SUFFIX for suffix in checkpoints.FILE_SUFFIXES)
_UNFINISHED = ".orbax-checkpoint-tmp"  # In the name of a save that is running, or was killed.


@dataclasses.dataclass(frozen=True)
class TensorFilter:
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    key: str | None = None

    def takes(self, name: str) -> bool:
        if any(fnmatch.fnmatchcase(name, each) for each in self.exclude):
            return False
        return self.include == ("*",) or any(fnmatch.fnmatchcase(name, g) for g in self.include)


def find_members(zoo: Any, access: Access) -> list[Any]:
    """Paths in natural order, or the paths or trees of a list as they are given."""
    if isinstance(zoo, str | os.PathLike):
        return _paths(as_path(zoo), access)
    if not isinstance(zoo, list | tuple) or not zoo:
        raise DataError(
            "Give a folder, a glob, or a list of checkpoints' paths or parameter trees."
        )
    return [
        _absolute(as_path(each)) if isinstance(each, str | os.PathLike) else each for each in zoo
    ]


def _absolute(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else path


def _is_one_model(path: str, access: Access) -> bool:
    """A folder of Orbax or of `torch.distributed.checkpoint`."""
    return any(find_file(f"{path.rstrip('/')}/{mark}", access, optional=True) for mark in MARKERS)


def _holds_a_model(url: str, access: Access) -> bool:
    """A folder at a URL with a file of weights, or an Orbax step with its items."""
    if any(each.endswith(checkpoints.FILE_SUFFIXES) for each in list_folder(f"{url}/", access)):
        return True
    return any(_is_one_model(f"{url}/{name}", access) for name in subfolders(url, access))


def _paths(path: str, access: Access) -> list[str]:
    if not is_folder(path, access) and (not is_glob(path) or find_file(path, access)):
        return [_absolute(path)]
    if is_folder(path, access) and _is_one_model(path, access):
        return [_absolute(path)]
    if is_url(path) and is_folder(path, access):
        folders = {f"{path.rstrip('/')}/{name}" for name in subfolders(path, access)}
        listed = list_folder(path, access)
    elif is_url(path):
        listed = match_glob(path, access)
        folders = set(match_folders(path.rstrip("/"), access))
    else:
        listed = glob.glob(
            os.path.join(glob.escape(path), "*") if is_folder(path) else path, recursive=True
        )
        folders = set(filter(os.path.isdir, listed))
    listed = [
        each for each in {*listed, *folders} if _UNFINISHED not in each or _UNFINISHED in path
    ]
    # A folder whose own files are listed is not a member as well.
    parents = {os.path.dirname(each) for each in listed}
    # Nor is a shard: its index stands for the whole model.
    indexes = [each for each in listed if each.endswith(_INDEXES)]
    shards = {
        shard
        for index in indexes
        for shard in checkpoints.read(index, key="", storage_options=access.storage_options).shards
    }

    def is_member(each: str) -> bool:
        if each not in folders:
            is_weights = each.endswith(checkpoints.FILE_SUFFIXES + _INDEXES)
            # A shard's own path is absolute, and on the hub it names the commit.
            file = find_file(each, access) if is_weights and shards else None
            return is_weights and not (file and file.path in shards)
        if _is_one_model(each, access):
            return True
        if each.rstrip("/") in parents:
            return False
        return _holds_a_model(each, access) if is_url(each) else checkpoints.is_checkpoint(each)

    listed = natural_order(listed)
    chosen = map_waiting(is_member, listed, remote=is_url(path))
    found = [_absolute(each) for each in itertools.compress(listed, chosen)]
    if not found:
        raise DataError(f"{path} holds no checkpoints. Check the folder or the glob.")
    return found


def name_of(member: Any, number: int) -> str:
    return member if isinstance(member, str) else f"Tree {number}"


class Model(NamedTuple):
    tensors: dict[str, Lazy]
    """Those that the selection takes."""
    all_names: tuple[str, ...]
    structure: Structure
    origin: File | None


def open_member(member: Any, selection: TensorFilter, where: str, access: Access) -> Model:
    if isinstance(member, str | os.PathLike):
        member = checkpoints.read(member, key=selection.key, storage_options=access.storage_options)
    if isinstance(member, checkpoints.Checkpoint):
        tensors = {name: each for name, each in member.tensors.items() if selection.takes(name)}
        return Model(tensors, tuple(member), None, member.file)
    leaves, structure = flatten(member)
    tensors = {
        name: InMemory(np.asarray(as_array(leaf, name, where)))
        for name, leaf in leaves.items()
        if selection.takes(name)
    }
    return Model(tensors, tuple(leaves), structure, None)


def check_alike(
    where: str,
    found: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    outer: tuple[int, ...] = (),
) -> None:
    for name in (*shapes, *found):
        if name not in found or name not in shapes:
            cause = "is missing" if name in shapes else "is not in the tokenizer"
        elif tuple(found[name].shape) not in ((*outer, *shapes[name]), shapes[name]):
            cause = f"has the shape {tuple(found[name].shape)}, not {(*outer, *shapes[name])}"
        else:
            continue
        raise DataError(
            f"{where}: {name!r} {cause}. All models must have the same tensors; include and "
            "exclude choose among them."
        )
