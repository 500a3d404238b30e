"""The public `suggest` function."""

from collections.abc import Sequence
from typing import Any

from jaxdata.checkpoints._rules.table import Rules
from jaxdata.checkpoints._weights import WeightsLike, weights_of


def suggest(
    source: WeightsLike, like: Any, *inputs: Any, keep: Sequence[str] = (), key: str | None = None
) -> Rules:
    """Finds the rules that load a torch model into yours, even if no names are alike.

    With a trace, candidate rules are tested against the recorded activations, and the result is
    checked as by `compare`. With only a checkpoint, shapes and names decide, and a warning lists
    the choices that rest on names alone.

    Args:
        source: A `Trace` or its file, or a checkpoint as for `restore`.
        like: The model, as for `restore`. Its own weights are not used, except those in `keep`.
        *inputs: The inputs to call the model with. The default is the trace's, as for `compare`.
        keep: Glob patterns of parameters that torch does not have, such as a new head.
        key: The part of the checkpoint to read, as for `read`.

    Returns:
        The rules. Their `ignore` lists the tensors that the model does not use.

    Raises:
        UndecidedError: If it cannot decide, or if the models differ under the best rules.
    """
    from jaxdata.checkpoints._suggesting.deciding import porter_for

    weights = weights_of(source, key=key)
    porter = porter_for(weights, like, inputs, keep)
    outcome = porter.by_trace(weights.trace) if weights.trace else porter.by_names()
    outcome.raise_if_undecided(weights.path, has_trace=weights.trace is not None)
    outcome.warn_of_doubts()
    return outcome.rules
