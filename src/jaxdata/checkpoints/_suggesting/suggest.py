"""`suggest`."""

from collections.abc import Sequence
from typing import Any

from jaxdata.checkpoints._rules.table import Rules
from jaxdata.checkpoints._weights import WeightsLike, weights_of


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
    from jaxdata.checkpoints._suggesting.deciding import porter_for

    weights = weights_of(source, key=key)
    porter = porter_for(weights, like, inputs, keep)
    outcome = porter.by_trace(weights.trace) if weights.trace else porter.by_names()
    outcome.raise_if_undecided(weights.path, has_trace=weights.trace is not None)
    outcome.warn_of_doubts()
    return outcome.rules
