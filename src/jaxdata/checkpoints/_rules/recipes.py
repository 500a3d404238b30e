"""A recipe is the steps from a checkpoint's tensors to one parameter. Each step knows its inverse.

Rules and layer types both come down to recipes, so restoring, exporting and checking that each
value is used once need to know only these few steps. Equal recipes stand for the same values.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata._tensors import views
from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.given import Traced
from jaxdata._tensors.lazy import Box, Lazy, Shape, replaced, shape_of, whole
from jaxdata.errors import DataError

Original: TypeAlias = Callable[["Recipe"], Lazy | None]
"""What a recipe gives for the original checkpoint, if an export has one."""


class Misfit(Exception):
    """A step cannot be applied to tensors of these shapes. The argument says why."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    inputs: tuple["Recipe", ...]
    shape: Shape

    def forward(self, *inputs: Lazy) -> Lazy:
        raise NotImplementedError

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        """The inputs that give this value."""
        raise NotImplementedError

    def describe(self) -> str:
        return ""

    @property
    def place(self) -> tuple["Recipe", Box]:
        """The recipe that this one is a slice of, and which box. For most, it is all of itself."""
        return self, whole(self.shape)

    def steps(self) -> Iterator["Recipe"]:
        """Yields every step of the recipe, each after its inputs."""
        for each in self.inputs:
            yield from each.steps()
        yield self

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(s.name for s in self.steps() if isinstance(s, Load)))

    def make(self, tensors: Mapping[str, Lazy]) -> Lazy:
        return self.forward(*(each.make(tensors) for each in self.inputs))

    def trace(self, tensors: Mapping[str, Lazy]) -> Lazy:
        """`make` for tracers. Each step is taken on whole arrays, so that it is one operation."""
        return Traced(self.forward(*(each.trace(tensors) for each in self.inputs)).read())


@dataclasses.dataclass(frozen=True)
class Load(Recipe):
    name: str

    def make(self, tensors: Mapping[str, Lazy]) -> Lazy:
        return tensors[self.name]

    trace = make


@dataclasses.dataclass(frozen=True)
class Constant(Recipe):
    """For a parameter that torch's layer lacks."""

    value: float = 0
    matters: bool = True
    """False if the model's function does not depend on it, so that an export may drop it."""

    def forward(self, *inputs: Lazy) -> Lazy:
        return views.filled(self.shape, np.dtype(np.float32), self.value)

    def describe(self) -> str:
        return f"fill with {self.value}"


@dataclasses.dataclass(frozen=True)
class Take(Recipe):
    """A box of its input. It has no `backward`: `inverse` reassembles all the parts together."""

    starts: Shape

    @property
    def place(self) -> tuple[Recipe, Box]:
        both = zip(self.starts, self.shape, strict=True)
        return self.inputs[0], tuple(slice(start, start + size) for start, size in both)

    def forward(self, *inputs: Lazy) -> Lazy:
        return views.Sliced(inputs[0], self.place[1])

    def describe(self) -> str:
        return f"take {box_text(self.place[1], self.inputs[0].shape)}"


@dataclasses.dataclass(frozen=True)
class Join(Recipe):
    axis: int

    def forward(self, *inputs: Lazy) -> Lazy:
        # A constant would widen the dtype of the tensors beside it.
        kinds = list(zip(self.inputs, inputs, strict=True))
        dtype = next((t.dtype for r, t in kinds if not isinstance(r, Constant)), inputs[0].dtype)
        alike = [
            views.filled(r.shape, dtype, r.value) if isinstance(r, Constant) else t
            for r, t in kinds
        ]
        return views.Joined(alike, self.axis)

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        parts, start = [], 0
        for each in self.inputs:
            along = slice(start, start := start + each.shape[self.axis])
            parts.append(views.Sliced(value, replaced(whole(self.shape), self.axis, along)))
        return parts

    @property
    def is_stack(self) -> bool:
        return all(each.shape[self.axis] == 1 for each in self.inputs)

    def describe(self) -> str:
        return f"{'stack' if self.is_stack else 'join'} {len(self.inputs)}"


@dataclasses.dataclass(frozen=True)
class Permute(Recipe):
    axes: Shape

    def forward(self, *inputs: Lazy) -> Lazy:
        return views.Transposed(inputs[0], self.axes)

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        return [views.Transposed(value, np.argsort(self.axes).tolist())]

    def describe(self) -> str:
        return "transpose" if self.axes == (1, 0) else f"transpose {self.axes}"


