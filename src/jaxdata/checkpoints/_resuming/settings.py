"""Compares what can be seen of an Optax optimizer with torch's: its kind and hyperparameters."""

import inspect
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxdata.checkpoints._resuming.optax_state import OptaxState
from jaxdata.checkpoints._resuming.torch_optimizer import ADAM, MOMENTUM, PLAIN, TorchOptimizer
from jaxdata.errors import DataError, warn

_COUNTERPARTS = {
    ADAM: "optax.adam or optax.adamw",
    MOMENTUM: "optax.sgd with momentum",
    PLAIN: "optax.sgd without momentum",
}
_LOOKALIKES = re.compile(r"(scale_by_)?(radam|adamaxw?|yogi|lamb|lars|trust_ratio)")
"""Other optimizers that have the state of Adam or of SGD."""
_SETTINGS = {
    "scale_by_adam": ("b1", "b2", "eps", "eps_root", "nesterov"),
    "trace": ("decay", "nesterov"),
    "add_decayed_weights": ("weight_decay",),
}


def refuse_other_kinds(torch: TorchOptimizer, state: OptaxState, stepped: Collection[str]) -> None:
    """A part of the model that torch has no moments for may have an optimizer of any kind."""
    leaves = [each for each in state.moments.values() if each.kind]
    kinds = {each.kind for each in leaves if each.parameter in stepped}
    kinds = kinds or {each.kind for each in leaves}
    others = [name for name in state.unknown if re.match("ScaleBy|Factored", name)]
    others += [name for name, _ in _closures(state.transformation) if _LOOKALIKES.fullmatch(name)]
    if others or (kinds or {PLAIN}) != {torch.kind}:
        found = next(iter([*others, *(kinds - {torch.kind})]), "no moments")
        raise DataError(
            f"{torch.path} holds the state of {torch.kind}, and the optimizer has {found}. Use "
            f"{_COUNTERPARTS[torch.kind]}; or restore only the weights, and start anew."
        )


def warn_of_other_settings(torch: TorchOptimizer, state: OptaxState) -> None:
    theirs: dict[str, set[float]] = {}
    for group in torch.groups:
        for name, value in _in_optax_terms(group).items():
            if isinstance(value, int | float):
                theirs.setdefault(name, set()).add(value)
    differences = {
        f"{name} is {value:g} here and {' or '.join(f'{x:g}' for x in sorted(theirs[name]))} there"
        for name, value in _visible_settings(state)
        if name in theirs and not any(math.isclose(value, x, rel_tol=1e-6) for x in theirs[name])
    }
    if differences:
        warn(
            f"The optimizer differs from that of {torch.path}, so the next steps will too: "
            f"{'; '.join(sorted(differences))}. checkpoints.metadata gives torch's settings."
        )
    if any(group.get("maximize") for group in torch.groups):
        warn(f"{torch.path} maximizes its objective. Its moments are right for the negated one.")
    if state.unknown:
        warn(f"{torch.path} has nothing for {', '.join(state.unknown)}, which starts anew.")
    inner = state.places_of("MultiStepsState")
    if inner and any(all(each[: len(p)] != p for p in inner) for each in state.schedules):
        warn(
            "A schedule outside optax.MultiSteps counts batches, and is set to torch's count of "
            "updates. Move it inside."
        )


def _in_optax_terms(group: dict[str, Any]) -> dict[str, Any]:
    betas = group.get("betas")
    own = {"eps_root": 0, "nesterov": False} | group
    return own | dict(
        zip(("b1", "b2"), betas if isinstance(betas, tuple | list) else (), strict=False)
    )


def _visible_settings(state: OptaxState) -> Iterator[tuple[str, float]]:
    found = [
        ("momentum" if name == "decay" else name, variables.get(name))
        for maker, variables in _closures(state.transformation)
        for name in _SETTINGS.get(maker, ())
    ]
    for node in state.nodes.values():
        found += [(name, jax.tree.leaves(x)[0]) for name, x in _injected(node).items()]
    for name, value in found:
        if isinstance(value, int | float | np.generic | jax.Array) and not np.shape(value):
            yield name, float(value)


def _injected(node: Any) -> dict[str, Any]:
    """Those that follow a schedule are left out: the state has their values of step 0."""
    scheduled = getattr(node, "hyperparams_states", {})
    return {k: v for k, v in getattr(node, "hyperparams", {}).items() if k not in scheduled}


def _closures(transformation: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Optax keeps settings only in closures. Gives each one's maker, and its variables."""
    pending, seen = [transformation], dict[int, Any]()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, tuple | list | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(owner := getattr(value, "__self__", value), optax.MultiSteps):
            pending.append(owner.inner_opt)
        elif inspect.isfunction(value) and value.__module__.startswith("optax."):
            variables = dict(inspect.getclosurevars(value).nonlocals)
            yield value.__qualname__.partition(".")[0], variables
            pending += variables.values()
