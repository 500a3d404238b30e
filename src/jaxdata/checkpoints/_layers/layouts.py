"""Layouts, which say how a type of layer stores a torch tensor, for restoring and exporting."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxdata._tensors.lazy import Shape
from jaxdata.checkpoints._rules import recipes
from jaxdata.checkpoints._rules.recipes import Recipe
from jaxdata.errors import DataError


@dataclasses.dataclass(frozen=True)
class Layout:
    """Describes how a torch tensor becomes one parameter of a layer. See `register`.

    The steps are applied in the order of the arguments below.

    Args:
        source: The tensor's name within the torch module, such as `"weight"`.
        plus: The name of a second tensor to add to it.
        part: `(i, n)` takes the i-th of n equal parts of the first axis.
        flip: The axes to reverse.
        axes: The new order of the axes, as for `np.transpose`.
        reshape_from: If the result is then reshaped to the parameter's shape, its shape before
            that.
    """

    source: str
    _: dataclasses.KW_ONLY
    plus: str | None = None
    part: tuple[int, int] = (0, 1)
    flip: tuple[int, ...] = ()
    axes: tuple[int, ...] | None = None
    reshape_from: tuple[int, ...] | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.source, self.plus)))

    def torch_shape(self, shape: Shape) -> Shape:
        """The source's shape, for a parameter of `shape`."""
        if not fits(self, shape):
            raise DataError(f"{self} cannot make a parameter of shape {shape}. Fix the rule.")
        before = shape if self.reshape_from is None else self.reshape_from
        axes = range(len(before)) if self.axes is None else self.axes
        before = tuple(before[axis] for axis in np.argsort(axes))
        return (before[0] * self.part[1], *before[1:]) if before else ()

    def recipe(self, inputs: list[Recipe], stacks: Shape, shape: Shape) -> Recipe:
        """Builds the steps from `inputs` to the parameter. `stacks` is their leading axes."""
        first = len(stacks)
        if self.part[1] > 1:
            rows = inputs[0].shape[first] // self.part[1]
            inputs = [recipes.take(each, first, self.part[0] * rows, rows) for each in inputs]
        recipe = recipes.Affine(tuple(inputs), inputs[0].shape) if self.plus else inputs[0]
        if self.flip:
            rank = len(recipe.shape) - first
            recipe = recipes.Flip(
                (recipe,), recipe.shape, tuple(first + a % rank for a in self.flip)
            )
        if self.axes is not None:
            recipe = recipes.permute(recipe, (*range(first), *(first + a for a in self.axes)))
        return recipes.reshape(recipe, (*stacks, *shape))

    def describe(self) -> str:
        steps = {
            f"add {self.plus}": self.plus,
            f"part {self.part[0] + 1} of {self.part[1]}": self.part[1] > 1,
            f"flip {self.flip}": self.flip,
            "transpose" if self.axes == (1, 0) else f"transpose {self.axes}": self.axes,
            "reshape": self.reshape_from is not None,
        }
        return ", ".join(step for step, applies in steps.items() if applies)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitLayout(Layout):
    """A tensor of shape `stored` that is reshaped to `split` before its axes are moved."""

    stored: Shape
    split: Shape

    def torch_shape(self, shape: Shape) -> Shape:
        return self.stored

    def recipe(self, inputs: list[Recipe], stacks: Shape, shape: Shape) -> Recipe:
        return super().recipe([recipes.reshape(inputs[0], (*stacks, *self.split))], stacks, shape)


@dataclasses.dataclass(frozen=True)
class BiasLayout(Layout):
    """A bias beside a weight. Expressions treat it as they treat the weight's output axis."""

    _: dataclasses.KW_ONLY
    along: tuple[int | None, ...] = (0, None)
    """For each axis of torch's weight, the bias's axis that runs along it, if any."""


@dataclasses.dataclass(frozen=True)
class ConstantLayout(Layout):
    """A parameter that torch's layer lacks, and that does not affect the outputs."""

    value: float = 0

    @property
    def sources(self) -> tuple[str, ...]:
        return ()

    def recipe(self, inputs: list[Recipe], stacks: Shape, shape: Shape) -> Recipe:
        return recipes.Constant((), (*stacks, *shape), self.value, matters=False)


@dataclasses.dataclass(frozen=True)
class GruBiasLayout(Layout):
    """Adds a GRU's two biases for the gates r and z. Those of n must stay separate."""

    refusal: str | None = None
    """For a layer with no hidden bias for n: the error if torch's is not zero."""

    def recipe(self, inputs: list[Recipe], stacks: Shape, shape: Shape) -> Recipe:
        axis, size = len(stacks), shape[0] // 3
        gates = tuple(recipes.take(each, axis, 0, 2 * size) for each in inputs)
        last, hidden = (recipes.take(each, axis, 2 * size, size) for each in inputs)
        if self.refusal:
            zeros = recipes.ExpectZeros((hidden,), hidden.shape, self.refusal)
            last = recipes.Affine((last, zeros), last.shape)
        return recipes.join([recipes.Affine(gates, gates[0].shape), last], axis)


def fits(layout: Layout, shape: Shape) -> bool:
    """Whether the layout can make a parameter of that shape."""
    before = shape if layout.reshape_from is None else layout.reshape_from
    has_rank = layout.axes is None or sorted(layout.axes) == list(range(len(before)))
    return isinstance(layout, SplitLayout) or (has_rank and math.prod(before) == math.prod(shape))


Shapes: TypeAlias = Mapping[str, Shape]
LayerRule: TypeAlias = Mapping[str, Layout] | Callable[[Any, Shapes], Mapping[str, Layout]]
"""Layouts by parameter name, or a function of the layer and its parameters' shapes."""
Spellings: TypeAlias = Mapping[str, Layout | list[Layout]]
"""Our own rules may list several layouts. The first whose tensors exist is taken."""
