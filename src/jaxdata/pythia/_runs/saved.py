"""Runs that are a series of ordinary checkpoints."""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxdata import checkpoints
from jaxdata._files.access import Access, is_url
from jaxdata._files.file import ChangedError
from jaxdata._files.paths import Paths, as_path
from jaxdata._tensors.collection import find_checkpoints, steps_of
from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints._shared import dequantized, layout_by_names, model_config
from jaxdata.errors import DataError, warn, whole_number
from jaxdata.pythia._runs.choosing import Key, listed, plain
from jaxdata.pythia._runs.store import RunStore, StepTensors

_TRAINING_STATE = re.compile(r"(^|\.)(opt_state|optimizer(_state)?|optim|rngs?)(\.|$)")


class CheckpointRun(RunStore):
    kinds = ("weights",)

    def __init__(self, name: str, paths: dict[int, str], key: str | None, access: Access) -> None:
        self.name, self.title = name, _title(name)
        self.paths = paths
        self.is_remote = any(map(is_url, paths.values()))
        self._key, self._access = key, access
        self._versions: dict[int, tuple[object, ...]] = {}

    def _keys_at(self, kind: str, steps: set[int] | None) -> Collection[Key]:
        return [Key(step, None) for step in self.paths]

    def checkpoint(self, step: int) -> checkpoints.Checkpoint:
        """Unless a key was given, it lacks the state of the optimizer and of random streams."""
        options = self._access.storage_options
        found = checkpoints.read(self.paths[step], key=self._key, storage_options=options)
        version = found.file.size, found.file.stamp
        if self._versions.setdefault(step, version) != version:
            raise ChangedError(f"{found.path} has changed since it was opened. Open the run again.")
        if self._key is not None or found.format == "torch":  # There the reader has chosen.
            return found
        kept = {n: each for n, each in found.tensors.items() if not _TRAINING_STATE.search(n)}
        return dataclasses.replace(found, tensors=kept or found.tensors)

    def open(self, kind: str, key: Key) -> StepTensors:
        found = self.checkpoint(key.step)
        config = model_config(found)
        tensors = dequantized(found.tensors, config, found.path)
        if self._key != "":  # Counters, such as the step, are no weights.
            tensors = {n: each for n, each in tensors.items() if each.shape or is_float(each.dtype)}
        # safetensors says `torch` whoever wrote it, so the names have the first word.
        layout = "flax" if layout_by_names(tensors) == "flax" else found.layout or "torch"
        heads = (config or {}).get("num_attention_heads")
        return StepTensors(found.path, tensors, layout, heads if type(heads) is int else None)


def saved_run(where: Paths | Mapping[Any, Any], key: str | None, access: Access) -> CheckpointRun:
    if isinstance(where, Mapping):
        paths = {whole_number("Each step", plain(s), 0): as_path(p) for s, p in where.items()}
        if not paths:
            raise DataError("The dict of checkpoints is empty. Give a path for each step.")
    else:
        paths = _by_step(find_checkpoints(where, access))
    if isinstance(where, str | os.PathLike):
        return CheckpointRun(as_path(where).rstrip("/"), paths, key, access)
    levels = zip(*(path.split("/")[:-1] for path in paths.values()), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return CheckpointRun("/".join(names[0] for names in shared) or "run", paths, key, access)


def _by_step(paths: list[str]) -> dict[int, str]:
    fix = "Give a glob of one run's checkpoints, or a dict from each step to its path."
    found: dict[int, list[str]] = collections.defaultdict(list)
    unnumbered = []
    # What lies inside a checkpoint's folder, such as pico-train's tensors, is no step of its own.
    folders = {path.rstrip("/") for path in paths}
    paths = [path for path in paths if folders.isdisjoint(_parents(path))]
    for path, step in zip(paths, steps_of(paths), strict=True):
        if step is not None and step >= 0 and step == int(step):
            found[int(step)].append(path)
        elif step is None:
            unnumbered.append(path)
        else:
            raise DataError(f"{path} is numbered {step}, which is no step. {fix}")
    if not found:
        raise DataError(f"The name of {paths[0]} has no step, such as step_100. {fix}")
    for step, alike in found.items():
        # A link such as `latest` is the same checkpoint.
        if len({path if is_url(path) else os.path.realpath(path) for path in alike}) > 1:
            raise DataError(f"{alike[0]} and {alike[-1]} are both at step {step}. {fix}")
    taken = {os.path.realpath(path) for alike in found.values() for path in alike}
    if unnumbered := [path for path in unnumbered if os.path.realpath(path) not in taken]:
        warn(f"The run leaves out what has no step in its name: {listed(unnumbered, 4)}. {fix}")
    return {step: found[step][0] for step in sorted(found)}


def _parents(path: str) -> Iterator[str]:
    return itertools.accumulate(path.rstrip("/").split("/")[:-1], "{}/{}".format)


def _title(name: str) -> str:
    """The last part that says which run this is.

    >>> _title("runs/wide/checkpoints/step_*.pt")
    'wide'
    """
    parts = [part for part in name.split("/") if not re.search(r"[*?[]|^(checkpoints|\.*)$", part)]
    return parts[-1] if parts else name
