"""Chooses rules by running the model against a trace: a beam search, in the order of execution.

The model stops at each module's input and output. Before a stop, each candidate is extended by
the options of the parameters that the stop needs. If some candidates then give a value that torch
recorded, the others are dropped. So q and k, whose own outputs are right either way round, are
settled at the attention's output.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata.checkpoints._suggesting.activations import NEAR, Activations
from jaxdata.checkpoints._suggesting.assignment import Claims
from jaxdata.checkpoints._suggesting.by_names import Decision
from jaxdata.checkpoints._suggesting.families import TensorFamily
from jaxdata.checkpoints._suggesting.options import Option, OptionFinder, Reshapes
from jaxdata.checkpoints._suggesting.priors import already_paid, cost_of, layers_of, pattern_of
from jaxdata.checkpoints._suggesting.units import Unit
from jaxdata.checkpoints._tracing.program import Program, Value
from jaxdata.checkpoints._tracing.results import paired_results
from jaxdata.checkpoints._tracing.trace import Trace

_ROUNDING = 2e-6
_AS_GOOD = 5  # Candidates within this many times the least error go on.
_PATIENCE = 12  # The beam shrinks after so many units with no value found in the trace.
_REPEAT = 1.0  # What a choice saves, in the units of `cost_of`, by being like an earlier one.


@dataclasses.dataclass(eq=False)
class _Reached:
    """A value at a stop. Candidates that made the same choices up to it share one."""

    array: Any
    distances: dict[Hashable, float]

    @functools.cached_property
    def sample(self) -> np.ndarray:
        flat = np.asarray(self.array).ravel()
        return flat[:: max(flat.size // 1021, 1) | 1].astype(np.float32)

    def is_same(self, other: "_Reached") -> bool:
        limit = _ROUNDING * np.linalg.norm(self.sample)
        return self is other or bool(np.linalg.norm(self.sample - other.sample) <= limit)


@dataclasses.dataclass
class _Candidate:
    chosen: dict[Unit, Option]
    cost: float
    reached: dict[Value, _Reached]


class Search:
    def __init__(
        self,
        program: Program,
        trace: Trace,
        units: list[Unit],
        order: Mapping[Unit, float],
        options: OptionFinder,
        fixed: Mapping[str, Any],
    ) -> None:
        """`fixed` has the values of the parameters that are in no unit."""
        self._program, self._options, self._activations = program, options, Activations(trace)
        self._units = {name: unit for unit in units for name in unit.leaves}
        self._fixed = program.constants | {
            v: fixed[n] for v, n in program.leaves.items() if n in fixed
        }
        pairs = paired_results(program, trace, fixed)
        self._results = {program.outputs[key]: pair for key, pair in pairs.items()}
        self._called = {call.path for call in trace.calls}
        self._inputs, stops = _stops(program, self._units)
        self._segments = {stop: program.segment([stop], stops - {stop}) for stop in sorted(stops)}
        self._takes: dict[Value, list[Value]] = {}
        for stop, operations in self._segments.items():
            taken = dict.fromkeys(value for each in operations for value in each.inputs)
            self._takes[stop] = [each for each in taken if each in stops or each in program.leaves]
        uses = [(value, stop) for stop, values in self._takes.items() for value in values]
        self._last, first = dict(uses), {self._unit_of(v): stop for v, stop in reversed(uses)}
        for unit, inputs in self._inputs.items():  # These are needed until the unit is chosen.
            self._last |= {v: max(first.get(unit, 0), self._last.get(v, 0)) for v in inputs}
        self._last_use = {u: stop for v, stop in self._last.items() if (u := self._unit_of(v))}
        self._our_order = order
        self._their_order = _order_of_use(trace)
        self._arrays = functools.lru_cache(64)(self._make_arrays)

    def _unit_of(self, value: Value) -> Unit | None:
        return self._units.get(self._program.leaves.get(value, ""))

    @np.errstate(all="ignore")  # Wrong candidates overflow.
    def run(self, reshapes: Reshapes, width: int, is_thorough: bool) -> Decision:
        beam, decision, unseen = [_Candidate({}, 0, {})], Decision(), 0
        for stop, values in self._takes.items():
            for unit in dict.fromkeys(filter(None, map(self._unit_of, values))):
                if unit not in beam[0].chosen:
                    unseen += 1
                    extended = list(self._extended(beam, unit, reshapes, is_thorough))
                    if not extended:
                        return Decision(beam[0].chosen, open={unit: []})
                    extended.sort(key=lambda each: each.cost)
                    beam = extended[: width if unseen < _PATIENCE else 1]
            self._advance(beam, stop)
            errors = [min(each.reached[stop].distances.values(), default=np.inf) for each in beam]
            if values and min(errors) < np.inf:
                limit, unseen = max(_AS_GOOD * min(errors), _ROUNDING), 0
                beam = [each for each, error in zip(beam, errors, strict=True) if error <= limit]
            for each in beam:
                each.reached = {
                    v: x
                    for v, x in each.reached.items()
                    if self._last.get(v, v) > stop or v == stop
                }
            beam = self._distinct(beam, stop, decision)
        for other in beam[1:]:
            self._note_tie(beam[0], other, decision)
        decision.chosen = beam[0].chosen
        return decision

    def _extended(
        self, beam: list[_Candidate], unit: Unit, reshapes: Reshapes, is_thorough: bool
    ) -> Iterator[_Candidate]:
        @functools.cache
        def options(
            takers: frozenset[str] | None, may_be_below: bool
        ) -> list[tuple[Option, float]]:
            found = self._options.of(
                unit, reshapes, takers and functools.partial(self._is_given, takers, may_be_below)
            )
            return [(each, cost_of(each, self._our_order, self._their_order)) for each in found]

        for candidate in beam:
            chosen = candidate.chosen.values()
            claims, habits = Claims(chosen), set(map(pattern_of, chosen))
            blocks = set(map(layers_of, chosen)) - {None}
            split = {each.form.families for each in chosen if each.form.part}
            takers = self._takers(candidate, unit)
            tiers = (
                [(takers, False), (takers, True)][is_thorough or unit.source is None :]
                if takers
                else []
            )
            for tier in *tiers, (None, False):
                if free := [(x, cost) for x, cost in options(*tier) if not claims.against(x)]:
                    break
            # Once a layer is settled, its repeats need not try each arrangement of the values.
            steps = {x.form.steps for x, _ in free if pattern_of(x) in habits}
            for option, cost in free:
                if is_thorough or not steps or option.form.steps in steps or not option.form.steps:
                    repeats = (pattern_of(option) in habits) + (layers_of(option) in blocks)
                    total = candidate.cost + cost - _REPEAT * repeats - already_paid(option, split)
                    yield _Candidate(
                        candidate.chosen | {unit: option}, total, dict(candidate.reached)
                    )

    def _takers(self, candidate: _Candidate, unit: Unit) -> frozenset[str]:
        """The torch modules that were given what this unit is given."""
        takers: set[str] = set()
        for value in self._inputs.get(unit, ()):
            if value in candidate.reached and (distances := candidate.reached[value].distances):
                limit = max(_AS_GOOD * min(distances.values()), _ROUNDING)
                takers.update(
                    *(
                        self._activations.takers[x]
                        for x, error in distances.items()
                        if error <= limit
                    )
                )
        return frozenset(takers)

    def _is_given(self, takers: frozenset[str], may_be_below: bool, family: TensorFamily) -> bool:
        for name in self._options.twins(family.tensors[0]):
            path = self._options.offer.short[name].rpartition(".")[0]
            while path and path not in takers and (may_be_below or path not in self._called):
                path = path.rpartition(".")[0]
            if path in takers:
                return True
        return False

    def _advance(self, beam: list[_Candidate], stop: Value) -> None:
        shared: dict[tuple[Any, ...], _Reached] = {}
        values = self._takes[stop]
        for candidate in beam:
            sources = tuple(
                candidate.chosen[unit] if (unit := self._unit_of(v)) else candidate.reached.get(v)
                for v in values
            )
            if sources not in shared:
                array = self._compute(stop, dict(zip(values, sources, strict=True)))
                shared[sources] = _Reached(array, self._distances(stop, np.asarray(array)))
            candidate.reached[stop] = shared[sources]

    def _distances(self, stop: Value, ours: np.ndarray) -> dict[Hashable, float]:
        """Measures a value against the trace.

        A model's output may match only the torch output that it is paired with, or two heads could
        swap.
        """
        if (pair := self._results.get(stop)) is None:
            return self._activations.distances(ours)
        found = pair.align(ours, self._activations.real)
        return {pair.tensor.identity: found.error} if found and found.error < NEAR else {}

    def _compute(self, stop: Value, sources: Mapping[Value, Option | _Reached | None]) -> Any:
        def read(value: Value) -> Any:
            if isinstance(source := sources.get(value), Option):
                return self._arrays(source)[self._program.leaves[value]]
            return source.array if source else self._fixed[value]

        operations = self._segments[stop]
        return self._program.run(operations, read)[stop] if operations else read(stop)

    def _distinct(
        self, beam: list[_Candidate], stop: Value, decision: Decision
    ) -> list[_Candidate]:
        """Of candidates that have come to the same values, only the likeliest goes on."""
        kept: list[_Candidate] = []
        for candidate in beam:
            reached = candidate.reached.items()
            for other in kept if candidate.reached[stop].distances else ():
                is_same = all(x.is_same(other.reached[value]) for value, x in reversed(reached))
                # Two stacks may begin alike.
                units = self._differences(other, candidate)
                if is_same and all(self._last_use[unit] <= stop for unit in units):
                    self._note_tie(other, candidate, decision)
                    break
            else:
                kept.append(candidate)
        return kept

    def _differences(self, one: _Candidate, other: _Candidate) -> Iterator[Unit]:
        """The units that take other values. Two names of one tensor are no difference."""
        for unit, ours in one.chosen.items():
            theirs = other.chosen[unit]
            if ours.form.steps != theirs.form.steps or self._takes_others(ours, theirs):
                yield unit

    def _takes_others(self, one: Option, other: Option) -> bool:
        twins = self._options.twins
        taken = [(x.form.part, *map(twins, x.tensors)) for x in (one, other) if one is not other]
        return taken[:1] != taken[1:]

    def _note_tie(self, one: _Candidate, other: _Candidate, decision: Decision) -> None:
        for unit, option in one.chosen.items():
            if self._takes_others(option, other.chosen[unit]) and unit not in decision.unproved:
                decision.unproved.append(unit)

    def _make_arrays(self, option: Option) -> dict[str, Any]:
        links = self._options.links(option.rules, option.unit.leaves)
        tensors = self._options.offer.tensors
        made = {name: link.recipe.make(tensors) for name, link in links.items() if link.recipe}
        return {name: self._program.as_leaf(name, each) for name, each in made.items()}


def _stops(
    program: Program, units: Mapping[str, Unit]
) -> tuple[dict[Unit, list[Value]], set[Value]]:
    """What each unit is first given, and all values that torch may have recorded."""
    inputs: dict[Unit, list[Value]] = {}
    stops = {value for call in program.calls for value in call.inputs + call.outputs}
    for operation in program.operations:
        data = [v for v in operation.inputs if v not in program.origins and program.types[v].ndim]
        for value in operation.inputs if operation.outputs[0] not in program.origins else ():
            if unit := units.get(program.origins.get(value, "")):
                given = operation.call.inputs[:1] if operation.call else []
                if unit.source is None and data:  # A bare parameter has no call of its own.
                    stops.update(data, operation.outputs)
                    given = [*given, *data]
                inputs.setdefault(unit, given)
    computed = {v for v in stops - program.origins.keys() if program.types[v].size > 1}
    return inputs, {*filter(program.is_live, computed), *program.results} - program.leaves.keys()


def _order_of_use(trace: Trace) -> dict[str, float]:
    first: dict[str, int] = {}
    for at, call in enumerate(trace.calls):
        first.setdefault(call.path, at)

    def place(name: str) -> int:
        return first[name] if name in first else place(name.rpartition(".")[0]) if name else 0

    weights = sorted(
        (name for name in trace.tensors if not name.endswith(("bias", "running_mean", "tracked"))),
        key=place,
    )
    return {name: at / len(weights) for at, name in enumerate(weights)}
