"""A measure for each layer and step of a run, with few tensors in memory at a time."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._files.paths import PathLike
from jaxdata._util.progress import Progress, transfer
from jaxdata.errors import DataError, check_choice, warn, whole_number
from jaxdata.pythia import _analyses
from jaxdata.pythia._layers import as_globs
from jaxdata.pythia._metrics import Metrics, by_increments, metrics
from jaxdata.pythia._run import METRICS_ROOT, Key, Steps, listed, plain
from jaxdata.pythia._table import Table


def _similarity(one: Any, other: Any) -> Any:
    if one.shape != other.shape:
        raise DataError(f"its gradients have the shapes {one.shape} and {other.shape}.")
    return _analyses.gradient_similarity(np.stack([one, other]))


# Each metric's function, and the kind of tensors that it usually measures.
_METRICS: dict[str, tuple[Callable[..., Any], str]] = {
    "cka": (_analyses.cka, "activations"),
    "effective_rank": (_analyses.effective_rank, "weights"),
    "proportional_effective_rank": (
        functools.partial(_analyses.effective_rank, proportional=True),
        "weights",
    ),
    "gradient_similarity": (_similarity, "gradients"),
    "norm": (_analyses.norm, "weights"),
}
_HEADS = {"14m": 4, "70m": 8, "160m": 12, "410m": 16, "1b": 8, "1.4b": 16, "2.8b": 32, "6.9b": 32}
_QKV, _DENSE = "query_key_value", "dense"


def analyze(
    metric: str,
    size: str,
    *,
    root: PathLike = METRICS_ROOT,
    kind: str | None = None,
    steps: Steps = None,
    layers: str | Sequence[str] | None = None,
    reference: int | None = None,
    ov: bool = False,
    num_heads: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Table:
    """The table of a metric by layer and step.

    Args:
        metric: `cka` (of activations), `effective_rank`, `proportional_effective_rank` or `norm`
            (of weights), or `gradient_similarity`.
        kind: Other tensors than those. Over gradients, a checkpoint's value is the mean over its
            gradient steps.
        reference: The step that `cka` compares with; by default the last of `steps`.
        ov: Measures each attention's OV circuit, or its gradient, instead of the layers.
        num_heads: For `ov`, if the size is not one of Pythia's.
        progress: Is given the bytes read, and their total.
        options: These and the other arguments go to `metrics`.
    """
    check_choice("metric", metric, _METRICS)
    kind = kind or _METRICS[metric][1]
    of_gradients = kind in ("gradients", "gradients_mini")
    if metric in ("cka", "gradient_similarity") and of_gradients == (metric == "cka"):
        raise DataError(f"{metric} is not a measure of {kind}. Leave out kind.")
    if reference is not None and metric != "cka":
        raise DataError(f"Only cka compares with a reference step, and {metric} does not.")
    if reference is not None:
        reference = whole_number("reference", plain(reference), 0)
    if num_heads is not None:
        num_heads = whole_number("num_heads", num_heads)
    layers = as_globs(layers)  # An iterator would be spent by its first use.
    source = metrics(kind, size, root=root, steps=steps, layers=layers, **options)
    steps = shown = source.steps
    if metric == "cka":
        reference = shown[-1] if reference is None else reference
        steps = [reference, *(step for step in shown if step != reference)]
        if reference not in shown:
            source = metrics(kind, size, root=root, steps=steps, layers=layers, **options)
    if metric == "gradient_similarity":
        steps = shown = _with_two_gradients(source)
    groups = [source.keys_at(step) for step in steps]

    if ov:
        weights = None
        if of_gradients:
            options.pop("gradient_steps", None)
            weights = metrics("weights", size, root=root, steps=steps, **options)
        names, matrices = _circuits(source, weights, groups, num_heads or _heads(size), progress)
    else:
        names = source.layers
        places = [(key, name) for name in names for keys in groups for key in keys]
        matrices = source.arrays_at(places, progress, complete=True)
    rows = [_row(metric, matrices, groups, f"{source.name}: {name!r}") for name in names]
    next(matrices, None)  # Ends the transfer.
    values = np.array([[row[step] for step in shown] for row in rows])
    against = f" against step {reference:,}" if metric == "cka" else ""
    subject = f"{'OV circuits of ' * ov}{kind}{against}, {size}"
    return Table(subject[0].upper() + subject[1:], metric, names, shown, values)


def _row(
    metric: str, matrices: Iterator[Any], groups: list[list[Key]], place: str
) -> dict[int, float]:
    """One layer's value at each step. For `cka`, the first group is the reference."""
    row, reference, measure = {}, None, _METRICS[metric][0]
    for keys in groups:
        own = itertools.islice(matrices, len(keys))
        inputs: Iterable[tuple[Any, ...]] = zip(own)
        if metric == "gradient_similarity":
            inputs = itertools.pairwise(own)
        elif metric == "cka":
            matrix = next(own)
            reference = matrix if reference is None else reference
            inputs = [(matrix, reference)]
        values = []
        for arguments in inputs:
            try:
                if (value := measure(*arguments)).ndim:
                    raise DataError(
                        f"{metric} is of matrices, and this is {arguments[0].shape}. Choose with "
                        "layers=."
                    )
                values.append(float(value))
            except DataError as error:
                raise DataError(f"{place} at step {keys[0].step}: {error}") from None
        row[keys[0].step] = float(np.mean(values))
    if broken := [step for step, value in row.items() if not np.isfinite(value)]:
        warn(f"{place} holds NaN or infinity at step {listed(broken)}, so has no value there.")
    return row


