"""Applies permutations to tensors, in NumPy or JAX.

All groups' permutations lie end to end in one vector of *shifts*: for each unit, how far it is to
the unit that takes its place. A tensor then needs one gather for each axis, however many groups
and layers it has.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._util.ranges import offsets_of
from jaxdata.weights._symmetry.structure import PermutationGroup, Region, TensorPlan


class Units:
    """Numbers the units of all groups. Those of one permutation are consecutive."""

    def __init__(self, groups: Sequence[PermutationGroup]) -> None:
        self.groups = groups
        self.shapes = [(*(groups[each].size for each in g.within), g.size) for g in groups]
        self.starts = offsets_of([math.prod(shape) for shape in self.shapes])
        self.count = int(self.starts[-1])
        sizes = np.array([g.size for g in groups], np.int64)
        sizes = sizes.repeat(np.diff(self.starts) // sizes)
        self.permutations = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        """For each unit, the number of the permutation that it takes part in."""

    def shifts(self, xp: Any, ranks: Any) -> Any:
        """Sorts the units of each permutation by their ranks, all in one sort."""
        order = xp.lexsort((ranks, xp.broadcast_to(self.permutations, ranks.shape)))
        return (order - np.arange(self.count).reshape((1,) * (ranks.ndim - 1) + (-1,))).astype(
            np.int32
        )

    def of(self, group: int) -> slice:
        return slice(self.starts[group], self.starts[group + 1])


class AxisMove(NamedTuple):
    """Position i takes the value at `i + sum(shifts[units] * steps)`, broadcast to the tensor."""

    axis: int
    units: np.ndarray
    steps: np.ndarray


def moves_of(plan: TensorPlan, units: Units) -> list[AxisMove]:
    """Outer groups move first, since an inner permutation goes by their new positions."""
    depths: dict[int, int] = {}
    for digit in (digit for region in plan.regions for digit in region.digits):
        if digit.group is not None:
            depth = len(units.groups[digit.group].within)
            depths[digit.axis] = min(depths.get(digit.axis, depth), depth)
    return [_move(plan, axis, units) for axis in sorted(depths, key=lambda at: (depths[at], at))]


def _move(plan: TensorPlan, axis: int, units: Units) -> AxisMove:
    def moving(region: Region) -> list[tuple[int, int]]:
        digits = enumerate(region.digits)
        return [(at, x.group) for at, x in digits if x.axis == axis and x.group is not None]

    involved = {axis, 0} if plan.is_stack else {axis}
    for region in plan.regions:
        outer = {each for _, group in moving(region) for each in units.groups[group].within}
        involved |= {digit.axis for digit in region.digits if digit.group in outer}
    shape = [size if at in involved else 1 for at, size in enumerate(plan.shape)]
    most = max(len(moving(region)) for region in plan.regions)
    numbers, steps = np.zeros((2, most, *shape), np.int32)
    for region in plan.regions:
        counts = np.ix_(*(range(x.size if x.axis in involved else 1) for x in region.digits))
        places: list[Any] = [
            start if at in involved else 0 for at, start in enumerate(region.starts)
        ]
        for digit, count in zip(region.digits, counts, strict=True):
            places[digit.axis] = places[digit.axis] + count * digit.step
        by_group = {digit.group: count for digit, count in zip(region.digits, counts, strict=True)}
        for layer, (at, group) in enumerate(moving(region)):
            own = (*(by_group[each] for each in units.groups[group].within), counts[at])
            unit = units.starts[group] + np.ravel_multi_index(own, units.shapes[group])
            numbers[layer][*places] = unit
            steps[layer][*places] = region.digits[at].step
    return AxisMove(axis, numbers, steps)


def moved(xp: Any, array: Any, moves: Sequence[AxisMove], shifts: Any) -> Any:
    for axis, units, steps in moves:
        size = array.shape[axis]
        own = np.arange(size).reshape([-1 if at == axis else 1 for at in range(array.ndim)])
        sources = own + (shifts[units] * steps).sum(0)
        if sources.size == size:
            array = xp.take(array, sources.ravel(), axis, mode="clip")
        elif xp is np:
            array = _take_slices(array, sources, axis)
        else:
            array = xp.take_along_axis(array, sources, axis, mode="promise_in_bounds")
    return array


def _take_slices(array: np.ndarray, sources: np.ndarray, axis: int) -> np.ndarray:
    """`take_along_axis`, with a `take` for each layer or head, which is several times as fast."""
    result = np.empty_like(array)
    others = [at for at, size in enumerate(sources.shape) if size > 1 and at != axis]
    for index in np.ndindex(*(sources.shape[at] for at in others)):
        box = [slice(None)] * array.ndim
        for at, place in zip(others, index, strict=True):
            box[at] = slice(place, place + 1)
        result[*box] = array[*box].take(sources[*box].ravel(), axis, mode="clip")
    return result
