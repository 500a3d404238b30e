"""The expressions of rules. Each turns torch's tensors, in torch's axes, into a recipe."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias

from jaxdata._tensors.lazy import Shape, replaced
from jaxdata.checkpoints._rules import recipes
from jaxdata.checkpoints._rules.recipes import Misfit, Recipe
from jaxdata.errors import DataError, whole_number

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
"""A torch path, or an expression of such."""


def paths_in(source: Source) -> list[str]:
    return [source] if isinstance(source, str) else [p for s in source.sources for p in paths_in(s)]


def expressions_in(source: Source) -> Iterator[Expression]:
    if not isinstance(source, str):
        yield source
        for each in source.sources:
            yield from expressions_in(each)


def turns_in(source: Source) -> int:
    """The most transpositions that one of its tensors goes through."""
    if isinstance(source, str):
        return 0
    return (source.name == "transpose") + max(map(turns_in, source.sources), default=0)


@dataclasses.dataclass(frozen=True)
class Demand:
    """One tensor that is wanted of an expression."""

    load: Callable[[str, Shape | None], Recipe]
    """The tensor at a path. Exporting with no original makes it up, in the shape that is given."""
    shape: Shape | None
    """What the result should be, as far as that is known."""
    bias_axes: tuple[int | None, ...] | None = None
    """For a module's bias: its own axis along each of the weight's, or None where it has none."""

    def get(self, source: Source, shape: Shape | None) -> Recipe:
        if isinstance(source, str):
            return self.load(source, shape)
        return source.build(dataclasses.replace(self, shape=shape))

    def misses(self, axis: int) -> bool:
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


def _expression(function: Callable[P, Builder]) -> Callable[P, Expression]:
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
        named = tuple((key, _plain(value)) for key, value in options.items())
        return Expression(name, _plain(arguments), named, sources, function(*arguments, **options))

    EXPRESSIONS[name] = make
    return make


def _plain(value: Any) -> Any:
    """Lists become tuples and NumPy's numbers Python's, which hash and print as literals."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _sizes(name: str, sizes: Any) -> Shape:
    if not isinstance(sizes := _plain(sizes), tuple) or not sizes:
        raise DataError(f"Give {name} as a list of numbers, not {sizes!r}.")
    return tuple(whole_number(f"Each number in {name}", size) for size in sizes)


