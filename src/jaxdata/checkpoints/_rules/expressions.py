"""The expressions of rules. Each turns torch's tensors, in torch's axes, into a recipe."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from jaxdata._tensors.lazy import Shape, replaced
from jaxdata.checkpoints._rules import recipes
from jaxdata.checkpoints._rules.expression_base import (
    Builder,
    Demand,
    Expression,
    Source,
    as_literal,
    expression,
)
from jaxdata.checkpoints._rules.recipes import Misfit, Recipe
from jaxdata.errors import DataError, whole_number


def _sizes(name: str, sizes: Any) -> Shape:
    if not isinstance(sizes := as_literal(sizes), tuple) or not sizes:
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


@expression
def concat(
    *paths: Source, axis: int = 0, sizes: Sequence[int] | None = None, groups: int = 1
) -> Builder:
    """Returns an expression that fuses tensors along an axis.

    If modules are joined along their weights' input axis, their biases are added.

    >>> concat("mlp.gate", "mlp.up")
    concat('mlp.gate', 'mlp.up')

    Args:
        *paths: Torch paths or other expressions.
        axis: The axis of torch's tensors along which to join them.
        sizes: The size of each part. You need it only to export unequal parts without `like`.
        groups: How many times the parts alternate, as in a qkv that is ordered head by head.
    """
    given = None if sizes is None else _sizes("sizes", sizes)
    if not paths or len(given or paths) != len(paths):
        raise DataError("concat takes at least one path, and as many sizes as paths.")
    whole_number("groups", groups)

    def size_of(number: int, total: int) -> int:
        return given[number] if given else total // len(paths)

    def build(wanted: Demand) -> Recipe:
        if wanted.is_bias_without(axis):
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


@expression
def part(
    path: Source, i: int, sizes: int | Sequence[int], axis: int = 0, *, groups: int = 1
) -> Builder:
    """Returns an expression that takes one part of a fused tensor.

    Args:
        path: A torch path, or another expression.
        i: Which part to take, counting from 0.
        sizes: The number of equal parts, or the size of each part.
        axis: The axis of torch's tensor along which to split it.
        groups: How many times the parts alternate. For GPT-NeoX's qkv, it is the number of heads.
    """
    is_count = isinstance(sizes, numbers.Integral)
    shares = (1,) * whole_number("sizes", sizes) if is_count else _sizes("sizes", sizes)
    if whole_number("The number of the part", i, 0) >= len(shares):
        raise DataError(f"There is no part {i} of {len(shares)}. Parts count from 0.")
    whole_number("groups", groups)

    def build(wanted: Demand) -> Recipe:
        if wanted.is_bias_without(axis):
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


@expression
def transpose(path: Source, axes: Sequence[int] | None = None) -> Builder:
    """Returns an expression that permutes a tensor's axes. A vector stays as it is.

    Args:
        path: A torch path, or another expression.
        axes: The new order of the axes. By default the last two swap, as GPT-2's Conv1D needs.
    """
    if axes is not None and (
        not isinstance(axes := as_literal(axes), tuple)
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


@expression
def flattened(path: Source, shape: Sequence[int], axis: int = 1) -> Builder:
    """Returns an expression for a Linear after a flatten, where Flax has channels last.

    It also turns a convolution over patches into a Linear.

    Args:
        path: A torch path, or another expression.
        shape: The shape that torch flattened, such as `(C, H, W)`.
        axis: The axis to reorder. Give 0 for a norm after the flatten, or for a Linear whose output
            is reshaped to an image.
    """
    channels, *spatial = sizes = _sizes("the shape of flattened", shape)

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        if wanted.is_bias_without(axis):
            return recipe
        own = wanted.axis(axis, recipe.shape)
        if recipe.shape[own:] == sizes:
            recipe = recipes.reshape(recipe, (*recipe.shape[:own], math.prod(sizes)))
        return _merged(_swapped(_split(recipe, own, (channels, math.prod(spatial))), own), own)

    return build


@expression
def interleaved(path: Source, num_heads: int, axis: int = 0, *, inverse: bool = False) -> Builder:
    """Returns an expression that reorders each head's rotary halves into adjacent pairs.

    Args:
        path: A torch path, or another expression.
        num_heads: The number of heads in this projection.
        axis: The axis of torch's tensor that holds the heads.
        inverse: Whether to go the other way, from pairs to the halves that transformers uses.
    """
    sizes = (whole_number("num_heads", num_heads), *((-1, 2) if inverse else (2, -1)))

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        if wanted.is_bias_without(axis):
            return recipe
        own = wanted.axis(axis, recipe.shape)
        return recipes.reshape(_swapped(_split(recipe, own, sizes), own + 1), recipe.shape)

    return build


@expression
def reshaped(path: Source, shape: Sequence[int]) -> Builder:
    """Returns an expression that reshapes a tensor. A module's bias stays as it is.

    Args:
        path: A torch path, or another expression.
        shape: The new shape. Values are taken in C order.
    """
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


@expression
def shifted(path: Source, by: float = 1.0) -> Builder:
    """Returns an expression that adds a number, as Gemma's `1 + w` norms need.

    Args:
        path: A torch path, or another expression.
        by: The number to add.
    """
    return _affine(path, 1, by)


@expression
def scaled(path: Source, factor: float) -> Builder:
    """Returns an expression that multiplies by a number, such as attention's scale.

    Args:
        path: A torch path, or another expression.
        factor: The number to multiply by. It must not be zero.
    """
    return _affine(path, factor, 0)


@expression
def resized(path: Source, size: int | None = None, axis: int = 0) -> Builder:
    """Returns an expression that pads an axis with zeros or cuts it, as for a vocabulary.

    Args:
        path: A torch path, or another expression.
        size: The new size. The default is the size of the Flax parameter.
        axis: The axis of torch's tensor to resize.
    """
    if size is not None:
        whole_number("size", size)

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        if wanted.is_bias_without(axis):
            return recipe
        if size is None and len(wanted.shape or ()) != len(recipe.shape):
            raise Misfit("the size does not follow from the parameter's, so give it")
        own = wanted.axis(axis, recipe.shape)
        shape = replaced(recipe.shape, own, size or (wanted.shape or ())[own])
        return recipes.Resize((recipe,), shape, own)

    return build


@expression
def tied(path: Source) -> Builder:
    """Returns an expression that lets a parameter use the same tensor as another parameter.

    An embedding may be shared without it.

    Args:
        path: A torch path, or another expression.
    """

    def build(wanted: Demand) -> Recipe:
        recipe = wanted.get(path, wanted.shape)
        return recipes.Share((recipe,), recipe.shape)

    return build


@expression
def zeros() -> Builder:
    """Returns an expression that fills a bias which torch's layer lacks with zeros.

    `export` raises an error if training has changed that bias.
    """

    def build(wanted: Demand) -> Recipe:
        if wanted.shape is None:
            raise Misfit("the shape of the zeros does not follow from the parameter's")
        return recipes.Constant((), wanted.shape)

    return build


@expression
def stacked(path: Source, axis: int) -> Builder:
    """Returns an expression that stacks layers along another axis than the first.

    It must be the outermost expression of its rule.

    Args:
        path: A torch path with a placeholder such as `{i}`, or another expression.
        axis: The axis of the Flax parameter along which the first placeholder is stacked.
    """
    whole_number("The axis of stacked", axis, 0)

    def build(wanted: Demand) -> Recipe:
        raise Misfit("stacked must be the outermost expression")

    return build


@expression
def apply(
    path: Source | Sequence[Source],
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
) -> Builder:
    """Returns an expression that runs your own function on whole arrays, in torch's axes.

    Args:
        path: A torch path or another expression, or a list of them.
        forward: A function that takes an array for each path, and returns one array.
        backward: Its inverse, which `export` needs. For several paths it returns an array for each.
    """
    if not callable(forward) or not (backward is None or callable(backward)):
        raise DataError("apply takes a path, a function, and perhaps that function's inverse.")
    sources = [path] if isinstance(path, str | Expression) else path

    def build(wanted: Demand) -> Recipe:
        inputs = tuple(wanted.get(each, None) for each in sources)
        shape = inputs[0].shape if wanted.shape is None else wanted.shape
        return recipes.Call(inputs, shape, forward, backward)

    return build
