"""A model as a flat list of operations, any stretch of which can be run on values of our choice."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Literal

from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._tracing import marks

Value: TypeAlias = int
"""The number of an array in a program."""

_CALLS = {"jit", "closed_call", "core_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
_MOVES = {
    *("slice", "dynamic_slice", "squeeze", "unstack", "split", "reshape", "transpose"),
    *("broadcast_in_dim", "convert_element_type", "copy", "sharding_constraint", "reshard"),
}


@dataclasses.dataclass(eq=False)
class LayerCall:
    """One call of a module. Which module it is follows from the parameters that it uses."""

    outer: "LayerCall | None"
    inputs: list[Value] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    leaves: dict[str, None] = dataclasses.field(default_factory=dict)
    """The parameters that it uses directly, and not through a submodule."""


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    equation: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    call: LayerCall | None
    """The innermost module call that it belongs to."""

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def __call__(self, *arrays: Any, **changes: Any) -> Sequence[Any]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(
                *arrays, **primitive.get_bind_params(self.equation.params | changes)
            )
        return result if primitive.multiple_results else [result]


class Program:
    """A model's jaxpr, flattened into one list of operations on numbered values.

    Attributes:
        operations: The operations that a result depends on, in order.
        leaves: The name of the parameter, for each value that is one.
        origins: The same, also for values that are only a slice or a cast of a parameter.
        constants: The arrays that are given: the inputs, and the constants in the model's code.
        inputs: The values that are the model's inputs.
        calls: The module calls, in the order in which they began.
        outputs: The results, by their dotted keys in what the model returns.
    """

    def __init__(
        self, jaxpr: Any, leaves: Sequence[str], inputs: Sequence[Any], keys: Sequence[str]
    ) -> None:
        self.operations: list[Operation] = []
        self.constants: dict[Value, Any] = {}
        self.types: list[Any] = []
        self.calls: list[LayerCall] = []
        self._current: LayerCall | None = None
        values = [self._new(each) for each in jaxpr.jaxpr.invars]
        self.leaves = dict(zip(values, leaves, strict=False))
        self.inputs = values[len(leaves) :]
        self.constants |= zip(self.inputs, inputs, strict=True)
        self.results = self._inline(jaxpr, values)
        self.outputs = dict(zip(keys, self.results, strict=True))
        self.made_at = self._positions()
        self.operations = self.segment(self.results, ())
        self.made_at = self._positions()
        self.origins = dict(self.leaves)
        for each in self.operations:
            used = [self.origins[value] for value in each.inputs if value in self.origins]
            if each.name in _MOVES and each.inputs[0] in self.origins:
                self.origins |= dict.fromkeys(each.outputs, used[0])
            elif each.call:
                each.call.leaves |= dict.fromkeys(used)

    def _new(self, variable: Any) -> Value:
        self.types.append(variable.aval)
        return len(self.types) - 1

    def _inline(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, given = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def constant(variable: Any, array: Any) -> Value:
            self.constants[value := self._new(variable)] = array
            return value

        def read(atoms: Iterable[Any]) -> list[Value]:
            return [constant(a, a.val) if isinstance(a, Literal) else values[a] for a in atoms]

        values |= {each: constant(each, x) for each, x in zip(jaxpr.constvars, given, strict=True)}
        for equation in jaxpr.eqns:
            inputs, name, options = read(equation.invars), equation.primitive.name, equation.params
            if name == "name":
                self._follow(options["name"], outputs := inputs)
            elif name in _CALLS:
                outputs = self._inline(options.get("jaxpr") or options["call_jaxpr"], inputs)
            else:
                outputs = [self._new(each) for each in equation.outvars]
                self.operations.append(
                    Operation(equation, tuple(inputs), tuple(outputs), self._current)
                )
            values |= zip(equation.outvars, outputs, strict=True)
        return read(jaxpr.outvars)

    def _follow(self, mark: str, values: list[Value]) -> None:
        if mark == marks.ENTER:
            self._current = LayerCall(self._current)
            self.calls.append(self._current)
        elif self._current and mark == marks.LEAVE:
            self._current = self._current.outer
        elif self._current and mark in (marks.INPUT, marks.OUTPUT):
            (self._current.inputs if mark == marks.INPUT else self._current.outputs).extend(values)

    def _positions(self) -> dict[Value, int]:
        return {value: at for at, each in enumerate(self.operations) for value in each.outputs}

    @functools.cached_property
    def last_use(self) -> dict[Value, int]:
        uses = {value: at for at, each in enumerate(self.operations) for value in each.inputs}
        return uses | dict.fromkeys(self.results, len(self.operations))

    @functools.cached_property
    def leaves_in_order(self) -> list[str]:
        """The parameters in order of first use. Slicing a stack does not count as a use."""
        uses = (each for each in self.operations if each.outputs[0] not in self.origins)
        names = (self.origins.get(value) for each in uses for value in each.inputs)
        return list(dict.fromkeys(filter(None, names)))

    @functools.cached_property
    def value_of(self) -> dict[str, Value]:
        return {name: value for value, name in self.leaves.items()}

    def as_leaf(self, name: str, tensor: Lazy) -> jax.Array:
        dtype = self.types[self.value_of[name]].dtype
        return jax.device_put(tensor.read_in_order().astype(dtype, copy=False))

    def is_live(self, value: Value) -> bool:
        return value in self.last_use

    def segment(self, wanted: Iterable[Value], known: Container[Value]) -> list[Operation]:
        """The operations that lead from known values to the wanted ones."""
        pending, needed = list(wanted), set()
        while pending:
            at = self.made_at.get(value := pending.pop())
            if at is not None and at not in needed and value not in known:
                needed.add(at)
                pending += self.operations[at].inputs
        return [self.operations[at] for at in sorted(needed)]

    def run(
        self,
        operations: Iterable[Operation],
        read: Callable[[Value], Any],
        instead: Mapping[Operation, Callable[..., Sequence[Any]]] | None = None,
    ) -> dict[Value, Any]:
        """All values that the operations take and make. `read` gives those that they only take."""
        values: dict[Value, Any] = {}
        for each in operations:
            values |= {value: read(value) for value in each.inputs if value not in values}
            function = instead.get(each, each) if instead else each
            values |= zip(each.outputs, function(*(values[v] for v in each.inputs)), strict=True)
        return values

    def compute(self, value: Value, known: Mapping[Value, Any]) -> Any:
        """`known` must hold the parameters that are needed."""

        def read(each: Value) -> Any:
            return known[each] if each in known else self.constants[each]

        operations = self.segment([value], known)
        return self.run(operations, read)[value] if operations else read(value)
