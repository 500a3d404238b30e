"""The `Expression` type, and the decorator that makes the functions in `expressions`."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias

from jaxdata._tensors.lazy import Shape, replaced
from jaxdata.checkpoints._rules.recipes import Misfit, Recipe
from jaxdata.errors import DataError

P = ParamSpec("P")
Builder: TypeAlias = Callable[["Demand"], Recipe]
EXPRESSIONS: dict[str, Callable[..., "Expression"]] = {}


@dataclasses.dataclass(frozen=True, repr=False)
class Expression:
    """What `concat`, `part` and the others return. It prints as the call that made it."""

    name: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    sources: tuple["Source", ...]
    build: Builder = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        texts = [*map(repr, self.arguments), *(f"{key}={value!r}" for key, value in self.options)]
        return f"{self.name}({', '.join(texts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(EXPRESSIONS[self.name], **dict(self.options)), self.arguments


Source: TypeAlias = str | Expression
"""A torch path, or an expression of torch paths."""


def paths_in(source: Source) -> list[str]:
    return [source] if isinstance(source, str) else [p for s in source.sources for p in paths_in(s)]


def expressions_in(source: Source) -> Iterator[Expression]:
    if not isinstance(source, str):
        yield source
        for each in source.sources:
            yield from expressions_in(each)


def transposes_in(source: Source) -> int:
    """The largest number of `transpose` calls that any one of its paths is inside."""
    if isinstance(source, str):
        return 0
    return (source.name == "transpose") + max(map(transposes_in, source.sources), default=0)


@dataclasses.dataclass(frozen=True)
class Demand:
    """A request to an expression for one tensor, such as a module's weight or its bias."""

    load: Callable[[str, Shape | None], Recipe]
    """Loads the tensor at a path. An export with no original invents one of the given shape."""
    shape: Shape | None
    """What the result should be, as far as that is known."""
    bias_axes: tuple[int | None, ...] | None = None
    """For a bias: which of its axes matches each axis of the weight, or None."""

    def get(self, source: Source, shape: Shape | None) -> Recipe:
        if isinstance(source, str):
            return self.load(source, shape)
        return source.build(dataclasses.replace(self, shape=shape))

    def is_bias_without(self, axis: int) -> bool:
        """Whether this is a bias that does not run along that axis of its weight."""
        return self.bias_axes is not None and self.bias_axes[_axis(axis, self.bias_axes)] is None

    def axis(self, axis: int, shape: Shape) -> int:
        own = self.bias_axes[_axis(axis, self.bias_axes)] if self.bias_axes else axis
        return _axis(own or 0, shape)

    def shape_with(self, axis: int, size: Callable[[int], int]) -> Shape | None:
        """The wanted shape, with one size changed."""
        if not self.shape or (
            not self.bias_axes and not -len(self.shape) <= axis < len(self.shape)
        ):
            return None
        own = self.axis(axis, self.shape)
        return replaced(self.shape, own, size(self.shape[own]))


def _axis(axis: int, shape: Sequence[Any]) -> int:
    if not -len(shape) <= axis < len(shape):
        raise Misfit(f"a tensor with {len(shape)} axes has no axis {axis}")
    return axis % len(shape)


def expression(function: Callable[P, Builder]) -> Callable[P, Expression]:
    """Keeps the arguments beside the builder, so that an expression prints, compares and saves."""
    signature, name = inspect.signature(function), function.__name__

    @functools.wraps(function)
    def make(*arguments: P.args, **options: P.kwargs) -> Expression:
        given = signature.bind(*arguments, **options).arguments
        sources = given.get("paths", given.get("path", ()))
        if "path" in given and name != "apply" and isinstance(sources, tuple | list):
            raise DataError(f"{name} takes one path, not {sources!r}. To fuse several, use concat.")
        sources = tuple(sources) if isinstance(sources, tuple | list) else (sources,)
        if not all(isinstance(each, str | Expression) for each in sources):
            raise DataError(f"{name} takes torch paths or expressions, not {sources!r}.")
        if not isinstance(given.get("axis", 0), numbers.Integral):
            raise DataError(f"The axis of {name} must be a whole number, not {given['axis']!r}.")
        named = tuple((key, as_literal(value)) for key, value in options.items())
        return Expression(
            name, as_literal(arguments), named, sources, function(*arguments, **options)
        )

    EXPRESSIONS[name] = make
    return make


def as_literal(value: Any) -> Any:
    """Lists become tuples and NumPy's numbers Python's, which hash and print as literals."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(as_literal, value)) if isinstance(value, list | tuple) else value
