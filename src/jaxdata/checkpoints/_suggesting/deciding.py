"""Finds, shortens and proves the rules of one model."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from flax import linen

from jaxdata._tensors.lazy import Shape
from jaxdata.checkpoints._comparing.running import compare_program
from jaxdata.checkpoints._matching.match import checked, is_in_flax_layout, kept_by, try_to_match
from jaxdata.checkpoints._matching.models import target_of
from jaxdata.checkpoints._matching.offer import Offer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._placing import initial_values
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.table import Rules
from jaxdata.checkpoints._suggesting.by_names import Decision, by_names
from jaxdata.checkpoints._suggesting.by_trace import Search
from jaxdata.checkpoints._suggesting.folding import globs_for, open_choices, table_of
from jaxdata.checkpoints._suggesting.options import OptionFinder, Reshapes
from jaxdata.checkpoints._suggesting.outcome import Outcome
from jaxdata.checkpoints._suggesting.units import Unit, units_of
from jaxdata.checkpoints._tracing.calling import traced_model
from jaxdata.checkpoints._tracing.program import Program
from jaxdata.checkpoints._tracing.trace import Trace
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError, checked_globs

_NARROW, _WIDE = 96, 512


def porter_for(
    weights: Weights, like: Any, inputs: tuple[Any, ...], keep: Sequence[str]
) -> "Porter":
    is_linen = isinstance(like, tuple) and any(isinstance(x, linen.Module) for x in like[:1])
    if (trace := weights.trace) or inputs or is_linen:
        in_eval_mode = trace is not None and not trace.calls[0].settings.get("training")
        target, program = traced_model(like, trace, inputs, in_eval_mode=in_eval_mode)
    else:
        target, program = target_of(like), None
    if not trace and is_in_flax_layout(weights, target):
        raise DataError(
            f"{weights.path} is in Flax's layout. suggest needs torch's checkpoint, or a trace."
        )
    return Porter(weights, target, program, checked_globs("keep", keep))


class Porter:
    """Searches for one model's rules, and checks them against a trace."""

    def __init__(
        self, weights: Weights, target: Target, program: Program | None, keep: tuple[str, ...]
    ) -> None:
        self._weights, self._target, self._program, self._keep = weights, target, program, keep
        offer, kept = Offer(weights, Conventions(), Conventions()), kept_by(target, keep, ())
        self._options = OptionFinder(target, offer, offer.expected)
        self._kept = [name for name in target.leaves if name in kept]
        self._units = units_of(target, offer, (name for name in target.leaves if name not in kept))
        self._reshapes = _reshapes(program) if program else Reshapes()
        self._order: dict[Unit, float] = {}
        if program:
            ranks = {name: at for at, name in enumerate(program.leaves_in_order)}
            self._units.sort(key=lambda unit: min(ranks.get(x, len(ranks)) for x in unit.leaves))
            self._order = {unit: at / len(self._units) for at, unit in enumerate(self._units)}

    @functools.cached_property
    def _fixed(self) -> dict[str, Any]:
        return initial_values(self._target, self._kept)

    def by_names(self) -> Outcome:
        theirs = self._options.families.order
        reshapes = dataclasses.replace(self._reshapes, heads={})
        return self._outcome(by_names(self._units, self._options, reshapes, self._order, theirs))

    def by_trace(self, trace: Trace) -> Outcome:
        """A narrow search is quick, and usually enough. A wide one follows if it is not."""
        assert self._program is not None
        search = Search(self._program, trace, self._units, self._order, self._options, self._fixed)
        uses_sine = any(each.name == "sin" for each in self._program.operations)
        outcomes = []
        searches = [(_NARROW, False, self._reshapes), (_WIDE, True, self._reshapes)]
        if self._reshapes.unflattened:  # Reordered units would hide a fault in the code after them.
            searches.append((_NARROW, False, dataclasses.replace(self._reshapes, unflattened={})))
        for width, is_thorough, shown in searches:
            reshapes = dataclasses.replace(
                shown, tries_shifts=True, tries_rotary=uses_sine or is_thorough
            )
            outcome = self._outcome(self._with_the_rest(search.run(reshapes, width, is_thorough)))
            if not outcome.open:
                outcome.comparison = self.prove(trace, outcome.rules).comparison
                if outcome.is_close:
                    return outcome
            outcomes.append(outcome)
        return max(outcomes, key=_progress)

    def _with_the_rest(self, decision: Decision) -> Decision:
        """Parameters on which no output depends can only be chosen by their names."""
        rest = [unit for unit in self._units if unit not in decision.chosen]
        if rest and not decision.open:
            offer = self._options.offer
            taken = {name for option in decision.chosen.values() for name in option.tensors}
            options = OptionFinder(self._target, offer, offer.expected.keys() - taken)
            more = by_names(rest, options, Reshapes(), {}, {})
            return Decision(
                decision.chosen | more.chosen, [*decision.unproved, *more.chosen], more.open
            )
        return decision

    def _outcome(self, decision: Decision) -> Outcome:
        chosen = [decision.chosen[unit] for unit in self._units if unit in decision.chosen]
        rules = Rules(table_of(chosen, self._target, self._options), keep=self._keep)
        if not decision.open:
            mismatch = try_to_match(self._weights, self._target, Conventions(rules=rules)).mismatch
            short = mismatch.offer.short
            used = [short[name] for name in short.keys() - mismatch.unused.keys()]
            rules.ignore = tuple(globs_for([short[name] for name in mismatch.unused], used))
            if mismatch.uneven:
                return Outcome(rules, [], mismatch.uneven)
        unproved = table_of(
            [decision.chosen[unit] for unit in decision.unproved],
            self._target,
            self._options,
            hoists=False,
        )
        return Outcome(rules, list(unproved), open_choices(decision))

    def prove(self, trace: Trace, rules: Rules) -> Outcome:
        assert self._program is not None
        weights, target = self._weights, self._target
        rules = Rules(rules, ignore=rules.ignore, keep=self._keep)
        matched = checked(try_to_match(weights, target, Conventions(rules=rules)), weights, target)
        arrays = {n: self._program.as_leaf(n, each) for n, each in matched.tensors().items()}
        report = compare_program(self._program, trace, target, matched, arrays | self._fixed)
        return Outcome(rules, comparison=report)