def _split(recipe: Recipe, axis: int, sizes: Shape) -> Recipe:
    """One axis as several. One of the sizes may be -1."""
    known, size = abs(math.prod(sizes)), recipe.shape[axis]
    if size % known or (-1 not in sizes and size != known):
        raise Misfit(f"axis {axis} of {recipe.shape} cannot be split as {sizes}")
    sizes = tuple(size // known if each == -1 else each for each in sizes)
    return recipes.reshape(recipe, (*recipe.shape[:axis], *sizes, *recipe.shape[axis + 1 :]))


def _merged(recipe: Recipe, axis: int) -> Recipe:
    """That axis and the next as one."""
    shape = recipe.shape
    return recipes.reshape(
        recipe, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    )


def _swapped(recipe: Recipe, axis: int) -> Recipe:
    """That axis and the next change places."""
    return recipes.permute(
        recipe, (*range(axis), axis + 1, axis, *range(axis + 2, len(recipe.shape)))
    )


@_expression
def concat(
    *paths: Source, axis: int = 0, sizes: Sequence[int] | None = None, groups: int = 1
) -> Builder:
    """Fuses tensors along an axis. Joined along a weight's input axis, the biases add.

    Args:
        sizes: Of the parts. Only an export with no original needs them, and only if they differ.
        groups: Alternates the parts this many times, as in a qkv that is ordered by head.
    """
    given = None if sizes is None else _sizes("sizes", sizes)
    if not paths or len(given or paths) != len(paths):
        raise DataError("concat takes at least one path, and as many sizes as paths.")
    whole_number("groups", groups)

    def size_of(number: int, total: int) -> int:
        return given[number] if given else total // len(paths)

    def build(wanted: Demand) -> Recipe:
        if wanted.misses(axis):
            terms = tuple(wanted.get(path, wanted.shape) for path in paths)
            return recipes.Affine(terms, recipes.stack(terms).shape[1:])
        parts = [
            wanted.get(path, wanted.shape_with(axis, functools.partial(size_of, number)))
            for number, path in enumerate(paths)
        ]
        own = wanted.axis(axis, min((each.shape for each in parts), key=len))
        if given and given != (found := tuple(each.shape[own] for each in parts)):
            raise Misfit(f"the parts have the sizes {found}")
        if groups == 1:
            return recipes.join(parts, own)
        return _merged(recipes.join([_split(p, own, (groups, -1)) for p in parts], own + 1), own)

    return build


@_expression
def part(
    path: Source, i: int, sizes: int | Sequence[int], axis: int = 0, *, groups: int = 1
) -> Builder:
    """Takes the i-th part of a fused tensor. `sizes` is a count of equal parts, or their sizes.

    With `groups`, the parts alternate that many times, as in GPT-NeoX's qkv with its heads.
    """
    is_count = isinstance(sizes, numbers.Integral)
    shares = (1,) * whole_number("sizes", sizes) if is_count else _sizes("sizes", sizes)
    if whole_number("The number of the part", i, 0) >= len(shares):
        raise DataError(f"There is no part {i} of {len(shares)}. Parts count from 0.")
    whole_number("groups", groups)

    def build(wanted: Demand) -> Recipe:
        if wanted.misses(axis):
            return wanted.get(path, wanted.shape)
        fused = wanted.get(path, wanted.shape_with(axis, lambda n: n * sum(shares) // shares[i]))
        own = wanted.axis(axis, fused.shape)
        unit, rest = divmod(fused.shape[own], sum(shares))
        if rest or (unit != 1 and not is_count) or any(unit * n % groups for n in shares):
            within = f" in {groups} groups" * (groups > 1)
            raise Misfit(f"axis {own} of {fused.shape} does not have the parts {sizes}{within}")
        start, size = sum(shares[:i]) * unit // groups, shares[i] * unit // groups
        if groups == 1:
            return recipes.take(fused, own, start, size)
        return _merged(recipes.take(_split(fused, own, (groups, -1)), own + 1, start, size), own)

    return build


@_expression
def transpose(path: Source, axes: Sequence[int] | None = None) -> Builder:
    """Permutes axes: by default the last two, as for GPT-2's Conv1D. A vector stays as it is."""
    if axes is not None and (
        not isinstance(axes := _plain(axes), tuple)
        or not all(type(each) is int for each in axes)
        or sorted(axes) != list(range(len(axes)))
    ):
        raise DataError(
            f"The axes of transpose must be a list with each number from 0 once, not {axes!r}."
        )

    def order(rank: int) -> list[int]:
        if rank < 2:
            return list(range(rank))
        return [*range(rank - 2), rank - 1, rank - 2] if axes is None else list(axes)

    def build(wanted: Demand) -> Recipe:
        def before(items: Sequence[Any]) -> Any:
            own = order(len(items))
            return (
                tuple(items[own.index(a)] for a in range(len(own)))
                if len(own) == len(items)
                else None
            )

        if wanted.bias_axes:
            wanted = dataclasses.replace(wanted, bias_axes=before(wanted.bias_axes))
            return wanted.get(path, wanted.shape)
        # Beyond two axes, the parameter may have split one of torch's into heads.
        is_known = wanted.shape is not None and (axes is not None or len(wanted.shape) < 3)
        recipe = wanted.get(path, before(wanted.shape or ()) if is_known else None)
        if len(own := order(len(recipe.shape))) != len(recipe.shape):
            raise Misfit(f"{recipe.shape} does not have the axes {tuple(own)}")
        return recipes.permute(recipe, own)

    return build


@_expression
def flattened(path: Source, shape: Sequence[int], axis: int = 1) -> Builder:
    """For a Linear after a flatten: torch flattened `shape`, (C, H, W), and Flax puts C last.

    It also turns a convolution over patches into a Linear. For a norm after the flatten, or a
    Linear whose output is reshaped to an image, give `axis=0`.
    """
    channels, *spatial = sizes = _sizes("the shape of flattened", shape)

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        if wanted.misses(axis):
            return recipe
        own = wanted.axis(axis, recipe.shape)
        if recipe.shape[own:] == sizes:
            recipe = recipes.reshape(recipe, (*recipe.shape[:own], math.prod(sizes)))
        return _merged(_swapped(_split(recipe, own, (channels, math.prod(spatial))), own), own)

    return build


@_expression
def interleaved(path: Source, heads: int, axis: int = 0, *, inverse: bool = False) -> Builder:
    """Turns each head's two rotary halves, as in transformers, into pairs of neighbours.

    With `inverse`, pairs become halves.
    """
    sizes = (whole_number("heads", heads), *((-1, 2) if inverse else (2, -1)))

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        if wanted.misses(axis):
            return recipe
        own = wanted.axis(axis, recipe.shape)
        return recipes.reshape(_swapped(_split(recipe, own, sizes), own + 1), recipe.shape)

    return build


@_expression
def reshaped(path: Source, shape: Sequence[int]) -> Builder:
    """Gives a tensor another shape, in C order. A module's bias stays as it is."""
    sizes = _sizes("the shape of reshaped", shape)

    def build(wanted: Demand) -> Recipe:
        if wanted.bias_axes:
            return wanted.get(path, wanted.shape)
        if math.prod((recipe := wanted.get(path, None)).shape) != math.prod(sizes):
            raise Misfit(f"{recipe.shape} cannot be reshaped to {sizes}")
        return recipes.reshape(recipe, sizes)

    return build


def _affine(path: Source, factor: float, offset: float) -> Builder:
    if (
        not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in (factor, offset))
        or not factor
    ):
        raise DataError("shifted takes a finite number, and scaled one that is not zero.")

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        return recipes.Affine((recipe,), recipe.shape, float(factor), float(offset))

    return build


@_expression
def shifted(path: Source, by: float = 1.0) -> Builder:
    """Adds a number, as for Gemma's norms, which multiply by `1 + w`."""
    return _affine(path, 1, by)


@_expression
def scaled(path: Source, factor: float) -> Builder:
    """Multiplies by a number, as for a query that has the attention's scale folded in."""
    return _affine(path, factor, 0)


@_expression
def resized(path: Source, size: int | None = None, axis: int = 0) -> Builder:
    """Pads an axis with zeros, or cuts it, as for a vocabulary: by default to the parameter's."""
    if size is not None:
        whole_number("size", size)

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        if wanted.misses(axis):
            return recipe
        if size is None and len(wanted.shape or ()) != len(recipe.shape):
            raise Misfit("the size does not follow from the parameter's, so give it")
        own = wanted.axis(axis, recipe.shape)
        shape = replaced(recipe.shape, own, size or (wanted.shape or ())[own])
        return recipes.Resize((recipe,), shape, own)

    return build


@_expression
def tied(path: Source) -> Builder:
    """Takes a tensor that another parameter takes too. Embeddings may be shared without it."""

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        return recipes.Share((recipe,), recipe.shape)

    return build


@_expression
def zeros() -> Builder:
    """Stands for a bias that torch's layer lacks. `export` refuses once it is no longer zero."""

    def build(wanted: Demand) -> Recipe:
        if wanted.shape is None:
            raise Misfit("the shape of the zeros does not follow from the parameter's")
        return recipes.Constant((), wanted.shape)

    return build


@_expression
def stacked(path: Source, axis: int) -> Builder:
    """Stacks the first `{name}` along this axis of the parameter, and not the leading one."""
    whole_number("The axis of stacked", axis, 0)

    def build(wanted: Demand) -> Recipe:
        raise Misfit("stacked must be the outermost expression")

    return build


@_expression
def apply(
    path: Source | Sequence[Source],
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
) -> Builder:
    """Calls your own function on whole arrays, in torch's axes. `export` needs `backward`.

    With a list of paths, `forward` takes an array for each, and `backward` returns one for each.
    """
    if not callable(forward) or not (backward is None or callable(backward)):
        raise DataError("apply takes a path, a function, and perhaps that function's inverse.")
    sources = [path] if isinstance(path, str | Expression) else path

    def build(wanted: Demand) -> Recipe:
        inputs = tuple(wanted.get(each, None) for each in sources)
        shape = inputs[0].shape if wanted.shape is None else wanted.shape
        return recipes.Call(inputs, shape, forward, backward)

    return build
