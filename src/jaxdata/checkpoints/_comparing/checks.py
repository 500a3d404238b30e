"""Pairs a model's calls with torch's through the rules, as a list of values to check."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules.recipes import Affine, Join, Recipe, Resize, Take
from jaxdata.checkpoints._tracing.program import LayerCall, Program, Value
from jaxdata.checkpoints._tracing.results import ResultPair, after_new_head, paired_results
from jaxdata.checkpoints._tracing.trace import ModuleCall, Trace

RESULT = "(output)"


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """One input or output of a layer, and the torch values that it should equal."""

    layer: str
    """The Flax path, with `[n]` for the n-th call of a stacked layer, or of one that is reused."""
    side: Literal["input", "output"]
    value: Value
    theirs: list[Lazy]
    """torch's values. Ours should equal one of them."""
    torch_call: ModuleCall
    """The call of the torch module that corresponds to this layer."""
    call: LayerCall | None = None
    must_agree: bool = True
    """False if torch may not have this value at all, so that a difference is not a fault."""
    pair: ResultPair | None = None
    """Set if this is an output of the whole model."""


def checks_for(program: Program, target: Target, matched: Match, trace: Trace) -> list[Check]:
    """Lists the checks in the order in which the model computes their values."""
    calls: dict[tuple[str, ...], list[LayerCall]] = collections.defaultdict(list)
    holders = {id(outer) for call in program.calls if call.leaves for outer in _outer(call)}
    for call in program.calls:
        if call.leaves and id(call) not in holders:
            keys = zip(*(target.leaves[name].place[:-1] for name in call.leaves), strict=False)
            shared = itertools.takewhile(lambda each: len(set(each)) == 1, keys)
            calls[tuple(each[0] for each in shared)].append(call)
    twins, recipes = _TorchCalls(trace), matched.recipes
    checks = {}
    for place, each in calls.items():
        own = [recipes[name] for name in target.inside[place].values() if name in recipes]
        for call, found in zip(
            each, twins.checks(".".join(place), each, own, program), strict=True
        ):
            checks[id(call)] = found
    ordered = [check for call in program.calls for check in checks.get(id(call), ())]
    results = [
        Check(RESULT, "output", program.outputs[key], [x.tensor], trace.calls[0], pair=x)
        for key, x in paired_results(program, trace, matched.kept).items()
    ]
    if not results and after_new_head(program, matched.kept):  # The model ends with its body.
        body = [each for each in ordered if each.must_agree and each.theirs]
        results = [dataclasses.replace(each, layer=RESULT, call=None) for each in body[-1:]]
    return ordered + results


def _outer(call: LayerCall) -> Iterator[LayerCall]:
    while call.outer:
        yield (call := call.outer)


class _TorchCalls:
    """Finds the torch calls that correspond to a Flax layer, from the tensors that it loads."""

    def __init__(self, trace: Trace) -> None:
        self._tensors = trace.tensors
        self._calls = collections.defaultdict(list)
        self._names = collections.defaultdict(list)
        for number, call in enumerate(trace.calls):
            self._calls[call.path].append((number, call))
        for name, tensor in trace.tensors.items():
            self._names[tensor.identity].append(name)

    def _calls_of(self, names: Iterable[str]) -> list[ModuleCall]:
        paths = {name.rpartition(".")[0] for name in names}
        return [call for _, call in sorted(each for path in paths for each in self._calls[path])]

    def checks(
        self, path: str, calls: list[LayerCall], recipes: list[Recipe], program: Program
    ) -> Iterator[list[Check]]:
        """The checks of each call of one layer."""
        names = [name for recipe in recipes for name in recipe.names if name in self._tensors]
        tied = (other for name in names for other in self._names[self._tensors[name].identity])
        twins = self._calls_of(names) or self._calls_of(tied)
        is_whole = any(name.rpartition(".")[2] in ("weight", "running_mean") for name in names)
        is_same = is_whole and not any(
            _changes_outputs(step) for x in recipes for step in x.steps()
        )
        if not is_same:  # Layers that are fused here take one input.
            twins = list({_identities(each): each for each in reversed(twins)}.values())[::-1]
        is_paired = len(twins) == len(calls)
        for number, call in enumerate(calls):
            own, found = twins[number : number + 1] if is_paired else twins, []
            layer = f"{path}[{number}]" if len(calls) > 1 else path
            for side, values in ("input", call.inputs), ("output", call.outputs):
                value = next(
                    (x for x in values if program.is_live(x) and program.types[x].ndim), None
                )
                if value is None or not own:
                    continue
                kind = is_float(program.types[value].dtype)
                stored = (x for each in own for x in getattr(each, f"{side}s").values())
                theirs = [each for each in stored if is_float(each.dtype) == kind]
                must_agree = is_paired and is_whole and (is_same or side == "input")
                found.append(Check(layer, side, value, theirs, own[0], call, must_agree))  # type: ignore[arg-type]
            yield found


def _identities(call: ModuleCall) -> tuple[object, ...]:
    return tuple(each.identity for each in call.inputs.values())


def _changes_outputs(step: Recipe) -> bool:
    """Whether the layer's output is no longer that of one torch module."""
    if isinstance(step, Join):
        return not step.is_stack
    return isinstance(step, Take | Resize) or (isinstance(step, Affine) and not step.offset)
