"""`suggest`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxdata.checkpoints._comparing.report import Comparison
from jaxdata.checkpoints._rules.table import Rules, globs
from jaxdata.checkpoints._weights import WeightsLike, weights_of
from jaxdata.errors import DataError, warn

if TYPE_CHECKING:
    from jaxdata.checkpoints._suggesting.deciding import Outcome

_MOST_LINES = 20


class UndecidedError(DataError):
    """`suggest` could not decide, or the model differs from torch's under the best rules found.

    Attributes:
        rules: Those found so far.
        comparison: What `compare` says of them, if they are complete and there is a trace.
    """

    rules: Rules
    comparison: Comparison | None = None


def suggest(
    source: WeightsLike, like: Any, *inputs: Any, keep: Sequence[str] = (), key: str | None = None
) -> Rules:
    """Writes the rules for a model that need share no name with its torch twin.

    With a trace, candidates are tried against the recorded activations, and the result is proved
    as by `compare`. With only a checkpoint, shapes and names decide, and a warning lists the
    choices that rest on names alone. Where it cannot decide, it raises `UndecidedError`.

    Args:
        source: A trace or its file; or a checkpoint, as for `restore`.
        like: The model, as for `restore`. Its own weights are not used.
        inputs: The model's own, as for `compare`.
        keep: Globs of parameters that torch does not have.
        key: As for `read`.
    """
    outcome = suggestion(source, like, inputs, keep, key)
    if outcome.comparison is None:
        unproved = f" These rest on names alone: {', '.join(outcome.unproved)}." * bool(
            outcome.unproved
        )
        unused = f" The model has no use for {', '.join(outcome.rules.ignore)}." * bool(
            outcome.rules.ignore
        )
        warn(
            f"With no trace, the rules are not proved.{unproved}{unused} Nor can shapes show a flatten's "
            "order, rotary pairs or a norm's 1 + w. To prove them, give suggest what record returns."
        )
    elif not outcome.comparison.ok:
        warn(f"The rules are right, but the model differs slightly. {outcome.comparison.hint}")
    elif outcome.unproved:
        warn(
            f"The trace cannot tell these rules from others, so they rest on names: {', '.join(outcome.unproved)}. "
            "That happens with untrained weights, and with parameters that no output depends on."
        )
    return outcome.rules


def suggestion(
    source: WeightsLike, like: Any, inputs: tuple[Any, ...], keep: Sequence[str], key: str | None
) -> "Outcome":
    from jaxdata.checkpoints._matching.match import is_in_flax_layout, kept_by
    from jaxdata.checkpoints._matching.models import target_of
    from jaxdata.checkpoints._suggesting.deciding import Porter
    from jaxdata.checkpoints._tracing.calling import traced_model

    weights = weights_of(source, key=key)
    if (trace := weights.trace) or inputs:
        in_eval_mode = trace is not None and not trace.calls[0].settings.get("training")
        target, program = traced_model(like, trace, inputs, in_eval_mode=in_eval_mode)
    else:
        target, program = target_of(like), None
    if not trace and is_in_flax_layout(weights, target):
        raise DataError(
            f"{weights.path} is in Flax's layout. suggest needs torch's checkpoint, or a trace."
        )
    kept = kept_by(target, globs("keep", keep), ())
    porter = Porter(weights, target, program, [name for name in target.leaves if name in kept])
    outcome = porter.by_trace(trace) if trace else porter.by_names()
    outcome.rules.keep = globs("keep", keep)
    if outcome.open:
        lines = "".join(f"\n  {line}" for line in outcome.open[:_MOST_LINES])
        fix = (
            "Name parameters that torch lacks in keep, or write"
            if trace
            else "Give a trace from record, or write"
        )
        raise _undecided(
            outcome, f"{weights.path} leaves these choices open:{lines}\n{fix} these rules by hand."
        )
    if (report := outcome.comparison) is not None and not outcome.is_close:
        raise _undecided(
            outcome,
            f"Under the best rules found, the model differs from {weights.path}, first at {report.first}. "
            f"{report.hint}\nFix the model, or the rule for that layer; compare shows each layer.",
        )
    return outcome


def _undecided(outcome: "Outcome", message: str) -> UndecidedError:
    error = UndecidedError(
        f"{message} The rules so far, which are this error's .rules:\n{outcome.rules!r}"
    )
    error.rules, error.comparison = outcome.rules, outcome.comparison
    return error
