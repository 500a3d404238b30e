"""Chooses rules by shapes, names and order, and says how sure each choice is."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from jaxdata.checkpoints._rules.patterns import opened
from jaxdata.checkpoints._suggesting.assignment import Claims, cheapest
from jaxdata.checkpoints._suggesting.options import Option, OptionFinder, Reshapes
from jaxdata.checkpoints._suggesting.priors import cost_of, out_of_order, pattern_of
from jaxdata.checkpoints._suggesting.units import Unit

_CLEAR = 0.08  # A rival must be at least this much less likely.
_TRANSPOSE_BONUS, _CROSSING = 0.3, 0.15
_MANY_TENSORS = 60
_PASSES = 5


@dataclasses.dataclass
class Decision:
    """What has been chosen for a model's units."""

    chosen: dict[Unit, Option] = dataclasses.field(default_factory=dict)
    unproved: list[Unit] = dataclasses.field(default_factory=list)
    """The units for which other tensors fit equally well, but have less likely names."""
    open: dict[Unit, list[Option]] = dataclasses.field(default_factory=dict)
    """The undecided units, each with its remaining options, if any."""


def by_names(
    units: list[Unit],
    options: OptionFinder,
    reshapes: Reshapes,
    ours: Mapping[Unit, float],
    theirs: Mapping[str, float],
) -> Decision:
    """`ours` and `theirs` are as for `cost_of`."""
    found = {unit: _options(unit, options, reshapes) for unit in units}
    costs = {each: cost_of(each, ours, theirs) for own in found.values() for each in own}
    costs = _with_transpose_bonus(found, costs, cheapest(costs))
    rivalry, decision = _Rivalry(found, costs, ours, theirs), Decision()
    rivalry.uncross()
    for unit in units:
        if (option := rivalry.chosen.get(unit)) is None:
            decision.open[unit] = []
            continue
        rivals = sorted(rivalry.changes(unit), key=lambda each: each[0])
        if close := [rival for margin, (rival, *_) in rivals if margin < _CLEAR]:
            decision.open[unit] = [option, *close]
            continue
        decision.chosen[unit] = option
        if any(pattern_of(rival) != pattern_of(option) for _, (rival, *_) in rivals):
            decision.unproved.append(unit)
    return decision


def _options(unit: Unit, options: OptionFinder, reshapes: Reshapes) -> list[Option]:
    """In a large model a layer of a list is first looked for under its own number, for speed."""
    number = opened(".".join(unit.place[:-1]))[1][:1]
    if number and len(options.offer.tensors) > _MANY_TENSORS:
        near = options.of(unit, reshapes, lambda each: opened(each.path)[1][:1] == number)
        if near and options.is_numbered_alike(unit):
            return near
    return options.of(unit, reshapes)


def _with_transpose_bonus(
    found: Mapping[Unit, list[Option]], costs: Mapping[Option, float], chosen: Mapping[Unit, Option]
) -> dict[Option, float]:
    """Favours transposing a square matrix if the model's other matrices are transposed."""

    def are_turned(is_bare: bool) -> bool:
        votes = [
            1 if option.form.has("transpose") else -1
            for unit, option in chosen.items()
            if (unit.source is None) == is_bare and _shows_orientation(option, found[unit])
        ]
        return sum(votes) > 0 if votes else is_bare

    is_turned = {is_bare: are_turned(is_bare) for is_bare in (False, True)}
    return {
        x: cost - _TRANSPOSE_BONUS * (x.form.has("transpose") and is_turned[x.unit.source is None])
        for x, cost in costs.items()
    }


def _shows_orientation(option: Option, others: list[Option]) -> bool:
    """Whether it is a matrix inside a block that fits only one way round.

    Embeddings are outside the blocks, and say nothing because they are never transposed.
    """
    family = option.form.families[0]
    ways = {x.form.has("transpose") for x in others if x.form.families == option.form.families}
    is_in_block = "{" in family.path or bool(opened(family.path)[1])
    return len(ways) == 1 and len(family.shape) > 1 and is_in_block


class _Rivalry:
    """The cheapest options, and what it would cost to exchange one of them."""

    def __init__(
        self,
        found: Mapping[Unit, list[Option]],
        costs: Mapping[Option, float],
        ours: Mapping[Unit, float],
        theirs: Mapping[str, float],
    ) -> None:
        self._found, self._costs, self._orders = found, costs, (ours, theirs)
        self._by_source = {
            (x.unit, x.form.families, x.form.part): x
            for x in sorted(costs, key=lambda x: -costs[x])
        }
        self.chosen = cheapest(costs)
        self._claims = Claims(self.chosen.values())

    def uncross(self) -> None:
        """Swaps pairs of options if that puts the layers in the same order on both sides."""
        for _ in range(_PASSES):
            before = dict(self.chosen)
            for unit in before:
                swaps = (each for each in self.changes(unit) if len(each[1]) == 2)
                margin, options = min(swaps, key=lambda each: each[0], default=(0, []))
                if margin < -1e-9:
                    self.chosen |= {each.unit: each for each in options}
                    self._claims = Claims(self.chosen.values())
            if self.chosen == before:
                return

    def changes(self, unit: Unit) -> Iterator[tuple[float, list[Option]]]:
        """For each rival option, yields its extra cost and all the swaps that it requires."""
        option = self.chosen[unit]
        for rival in self._found[unit]:
            holders = self._claims.against(rival)
            if rival is option or (rival.form.part and not holders and not option.form.part):
                continue  # Nothing would take the other parts.
            new, margin = [rival], self._costs[rival] - self._costs[option]
            for old in holders:
                swap = self._by_source.get((old.unit, option.form.families, option.form.part))
                if swap is None:
                    margin = math.inf
                    break
                orders = self._orders
                crossings = out_of_order(rival, swap, *orders) - out_of_order(option, old, *orders)
                margin += self._costs[swap] - self._costs[old] + _CROSSING * crossings
                new.append(swap)
            if margin < math.inf:
                yield margin, new
