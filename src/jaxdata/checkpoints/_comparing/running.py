"""Goes through a model's checks in order, and makes the report."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints._comparing.causes import Suspects
from jaxdata.checkpoints._comparing.checks import RESULT, Check, checks_for
from jaxdata.checkpoints._comparing.hints import best_cause, explain
from jaxdata.checkpoints._comparing.judging import Judge
from jaxdata.checkpoints._comparing.report import Comparison, LayerResult
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._tracing.alignment import tolerance_of
from jaxdata.checkpoints._tracing.program import Program
from jaxdata.checkpoints._tracing.trace import Trace

_ROUNDING = 5e-7  # Below this, no cause is looked for.
_EXPLAINED = 5  # A cause must make the error this many times smaller.
_PILING_UP = 20  # The whole model may be off by this many times a layer's tolerance.


@np.errstate(all="ignore")  # Masks and wrong guesses overflow.
def compare_program(
    program: Program,
    trace: Trace,
    target: Target,
    matched: Match,
    arrays: Mapping[str, Any],
    tolerance: float | None = None,
) -> Comparison:
    parameters = {value: jnp.asarray(arrays[name]) for value, name in program.leaves.items()}
    least = tolerance or tolerance_of(*{each.dtype for each in parameters.values()})
    judge = Judge(program, trace, dict(parameters), least)
    checks = checks_for(program, target, matched, trace)
    checks = [each for each in checks if each.layer != RESULT] + _results(judge, checks, matched)
    rows: dict[object, LayerResult] = {}
    fault: tuple[str, str] | None = None
    for number, check in enumerate(checks):
        ours = program.compute(check.value, judge.known)
        found, limit = judge.nearest(check, ours), judge.tolerance(check)
        row = rows.setdefault(check.call or check, LayerResult(check.layer, check.twin.path))
        differs = found is None or found.error > limit
        # An output of another size is a fault only if the input was torch's.
        means_nothing = not check.is_binding or (found is None and row.input_error is None)
        if differs and (
            means_nothing or judge.is_another_form(check, ours, found, checks[number + 1 :])
        ):
            judge.accept(check, ours, None)
            continue
        error = float("inf") if found is None else found.error
        setattr(row, f"{check.side}_error", error)
        if fault is None and (differs or (error > _ROUNDING and tolerance is None)):
            suspects = Suspects(judge, check, target, matched, checks[:number])
            causes = suspects.causes() if differs else suspects.small_causes()
            cause = best_cause(suspects, causes, min(limit * _PILING_UP, error / _EXPLAINED))
            if differs := differs or cause is not None:
                fault = explain(judge, check, suspects, cause, target, matched)
        row.ok &= not differs
        judge.accept(check, ours, found)
    results = [each for each in checks if each.layer == RESULT]
    errors = [each.error for each in judge.whole_model(results, parameters) if each]
    whole = max(errors, default=None)
    fault = fault or _whole_model_fault(judge, results, whole)
    first, hint = fault or (None, "")
    unpaired = sorted(target.leaves.keys() - matched.recipes.keys())
    return Comparison(first, hint, list(rows.values()), whole, unpaired)


def _results(judge: Judge, checks: list[Check], matched: Match) -> list[Check]:
    """The results that torch has too. A model may also end where one of torch's modules does."""
    results = [each for each in checks if each.layer == RESULT]
    types, trace = judge.program.types, judge.trace
    last = next(
        (call for call in reversed(judge.program.calls) if call.leaves and call.outer), None
    )
    if last and last.leaves.keys() <= matched.kept.keys():  # A new head: the body is what counts.
        body = [each for each in checks if each.call and each.is_binding and each.theirs]
        return [dataclasses.replace(each, layer=RESULT, call=None) for each in body[-1:]]

    def sized(check: Check, tensors: Any) -> Check:
        own = types[check.value]
        fit = [
            x
            for x in tensors
            if math.prod(x.shape) == own.size and is_float(x.dtype) == is_float(own.dtype)
        ]
        return dataclasses.replace(check, theirs=list({x.identity: x for x in fit}.values()))

    found = [sized(each, each.theirs) for each in results]
    if not any(each.theirs for each in found):
        inner = [x for call in trace.calls for x in call.outputs.values()]
        found = [sized(each, inner) for each in results]
    return [each for each in found if each.theirs]


def _whole_model_fault(
    judge: Judge, results: list[Check], error: float | None
) -> tuple[str, str] | None:
    if error is None:
        ours = [judge.program.types[value].shape for value in judge.program.results]
        theirs = [each.shape for each in judge.trace.calls[0].outputs.values()]
        return RESULT, (
            f"The model returns {ours}, and torch's {theirs[:8]}, so they cannot be compared. Have "
            "both return the same thing, on the same inputs."
        )
    if error > min(
        _PILING_UP * max(map(judge.tolerance, results)), max(0.15, judge.least_tolerance)
    ):
        return (
            RESULT,
            "Each layer agrees on torch's input, but their small differences add up to too much.",
        )
    return None
