"""Applies a metric to each layer and step of a run, with few tensors in memory at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxdata._files.paths import PathLike
from jaxdata._util.progress import Progress
from jaxdata.errors import DataError, warn, whole_number
from jaxdata.pythia._circuits import circuit_layers, circuits
from jaxdata.pythia._measures.named import MEASURES, Measure, measure_of
from jaxdata.pythia._measures.shapes import as_matrix, flattening, is_matrix, warn_of_channels
from jaxdata.pythia._measures.similarity import cka
from jaxdata.pythia._metrics import Metrics
from jaxdata.pythia._opening import open_metrics
from jaxdata.pythia._runs.choosing import Layers, Steps, listed, plain
from jaxdata.pythia._runs.published import METRICS_ROOT
from jaxdata.pythia._tables.table import Table

_MISLEADING_BIAS = 0.25
_ROWS_FOR_EACH_COLUMN = 5  # The least that Raghu et al. (2017) advise for CCA.


def analyze(
    metric: str | Callable[..., Any],
    size: str | PathLike | Metrics,
    *,
    root: PathLike = METRICS_ROOT,
    kind: str | None = None,
    steps: Steps = None,
    layers: Layers = None,
    reference: int | None = None,
    ov: bool = False,
    num_heads: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Table:
    """Measures each layer of a run at each step.

    Args:
        metric: The name of a metric, or a function. `cka`, `debiased_cka` and `pwcca` compare
            activations with those of the reference step. `effective_rank`,
            `proportional_effective_rank`, `stable_rank`, `condition_number`, `nuclear_norm` and
            `spectral_norm` measure weight matrices, and skip vectors. `norm`, `max_norm`, `gini`,
            `hoyer`, `distance` and `relative_distance` measure any weights. `gradient_similarity`
            compares consecutive gradients. A function gets a NumPy array, and if it takes two
            arguments, also that layer's array at the reference step. It returns a number, or None
            to skip the layer.
        size: The run to measure. It is an open run, anything that `run` takes, or the size of a
            published Pythia model, such as `"70m"`.
        root: Where the published sizes are, as for `metrics`. If it is given, `size` must be a
            size.
        kind: The tensors to measure: `"weights"`, `"activations"`, `"gradients"` or
            `"gradients_mini"`. The default is the metric's usual kind, or the kind that the run was
            opened for if that is not weights and suits the metric. If a checkpoint has several
            gradients, its value is the mean over them.
        steps: The steps to measure. By default, all are measured.
        layers: A glob of the layers to measure, or a list of globs. By default, all are measured.
        reference: The step to compare with, for metrics that compare. The default is the first step
            for distances, and otherwise the last.
        ov: Measures the OV circuit of each GPT-NeoX attention layer, or its gradient, instead of
            the layers themselves.
        num_heads: The number of attention heads, for `ov`. It is not needed for a published size,
            or for checkpoints with a `config.json`.
        progress: A function that is called with the number of bytes read so far, and their total.
        options: Other arguments for `run`, or for `metrics` if `size` is a size. An open run takes
            only `gradient_steps`.

    Returns:
        A `Table` with a row for each layer and a column for each step.
    """
    measure = measure_of(metric)
    compares = measure.against in ("first", "last")
    if kind is None and isinstance(size, Metrics):
        kind = _usual_kind(measure, size.kind)
    elif kind is None and measure.kind != "weights":  # Otherwise it is whatever the run holds.
        kind = measure.kind
    if kind is not None:
        _check_kind(measure, kind)
    if reference is not None:
        if not compares:
            raise DataError(f"{measure.name} does not use a reference step. Leave that out.")
        reference = whole_number("reference", plain(reference), 0)
    if num_heads is not None:
        num_heads = whole_number("num_heads", num_heads)

    source = open_metrics(size, kind, root=root, steps=steps, layers=layers, **options)
    _check_kind(measure, kind := source.kind)
    order = shown = (
        _with_two_gradients(source) if measure.against and not compares else source.steps
    )
    if compares:
        reference = shown[-(measure.against == "last")] if reference is None else reference
        order = [reference, *(step for step in shown if step != reference)]
        source = source if reference in shown else source.of(steps=order)
    names = list(circuit_layers(source)) if ov else _measurable(measure, source)
    # A stored run is read layer by layer. A model computes all layers at once, so it goes by step.
    cells = list(itertools.product(names, order))
    if source.is_computed:
        cells = [(name, step) for step in order for name in names]
    if ov:
        arrays = circuits(source, cells, num_heads, progress)
    else:
        places = [(key, name) for name, step in cells for key in source.keys_at(step)]
        arrays = source.arrays_at(places, progress, complete=True)
    values = _Measuring(measure, source, order).all(cells, arrays)

    if not (names := [n for n in names if any(values[n, step] is not None for step in shown)]):
        raise DataError(f"{measure.name} returned None for every layer. Return a number.")
    table = np.array([[values[name, step] for step in shown] for name in names], np.float64)
    if measure.name == "relative_distance" and np.isinf(table).any():
        infinite = [name for name, row in zip(names, table, strict=True) if np.isinf(row).any()]
        warn(
            f"{source.name}: relative_distance is infinite for layers that are all zeros at step "
            f"{reference}: {listed(infinite, 4)}. Use distance, a later reference, or other layers."
        )
    against = f" against step {reference:,}" if compares else ""
    subject = f"{'OV circuits of ' * ov}{kind}{against}, {source.title}"
    return Table(subject[0].upper() + subject[1:], measure.name, names, shown, table)


def _check_kind(measure: Measure, kind: str) -> None:
    if measure.against and kind.startswith("gradients") != (measure.kind == "gradients"):
        raise DataError(f"{measure.name} is not a measure of {kind}. Choose another kind.")


def _usual_kind(measure: Measure, own: str) -> str:
    """Prefers the kind that a run was opened for, unless it is weights or does not suit."""
    fits = not measure.against or own.startswith("gradients") == (measure.kind == "gradients")
    return own if own != "weights" and fits else measure.kind


def _measurable(measure: Measure, source: Metrics) -> list[str]:
    if not measure.of_matrices:
        return source.layers
    shapes = source.shapes
    if not (names := [n for n, shape in shapes.items() if is_matrix(source.kind, n, shape)]):
        raise DataError(
            f"{measure.name} measures matrices, but {source.name} has none among "
            f"{listed(shapes, 6)}. Choose other layers."
        )
    if source.kind == "activations":
        warn_of_channels(shapes, source.first.layout)
    else:
        ways = {name: flattening(name, shapes[name], source.first.layout) for name in names}
        if unsure := [
            f"{n!r} {shapes[n]} as {way}" for n, way in ways.items() if not way.is_certain
        ]:
            warn(
                f"{source.name} has tensors whose names and shapes do not show which axes are "
                f"inputs and which are outputs. {measure.name} measures {listed(unsure, 3)}. If a "
                "tensor's first axis counts layers or experts, name it in run's stacked "
                "(--stacked). To measure another matrix, give a function that reshapes it."
            )
    return names


def _with_two_gradients(source: Metrics) -> list[int]:
    single = [step for step in source.steps if len(source.gradient_steps(step)) < 2]
    problem = f"{source.name} has one gradient at step {listed(single)}, and a similarity needs two"
    if single == source.steps:
        raise DataError(
            f"{problem}. Give more gradient steps: num_gradient_steps to a Recorder, or "
            "gradient_batches to run."
        )
    if single:
        warn(f"{problem}, so those steps are left out.")
    return [step for step in source.steps if step not in single]


class _Measuring:
    """Applies a measure, and notes what the user should know about the values."""

    def __init__(self, measure: Measure, source: Metrics, steps: list[int]) -> None:
        self._measure, self._source = measure, source
        self._last_step = steps[-1]
        self._references: dict[str, Any] = {}
        self._doubt: tuple[float, str] = (0, "")
        """The worst case of too few rows: how bad it is, and the warning."""

    def all(
        self, cells: list[tuple[str, int]], arrays: Iterator[Any]
    ) -> dict[tuple[str, int], float | None]:
        """Measures each layer and step in `cells`, whose tensors `arrays` yields in that order.

        The first cell of each layer is its reference.
        """
        values, broken = {}, dict[str, list[int]]()
        for name, step in cells:
            own = itertools.islice(arrays, len(self._source.keys_at(step)))
            found = [self._value(name, step, each) for each in self._arguments(name, step, own)]
            numbers = [each for each in found if each is not None]
            values[name, step] = sum(numbers) / len(numbers) if numbers else None
            if any(map(self._is_broken, numbers)):
                broken.setdefault(name, []).append(step)
        next(arrays, None)  # Ends the transfer.
        if broken:
            name, steps = next(iter(broken.items()))
            verb = f"gives a {self._measure.name} of" if self._measure.is_users else "holds"
            others = f" So do {len(broken) - 1:,} other layers." * (len(broken) > 1)
            warn(
                f"{self._source.name}: {name!r} {verb} NaN or infinity at step "
                f"{listed(sorted(steps))}, so it has no value there.{others}"
            )
        if self._doubt[0]:
            warn(self._doubt[1])
        return values

    def _is_broken(self, value: float) -> bool:
        may_be_infinite = self._measure.name in ("condition_number", "relative_distance")
        return bool(np.isnan(value) or (np.isinf(value) and not may_be_infinite))

    def _arguments(self, name: str, step: int, arrays: Iterator[Any]) -> Iterable[tuple[Any, ...]]:
        own = (self._prepared(name, array) for array in arrays)
        if self._measure.against == "next gradient":
            return itertools.pairwise(own)
        if self._measure.against is None:
            return zip(own)
        reference = self._references.setdefault(name, array := next(own))
        if step == self._last_step:
            del self._references[name]
        return [(array, reference)]

    def _prepared(self, name: str, array: Any) -> Any:
        source = self._source
        if self._measure.is_users:  # NumPy's support for half precision is poor.
            is_narrow = "float" in array.dtype.name and array.dtype.itemsize < 4
            array = np.asarray(array, np.float32 if is_narrow else None)
            array.flags.writeable &= self._measure.against is None  # It may be the reference.
        elif self._measure.of_matrices and is_matrix(source.kind, name, array.shape):
            layout = source.first.layout if name in source.first.tensors else "torch"
            array = as_matrix(source.kind, name, array, layout)
        return array

    def _value(self, name: str, step: int, arguments: tuple[Any, ...]) -> float | None:
        place = f"{self._source.name}: {name!r} at step {step}"
        try:
            result = self._measure.function(*arguments)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        except Exception as error:  # An error in the user's function keeps its type.
            error.add_note(f"While measuring {place}, of shape {arguments[0].shape}.")
            raise
        if result is None:
            return None
        if (value := np.asarray(result)).shape or value.dtype.kind not in "biufV":
            raise DataError(
                f"{place}: {self._measure.name} must return one real number, and returned "
                f"{value.dtype} {value.shape}."
            )
        if self._source.kind == "activations" and self._measure.of_matrices:
            self._check_rows(place, float(value), *arguments)
        return float(value)

    def _check_rows(self, place: str, value: float, x: Any, y: Any = None) -> None:
        shape = f"only {len(x):,} rows of {x.shape[-1]:,} columns"
        if self._measure is MEASURES["cka"] and x is not y and len(x) > 3:
            unbiased = float(cka(x, y, debiased=True))
            size, least = value - max(unbiased, 0), _MISLEADING_BIAS
            message = (
                f"{place} has a CKA of {value:.2f}, and {unbiased:.2f} without the bias that comes "
                f"from {shape}. Use debiased_cka, or more rows."
            )
        elif self._measure is MEASURES["pwcca"]:
            size, least = x.shape[-1] / len(x), 1 / _ROWS_FOR_EACH_COLUMN
            message = (
                f"{place} has {shape}, so even noise would have a high PWCCA. Use "
                f"{_ROWS_FOR_EACH_COLUMN} times more rows than columns, or debiased_cka."
            )
        else:
            return
        if size > max(least, self._doubt[0]):
            self._doubt = size, message
