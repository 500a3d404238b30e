"""Streams a checkpoint into an Orbax folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._files.access import access_with
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors.dtypes import float_dtype, is_float
from jaxdata._tensors.formats import format_named_by
from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata._tensors.orbax.writer import write_orbax
from jaxdata._tensors.views import cast
from jaxdata._util.progress import Progress
from jaxdata.checkpoints._layers.layouts import LayerRule
from jaxdata.checkpoints._matching.offer import Offer
from jaxdata.checkpoints._published.derived import dequantized
from jaxdata.checkpoints._read import layout_by_names
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.names import Rename
from jaxdata.checkpoints._rules.table import GivenRules
from jaxdata.checkpoints._weights import AdapterLike, Weights, WeightsLike, weights_of
from jaxdata.checkpoints._write import refuse_to_overwrite_source
from jaxdata.errors import DataError


@dataclasses.dataclass(frozen=True)
class Step:
    """One row of a `plan`: what `convert` would do with one tensor.

    A tensor that is split has a step for each part. Tensors that are fused have a step each, all
    with the same target.

    Attributes:
        source: The tensor's name in the checkpoint. It is `""` for a parameter that comes from no
            tensor, such as one in `keep`.
        target: Its name in the result, or None if it is left out.
        transform: What is done to it, such as `transpose`, or why it is left out.
    """

    source: str
    target: str | None
    transform: str
    tensor: Lazy | None = None


def plan(
    source: WeightsLike,
    *,
    like: Any = None,
    rules: GivenRules | None = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | LayerRule] | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    adapter: AdapterLike = None,
    dtype: DTypeLike | None = None,
) -> list[Step]:
    """Lists what `convert` would do with each tensor, and writes nothing.

    If the checkpoint does not fit the model, it raises the same errors as `convert`.

    >>> steps = plan({"fc.weight": np.ones((2, 3))}, rename=[("fc", "head")], dtype="float16")
    >>> [(step.source, step.target, step.transform) for step in steps]
    [('fc.weight', 'head.weight', 'cast to float16')]

    Args:
        source: The weights, as for `convert`.
        like: The model whose names and layouts the result would have, as for `convert`.
        rules: A dict from Flax paths to torch paths or expressions, or the path of a rules file.
        rename: Changes torch's module paths before the rules apply, as for `restore`.
        layouts: Overrides the layout of the layers that match a glob pattern, as for `restore`.
        ignore: Glob patterns of torch tensors to leave out.
        keep: Glob patterns of parameters whose values come from `like`.
        adapter: A PEFT LoRA adapter to apply, as for `restore`.
        dtype: The dtype to cast floats to.

    Returns:
        The steps, in the order of the checkpoint's tensors.
    """
    conventions = Conventions(rename, layouts, ignore, rules, keep)
    return _plan(weights_of(source, adapter=adapter), like, conventions, dtype)


def convert(
    source: WeightsLike,
    destination: PathLike,
    *,
    like: Any = None,
    rules: GivenRules | None = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | LayerRule] | None = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    adapter: AdapterLike = None,
    step: int | None = None,
    key: str | None = None,
    verify: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes a checkpoint as a plain Orbax folder, holding only small pieces in memory.

    The saved tree is a nested dict, split at the dots of the names.

    Args:
        source: The weights: a path or hub id, a `Checkpoint`, a `Trace`, or a mapping of arrays.
        destination: The folder to write. It appears complete or not at all.
        like: A model, as for `restore`, whose names and layouts the result gets. Without it, the
            source's names and layouts are kept.
        rules: A dict from Flax paths to torch paths or expressions, or the path of a rules file. It
            needs `like`.
        rename: Changes torch's module paths before the rules apply, as for `restore`.
        layouts: Overrides the layout of the layers that match a glob pattern, as for `restore`.
        dtype: The dtype to cast floats to. Other tensors stay as they are. Quantized weights are
            dequantized first.
        overwrite: Whether to replace an Orbax checkpoint at `destination`.
        ignore: Glob patterns of torch tensors to leave out.
        keep: Glob patterns of parameters whose values come from `like`, such as a new head.
        adapter: A PEFT LoRA adapter to apply, as for `restore`.
        step: Writes the result as this step of a run, which Orbax's
            `CheckpointManager(destination)` can restore.
        key: The part of the checkpoint to read, as for `read`.
        verify: Whether to read everything back and compare it before the result appears.
        storage_options: Options for fsspec, if a path is a URL.
        progress: A function that is called with the bytes done so far and the total.
    """
    weights = weights_of(source, key=key, adapter=adapter, storage_options=storage_options)
    path = as_path(destination)
    refuse_to_overwrite_source(weights.checkpoint, path if step is None else f"{path}/{step}")
    if format_named_by(path):
        raise DataError(f"convert writes an Orbax folder. For a file such as {path}, use export.")
    steps = _plan(weights, like, Conventions(rename, layouts, ignore, rules, keep), dtype)
    tensors = {each.target: each.tensor for each in steps if each.target and each.tensor}
    config = weights.config if "model_type" in (weights.config or {}) else None
    if config and any("dequantized" in each.transform for each in steps):
        config = {key: value for key, value in config.items() if key != "quantization_config"}
    notes = {"layout": "flax", "config": config, "for_model": True}
    if like is None:
        notes = {"layout": _layout_as_read(weights), "config": config}
    access = access_with(storage_options)
    write_orbax(
        tensors, path, notes, overwrite, access, verify=verify, progress=progress, step=step
    )


