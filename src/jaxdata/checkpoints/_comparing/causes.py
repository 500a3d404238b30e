"""The common causes of a difference. Each is a change to the model that can be tried out."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints._comparing.checks import Check
from jaxdata.checkpoints._comparing.judging import Judge
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._tracing.program import Operation, Value

_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-3, 1e-8, float(np.finfo(np.float32).eps))
_ROTARY_BASES = (1e4, 5e4, 1e5, 1.5e5, 5e5, 1e6, 5e6, 1e7)
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "exact GELU (approximate=False)": functools.partial(jax.nn.gelu, approximate=False),
    "tanh GELU (approximate=True)": functools.partial(jax.nn.gelu, approximate=True),
    "quick GELU (x * sigmoid(1.702 * x))": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "SiLU": jax.nn.silu,
    "ReLU": jax.nn.relu,
}
_SAMPLE = 256


@dataclasses.dataclass(frozen=True)
class Cause:
    hint: str
    values: dict[Value, Any] = dataclasses.field(default_factory=dict)
    """Parameters and constants to change."""
    operations: dict[Operation, Callable[..., Sequence[Any]]] = dataclasses.field(
        default_factory=dict
    )
    """Functions to run in place of these operations."""
    layer: str | None = None
    """The layer at fault, if it is not the one where the difference shows."""


class Suspects:
    """The operations between a check that has failed and the values that agreed before it."""

    def __init__(
        self, judge: Judge, check: Check, target: Target, matched: Match, before: Sequence[Check]
    ) -> None:
        self._judge, self._check, self._target, self._matched = judge, check, target, matched
        program, known = judge.program, judge.known
        self._near = program.segment([check.value], known)
        taken = {value for each in self._near for value in each.inputs} or {check.value}
        self.feeding = [each for each in before if each.side == "output" and each.value in taken]
        """The layers whose outputs this value is made of."""
        reopened = (
            {each.value for each in self.feeding}
            if check.side == "input" or not check.call
            else set()
        )
        self._wide = program.segment([check.value], known.keys() - reopened)
        self._leaves = program.value_of

    def error_with(self, cause: Cause) -> float:
        is_wide = not cause.values.keys().isdisjoint(self._judge.program.leaves)
        try:
            ours = self._run(self._wide if is_wide else self._near, cause).get(self._check.value)
        except (TypeError, ValueError):  # Another padding may give shapes that do not fit.
            return math.inf
        found = None if ours is None else self._judge.nearest(self._check, ours)
        return found.error if found else math.inf

    def _run(self, operations: list[Operation], cause: Cause) -> dict[Value, Any]:
        values = self._judge.program.constants | self._judge.known | cause.values
        return self._judge.program.run(operations, values.__getitem__, cause.operations)

    def uses(self, *names: str) -> bool:
        return any(each.name in names for each in self._near)

    @functools.cached_property
    def parameters(self) -> list[str]:
        leaves = self._judge.program.leaves
        return list(
            dict.fromkeys(leaves[v] for each in self._wide for v in each.inputs if v in leaves)
        )

    def small_causes(self) -> Iterator[Cause]:
        """The causes whose effect may be small enough to pass the tolerance."""
        return itertools.chain(self._epsilons(guess=False), self._activations())

    def causes(self) -> Iterator[Cause]:
        return itertools.chain(
            self._epsilons(guess=True),
            self._activations(),
            self._paddings(),
            self._flatten_orders(),
            self._swaps(),
            self._weight_changes(),
            self._rotary_bases(),
            self._axis_orders(),
        )

    def _scalars(self, low: float, high: float) -> dict[float, list[Value]]:
        constants, found = self._judge.program.constants, dict[float, list[Value]]()
        for value in (v for each in self._near for v in each.inputs if v in constants):
            kind = self._judge.program.types[value]
            is_scalar = kind.size == 1 and is_float(kind.dtype)
            if is_scalar and low <= (number := float(np.reshape(constants[value], ()))) <= high:
                found.setdefault(number, []).append(value)
        return found

    def _with_scalar(self, values: list[Value], number: float) -> dict[Value, Any]:
        types = self._judge.program.types
        return {value: np.full(types[value].shape, number, types[value].dtype) for value in values}

    def _epsilons(self, guess: bool) -> Iterator[Cause]:
        settings = self._check.torch_call.settings if self._check.side == "output" else {}
        stated = [x for key, x in settings.items() if "eps" in key and isinstance(x, float)]
        is_norm = self.uses("rsqrt", "sqrt", "pow")
        for ours, values in self._scalars(1e-20, 2e-2).items() if is_norm else ():
            for theirs in stated or _EPSILONS * guess:
                if not math.isclose(ours, theirs, rel_tol=1e-2):
                    hint = f"The norm's epsilon is {ours:.3g} here, and {theirs:.3g} in torch."
                    yield Cause(hint, self._with_scalar(values, theirs))

    def _activations(self) -> Iterator[Cause]:
        """Recognizes an activation function by its values, however the model writes it."""
        if not self.uses("tanh", "erf", "erfc", "logistic", "max"):
            return
        values = self._run(self._near, Cause(""))
        kinds = self._judge.program.types
        floats = {v: x for v, x in values.items() if is_float(kinds[v].dtype) and np.size(x) > 1}
        samples = {
            v: np.resize(np.asarray(x).ravel()[:_SAMPLE], _SAMPLE).astype(np.float32)
            for v, x in floats.items()
        }
        close = self._judge.tolerance(self._check) / 20
        for source, (name, function) in itertools.product(samples, _ACTIVATIONS.items()):
            expected = np.asarray(function(samples[source]))
            limit = close * np.linalg.norm(expected)
            for operation in self._near:
                made = operation.outputs[0]
                if (
                    made <= source
                    or made not in samples
                    or kinds[made].shape != kinds[source].shape
                ):
                    continue
                if np.linalg.norm(samples[made] - expected) < limit:
                    for other in (each for each in _ACTIVATIONS if each != name):
                        hint = f"The activation is {name} here, and {other} in torch."
                        replaced = _returning(_ACTIVATIONS[other], floats[source])
                        yield Cause(hint, {}, {operation: replaced})

    def _paddings(self) -> Iterator[Cause]:
        stated = self._check.torch_call.settings.get("padding")
        for operation in self._near:
            options = operation.equation.params
            if operation.name == "conv_general_dilated":
                kernel = self._judge.program.types[operation.inputs[1]].shape
                axes = zip(
                    options["dimension_numbers"].rhs_spec[2:], options["rhs_dilation"], strict=True
                )
                windows = [(kernel[axis] - 1) * dilation + 1 for axis, dilation in axes]
            elif operation.name.startswith("reduce_window"):
                windows = list(options["window_dimensions"])
            else:
                continue
            choices = [
                [size // 2 for size in windows],
                [(size - 1) // 2 for size in windows],
                [0] * len(windows),
            ]
            if isinstance(stated, tuple | list) and len(stated) == len(windows):
                choices[:0] = [
                    list(stated),
                    [size - 1 - pad for size, pad in zip(windows, stated, strict=True)],
                ]
            for pads in choices:
                padding = tuple((pad, pad) for pad in pads)
                shown, ours = (
                    [p for p, size in zip(x, windows, strict=True) if size > 1 or len(windows) < 3]
                    for x in (padding, options["padding"])
                )
                hint = f"The padding is {ours} here, and {shown} in torch. Give that padding."
                yield Cause(hint, {}, {operation: functools.partial(operation, padding=padding)})

    def _flatten_orders(self) -> Iterator[Cause]:
        types = self._judge.program.types
        for operation in (each for each in self._near if each.name == "reshape"):
            old, new = types[operation.inputs[0]].shape, types[operation.outputs[0]].shape
            if new and len(old) > len(new) and old[: len(new) - 1] == new[:-1]:
                image = (old[-1], *old[len(new) - 1 : -1])
                hint = (
                    f"The flatten order differs: torch flattens {image} with channels first. Give "
                    f"the layer the rule flattened({self._check.torch_call.path!r}, {image})."
                )
                yield Cause(hint, {}, {operation: functools.partial(_channels_first, new)})

    def _swaps(self) -> Iterator[Cause]:
        target, known = self._target, self._judge.known
        places = {
            target.leaves[name].place[: -1 if self._is_typed(name) else None]
            for name in self.parameters
        }
        siblings = {
            p
            for p in [*target.inside, *(leaf.place for leaf in target.leaves.values())]
            if any(p[:-1] == own[:-1] for own in places)
        }

        def leaves(place: tuple[str, ...]) -> list[Value]:
            names = (
                target.inside[place].values()
                if place in target.inside
                else [n for n, x in target.leaves.items() if x.place == place]
            )
            return [self._leaves[name] for name in names]

        def first_use(place: tuple[str, ...]) -> int:
            names = [self._judge.program.leaves[value] for value in leaves(place)]
            return min(
                (self.parameters.index(n) for n in names if n in self.parameters),
                default=len(self.parameters),
            )

        for one, other in itertools.combinations(sorted(siblings, key=first_use), 2):
            ours, theirs = leaves(one), leaves(other)
            if one in places and [known[v].shape for v in ours] == [known[v].shape for v in theirs]:
                swapped = dict(zip(ours + theirs, (known[v] for v in theirs + ours), strict=True))
                names = ".".join(one), ".".join(other)
                hint = f"{names[0]} and {names[1]} are swapped: each has the other's weights."
                yield Cause(hint, swapped, layer=names[0])

    def _is_typed(self, name: str) -> bool:
        link = self._matched.links.get(name)
        siblings = self._target.inside[self._target.leaves[name].place[:-1]]
        return (link is not None and link.choice.is_typed) or len(siblings) < 3

    def _weight_changes(self) -> Iterator[Cause]:
        for name in self.parameters:
            value, link = self._leaves[name], self._matched.links.get(name)
            weight, stacked = self._judge.known[value], link.choice.stacked if link else 0
            layer, shape = ".".join(self._target.leaves[name].place[:-1]), weight.shape[stacked:]
            if len(shape) == 1 and not name.endswith("bias"):
                for by, theirs, ours in (1, "1 + w", "w"), (-1, "w", "1 + w"):
                    hint = (
                        f"torch multiplies by {theirs}, and {name} by {ours}. Give it the rule "
                        f"shifted(path, {by})."
                    )
                    yield Cause(hint, {value: weight + by}, layer=layer)
            sides = {math.prod(shape[:cut]) for cut in range(1, len(shape))}
            if (side := math.isqrt(math.prod(shape))) in sides and side**2 == math.prod(shape):
                turned = weight.reshape(-1, side, side).mT.reshape(weight.shape)
            elif len(shape) > 2 and shape[-1] == shape[-2]:
                turned = weight.mT
            else:
                continue
            hint = f"The square kernel {name} is transposed. Add or remove transpose in its rule."
            yield Cause(hint, {value: turned}, layer=layer)

    def _axis_orders(self) -> Iterator[Cause]:
        """Inputs are matched in any order of axes, so two of equal size may be swapped."""
        call, known = self._check.call, self._judge.known
        for value in call.inputs[:1] if call and self._check.side == "output" else ():
            shape = self._judge.program.types[value].shape
            for one, other in itertools.combinations(range(len(shape)), 2):
                if value in known and shape[one] == shape[other] > 1:
                    hint = (
                        f"The code before {self._check.layer} gives it torch's input with the axes "
                        f"{one} and {other} swapped."
                    )
                    swapped = {value: jnp.swapaxes(known[value], one, other)}
                    yield Cause(hint, swapped, layer=self._check.layer.partition("[")[0])

    def _rotary_bases(self) -> Iterator[Cause]:
        for ours, values in self._scalars(1e3, 1e8).items() if self.uses("sin") else ():
            for theirs in _ROTARY_BASES:
                hint = (
                    f"The rotary base (rope_theta) is {ours:,.0f} here, and {theirs:,.0f} in torch."
                )
                yield Cause(hint, self._with_scalar(values, theirs))


def _returning(function: Callable[[Any], Any], argument: Any) -> Callable[..., Sequence[Any]]:
    return lambda *_: [function(argument)]


def _channels_first(shape: tuple[int, ...], array: Any) -> Sequence[Any]:
    return [jnp.moveaxis(array, -1, len(shape) - 1).reshape(shape)]
