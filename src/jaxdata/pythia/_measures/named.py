"""The metrics that `analyze` knows by name, and the user's own functions."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jaxdata.errors import DataError, check_choice
from jaxdata.pythia._measures import magnitudes, similarity, spectra


@dataclasses.dataclass(frozen=True)
class Measure:
    name: str
    function: Callable[..., Any]
    kind: str = "weights"
    """The tensors that it usually measures."""
    of_matrices: bool = False
    against: Literal["first", "last", "next gradient"] | None = None
    """What the function's second argument is, if it has one."""
    is_users: bool = False


def _consecutive(one: np.ndarray, other: np.ndarray) -> Any:
    if one.shape != other.shape:
        raise DataError(f"its gradients have the shapes {one.shape} and {other.shape}.")
    return similarity.gradient_similarity(np.stack([one, other]))


_of_matrix = functools.partial(Measure, of_matrices=True)
_of_activations = functools.partial(_of_matrix, kind="activations", against="last")
MEASURES = {
    each.name: each
    for each in (
        _of_activations("cka", similarity.cka),
        _of_activations("debiased_cka", functools.partial(similarity.cka, debiased=True)),
        _of_activations("pwcca", similarity.pwcca),
        _of_matrix("effective_rank", spectra.effective_rank),
        _of_matrix(
            "proportional_effective_rank",
            functools.partial(spectra.effective_rank, proportional=True),
        ),
        _of_matrix("stable_rank", spectra.stable_rank),
        _of_matrix("condition_number", spectra.condition_number),
        _of_matrix("nuclear_norm", spectra.nuclear_norm),
        _of_matrix("spectral_norm", spectra.spectral_norm),
        Measure("norm", magnitudes.norm),
        Measure("max_norm", magnitudes.max_norm),
        Measure("gini", magnitudes.gini),
        Measure("hoyer", magnitudes.hoyer),
        Measure("distance", magnitudes.distance, against="first"),
        Measure(
            "relative_distance",
            functools.partial(magnitudes.distance, relative=True),
            against="first",
        ),
        Measure("gradient_similarity", _consecutive, "gradients", against="next gradient"),
    )
}


def measure_of(metric: str | Callable[..., Any]) -> Measure:
    if not callable(metric):
        check_choice("metric", metric, MEASURES)
        return MEASURES[metric]
    if known := _built_in(metric):
        return known
    if (count := _arguments_needed(metric)) > 2:
        raise DataError(
            f"A metric takes one array, or one and its reference, and {metric!r} needs {count}."
        )
    name = getattr(getattr(metric, "func", metric), "__name__", "")
    name = name if name.isidentifier() else "value"
    return Measure(name, metric, against="last" if count == 2 else None, is_users=True)


def _built_in(metric: Callable[..., Any]) -> Measure | None:
    """Recognises one of our own functions, even in a `partial`, so it acts as its name would."""

    def parts(function: Any) -> tuple[Any, list[str]]:
        """The function inside, and the flags that are switched on."""
        if not isinstance(function, functools.partial) or function.args:
            return function, []
        return function.func, [name for name, on in function.keywords.items() if on is not False]

    function, given = parts(metric)
    if function is similarity.gradient_similarity:
        return MEASURES["gradient_similarity"]
    # `partial(cka, y=fixed)` needs no reference step, but still takes activations as matrices.
    flags = [name for name in given if name not in ("y", "start")]
    known = next((m for m in MEASURES.values() if parts(m.function) == (function, flags)), None)
    if known and flags != given:
        return dataclasses.replace(known, function=metric, against=None)
    return known


def _arguments_needed(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some functions that are written in C have no signature.
        return 1
    by_position = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return sum(each.kind in by_position and each.default is each.empty for each in parameters)
