"""Says which of torch's outputs each of a model's outputs must equal."""

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._rules.recipes import only_splits
from jaxdata.checkpoints._tracing.alignment import Aligned, measured, permutations_of
from jaxdata.checkpoints._tracing.program import Program, Value
from jaxdata.checkpoints._tracing.trace import Trace


@dataclasses.dataclass(frozen=True)
class ResultPair:
    key: str
    """The key of torch's output."""
    tensor: Lazy
    may_be_channels_last: bool

    def align(self, ours: np.ndarray, real: np.ndarray | None) -> Aligned | None:
        """Measures an output. Its axes may be in another order only if the shapes show it."""
        theirs = self.tensor.read()
        views = [theirs]
        if self.may_be_channels_last and theirs.ndim > 2:
            views.append(np.moveaxis(theirs, 1, -1))
        fitting = [each for each in views if _regroups(each.shape, ours.shape)]
        if not fitting:
            moved = (x for x in permutations_of(theirs.squeeze()) if _regroups(x.shape, ours.shape))
            fitting = [each for each in [next(moved, None)] if each is not None]
        found = (measured(ours, each.reshape(ours.shape), real) for each in fitting)
        return min(found, key=lambda each: each.error, default=None)


def paired_results(program: Program, trace: Trace, kept: Collection[str]) -> dict[str, ResultPair]:
    """Pairs outputs by key. Any other takes torch's next output of the same size."""
    theirs, new = dict(trace.calls[0].outputs), after_new_head(program, kept)
    ours = {key: value for key, value in program.outputs.items() if value not in new}
    # A position means the same on both sides only if they return equally many things.
    is_alike = program.outputs.keys() == theirs.keys()
    keys = {key: key for key in ours if key in theirs and (is_alike or key[:1].isalpha())}
    for key, value in ours.items():
        own = program.types[value]
        fitting = (
            other
            for other, each in theirs.items()
            if (math.prod(each.shape), is_float(each.dtype)) == (own.size, is_float(own.dtype))
        )
        if key not in keys and (free := [x for x in fitting if x not in keys.values()]):
            keys[key] = free[0]
    has_channels = any(
        call.kind.startswith("Conv") and call.kind[-1] == "d" for call in trace.calls
    )
    return {k: ResultPair(keys[k], theirs[keys[k]], has_channels) for k in ours if k in keys}


def after_new_head(program: Program, kept: Collection[str]) -> set[Value]:
    """The outputs that depend on a new head: a kept layer that feeds no loaded layer."""
    if not kept:
        return set()
    old = (
        each.outputs[0]
        for each in program.operations
        if any(program.origins[v] not in kept for v in each.inputs if v in program.origins)
    )
    new = {x for x in program.calls if x.outer and x.leaves and x.leaves.keys() <= set(kept)}
    head = {each for each in program.operations if each.call in new} - {*program.segment(old, ())}
    return {value for value in program.results if head.intersection(program.segment([value], ()))}


def _regroups(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return math.prod(one) == math.prod(other) and (
        only_splits(one, other) or only_splits(other, one)
    )
