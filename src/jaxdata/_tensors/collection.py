"""Many checkpoints: finding them as training code leaves them, and the numbers in their paths."""

import glob
import os
import re
from typing import NamedTuple

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_url
from jaxdata._files.find import find_file
from jaxdata._files.paths import (
    Paths,
    as_path,
    as_paths,
    is_folder,
    is_glob,
    list_folder,
    match_glob,
    natural_order,
    subfolders,
)
from jaxdata._files.remote.listing import match_folders
from jaxdata._tensors import file_names
from jaxdata._tensors.formats import (
    FILE_SUFFIXES,
    FORMATS,
    INDEX_SUFFIX,
    MARKERS,
    SHARED_SUFFIXES,
    format_of_parts,
)
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.orbax.reader import STEP_MARKER, UNFINISHED
from jaxdata._tensors.shard_index import listed_shards
from jaxdata._tensors.torch.reader import load_torch
from jaxdata._util.path_numbers import has_step_word
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn

_INDEXES = tuple(suffix + INDEX_SUFFIX for suffix in FILE_SUFFIXES)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_NAMES_OF_A_MODEL = (*file_names.TRANSFORMERS_NAMES, *_ADAPTERS, *file_names.FLAX_NAMES)
_TRAINING_STATE = re.compile(
    r"(optim|optimizer|(lr_)?scheduler|sampler|dl_state_dict|rng_state)(_state)?([-_]\d+)?\.(bin|pth?)"
    r"|rng\.(bin|pth?)"
)
_RANDOM_STATE_OR_SEED = re.compile(r"rng[-_]\d+\.(bin|pth?)")
_FSDP_OPTIMIZER = re.compile(r"optimizer_\d+")


def find_checkpoints(
    where: Paths,
    access: Access = DEFAULT_ACCESS,
    *,
    runs_together: bool = True,
    required: bool = True,
) -> list[str]:
    """The paths of checkpoints, each of which `checkpoints.read` opens.

    Args:
        where: A checkpoint; a list, which is kept as it is; or a folder or a glob, local or in a
            bucket, whose checkpoints come in natural order. Optimizer states and the like, shards
            and unfinished saves are passed over.
        access: For URLs.
        runs_together: Without it, `lr0.01` and `lr0.001` tie, so their checkpoints alternate.
        required: Whether it is an error to find none.
    """
    if not isinstance(where, str | os.PathLike):
        return [_absolute(path) for path in as_paths(where)]
    path = as_path(where)
    if is_folder(path, access):
        if _is_whole(path, access):
            return [_absolute(path)]
        files = list_folder(f"{path.rstrip('/')}/", access)
        folders = [f"{path.rstrip('/')}/{name}" for name in subfolders(path, access)]
    elif is_glob(path) and not find_file(path, access):
        files, folders = _matches(path, access)
    else:
        return [_absolute(path)]
    if not (found := natural_order(_choose(path, files, folders, access))) and required:
        raise DataError(f"{path} holds no checkpoints. Check the folder or the glob.")
    return [_absolute(each) for each in (_untangled(found) if runs_together else found)]


def checkpoints_in(folder: str, access: Access = DEFAULT_ACCESS) -> list[str]:
    """Every checkpoint of the run in a folder, or the one model that it is. There may be none."""
    scanned = _scan(folder := folder.rstrip("/"), access)
    found = scanned.found
    # The folders in a model's own, such as `original/`, hold its parts or other forms of it.
    if scanned.is_one and found[1:] and not any(_has_step(each[len(folder) :]) for each in found):
        warn(
            f"{folder} is read as one model, so the checkpoints below it, such as {found[-1]}, are "
            "left out. To choose, give a glob: ** reaches all of them."
        )
        found = [scanned.path]
    return [_absolute(each) for each in _untangled(natural_order(found))]


