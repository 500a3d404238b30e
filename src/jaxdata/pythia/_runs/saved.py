"""Runs that are a series of ordinary checkpoints."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxdata import checkpoints
from jaxdata._files.access import Access, is_url
from jaxdata._files.file import ChangedError
from jaxdata._files.find import find_file
from jaxdata._files.paths import Paths, as_path
from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.formats import format_named_by
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.orbax.reader import MARKER
from jaxdata._util.threads import map_waiting
from jaxdata.checkpoints._shared import dequantized, layout_by_names, model_config
from jaxdata.errors import DataError, whole_number
from jaxdata.pythia._runs.choosing import Key, plain
from jaxdata.pythia._runs.converted import OWN_OUTPUT, by_gradient_step, note_in
from jaxdata.pythia._runs.finding import checkpoints_by_step
from jaxdata.pythia._runs.steps import shared_folders
from jaxdata.pythia._runs.store import RunStore, StepTensors

_TRAINING_STATE = re.compile(r"(^|\.)(opt_state|optimizer(_state)?|optim|rngs?)(\.|$)")


class CheckpointRun(RunStore):
    """One checkpoint for each step. All hold the same kind of tensors, which is usually weights."""

    def __init__(
        self,
        name: str,
        paths: dict[int, str],
        key: str | None,
        access: Access,
        holds: str = "weights",
    ) -> None:
        self.name, self.title = name, _title(name)
        self.paths = paths
        self.kinds, self.usual_kind = (holds,), holds
        self.other_kinds = f"It holds only {holds}."
        if holds == "weights":
            self.other_kinds = (
                "To compute them, give run a Flax model and a batch, and for gradients a loss. If "
                "the files hold activations or gradients and not weights, say so with holds "
                "(--holds)."
            )
        self.is_remote = any(map(is_url, paths.values()))
        self._key, self._access = key, access
        self._versions: dict[int, tuple[object, ...]] = {}

    def _keys_at(self, kind: str, steps: set[int] | None) -> Collection[Key]:
        if not kind.startswith("gradients"):
            return [Key(step, None) for step in self.paths]
        chosen = [step for step in self.paths if steps is None or step in steps]
        found = map_waiting(self.checkpoint, chosen, remote=self.is_remote)
        return [
            Key(step, gradient_step)
            for step, each in zip(chosen, found, strict=True)
            for gradient_step in _gradients_in(each, step)
        ]

    def checkpoint(self, step: int) -> checkpoints.Checkpoint:
        """Opens a step. Unless a key was given, optimizer and random state are left out."""
        options = self._access.storage_options
        found = checkpoints.read(self.paths[step], key=self._key, storage_options=options)
        version = found.file.size, found.file.stamp
        if self._versions.setdefault(step, version) != version:
            raise ChangedError(f"{found.path} has changed since it was opened. Open the run again.")
        if (note := note_in(found.file)) and note["kind"] != self.usual_kind:
            raise DataError(
                f"{found.path} holds {note['kind']}, but the run is read as {self.usual_kind}. "
                "Leave out holds, and convert each kind into a folder of its own."
            )
        if self._key is not None or found.format == "torch":  # Already narrowed by the reader.
            return found
        kept = {n: each for n, each in found.tensors.items() if not _TRAINING_STATE.search(n)}
        return dataclasses.replace(found, tensors=kept or found.tensors)

    def open(self, kind: str, key: Key) -> StepTensors:
        found = self.checkpoint(key.step)
        config = model_config(found)
        # Any safetensors file is reported as torch's, so the tensors' names decide first.
        layout = "flax" if layout_by_names(found.tensors) == "flax" else found.layout or "torch"
        if key.gradient_step is not None:
            tensors = _gradients_in(found, key.step)[key.gradient_step]
        elif kind == "activations":
            tensors = {name.removesuffix(OWN_OUTPUT): x for name, x in found.tensors.items()}
            layout = found.layout or "flax"
        else:
            tensors = dequantized(found.tensors, config, found.path)
            if self._key != "":  # Counters, such as the step, are not weights.
                tensors = {n: x for n, x in tensors.items() if x.shape or is_float(x.dtype)}
        if note := note_in(found.file):
            return StepTensors(found.path, tensors, note["layout"], note["num_heads"])
        heads = (config or {}).get("num_attention_heads")
        return StepTensors(found.path, tensors, layout, heads if type(heads) is int else None)


def _gradients_in(found: checkpoints.Checkpoint, step: int) -> dict[int, dict[str, Lazy]]:
    """`convert` writes several gradient steps into one Orbax checkpoint. Other files have one."""
    several = by_gradient_step(found.tensors) if found.format == "orbax" else {}
    return several or {step: found.tensors}


def saved_run(
    where: Paths | Mapping[Any, Any], key: str | None, access: Access, holds: str | None
) -> CheckpointRun:
    if isinstance(where, Mapping):
        paths = {whole_number("Each step", plain(s), 0): as_path(p) for s, p in where.items()}
        if not paths:
            raise DataError("The dict of checkpoints is empty. Give a path for each step.")
    else:
        paths = checkpoints_by_step(where, access)
    is_one_path = isinstance(where, str | os.PathLike)
    name = as_path(where).rstrip("/") if is_one_path else "/".join(shared_folders(paths.values()))
    holds = holds or _noted_kind(paths[min(paths)], access)
    return CheckpointRun(name or "run", paths, key, access, holds)


def _noted_kind(path: str, access: Access) -> str:
    with contextlib.suppress(DataError):  # A damaged step is an error only once it is read.
        marker = f"{path.rstrip('/')}/{MARKER}"
        if not format_named_by(path) and (
            note := note_in(find_file(marker, access, optional=True))
        ):
            return note["kind"]
    return "weights"


def _title(name: str) -> str:
    """The last part that says which run this is.

    >>> _title("runs/wide/checkpoints/step_*.pt")
    'wide'
    """
    parts = [part for part in name.split("/") if not re.search(r"[*?[]|^(checkpoints|\.*)$", part)]
    return parts[-1] if parts else name
