"""Runs each layer on torch's own activations, so that one fault shows in one place."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdata.checkpoints._comparing.checks import RESULT, Check
from jaxdata.checkpoints._tracing.alignment import Aligned, align, real_tokens, tolerance_of
from jaxdata.checkpoints._tracing.program import Program, Value
from jaxdata.checkpoints._tracing.trace import Trace

_ANOTHER_FORM = 1e-2  # A smaller error cannot come from another order or scale of the values.
_LOOK_AHEAD = 12


@dataclasses.dataclass
class Judge:
    """Holds the values checked so far, and measures the next ones against torch's."""

    program: Program
    trace: Trace
    known: dict[Value, Any]
    """The parameters, and each value that has been checked: torch's, wherever torch has it."""
    given_tolerance: float | None

    @functools.cached_property
    def least_tolerance(self) -> float:
        """The tolerance of the least precise dtype that the model computes in."""
        kinds = {each.dtype for each in self.program.types if isinstance(each.dtype, np.dtype)}
        return self.given_tolerance or tolerance_of(*kinds)

    def nearest(self, check: Check, ours: Any) -> Aligned | None:
        ours, real = np.asarray(ours), real_tokens(self.trace)
        if check.pair:
            return check.pair.align(ours, real)
        sized = [x for x in check.theirs if _may_fit(ours.size, int(np.prod(x.shape)))]
        found = filter(None, (align(ours, each.read(), real) for each in sized))
        return min(found, key=lambda each: each.error, default=None)

    def tolerance(self, check: Check) -> float:
        theirs = tolerance_of(*(each.dtype for each in check.theirs))
        return self.given_tolerance or max(self.least_tolerance, theirs)

    def agrees(self, check: Check, ours: Any) -> bool:
        found = self.nearest(check, ours)
        return found is not None and found.error <= self.tolerance(check)

    def accept(self, check: Check, ours: Any, found: Aligned | None) -> None:
        """Continues from torch's value if there is one, and otherwise from ours."""
        dtype = self.program.types[check.value].dtype
        self.known[check.value] = ours if found is None else jnp.asarray(found.values, dtype)

    def is_another_form(
        self, check: Check, ours: Any, found: Aligned | None, later: Sequence[Check]
    ) -> bool:
        """Whether a difference goes away by itself, as when a scale is applied in another place.

        Every path from this value to a result must pass through a value that agrees with torch.
        """
        if check.layer == RESULT or (found and found.error < _ANOTHER_FORM):
            return False
        program, known = self.program, self.known | {check.value: ours}
        ahead: dict[Value, list[Check]] = {}
        for each in later:
            ahead.setdefault(each.value, []).append(each)
        affected, misses = {check.value}, 0
        for at in range(program.made_at.get(check.value, -1) + 1, len(program.operations)):
            operation = program.operations[at]
            for value in operation.outputs if affected.intersection(operation.inputs) else ():
                if value in ahead:
                    known[value] = program.compute(value, known)
                    if any(self.agrees(each, known[value]) for each in ahead[value]):
                        continue
                    misses += any(each.must_agree for each in ahead[value])
                affected.add(value)
            affected = {value for value in affected if program.last_use.get(value, -1) > at}
            if not affected or misses > _LOOK_AHEAD:
                break
        return not affected

    def whole_model(
        self, results: Sequence[Check], parameters: Mapping[Value, Any]
    ) -> list[Aligned | None]:
        """The results of a run on the model's own activations."""
        known = dict(parameters)
        stops = (value for call in self.program.calls for value in call.inputs + call.outputs)
        for value in sorted({*stops, *self.program.results} & self.program.made_at.keys()):
            known[value] = self.program.compute(value, known)
        return [self.nearest(each, self.program.compute(each.value, known)) for each in results]


def _may_fit(one: int, other: int) -> bool:
    return bool(one and other) and not max(one, other) % min(one, other)
