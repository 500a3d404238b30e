"""The OV circuits of a run's attention layers, or their gradients."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from jaxdata._util.progress import Progress, by_increments, transfer
from jaxdata.errors import DataError
from jaxdata.pythia._measures.attention import ov_circuit, ov_gradient
from jaxdata.pythia._metrics import Metrics
from jaxdata.pythia._runs.choosing import Key

_QKV = re.compile(r"(.*)query_key_value(|\.weight|\.kernel)", re.DOTALL)


def circuit_layers(source: Metrics) -> dict[str, tuple[str, str]]:
    """Maps the name of each circuit to the names of the two layers that it is made of."""
    found = list(filter(None, map(_QKV.fullmatch, source.layers)))
    if source.kind == "activations" or not found:
        raise DataError(
            "An OV circuit needs the weights or gradients of a layer named *query_key_value. "
            "Choose layers that include one, such as '*.layers.0.*'."
        )
    return {f"{each[1]}ov": (each[0], f"{each[1]}dense{each[2]}") for each in found}


def circuits(
    source: Metrics, cells: list[tuple[str, int]], num_heads: int | None, progress: Progress | None
) -> Iterator[Any]:
    """Yields the circuit of each name and step, or for gradients, its gradient at each one."""
    if (num_heads := num_heads or source.first.num_heads) is None:
        raise DataError(
            f"The OV circuit needs the number of heads of {source.title}. Give num_heads "
            "(--num-heads)."
        )
    layers = circuit_layers(source)
    weights = None if source.kind == "weights" else source.of("weights", steps=source.steps)
    places = [(k, n) for name, step in cells for k in source.keys_at(step) for n in layers[name]]
    weight_places = [(Key(step, None), n) for name, step in cells for n in layers[name]]
    total = source.cost(places) + (weights.cost(weight_places) if weights else 0)
    make: Any = ov_gradient if weights else ov_circuit
    with transfer(total, progress, remote=source.is_remote) as advance:
        tensors = source.arrays_at(places, by_increments(advance), complete=True)
        others = weights.arrays_at(weight_places, by_increments(advance)) if weights else iter(())
        for name, step in cells:
            at, qkv = list(itertools.islice(others, 2)), layers[name][0]
            for _ in source.keys_at(step):
                arrays = [*at, next(tensors), next(tensors)]
                try:
                    yield make(*(x.T if qkv.endswith("kernel") else x for x in arrays), num_heads)
                except DataError as error:
                    raise DataError(f"{source.name}: {qkv!r} at step {step}: {error}") from None
        next(tensors, None), next(others, None)