def _progress(outcome: Outcome) -> int:
    """How many layers agree before the first that does not."""
    if outcome.comparison is None:
        return -1
    layers = outcome.comparison.layers
    return next((at for at, each in enumerate(layers) if not each.ok), len(layers))


def _reshapes(program: Program) -> Reshapes:
    heads: dict[int, set[int]] = collections.defaultdict(set)
    images: dict[int, set[Shape]] = collections.defaultdict(set)
    unflattened: dict[int, set[Shape]] = collections.defaultdict(set)
    for operation in program.operations:
        is_reshape = operation.name == "reshape" and operation.inputs[0] not in program.origins
        if not is_reshape and operation.name != "dot_general":
            continue
        old, new = (program.types[each[0]].shape for each in (operation.inputs, operation.outputs))
        for count in range(2, min(len(new), 5)):
            width, sizes = math.prod(new[-count:]), new[-count:]
            if old[-1:] == (width,) or (count == 2 and not is_reshape):
                heads[width].update(size for size in sizes[:-1] if size > 1)
                unflattened[width].update([(sizes[-1], *sizes[:-1])] if count > 2 else [])
        is_flatten = is_reshape and len(old) > len(new) == 2 and old[0] == new[0]
        if is_flatten and 1 < old[-1] < new[1]:
            images[new[1]].add((old[-1], *old[1:-1]))
    return Reshapes(dict(heads), dict(images), dict(unflattened))