@dataclasses.dataclass(frozen=True)
class Reshape(Recipe):
    def forward(self, *inputs: Lazy) -> Lazy:
        return views.reshaped(inputs[0], self.shape)

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        return [views.reshaped(value, self.inputs[0].shape)]

    def describe(self) -> str:
        return "" if self.shape == (1, *self.inputs[0].shape) else "reshape"


@dataclasses.dataclass(frozen=True)
class Flip(Recipe):
    axes: Shape

    def forward(self, *inputs: Lazy) -> Lazy:
        return views.Flipped(inputs[0], self.axes)

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        return [self.forward(value)]

    def describe(self) -> str:
        return f"flip {self.axes}"


@dataclasses.dataclass(frozen=True)
class Resize(Recipe):
    axis: int

    def forward(self, *inputs: Lazy) -> Lazy:
        return views.resized(inputs[0], self.axis, self.shape[self.axis])

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        (source,), axis = self.inputs, self.axis
        before, cut = original(source), slice(self.shape[axis], source.shape[axis])
        if before is None or cut.start >= cut.stop:
            return [views.resized(value, axis, source.shape[axis])]
        rest = views.Sliced(before, replaced(whole(source.shape), axis, cut))
        return [views.Joined([value, rest], axis)]

    def describe(self) -> str:
        return f"resize to {self.shape[self.axis]}"


@dataclasses.dataclass(frozen=True)
class Share(Recipe):
    """Marks its input as one that other parameters may use too."""

    def forward(self, *inputs: Lazy) -> Lazy:
        return inputs[0]

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        return [value]


@dataclasses.dataclass(frozen=True)
class Affine(Recipe):
    """The sum of the inputs, times `factor`, plus `offset`."""

    factor: float = 1
    offset: float = 0

    def forward(self, *inputs: Lazy) -> Lazy:
        def compute(first: Any, *rest: Any) -> Any:
            product = sum(rest, first) * self.factor
            return product + self.offset if self.offset else product  # -0.0 + 0 would be 0.0.

        return views.Elementwise(compute, views.wide(*(each.dtype for each in inputs)), *inputs)

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        """Rounding has no inverse, so where a value is unchanged, the original's is kept."""
        dtype = views.wide(value.dtype)
        first = views.Elementwise(lambda new: (new - self.offset) / self.factor, dtype, value)
        undone = [first, *(views.filled(self.shape, dtype) for _ in self.inputs[1:])]
        if (before := original(self)) is None:
            return undone

        def choose(new: Any, old: Any, kept: Any, other: Any) -> Any:
            return np.where(old.astype(value.dtype) == new.astype(value.dtype), kept, other)

        dtype = views.wide(value.dtype, before.dtype)
        return [
            views.Elementwise(choose, dtype, value, before, original(each) or other, other)
            for each, other in zip(self.inputs, undone, strict=True)
        ]

    def describe(self) -> str:
        steps = {
            f"add {len(self.inputs)} tensors": len(self.inputs) > 1,
            f"times {self.factor:g}": self.factor != 1,
            f"plus {self.offset:g}": self.offset,
        }
        return ", ".join(step for step, applies in steps.items() if applies)


@dataclasses.dataclass(frozen=True)
class ExpectZeros(Recipe):
    """Values for which the layer has no place. `error` is raised unless all are zero."""

    error: str

    def forward(self, *inputs: Lazy) -> Lazy:
        if isinstance(inputs[0], Traced) or inputs[0].read().any():
            raise DataError(self.error)
        return inputs[0]

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        return [views.filled(self.shape, value.dtype)]


