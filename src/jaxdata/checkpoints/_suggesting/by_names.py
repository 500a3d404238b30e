"""Chooses rules by shapes and names, and says how sure each choice is."""

import dataclasses
from collections.abc import Iterable, Mapping

from jaxdata.checkpoints._rules.patterns import opened
from jaxdata.checkpoints._suggesting.options import Option, Options, Reshapes
from jaxdata.checkpoints._suggesting.priors import cost_of, pattern_of
from jaxdata.checkpoints._suggesting.units import Unit

_CLEAR = 0.08  # A rival must be at least this much less likely.
_HABIT = 0.3


@dataclasses.dataclass
class Decision:
    """What has been chosen for a model's units."""

    chosen: dict[Unit, Option] = dataclasses.field(default_factory=dict)
    unproved: list[Unit] = dataclasses.field(default_factory=list)
    """Those for which other tensors would fit as well, but have less likely names."""
    open: dict[Unit, list[Option]] = dataclasses.field(default_factory=dict)
    """Those that are not decided, with the options that are left, if any."""


class Claims:
    """Which options hold each tensor."""

    def __init__(self, options: Iterable[Option] = ()) -> None:
        self._holders: dict[str, tuple[Option, ...]] = {}
        for option in options:
            self.add(option)

    def add(self, option: Option) -> None:
        for name in option.tensors:
            self._holders[name] = (*self._holders.get(name, ()), option)

    def against(self, option: Option) -> set[Option]:
        held = {other for name in option.tensors for other in self._holders.get(name, ())}
        return {other for other in held if other.unit is not option.unit and option.excludes(other)}


def by_names(
    units: list[Unit],
    options: Options,
    reshapes: Reshapes,
    ours: Mapping[Unit, float],
    theirs: Mapping[str, float],
) -> Decision:
    found = {unit: _options(unit, options, reshapes) for unit in units}
    costs = {each: cost_of(each, ours, theirs) for own in found.values() for each in own}
    costs = _with_habits(found, costs, _cheapest(costs))
    chosen = _cheapest(costs)
    decision, claims = Decision(), Claims(chosen.values())
    for unit in units:
        if (option := chosen.get(unit)) is None:
            decision.open[unit] = []
            continue
        rivals = {
            each: _margin(option, each, claims, found, costs)
            for each in found[unit]
            if each is not option
        }
        if close := [each for each, margin in rivals.items() if margin < _CLEAR]:
            decision.open[unit] = [option, *sorted(close, key=costs.__getitem__)]
            continue
        decision.chosen[unit] = option
        if any(margin < 10 and pattern_of(x) != pattern_of(option) for x, margin in rivals.items()):
            decision.unproved.append(unit)
    return decision


def _options(unit: Unit, options: Options, reshapes: Reshapes) -> list[Option]:
    """A layer of a list is first looked for under its own number, which keeps large models quick."""
    number = next((int(key) for key in unit.place if key.isdigit()), None)
    near = (
        []
        if number is None
        else options.of(unit, reshapes, lambda x: opened(x.path)[1][:1] == (number,))
    )
    repeats = any(not each.form.steps for each in near) or len(options.offer.tensors) > 500
    return (
        near
        if near and repeats and len(options.offer.tensors) > 200
        else options.of(unit, reshapes)
    )


def _cheapest(costs: Mapping[Option, float]) -> dict[Unit, Option]:
    chosen, claims = {}, Claims()
    for option in sorted(costs, key=costs.__getitem__):
        if option.unit not in chosen and not claims.against(option):
            claims.add(option)
            chosen[option.unit] = option
    return chosen


def _is_turned(option: Option) -> bool:
    return any(isinstance(step, tuple) and step[0] == "transpose" for step in option.form.steps)


def _with_habits(
    found: Mapping[Unit, list[Option]], costs: Mapping[Option, float], chosen: Mapping[Unit, Option]
) -> dict[Option, float]:
    """A square matrix is most likely kept as the model's other matrices of its kind are."""
    votes = {True: 0, False: 0}
    for unit, option in chosen.items():
        both = {
            _is_turned(each) for each in found[unit] if each.form.families == option.form.families
        }
        if (
            len(both) == 1
            and len(option.form.families[0].shape) == 2
            and any(opened(option.form.families[0].path)[1:])
            | ("{" in option.form.families[0].path)
        ):
            votes[unit.source is None] += 1 if _is_turned(option) else -1
    return {
        option: cost
        - _HABIT * (_is_turned(option) and votes[option.unit.source is None] > 0)
        - _HABIT / 2 * (_is_turned(option) and option.unit.source is None and not votes[True])
        for option, cost in costs.items()
    }


def _margin(
    option: Option,
    rival: Option,
    claims: Claims,
    found: Mapping[Unit, list[Option]],
    costs: Mapping[Option, float],
) -> float:
    """How much worse it is to take the rival, and to give this option to whoever holds that."""
    margin = costs[rival] - costs[option]
    for holder in claims.against(rival):
        swaps = [
            x
            for x in found[holder.unit]
            if x.form.families == option.form.families and x.form.part == option.form.part
        ]
        margin += min(map(costs.__getitem__, swaps), default=float("inf")) - costs[holder]
    return margin
