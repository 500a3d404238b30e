"""Says in words why the first check failed."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxdata.checkpoints._comparing.causes import Cause, Suspects
from jaxdata.checkpoints._comparing.checks import RESULT, Check
from jaxdata.checkpoints._comparing.judging import Judge
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._tracing.alignment import relative_error
from jaxdata.checkpoints._tracing.trace import ModuleCall

RETURN_THE_SAME = (
    "So they cannot be compared. Have both return the same thing. If you ported only a part of "
    "torch's model, record only that module."
)


def best_cause(suspects: Suspects, causes: Iterable[Cause], limit: float) -> Cause | None:
    """The change that brings the error lowest, if that is under `limit`."""
    tried = ((suspects.error_with(cause), cause) for cause in causes)
    error, cause = min(tried, key=lambda each: each[0], default=(limit, None))
    return cause if error < limit else None


def explain(
    judge: Judge,
    check: Check,
    suspects: Suspects,
    cause: Cause | None,
    target: Target,
    matched: Match,
) -> tuple[str, str]:
    """The layer at fault, and the hint."""
    layer = check.layer
    if misplaced := _other_output(judge, check):
        return RESULT, f"{misplaced} Or else: {cause.hint}" if cause else misplaced
    if cause and cause.layer is not None:
        index = layer[layer.index("[") :] if "[" in layer else ""
        return cause.layer + index, cause.hint
    if check.side == "output" and layer != RESULT:
        twin = check.torch_call.path or "torch"
        where = (
            f"{layer or 'The model'} gets the same input as {twin}, but gives a different output."
        )
    else:
        before = ", ".join(dict.fromkeys(each.layer for each in suspects.feeding)) or "the input"
        after = "the output" if layer == RESULT else layer
        where = f"The layers agree, and the code between {before} and {after} does not."
        if not suspects.feeding and check.side == "input":
            where += " If the model takes its inputs in another order or layout, give them."
    why = cause.hint if cause else _training_mode(judge, check, suspects, target)
    why = why or _other_weights(judge, suspects, matched) or _where_to_look(judge, check, suspects)
    return layer, f"{where} {why}".strip()


def _training_mode(judge: Judge, check: Check, suspects: Suspects, target: Target) -> str | None:
    if suspects.uses("random_bits", "threefry2x32"):
        return (
            "It draws random numbers. If Dropout is in training mode, call model.eval(), or pass "
            "deterministic=True. Give any other noise to both models as an input."
        )
    for name in suspects.parameters:
        statistics = [
            n
            for key, n in target.inside[target.leaves[name].place[:-1]].items()
            if key in ("mean", "var")
        ]
        if check.side == "output" and set(statistics) - set(suspects.parameters):
            return "BatchNorm is in training mode. Call model.eval(), or set use_running_average."
    for call in [check.torch_call, *_between(judge, check, suspects.feeding)]:
        is_random = "Dropout" in call.kind and call.settings.get("p")
        if call.settings.get("training") and (is_random or "BatchNorm" in call.kind):
            return f"torch's {call.path} was in training mode. Call eval() there, and record again."
    return None


def _other_output(judge: Judge, check: Check) -> str | None:
    if check.pair is None:
        return None
    ours = judge.program.compute(check.value, judge.known)
    if ours.size != np.prod(shape := check.pair.tensor.shape):
        return f"An output has the shape {ours.shape}, and torch's {shape}. {RETURN_THE_SAME}"
    for key, tensor in judge.trace.calls[0].outputs.items():
        pair = dataclasses.replace(check.pair, tensor=tensor)
        if judge.agrees(dataclasses.replace(check, pair=pair), ours):
            return (
                f"In the place of torch's output {check.pair.key!r}, the model returns {key!r}. "
                "Return the outputs in torch's order, or in a dict with torch's keys."
            )
    if judge.agrees(dataclasses.replace(check, pair=None), ours):
        return "The output has torch's values in another order."
    return None


def _other_weights(judge: Judge, suspects: Suspects, matched: Match) -> str | None:
    for name in suspects.parameters:
        if recipe := matched.recipes.get(name):
            ours = np.asarray(judge.known[judge.program.value_of[name]])
            if (
                relative_error(ours, recipe.make(matched.offer.tensors).read())
                > judge.least_tolerance
            ):
                return f"{name} does not have the values that the rules give it."
    return None


def _between(judge: Judge, check: Check, feeding: Sequence[Check]) -> list[ModuleCall]:
    """The innermost torch calls that ran between the `feeding` checks and this one."""
    calls = judge.trace.calls
    places = {id(call): at for at, call in enumerate(calls)}
    start = max((places[id(each.torch_call)] for each in feeding), default=0) + 1
    stop = len(calls) if check.layer == RESULT else places[id(check.torch_call)]
    paths = [*(call.path for call in calls[1:]), ""]
    return [
        calls[at] for at in range(start, stop) if not paths[at].startswith(f"{calls[at].path}.")
    ]


def _where_to_look(judge: Judge, check: Check, suspects: Suspects) -> str:
    if suspects.uses("sin", "cos"):
        return (
            "Look at its sines and cosines, as in a rotary embedding: check their base, their "
            "positions, and whether it rotates two halves or adjacent pairs."
        )
    if check.side == "output" and check.layer != RESULT:
        settings = ", ".join(
            f"{k}={v!r}" for k, v in check.torch_call.settings.items() if k != "training"
        )
        said = f"torch's is {check.torch_call.kind}({settings:.300})."
        if "Norm" in check.torch_call.kind and suspects.uses("max"):
            said += " Flax's norms lose precision on a large mean, unless use_fast_variance=False."
        return said
    kinds = [call.kind for call in _between(judge, check, suspects.feeding)]
    return f"There torch runs {', '.join(kinds[:8])}." if kinds else ""
