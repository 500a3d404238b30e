"""Goes through a model's checks in order, and makes the report."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdata.checkpoints._comparing.causes import Suspects
from jaxdata.checkpoints._comparing.checks import RESULT, Check, checks_for
from jaxdata.checkpoints._comparing.hints import RETURN_THE_SAME, best_cause, explain
from jaxdata.checkpoints._comparing.judging import Judge
from jaxdata.checkpoints._comparing.report import Comparison, LayerResult
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._matching.target import Target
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
    judge = Judge(program, trace, dict(parameters), tolerance)
    checks = checks_for(program, target, matched, trace)
    rows: dict[object, LayerResult] = {}
    fault: tuple[str, str] | None = None
    for number, check in enumerate(checks):
        ours = program.compute(check.value, judge.known)
        found, limit = judge.nearest(check, ours), judge.tolerance(check)
        twin = check.pair.key if check.pair else check.torch_call.path
        row = rows.setdefault(check.call or check, LayerResult(check.layer, twin))
        differs = found is None or found.error > limit
        # An output of another size is a fault only if the input was torch's.
        means_nothing = not check.must_agree or (
            found is None and row.input_error is None and not check.pair
        )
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
    compared = {each.value for each in results}
    unpaired += [f"output {k}".strip() for k, v in program.outputs.items() if v not in compared]
    return Comparison(first, hint, list(rows.values()), whole, unpaired)


def _whole_model_fault(
    judge: Judge, results: list[Check], error: float | None
) -> tuple[str, str] | None:
    if error is None:
        ours = [judge.program.types[value].shape for value in judge.program.results]
        theirs = [each.shape for each in judge.trace.calls[0].outputs.values()]
        return RESULT, f"The model returns {ours}, and torch's {theirs[:8]}. {RETURN_THE_SAME}"
    if error > min(
        _PILING_UP * max(map(judge.tolerance, results)), max(0.15, judge.least_tolerance)
    ):
        return (
            RESULT,
            "Each layer agrees on torch's input, but their small differences add up to too much.",
        )
    return None