def _absolute(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else path


def _matches(pattern: str, access: Access) -> tuple[list[str], list[str]]:
    if is_url(pattern):
        return match_glob(pattern, access), match_folders(pattern.rstrip("/"), access)
    listed = set(glob.glob(pattern, recursive=True))
    folders = set(filter(os.path.isdir, listed))
    return list(listed - folders), list(folders)


def _untangled(paths: list[str]) -> list[str]:
    """Brings together the paths that spell a number alike, and changes the order no further."""
    first: dict[str, int] = {}
    keys = {
        path: [first.setdefault(path[: end.end()], at) for end in re.finditer(r"[0-9]+|$", path)]
        for at, path in enumerate(paths)
    }
    return sorted(paths, key=keys.__getitem__)


class _Scanned(NamedTuple):
    path: str
    is_one: bool
    """Whether `checkpoints.read` takes it for one checkpoint."""
    found: list[str]
    """Every checkpoint in or below it."""


def _choose(where: str, files: list[str], folders: list[str], access: Access) -> list[str]:
    """The checkpoints among what a folder lists or a glob matches, and below those folders."""
    files, folders = (
        [each for each in listed if UNFINISHED not in each or UNFINISHED in where]
        for listed in (files, folders)
    )
    parents = {os.path.dirname(each.rstrip("/")) for each in (*files, *folders)}
    suffixes = FILE_SUFFIXES + _INDEXES + (SHARED_SUFFIXES * where.endswith(SHARED_SUFFIXES))
    files = _without_shards([each for each in files if each.endswith(suffixes)], access)

    def look(folder: str) -> _Scanned:
        if folder.rstrip("/") not in parents:
            return _scan(folder, access)
        whole = _is_whole(folder, access)  # Otherwise its own files are listed, and stand for it.
        return _Scanned(folder, whole, [folder] * whole)

    wanted = natural_order(each for each in folders if not _is_fsdp_optimizer(each, access))
    scanned = [each for each in map_waiting(look, wanted, remote=is_url(where)) if each.found]
    ones = {each.path.rstrip("/") for each in scanned if each.found == [each.path]}
    scanned = [each for each in scanned if os.path.dirname(each.path.rstrip("/")) not in ones]
    models = [each for each in files if not _is_training_state(each)]
    if not models and not all(each.is_one for each in scanned):
        return [path for each in scanned for path in each.found]
    # What is nearest is the collection. Folders further down may hold anything, such as outputs.
    if deeper := [each for each in scanned if len(each.found) > each.is_one]:
        warn(
            f"{deeper[0].path} holds more checkpoints, such as {deeper[0].found[-1]}, which are "
            "left out. To choose, give a glob: ** reaches all of them."
        )
    # A glob that matches nothing but optimizers asks for them.
    return models + [each.path for each in scanned if each.is_one] or files * is_glob(where)


def _is_training_state(path: str) -> bool:
    name = os.path.basename(path.rstrip("/"))
    return file_names.is_of_a_run(name) or bool(_TRAINING_STATE.fullmatch(name))


def _is_fsdp_optimizer(folder: str, access: Access) -> bool:
    """A run in a sweep of optimizers may be named `optimizer_0` too, but holds ordinary files."""
    if not _FSDP_OPTIMIZER.fullmatch(os.path.basename(folder.rstrip("/"))):
        return False
    names = map(os.path.basename, list_folder(f"{folder.rstrip('/')}/", access))
    return _has_marker(folder, access) or any(map(format_of_parts, names))


def _has_step(path: str) -> bool:
    return has_step_word(path) or bool(re.search(r"/\d+(/|\.|$)", path))


def _without_shards(files: list[str], access: Access) -> list[str]:
    """An index stands for the whole model."""
    shards = {
        os.path.join(os.path.dirname(path), name)
        for path in files
        if path.endswith(_INDEXES) and (index := find_file(path, access))
        for name in listed_shards(index)
    }
    return [path for path in files if path not in shards]


def _has_marker(folder: str, access: Access) -> bool:
    return any(find_file(f"{folder.rstrip('/')}/{mark}", access, optional=True) for mark in MARKERS)


def _is_whole(folder: str, access: Access) -> bool:
    """A folder of Orbax or of `torch.distributed.checkpoint`, or an Orbax step of several items."""
    if _has_marker(folder, access):
        return True
    folder = folder.rstrip("/")
    if not find_file(f"{folder}/{STEP_MARKER}", access, optional=True):
        return False
    return sum(_has_marker(f"{folder}/{name}", access) for name in subfolders(folder, access)) > 1


def _scan(path: str, access: Access, around: tuple[str, ...] = ()) -> _Scanned:
    folder = path.rstrip("/")
    real = folder if is_url(folder) else os.path.realpath(folder)
    if real in around:  # A link that leads back.
        return _Scanned(path, False, [])
    if _has_marker(folder, access):
        return _Scanned(path, True, [path])
    names = [os.path.basename(each) for each in list_folder(f"{folder}/", access)]
    if any(format_of_parts(name) for name in names if name != STEP_MARKER):
        return _Scanned(path, True, [path])
    is_trainers = "trainer_state.json" in names  # Its folders hold only the state of training.
    inner = [
        _scan(f"{folder}/{name}", access, (*around, real))
        for name in subfolders(folder, access)
        if UNFINISHED not in name and not _is_fsdp_optimizer(f"{folder}/{name}", access)
        if not (is_trainers and name.startswith("global_step"))
    ]
    below = [found for each in inner for found in each.found]
    if STEP_MARKER in names and below:
        return _Scanned(path, True, [path])
    weights = [name for name in names if not _is_training_state(name)]
    others = [name for name in weights if not _RANDOM_STATE_OR_SEED.fullmatch(name)]
    chosen = file_names.weights_among(others) or file_names.weights_among(weights)
    chosen = chosen or [name for name in file_names.FLAX_NAMES if name in names][:1]
    if set(chosen) == set(_ADAPTERS):
        return _Scanned(path, False, [f"{folder}/{_ADAPTERS[0]}", *below])
    if len(chosen) == 1 and chosen[0] in _NAMES_OF_A_MODEL:
        if left := [name for name in others if name.endswith(FILE_SUFFIXES) and _has_step(name)]:
            warn(
                f"{folder} is read as its {chosen[0]}, so the checkpoints beside that, such as "
                f"{left[0]}, are left out. To choose, give a glob: ** reaches all of them."
            )
        return _Scanned(path, True, [path, *below])
    files = [f"{folder}/{name}" for name in chosen]
    files = [each for each in files if _holds_weights(each, access)]
    if files:
        return _Scanned(path, len(file_names.weights_among(names)) == 1, files + below)
    return _Scanned(path, len(below) == 1 and _is_orbax_within(below[0], folder, access), below)


def _is_orbax_within(found: str, folder: str, access: Access) -> bool:
    """An item of the step `folder`, or the only step of the run `folder`."""
    marks = (f"{found}/{name}" for name in (MARKERS[0], STEP_MARKER))
    is_near = found.removeprefix(folder).count("/") <= 2
    return is_near and is_folder(found, access) and any(find_file(each, access) for each in marks)


def _holds_weights(path: str, access: Access) -> bool:
    """Tells weights from data beside them, which may also end in `.bin` or `.pt`."""
    if not path.endswith((".bin", ".pt")) or (file := find_file(path, access)) is None:
        return True
    if path.endswith(".bin"):
        return any(each.recognizes(file) for each in FORMATS if not each.is_shared)
    try:
        return not isinstance(load_torch(file, tolerant=True), list | tuple | Lazy)
    except DataError:  # Reading it will name the fault.
        return True
