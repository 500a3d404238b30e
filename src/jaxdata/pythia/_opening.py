"""Opens any run, or one of the published ones."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxdata._files.access import access_with
from jaxdata._files.paths import PathLike, Paths
from jaxdata.errors import DataError, check_choice
from jaxdata.pythia._metrics import Metrics, TensorChoice
from jaxdata.pythia._recording.probe import Loss, Probe, is_torch_module
from jaxdata.pythia._runs.choosing import KINDS, Layers, Steps, as_globs
from jaxdata.pythia._runs.computed import ComputedRun
from jaxdata.pythia._runs.opening import open_store
from jaxdata.pythia._runs.published import METRICS_ROOT, open_size
from jaxdata.pythia._runs.saved import CheckpointRun

_SIZE = re.compile(r"[0-9.]+[mb](-\w+)*")
_OF_METRICS = {"revision", "download", "cache_bytes", "storage_options"}
_OF_RESTORE = {"rules", "rename", "layouts", "ignore", "keep", "adapter", "rngs", "mesh"}


def run(
    where: Paths | Mapping[int, PathLike],
    *,
    layers: Layers = None,
    steps: Steps = None,
    kind: str | None = None,
    holds: Literal["weights", "activations", "gradients"] | None = None,
    key: str | None = None,
    stacked: Layers = None,
    split: str | None = None,
    model: Any = None,
    batch: Any = None,
    loss: Loss | None = None,
    gradient_batches: Sequence[Any] | None = None,
    positions: Literal["all", "last", "mean"] = "all",
    download: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **restore_options: Any,
) -> Metrics:
    """Opens any series of checkpoints or recordings. Only the chosen layers' bytes are read.

    Args:
        where: A folder, a glob or a list of checkpoints with steps in their names; a dict from
            steps to paths; the folder of an Orbax manager, a `Recorder` or pico-train; or a hub
            id whose revisions are named `step1000` and so on.
        layers: A glob of modules or parameters, or several.
        steps: Those to read, each of which must be there. By default all.
        kind: `weights`, `activations` or `gradients`. `analyze` finds the kind that it needs.
        key: The part of each checkpoint to read, as for `checkpoints.read`. By default the state
            of the optimizer is left out.
        stacked: Globs of tensors whose first axis counts layers or experts, as after `scan`. Each
            becomes `name#0`, `name#1` and so on.
        split: For pico-train: `train`, or `val`.
        model: A Flax model as `checkpoints.restore` takes it. Each checkpoint is then restored
            whole, and all tensors have the model's names and layouts.
        batch: Inputs, on which activations are computed: an array, a tuple of arguments or a dict
            of keywords for the model; or whatever `loss` takes.
        loss: A function of `(model, batch)`, for gradients.
        gradient_batches: A gradient is computed on each, instead of on `batch`.
            `gradient_similarity` needs two.
        positions: Keeps `all` tokens or pixels of each activation, the `last`, or their `mean`.
        download: Fetches a hub model's whole checkpoints into the hub's cache, instead of ranges.
        storage_options: For fsspec; or `{"token": ...}` for the hub.
        restore_options: Such as `rules`, `ignore` and `mesh`, for `checkpoints.restore`.
    """
    if kind is not None:
        check_choice("kind", kind, KINDS)
    if holds is not None:
        check_choice("holds", holds, KINDS[:3])
    if unknown := restore_options.keys() - _OF_RESTORE:
        raise DataError(f"run has no argument {min(unknown)!r}. See help(pythia.run).")
    if is_torch_module(model):
        raise DataError(
            "model must be a Flax model, and this one is torch's. Port it, or take activations "
            "with hooks in torch and give them to a Recorder."
        )
    for_model = {"batch": batch, "loss": loss, "gradient_batches": gradient_batches}
    given = [name for name, value in (for_model | restore_options).items() if value is not None]
    if model is None and (given := given + ["positions"] * (positions != "all")):
        raise DataError(f"{given[0]} is for running a model. Give model too.")
    if gradient_batches is not None and not (
        loss and isinstance(gradient_batches, list) and gradient_batches
    ):
        raise DataError("gradient_batches must be a list of batches, and needs a loss.")
    globs = as_globs(layers)
    store = open_store(
        where,
        access_with(storage_options),
        key=key,
        split=split,
        holds=holds,
        download=download,
        needs_checkpoints=model is not None,
    )
    if model is not None and isinstance(store, CheckpointRun):
        batches = list(gradient_batches or [batch])
        probe = Probe(globs, batches[0] if batch is None else batch, loss, positions)
        store = ComputedRun(store, model, probe, batches, restore_options)
    stacks = [] if stacked is None else as_globs(stacked, "stacked")
    return Metrics(store, TensorChoice.of(kind or store.usual_kind, steps, None, globs, stacks))


def metrics(
    kind: str,
    size: str,
    *,
    root: PathLike = METRICS_ROOT,
    steps: Steps = None,
    gradient_steps: Steps = None,
    layers: Layers = None,
    revision: str | None = None,
    download: bool = False,
    cache_bytes: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Metrics:
    """Lists a run's files, and reads the names of the layers from the first.

    Args:
        kind: `weights`, `activations`, `gradients`, or `gradients_mini` for the first two
            gradient steps of each checkpoint.
        size: Such as `70m`: a folder in `models/`.
        root: A hub id, a folder or a URL.
        steps, gradient_steps: Those to read, each of which must be there. By default all.
        layers: A glob of names, or several.
        revision: Of the hub's repository.
        download: Fetches whole files into the hub's cache. Otherwise a layer comes by ranges,
            unless its file is in that cache already.
        cache_bytes: The size of a local cache for those ranges.
        storage_options: For fsspec; or `{"token": ...}` for the hub.
    """
    check_choice("kind", kind, KINDS)
    globs = as_globs(layers)
    store = open_size(
        root, size, revision, storage_options, cache_bytes=cache_bytes, download=download
    )
    return Metrics(store, TensorChoice.of(kind, steps, gradient_steps, globs, []))


def open_metrics(
    given: Any,
    kind: str | None,
    *,
    root: PathLike = METRICS_ROOT,
    steps: Steps = None,
    gradient_steps: Steps = None,
    layers: Layers = None,
    **options: Any,
) -> Metrics:
    """From an open run, a size in `root`, or whatever `run` takes."""
    chosen: dict[str, Any] = {"steps": steps, "gradient_steps": gradient_steps, "layers": layers}
    if isinstance(given, Metrics):
        if unknown := [*options, *["root"] * (root != METRICS_ROOT)]:
            raise DataError(f"The run is open already, so {unknown[0]} has no effect. Omit it.")
        is_same = kind in (None, given.kind) and all(each is None for each in chosen.values())
        return given if is_same else given.of(kind, **chosen)
    if root != METRICS_ROOT or (isinstance(given, str) and _SIZE.fullmatch(given)):
        if unknown := sorted(options.keys() - _OF_METRICS):
            raise DataError(
                f"{given!r} is taken for a size in {root}, where {unknown[0]} means nothing. Omit "
                "that, or give the path of a run with no root."
            )
        return metrics(kind or "weights", given, root=root, **chosen, **options)
    source = run(given, kind=kind, steps=steps, layers=layers, **options)
    return source if gradient_steps is None else source.of(gradient_steps=gradient_steps)
