"""Opens any run, or one of the published ones."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxdata._files.access import access_with
from jaxdata._files.paths import PathLike, Paths
from jaxdata.errors import DataError, check_choice
from jaxdata.pythia._metrics import Metrics
from jaxdata.pythia._recording.probe import Loss, Probe, is_torch_module
from jaxdata.pythia._runs.choosing import KINDS, Layers, Steps, TensorChoice, as_globs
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
    """Opens the checkpoints or recordings of a training run.

    Tensors are read only when they are used, and only those of the chosen layers.

    Args:
        where: The run. It may be a folder, a glob or a list of checkpoints with steps in their
            names; a dict from each step to its path; the folder of a `Recorder`, an Orbax manager
            or pico-train; or the id of a hub model with revisions such as `step1000`.
        layers: A glob of module or parameter names, or a list of globs. By default, all layers are
            chosen.
        steps: The steps to read, each of which must exist. By default, all are read.
        kind: The tensors to read: `"weights"`, `"activations"` or `"gradients"`, or
            `"gradients_mini"` for the first two gradients of each step. The default is weights,
            unless the checkpoints hold another kind. `analyze` switches to the kind that its metric
            needs.
        holds: What plain checkpoint files contain, if you saved activations or gradients in them
            instead of weights. Leave it out for recordings, converted runs and other runs that
            store their kind. Unlike `kind`, it describes the files and does not choose among them.
        key: The part of each checkpoint to read, as for `checkpoints.read`. By default, the state
            of the optimizer and of random streams is left out. `""` reads everything.
        stacked: Globs of tensors whose first axis counts layers or experts, as after `scan`. Each
            such tensor is cut into `name#0`, `name#1` and so on.
        split: For a pico-train run, the files to read: `"train"` or `"val"`. The default is the
            run's only split, or else `"train"`.
        model: A Flax model, in any form that `checkpoints.restore` takes, for computing activations
            and gradients. Each checkpoint is then restored whole, and all tensors have the model's
            names and layouts.
        batch: The inputs on which activations are computed. They are an array, a tuple of arguments
            or a dict of keywords for the model. With a `loss`, they are whatever that takes.
        loss: A function of `(model, batch)` whose gradients are computed. It returns one number, or
            a tuple that starts with it. The activations come from its call of the model.
        gradient_batches: A list of batches, on each of which a gradient is computed, instead of on
            `batch`. `gradient_similarity` needs at least two.
        positions: Which tokens or pixels of each computed activation to keep: `"all"`, the
            `"last"`, or their `"mean"`.
        download: Whether to download a hub model's whole checkpoints into the hub's cache. By
            default, only the bytes of the chosen layers are fetched.
        storage_options: Options for fsspec, such as credentials, or `{"token": ...}` for the hub.
        restore_options: With `model`, arguments for `checkpoints.restore`: `rules`, `rename`,
            `layouts`, `ignore`, `keep`, `adapter`, `rngs` and `mesh`.

    Returns:
        A `Metrics`, which you can give to `analyze` or read tensors from.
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
    """Opens the published weights, activations or gradients of one Pythia model.

    It lists the files, and reads the names of the layers from the first. Tensors are read only when
    they are used.

    Args:
        kind: `"weights"`, `"activations"` or `"gradients"`, or `"gradients_mini"` for the first two
            gradients of each checkpoint.
        size: The model's size, such as `"70m"`. It names a folder in `models/`.
        root: The hub id, folder or URL that holds `models/`.
        steps: The checkpoints to read, each of which must exist. By default, all are read.
        gradient_steps: For gradients, the training steps whose gradients are read. Each checkpoint
            has several around its own step, and by default all are read.
        layers: A glob of whole layer names, or a list of globs. By default, all layers are chosen.
        revision: A branch, tag or commit, if `root` is on the hub.
        download: Whether to download whole files into the hub's cache. By default, only a layer's
            own bytes are fetched, unless its file is already in that cache.
        cache_bytes: The size of a local cache for the ranges of bytes that are fetched. With 0,
            they are not kept.
        storage_options: Options for fsspec, such as credentials, or `{"token": ...}` for the hub.

    Returns:
        A `Metrics`, which you can give to `analyze` or read tensors from.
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
    """Opens `given`, which is an open run, a size in `root`, or anything that `run` takes."""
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
                "that option, or give the path of a run and leave out root."
            )
        return metrics(kind or "weights", given, root=root, **chosen, **options)
    source = run(given, kind=kind, steps=steps, layers=layers, **options)
    return source if gradient_steps is None else source.of(gradient_steps=gradient_steps)