def _layout_as_read(weights: Weights) -> str | None:
    """The layout to record. For Orbax with torch-like names, only a model could tell."""
    layout = weights.layout or layout_by_names(weights.tensors)
    return weights.layout if weights.is_orbax and layout == "torch" else layout


def _plan(
    weights: Weights, like: Any, conventions: Conventions, dtype: DTypeLike | None
) -> list[Step]:
    floats = None if dtype is None else float_dtype(dtype)
    if like is None:
        steps, offer, twins = _as_they_are(weights, conventions, floats)
    else:
        steps, offer, twins = _for_model(weights, like, conventions)
    if floats is not None:
        steps = [_cast(step, floats) for step in steps]
    used = {step.source for step in steps}
    derived = {name: each for name, each in offer.derived.items() if name in used}
    why = {name: f"tied to {twin}" for name, twin in twins.items()}
    why |= {part: f"part of {name}" for name, each in derived.items() for part in each.stored}
    steps = [_after(derived[s.source].how, s) if s.source in derived else s for s in steps]
    steps += [
        Step(name, None, why.get(name, "left out")) for name in weights.tensors if name not in used
    ]
    order = {name: place for place, name in enumerate(offer.tensors)}
    return sorted(steps, key=lambda step: order.get(step.source, len(order)))


def _for_model(
    weights: Weights, like: Any, conventions: Conventions
) -> tuple[list[Step], Offer, dict[str, str]]:
    # These import JAX and Flax, which converting without a model never needs.
    from jaxdata.checkpoints._matching.models import target_of
    from jaxdata.checkpoints._placing import initial_values
    from jaxdata.checkpoints._suggesting.advice import match

    matched = match(weights, target := target_of(like), conventions)
    steps = []
    for name, recipe in matched.recipes.items():
        tensor = recipe.make(matched.offer.tensors)
        transform = ", ".join(dict.fromkeys(filter(None, (s.describe() for s in recipe.steps()))))
        steps += [Step(source, name, transform, tensor) for source in recipe.names or [""]]
    kept = initial_values(target, list(matched.kept))
    steps += [Step("", name, "kept", InMemory(value)) for name, value in kept.items()]
    return steps, matched.offer, matched.twins


def _as_they_are(
    weights: Weights, conventions: Conventions, floats: np.dtype | None
) -> tuple[list[Step], Offer, dict[str, str]]:
    if needs := [name for name in ("rules", "layouts", "keep") if getattr(conventions, name)]:
        raise DataError(f"{needs[0]} needs a model to apply to. Give one as like.")
    # Quantized weights stay as stored, unless they are to be cast or merged with an adapter.
    direct = weights.tensors
    if floats is not None or weights.adapter:
        plain = dequantized(weights.tensors, weights.config, weights.path)
        direct = {name: tensor for name, tensor in direct.items() if plain.get(name) is tensor}
    offer = Offer(weights, conventions, Conventions(), direct, counters=True)
    return (
        [Step(name, new, "", offer.tensors[name]) for name, new in offer.expected.items()],
        offer,
        {},
    )


def _after(transform: str, step: Step) -> Step:
    return dataclasses.replace(step, transform=", ".join(filter(None, (transform, step.transform))))


def _cast(step: Step, dtype: np.dtype) -> Step:
    if step.tensor is None or not is_float(step.tensor.dtype) or step.tensor.dtype == dtype:
        return step
    tensor = cast(step.tensor, dtype, step.source)
    return _after(step.transform, Step(step.source, step.target, f"cast to {dtype}", tensor))
