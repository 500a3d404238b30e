"""Exports a model whose vocabulary has been padded, or has gained or lost tokens."""

import dataclasses
from collections.abc import Mapping

from jaxdata._tensors import views
from jaxdata._tensors.lazy import Lazy, box_shape, replaced, tiles, whole
from jaxdata.checkpoints._matching.inverse import undo
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._rules.recipes import Load, Recipe, Resize
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError, whole_number


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    axes: dict[str, tuple[int, int]]
    """For each tensor with a row for each token: that axis, and its size in the model."""
    size: int
    """The size to write."""

    def for_model(self, original: Weights) -> Weights:
        made: dict[object, Lazy] = {}  # Tied tensors stay one.
        tensors = {
            name: made.setdefault(tensor.identity, views.resized(tensor, *self.axes[name]))
            for name, tensor in original.tensors.items()
            if name in self.axes
        }
        config = original.config and original.config | {
            "vocab_size": max(n for _, n in self.axes.values())
        }
        return dataclasses.replace(original, tensors=original.tensors | tensors, config=config)

    def cut(self, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
        made: dict[object, Lazy] = {}
        return {
            name: made.setdefault(
                tensors[name].identity, views.resized(tensors[name], axis, self.size)
            )
            for name, (axis, _) in self.axes.items()
        }


def new_vocabulary(
    original: Weights, matched: Match, values: Mapping[str, Lazy], size: int | None
) -> Vocabulary | None:
    """None if the original's tensors keep their shapes."""
    axes = _without_rule(original, matched)
    pads = {
        step
        for recipe in matched.recipes.values()
        for step in recipe.steps()
        if isinstance(step, Resize)
        and isinstance(step.inputs[0], Load)
        and step.names[0] in original.tensors
        if step.shape[step.axis] > step.inputs[0].shape[step.axis]
    }
    if size is None and not axes and not _is_trained(pads, matched, values):
        return None
    axes |= {pad.names[0]: (pad.axis, pad.shape[pad.axis]) for pad in pads}
    if not axes:
        if size == _stored_size(original):
            return None
        raise DataError(
            f"vocab_size is given, but the model has the same shapes as {original.path}."
        )
    axes |= {name: axes[twin] for name, twin in matched.twins.items() if twin in axes}
    sizes = {own for _, own in axes.values()}
    if len(sizes) > 1 or (size is not None and whole_number("vocab_size", size) > min(sizes)):
        raise DataError(
            f"The resized tensors have {sorted(sizes)} rows in the model. Give them one size, and "
            "a vocab_size of at most that."
        )
    return Vocabulary(axes, size or sizes.pop())


def _stored_size(original: Weights) -> int | None:
    config = original.config or {}
    return config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")


def _without_rule(original: Weights, matched: Match) -> dict[str, tuple[int, int]]:
    """Tensors that do not fit only because their first axis is the original vocabulary."""
    needs = {
        name: (original.tensors[name].shape, shape)
        for link in matched.links.values()
        for name, shape in link.needs.items()
        if name in original.tensors
    }
    rows = {
        name: (old[0], new[0])
        for name, (old, new) in needs.items()
        if old and new and old[1:] == new[1:]
    }
    embeddings = [
        rows[name][0]
        for parameter, link in matched.links.items()
        for name in link.needs
        if name in rows and "embed" in f"{parameter} {name}".lower()
    ]
    size = _stored_size(original) or next(iter(embeddings), None)
    return {name: (0, new) for name, (old, new) in rows.items() if old == size}


def _is_trained(pads: set[Resize], matched: Match, values: Mapping[str, Lazy]) -> bool:
    """Whether any padding is no longer zero."""
    if not pads:
        return False
    users: dict[str, Recipe] = {
        n: x for n, x in matched.recipes.items() if not pads.isdisjoint(x.steps())
    }
    for pad, padded in undo(users, values, matched.offer.tensors, pads.__contains__).items():
        assert isinstance(pad, Resize)
        added = slice(pad.inputs[0].shape[pad.axis], pad.shape[pad.axis])
        rows = views.Sliced(padded, replaced(whole(pad.shape), pad.axis, added))
        if any(rows.read(box).any() for box in tiles(rows.shape, box_shape(rows))):
            return True
    return False