@dataclasses.dataclass(frozen=True)
class Call(Recipe):
    """The user's own functions."""

    function: Callable[..., Any]
    inverse: Callable[..., Any] | None

    def forward(self, *inputs: Lazy) -> Lazy:
        def compute(*arrays: Any) -> Any:
            return self._checked(self.function(*arrays), self.shape, "forward")

        return views.WholeArrayFunction(compute, self.shape, _computed_dtype(inputs[0]), *inputs)

    def backward(self, value: Lazy, original: Original) -> Sequence[Lazy]:
        if (inverse := self.inverse) is None:
            raise DataError(
                f"{self.names[0]} goes through apply, and cannot be exported without its inverse. "
                "Give apply that function as backward."
            )

        def compute(number: int, array: Any) -> Any:
            result = inverse(array)[number] if len(self.inputs) > 1 else inverse(array)
            return self._checked(result, self.inputs[number].shape, "backward")

        dtype = _computed_dtype(value)
        return [
            views.WholeArrayFunction(functools.partial(compute, number), each.shape, dtype, value)
            for number, each in enumerate(self.inputs)
        ]

    def _checked(self, result: Any, shape: Shape, role: str) -> Any:
        if not hasattr(result, "shape") or not only_splits(tuple(result.shape), shape):
            raise DataError(
                f"apply's {role} function for {self.names[0]} returned "
                f"{getattr(result, 'shape', type(result).__name__)}, and must return an array of "
                f"shape {shape}. It works in torch's axes, before the Flax layer's own layout."
            )
        is_traced = type(result).__name__.endswith("Tracer")
        return (result if is_traced else np.asarray(result)).reshape(shape)

    def describe(self) -> str:
        return f"apply {getattr(self.function, '__name__', 'a function')}"


def _computed_dtype(tensor: Lazy) -> np.dtype:
    """A function's result is not known beforehand, so it gets a dtype that holds any likely one."""
    return (
        views.wide(tensor.dtype)
        if is_float(tensor.dtype) or tensor.dtype.itemsize < 4
        else np.dtype(np.float64)
    )


def take(recipe: Recipe, axis: int, start: int, size: int) -> Recipe:
    if size == recipe.shape[axis]:
        return recipe
    if isinstance(recipe, Share):  # It is the part that is shared, and others may take the rest.
        part = take(recipe.inputs[0], axis, start, size)
        return Share((part,), part.shape)
    owner, box = recipe.place  # So that all parts of a tensor meet at that tensor.
    starts = replaced([each.start for each in box], axis, box[axis].start + start)
    return Take((owner,), replaced(recipe.shape, axis, size), starts)


def join(recipes: Sequence[Recipe], axis: int) -> Recipe:
    if len({replaced(each.shape, axis, 0) for each in recipes}) > 1:
        shapes = ", ".join(dict.fromkeys(str(each.shape) for each in recipes))
        raise Misfit(f"tensors of the shapes {shapes} cannot be joined along axis {axis}")
    shape = replaced(recipes[0].shape, axis, sum(each.shape[axis] for each in recipes))
    return Join(tuple(recipes), shape, axis) if len(recipes) > 1 else recipes[0]


def stack(recipes: Sequence[Recipe]) -> Recipe:
    return join([reshape(each, (1, *each.shape)) for each in recipes], 0)


def permute(recipe: Recipe, axes: Sequence[int]) -> Recipe:
    shape = tuple(recipe.shape[axis] for axis in axes)
    if isinstance(recipe, Permute):  # Two transpositions may cancel.
        axes, recipe = [recipe.axes[axis] for axis in axes], recipe.inputs[0]
    return recipe if list(axes) == sorted(axes) else Permute((recipe,), shape, tuple(axes))


def reshape(recipe: Recipe, shape: Sequence[int]) -> Recipe:
    if isinstance(recipe, Constant):
        return dataclasses.replace(recipe, shape=tuple(shape))
    recipe = recipe.inputs[0] if isinstance(recipe, Reshape) else recipe
    return recipe if recipe.shape == tuple(shape) else Reshape((recipe,), tuple(shape))


def only_splits(old: Shape, new: Shape) -> bool:
    """Whether `new` is `old` with axes split, as into heads. Axes of size 1 may come and go.

    >>> only_splits((8, 6), (8, 2, 3)), only_splits((8, 6), (6, 8))
    (True, False)
    """
    before, after = np.cumprod([1, *old]), np.cumprod([1, *new])
    return bool(before[-1] == after[-1] and set(before) <= set(after))


def box_text(box: Box, shape: Shape) -> str:
    """As NumPy would be given it, such as `[:, 4:8]`."""
    axes = [
        ":" if size == all_of else f"{each.start}:{each.stop}"
        for each, size, all_of in zip(box, shape_of(box), shape, strict=True)
    ]
    return f"[{', '.join(axes).rstrip(':, ') or ':'}]"