def _with_two_gradients(source: Metrics) -> list[int]:
    single = [step for step in source.steps if len(source.gradient_steps(step)) < 2]
    problem = f"{source.name} has one gradient at step {listed(single)}, and a similarity needs two"
    if single == source.steps:
        raise DataError(f"{problem}. Give more gradient steps.")
    if single:
        warn(f"{problem}, so that is left out.")
    return [step for step in source.steps if step not in single]


def _heads(size: str) -> int:
    if size not in _HEADS:
        raise DataError(
            f"The OV circuit needs the number of heads of {size}. Give num_heads (--num-heads)."
        )
    return _HEADS[size]


def _circuits(
    source: Metrics,
    weights: Metrics | None,
    groups: list[list[Key]],
    num_heads: int,
    progress: Progress | None,
) -> tuple[list[str], Iterator[Any]]:
    """If there are `weights` apart from it, `source` holds gradients."""
    blocks = [name.removesuffix(_QKV) for name in source.layers if name.endswith(_QKV)]
    if source.kind == "activations" or not blocks:
        raise DataError(
            f"An OV circuit needs the weights or gradients of a layer named *{_QKV}. Have one "
            "among the layers, such as with '*.layers.0.*'."
        )
    parts = _QKV, _DENSE
    places = [(key, b + part) for b in blocks for keys in groups for key in keys for part in parts]
    steps = [Key(keys[0].step, None) for keys in groups]
    weight_places = [(key, b + part) for b in blocks for key in steps for part in parts]
    total = source.cost(places) + (weights.cost(weight_places) if weights else 0)
    make: Any = _analyses.ov_gradient if weights else _analyses.ov_circuit

    def circuits() -> Iterator[Any]:
        with transfer(total, progress, remote=source.is_remote) as advance:
            tensors = source.arrays_at(places, by_increments(advance), complete=True)
            others = (
                weights.arrays_at(weight_places, by_increments(advance)) if weights else iter(())
            )
            for block, keys in itertools.product(blocks, groups):
                at = list(itertools.islice(others, len(parts)))
                for key in keys:
                    pair = next(tensors), next(tensors)
                    try:
                        circuit = make(*at, *pair, num_heads)
                    except DataError as error:
                        place = f"{source.name}: {block + _QKV!r} at step {key.step}"
                        raise DataError(f"{place}: {error}") from None
                    yield circuit
            next(tensors, None), next(others, None)

    return [f"{block}ov" for block in blocks], circuits()
