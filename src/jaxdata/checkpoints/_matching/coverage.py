"""Checks that each value of each tensor that is used at all is used once."""

import itertools
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jaxdata._tensors.lazy import Box, whole
from jaxdata.checkpoints._rules.recipes import Constant, Load, Recipe, box_text


def uneven_uses(recipes: Mapping[str, Recipe], sharing: Collection[str]) -> Iterator[str]:
    """Describes each part that is unused or used twice. Those in `sharing` may reuse parts."""
    uses: dict[Recipe, list[tuple[Box, str]]] = {}
    followed: set[tuple[Recipe, bool]] = set()

    def visit(recipe: Recipe, name: str) -> None:
        recipe, box = recipe.place
        uses.setdefault(recipe, []).append((box, name))
        if (recipe, name in sharing) not in followed:
            followed.add((recipe, name in sharing))
            for each in recipe.inputs:
                visit(each, name)

    for name, recipe in recipes.items():
        visit(recipe, name)
    for recipe, boxes in uses.items():
        is_plain = len(boxes) == 1 and boxes[0][0] == whole(recipe.shape)
        if not is_plain and not isinstance(recipe, Constant) and recipe.names:
            yield from _faults(recipe, boxes, sharing)


def _faults(recipe: Recipe, uses: list[tuple[Box, str]], sharing: Collection[str]) -> Iterator[str]:
    """The edges of all boxes cut the tensor into cells, each of which is used as a whole."""
    edges = [
        sorted({0, size, *(at for box, _ in uses for at in (box[axis].start, box[axis].stop))})
        for axis, size in enumerate(recipe.shape)
    ]
    users = np.empty([len(each) - 1 for each in edges], object)
    users.fill(())
    for box, name in uses:
        cells = [range(e.index(s.start), e.index(s.stop)) for e, s in zip(edges, box, strict=True)]
        for cell in itertools.product(*cells):
            users[cell] += (name,)
    what = recipe.names[0] + ("" if isinstance(recipe, Load) else ", once rearranged, at ")
    for cell in np.ndindex(users.shape):
        box = tuple(slice(each[at], each[at + 1]) for each, at in zip(edges, cell, strict=True))
        part = recipe.names[0] if users.size == 1 else what + box_text(box, recipe.shape)
        if not users[cell]:
            yield f"{part} is used by no parameter"
        elif len(names := [name for name in users[cell] if name not in sharing]) > 1:
            yield f"{part} is used by both {names[0]} and {names[1]}"
