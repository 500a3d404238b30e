"""Compares what can be seen of an Optax optimizer with torch's: its kind and hyperparameters."""

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxdata.checkpoints._resuming.optax_state import OptaxState
from jaxdata.checkpoints._resuming.saved_run import SavedTraining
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
_STAGES = {
    **dict.fromkeys(("scale_by_adam", "trace", "adam", "sgd"), ("moments",)),
    "adamw": ("moments", "decay"),
    "add_decayed_weights": ("decay",),
}
"""`inject_hyperparams` shows only the function that makes its transformation, such as `adamw`."""
_MAY_MASK = {"masked", "partition", "inject_hyperparams"}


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


def warn_of_other_settings(run: SavedTraining, torch: TorchOptimizer, state: OptaxState) -> None:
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
    differences |= {
        *_missing_partition(torch, state),
        *_other_decay(torch, state),
        *_missing_clipping(run, state),
    }
    if differences:
        warn(
            f"The optimizer differs from that of {torch.path}, so the next steps will too: "
            f"{'; '.join(sorted(differences))}. checkpoints.metadata gives torch's settings."
        )
    if any(group.get("maximize") for group in torch.groups):
        warn(f"{torch.path} maximizes its objective. Its moments are right for the negated one.")
    if state.unknown:
        warn(
            f"{torch.path} has nothing for {', '.join(state.unknown)}, so that state starts from "
            "scratch."
        )
    inner = state.places_of("MultiStepsState")
    if inner and any(all(each[: len(p)] != p for p in inner) for each in state.schedules):
        warn(
            "A schedule outside optax.MultiSteps counts batches, and is set to torch's count of "
            "updates. Move it inside."
        )


def warn_of_other_rate(torch: TorchOptimizer, state: OptaxState, step: int, may_lag: bool) -> None:
    """With `may_lag`, torch's rate may be that of the last step: a loop sets it before stepping."""
    theirs = [group["lr"] for group in torch.groups if isinstance(group.get("lr"), int | float)]
    steps = [step, max(step - 1, 0)] if may_lag else [step]
    ours = [abs(float(each(np.int32(at)))) for each in _rate_schedules(state) for at in steps]
    # Optax computes in float32, which is far from exact where a schedule nears zero.
    slack = 1e-6 * max((group.get("initial_lr") or 0 for group in torch.groups), default=0)
    agree = (math.isclose(a, b, rel_tol=1e-4, abs_tol=slack) for a in ours for b in theirs)
    if ours and theirs and not any(agree):
        warn(
            f"{torch.path} has a learning rate of {theirs[0]:g} at step {step:,}, and the "
            f"optimizer's is {ours[0]:g}. checkpoints.metadata gives torch's "
            "settings. If the change is meant, give step to confirm it."
        )


def _missing_partition(torch: TorchOptimizer, state: OptaxState) -> Iterator[str]:
    """Reports settings that differ between torch's groups, if Optax has no partition."""
    makers = [maker for maker, _ in _closures(state.transformation)]
    is_whole = makers.count("masked") <= makers.count("add_decayed_weights")
    groups = [_in_optax_terms(each.settings) for each in torch.parameters if each.state]
    for name in ("lr", "b1", "b2", "eps", "momentum") if makers and is_whole else ():
        if len(values := sorted({x[name] for x in groups if isinstance(x.get(name), float)})) > 1:
            yield f"torch's groups have {name} {values}, so use optax.partition"


def _rate_schedules(state: OptaxState) -> Iterator[Callable[[Any], Any]]:
    for maker, variables in _closures(state.transformation):
        injected = variables.get("sched_hps", {}).get("learning_rate")
        if maker == "scale_by_learning_rate":
            yield variables["learning_rate"]
        elif maker == "scale_by_schedule" and _is_users(schedule := variables["step_size_fn"]):
            yield schedule
        elif isinstance(injected, optax.schedules.WrappedSchedule):
            yield injected.schedule_fn
        elif maker == "scale" and isinstance(size := variables["step_size"], float) and size < 0:
            yield optax.constant_schedule(size)


def _is_users(schedule: Any) -> bool:
    return not getattr(schedule, "__qualname__", "").startswith("scale_by_learning_rate")


def _other_decay(torch: TorchOptimizer, state: OptaxState) -> Iterator[str]:
    """Decay before the moments enters them, as in Adam and SGD. AdamW's comes after them."""
    groups = [each.settings for each in torch.parameters]
    decayed = [group for group in groups if group.get("weight_decay")]
    makers = [maker for maker, _ in _closures(state.transformation)]
    stages = [stage for maker in makers for stage in _STAGES.get(maker, ())]
    is_visible = "moments" in stages or (torch.kind == PLAIN and "identity" in makers)
    if not decayed or not is_visible:
        return
    values = {value for name, value in _visible_settings(state) if name == "weight_decay"}
    if "decay" not in stages or values == {0}:
        yield f"weight_decay is 0 here and {decayed[0]['weight_decay']:g} there"
        return
    if len(decayed) < len(groups) and _MAY_MASK.isdisjoint(makers):
        yield "it decays all parameters and torch only some, so give it a mask"
    # Older versions of torch save the same for Adam as for AdamW, which leaves this None.
    is_after = decayed[0].get("decoupled_weight_decay", None if torch.kind == ADAM else False)
    if is_after and (stages[0], stages[-1]) == ("decay", "moments"):
        yield "its decay enters the moments and torch's does not, so use optax.adamw"
    elif is_after is False and (stages[0], stages[-1]) == ("moments", "decay"):
        yield "torch's decay enters the moments, so chain optax.add_decayed_weights before them"


def _missing_clipping(run: SavedTraining, state: OptaxState) -> Iterator[str]:
    """A Trainer clips by default, outside its optimizer."""
    arguments = run.tree.get("arguments") if run.is_trainer else None
    norm = arguments.get("max_grad_norm") if isinstance(arguments, dict) else None
    makers = {maker for maker, _ in _closures(state.transformation)}
    if norm and makers and makers.isdisjoint(("clip_by_global_norm", "inject_hyperparams")):
        yield f"the Trainer clips, so chain optax.clip_by_global_norm({norm}) first"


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
    """The injected hyperparameters, except scheduled ones, which hold their values of step 0."""
    scheduled = getattr(node, "hyperparams_states", {})
    return {k: v for k, v in getattr(node, "hyperparams", {}).items() if k not in scheduled}


def _closures(transformation: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name and closure variables of each Optax function in a transformation.

    Optax keeps its settings only in those closures.
    """
    pending, seen = [transformation], dict[int, Any]()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, optax.GradientTransformation):
            pending.append(value.update)
        elif isinstance(value, tuple | list | dict):
            pending += reversed(value.values() if isinstance(value, dict) else value)
        elif isinstance(owner := getattr(value, "__self__", value), optax.MultiSteps):
            pending.append(owner.inner_opt)
        elif inspect.isfunction(value) and str(value.__module__).startswith("optax."):
            variables = dict(_variables_of(value))
            yield value.__qualname__.partition(".")[0], variables
            pending += variables.values()


def _variables_of(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable was never given a value.
            yield name, cell.cell_contents
