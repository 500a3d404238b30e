"""How a Flax parameter is made from torch's tensors. One description serves both directions."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.views import Flipped, Reshaped, Rows, Sum, Transposed
from jaxdata.errors import DataError


@dataclasses.dataclass(frozen=True)
class Layout:
    """The steps from a torch tensor to a Flax parameter, in the order of the attributes.

    Attributes:
        source: The tensor's name within the torch module, such as `"weight"`.
        plus: A second tensor to add to it.
        part: `(i, n)` takes the i-th of n equal parts of the first axis.
        flip: Axes to reverse.
        axes: As for `np.transpose`.
        reshape_from: The shape at this point, if it is then reshaped to the parameter's.
    """

    source: str
    _: dataclasses.KW_ONLY
    plus: str | None = None
    part: tuple[int, int] = (0, 1)
    flip: tuple[int, ...] = ()
    axes: tuple[int, ...] | None = None
    reshape_from: tuple[int, ...] | None = None

    def torch_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The source's shape, for a parameter of `shape`."""
        before = shape if self.reshape_from is None else self.reshape_from
        axes = range(len(before)) if self.axes is None else self.axes
        if math.prod(before) != math.prod(shape) or sorted(axes) != list(range(len(before))):
            raise DataError(f"{self} cannot make a parameter of shape {shape}. Fix the rule.")
        before = tuple(before[axis] for axis in np.argsort(axes))
        return (before[0] * self.part[1], *before[1:]) if before else ()

    def to_flax(self, source: Lazy, plus: Lazy | None, shape: tuple[int, ...]) -> Lazy:
        tensor = source if plus is None else Sum(source, plus)
        if self.part[1] > 1:
            rows = tensor.shape[0] // self.part[1]
            tensor = Rows(tensor, self.part[0] * rows, rows)
        if self.flip:
            tensor = Flipped(tensor, [axis % len(tensor.shape) for axis in self.flip])
        if self.axes is not None:
            tensor = Transposed(tensor, self.axes)
        return tensor if tensor.shape == shape else Reshaped(tensor, shape)

    def to_torch(self, tensor: Lazy) -> Lazy:
        """This parameter's part of the source. All of a sum goes there."""
        if self.reshape_from not in (None, tensor.shape):
            tensor = Reshaped(tensor, self.reshape_from or ())
        if self.axes is not None:
            tensor = Transposed(tensor, np.argsort(self.axes).tolist())
        return Flipped(tensor, [a % len(tensor.shape) for a in self.flip]) if self.flip else tensor

    def describe(self) -> str:
        steps = {
            f"add {self.plus}": self.plus,
            f"part {self.part[0] + 1} of {self.part[1]}": self.part[1] > 1,
            f"flip {self.flip}": self.flip,
            "transpose" if self.axes == (1, 0) else f"transpose {self.axes}": self.axes,
            "reshape": self.reshape_from is not None,
        }
        return ", ".join(step for step, applies in steps.items() if applies)


Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Rule: TypeAlias = Mapping[str, Layout] | Callable[[Any, Shapes], Mapping[str, Layout]]
"""Layouts by parameter name, or a function of the layer and its parameters' shapes."""
