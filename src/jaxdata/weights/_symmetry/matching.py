"""Weight matching, from Git Re-Basin (Ainsworth et al., 2023).

It visits the groups in random order. For each it solves the assignment of the model's units to the
reference's, with the other groups as they stand, until no assignment changes.

The paper starts from the order as given, and can end far from an exact copy. We first match each
group by what no other group can change, and start from there if that is nearer.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.optimize import linear_sum_assignment

from jaxdata.weights._symmetry.moving import Units
from jaxdata.weights._symmetry.structure import Plans, Region

_MOST_PASSES = 100
_LEAST_GAIN = 1e-6  # Of the score. Less than this may be rounding, and could go round for ever.


@dataclasses.dataclass
class _Pair:
    """One region of the reference and of the model, with an axis for each digit."""

    groups: list[int | None]
    reference: np.ndarray
    model: np.ndarray
    scores: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    """By digit: the products of the reference's units with the model's, while they hold."""


def matching_shifts(
    units: Units,
    plans: Plans,
    model: Mapping[str, np.ndarray],
    reference: Mapping[str, np.ndarray],
    seed: int,
) -> np.ndarray:
    def pairs() -> list[_Pair]:
        return [
            _Pair(
                [digit.group for digit in region.digits],
                _values(reference[name], region),
                _values(model[name], region),
            )
            for name, plan in plans.items()
            for region in plan.regions
            if plan.is_trained
        ]

    matcher, rng = _Matcher(units, pairs()), np.random.default_rng(seed)
    guess = _Matcher(units, [each for pair in matcher.pairs for each in _averaged(pair, units)])
    guess.run(rng)
    as_given = matcher.total()
    for group, order in enumerate(guess.orders):
        matcher.reorder(group, order)
    if matcher.total() < as_given:
        matcher = _Matcher(units, pairs())
    matcher.run(rng)
    shifts = [order - np.arange(order.shape[-1]) for order in matcher.orders]
    return np.concatenate([np.zeros(0), *map(np.ravel, shifts)]).astype(np.int32)


def _averaged(pair: _Pair, units: Units) -> Iterator[_Pair]:
    """For each group, a pair whose scores are the mean over all orders of the other groups."""
    for group in (each for each in pair.groups if each is not None):
        kept = {None, group, *units.groups[group].within}
        others = tuple(at for at, each in enumerate(pair.groups) if each not in kept)
        yield _Pair(
            [each for each in pair.groups if each in kept],
            pair.reference.mean(others),
            pair.model.sum(others),
        )


def _values(array: np.ndarray, region: Region) -> np.ndarray:
    corner = array[tuple(slice(start, None) for start in region.starts)]
    shape = [digit.size for digit in region.digits]
    strides = [array.strides[digit.axis] * digit.step for digit in region.digits]
    view = np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False)
    return np.ascontiguousarray(view, np.float32)


class _Matcher:
    def __init__(self, units: Units, pairs: list[_Pair]) -> None:
        self.pairs = pairs
        self._groups, self._shapes = units.groups, units.shapes
        self.orders = [np.broadcast_to(np.arange(each[-1]), each) for each in units.shapes]
        """For each group, the unit of the original model that is now at each position."""
        self._members: dict[int, list[tuple[_Pair, int]]] = collections.defaultdict(list)
        for pair in pairs:
            for at, group in enumerate(pair.groups):
                if group is not None:
                    self._members[group].append((pair, at))
        self._inner = [
            [inner for inner, each in enumerate(units.groups) if group in each.within]
            for group in range(len(units.groups))
        ]
        self._stale = set(self._members)
        """The groups whose scores have changed since their last visit."""

    def total(self) -> float:
        """The larger it is, the nearer the model is to the reference."""
        return sum(float(np.vdot(pair.reference, pair.model)) for pair in self.pairs)

    def run(self, rng: np.random.Generator) -> None:
        for _ in range(_MOST_PASSES):
            for group in rng.permutation(len(self._groups)).tolist():
                self._visit(group)
            if not self._stale:
                break

    def _visit(self, group: int) -> None:
        if group not in self._stale:
            return
        self._stale.remove(group)
        scores = self._outer_scores(group) if self._inner[group] else self._scores(group)
        size = self._groups[group].size
        order = np.array([_best_order(each) for each in scores.reshape(-1, size, size)])
        if (order != np.arange(size)).any():
            self.reorder(group, order.reshape(self._shapes[group]))
            for inner in self._inner[group]:
                self._visit(inner)

    def _scores(self, group: int) -> np.ndarray:
        for pair, at in self._members[group]:
            if at not in pair.scores:
                outer = self._outer(pair, group)
                pair.scores[at] = _products(pair.reference, pair.model, outer, [at])
        return functools.reduce(np.add, (pair.scores[at] for pair, at in self._members[group]))

    def _outer(self, pair: _Pair, group: int) -> list[int]:
        return [pair.groups.index(each) for each in self._groups[group].within]

    def _outer_scores(self, group: int) -> np.ndarray:
        """Two heads are as alike as the best assignment of the units within them makes them.

        Where a tensor has several inner groups, each is assigned with the others summed away.
        """
        size, inners = self._groups[group].size, self._inner[group]
        totals: dict[int | None, np.ndarray] = {}
        for pair, at in self._members[group]:
            own = [place for place, each in enumerate(pair.groups) if each in inners]
            for digits in [[at, place] for place in own] or [[at]]:
                others = tuple(set(own) - set(digits))
                both = (x.sum(others, keepdims=True) for x in (pair.reference, pair.model))
                scores = _products(next(both), next(both), self._outer(pair, group), digits)
                scores /= math.prod(pair.model.shape[each] for each in others)
                inner = pair.groups[digits[1]] if own else None
                totals[inner] = totals.get(inner, 0) + scores
        result = np.zeros((math.prod(self._shapes[group][:-1]), size, size))
        for inner, scores in totals.items():
            if inner is None:
                result += scores
                continue
            width = self._groups[inner].size
            by_pair = scores.reshape(-1, size, width, size, width).swapaxes(2, 3)
            for index in np.ndindex(result.shape):
                result[index] += by_pair[index][linear_sum_assignment(by_pair[index], True)].sum()
        return result

    def reorder(self, group: int, order: np.ndarray) -> None:
        within = self._groups[group].within
        self.orders[group] = np.take_along_axis(self.orders[group], order, -1)
        for inner in self._inner[group]:
            places = [self._groups[inner].within.index(each) for each in (*within, group)]
            self.orders[inner] = _take(self.orders[inner], order, places)
        for pair, at in self._members[group]:
            others = [x for place, x in enumerate(pair.groups) if place != at and x is not None]
            self._stale.update(each for each in others if each not in within)
            if within or self._inner[group] or at not in pair.scores:
                pair.model = _take(pair.model, order, [*self._outer(pair, group), at])
                pair.scores.clear()
            else:
                self._reorder_changed(pair, at, order)

    def _reorder_changed(self, pair: _Pair, at: int, order: np.ndarray) -> None:
        """Later passes move few units, and correcting the scores then costs less than new ones."""
        changed = np.flatnonzero(order != np.arange(len(order)))
        if 3 * len(changed) > 2 * len(order):
            pair.scores = {at: pair.scores[at]}
        elif others := pair.scores.keys() - {at}:
            change = _take(pair.model, order[changed], [at]) - _take(pair.model, changed, [at])
            reference = _take(pair.reference, changed, [at])
            for other in others:
                outer = self._outer(pair, pair.groups[other] or 0)
                pair.scores[other] += _products(reference, change, outer, [other])
        pair.model = _take(pair.model, order, [at])
        pair.scores[at] = pair.scores[at].take(order, -1, mode="wrap")


def _products(left: np.ndarray, right: np.ndarray, outer: list[int], own: list[int]) -> np.ndarray:
    """`[outer, own, own]`, summed over all other axes."""
    rest = [at for at in range(left.ndim) if at not in outer + own]
    shape = [math.prod(left.shape[at] for at in axes) for axes in (outer, own, rest)]
    left, right = (each.transpose(outer + own + rest).reshape(shape) for each in (left, right))
    return left @ right.mT


def _best_order(scores: np.ndarray) -> np.ndarray:
    rows, columns = linear_sum_assignment(scores, maximize=True)
    moved = rows != columns
    gain = (scores[rows, columns] - scores.diagonal())[moved].sum(dtype=np.float64)
    return columns if gain > _LEAST_GAIN * np.abs(scores.diagonal()[moved]).sum() else rows


def _take(array: np.ndarray, order: np.ndarray, axes: list[int]) -> np.ndarray:
    """`order` has those axes of the array, and reorders the last of them."""
    if order.ndim == 1:
        return array.take(order, axes[0], mode="wrap")  # This mode is the quickest.
    spread = order.reshape(order.shape + (1,) * (array.ndim - order.ndim))
    return np.take_along_axis(array, np.moveaxis(spread, range(len(axes)), axes), axes[-1])
