"""Runs recipes backwards: from the parameters' values to torch's tensors."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxdata._tensors import views
from jaxdata._tensors.lazy import Box, Lazy, Pieced, same_bits
from jaxdata.checkpoints._rules.recipes import Constant, Load, Recipe
from jaxdata.errors import DataError


class _Known(NamedTuple):
    box: Box
    values: Lazy
    parameter: str


def to_torch_tensors(
    recipes: Mapping[str, Recipe], values: Mapping[str, Lazy], original: Mapping[str, Lazy]
) -> dict[str, Lazy]:
    """The tensors from which the recipes would make these values."""
    steps = undo(recipes, values, original, lambda step: isinstance(step, Load))
    return {step.names[0]: value for step, value in steps.items()}


def undo(
    recipes: Mapping[str, Recipe],
    values: Mapping[str, Lazy],
    original: Mapping[str, Lazy],
    is_wanted: Callable[[Recipe], bool],
) -> dict[Recipe, Lazy]:
    """Runs recipes backwards as far as the wanted steps, and returns the values there."""
    known: dict[Recipe, list[_Known]] = {}

    def learn(recipe: Recipe, value: Lazy, parameter: str) -> None:
        owner, box = recipe.place
        if isinstance(owner, Constant):
            _check_constant(owner, value, parameter)
        else:
            known.setdefault(owner, []).append(_Known(box, value, parameter))

    def before(recipe: Recipe) -> Lazy | None:
        return recipe.make(original) if all(name in original for name in recipe.names) else None

    for name, recipe in recipes.items():
        learn(recipe, values[name], name)
    # Steps are listed after their inputs, so in reverse each is reached after all of its users.
    steps = list(dict.fromkeys(step for recipe in recipes.values() for step in recipe.steps()))
    tensors = {}
    for step in reversed(steps):
        if parts := known.pop(step, None):
            value = _assembled(step, parts)
            if is_wanted(step):
                tensors[step] = value
                continue
            for each, undone in zip(step.inputs, step.backward(value, before), strict=True):
                learn(each, undone, parts[0].parameter)
    return dict(reversed(tensors.items()))


def _assembled(step: Recipe, parts: list[_Known]) -> Lazy:
    if len(parts) == 1 and parts[0].values.shape == step.shape:
        return parts[0].values
    dtypes = {each.values.dtype for each in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else views.wide(*dtypes)
    pieces = [(p.box, functools.partial(views.cast, p.values, dtype, p.parameter)) for p in parts]
    value = Pieced(step.shape, dtype, list(pieces))
    size = sum(math.prod(each.values.shape) for each in parts)
    if size < math.prod(step.shape):
        raise DataError(f"The model holds only some parts of {step.names[0]}. Fix the rule.")
    if size > math.prod(step.shape):
        for box, piece in pieces:
            if not same_bits(views.Sliced(value, box), piece()):
                raise tied_but_different(step.names[0], *(each.parameter for each in parts))
    return value


def tied_but_different(tensor: str, *parameters: str) -> DataError:
    return DataError(
        f"{tensor} is one tensor in torch, but {' and '.join(sorted(set(parameters)))} now "
        "differ. Tie them in Flax too. Or export with no like, under names of their own, and load "
        "that into a torch model in which they are not tied."
    )


def _check_constant(constant: Constant, value: Lazy, parameter: str) -> None:
    if constant.matters and np.any(value.read() != constant.value):
        raise DataError(
            f"{parameter} is no longer zero, and torch's layer has no place for it. Freeze it in "
            "training, or give it a rule that names a tensor, and export with no like."
        )
