"""Exports a model whose vocabulary or positions have been padded, or have another size."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from jaxdata._tensors import views
from jaxdata._tensors.lazy import Lazy, box_shape, replaced, tiles, whole
from jaxdata.checkpoints._exporting import configs
from jaxdata.checkpoints._matching.inverse import undo
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._rules.recipes import Load, Resize
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError, whole_number


class Size(NamedTuple):
    axis: int
    in_model: int
    written: int


def for_model(original: Weights, sizes: Mapping[str, Size]) -> Weights:
    """Returns the original with its tensors and config resized to the model's sizes."""
    new = _resized(original.tensors, {name: (x.axis, x.in_model) for name, x in sizes.items()})
    config = original.config and configs.with_sizes(original.config, original.tensors, new)
    return dataclasses.replace(original, tensors=original.tensors | new, config=config)


def cut(tensors: Mapping[str, Lazy], sizes: Mapping[str, Size]) -> dict[str, Lazy]:
    return _resized(tensors, {name: (x.axis, x.written) for name, x in sizes.items()})


def _resized(tensors: Mapping[str, Lazy], axes: Mapping[str, tuple[int, int]]) -> dict[str, Lazy]:
    made: dict[object, Lazy] = {}  # Tied tensors stay one.
    return {
        name: made.setdefault((tensors[name].identity, to), views.resized(tensors[name], *to))
        for name, to in axes.items()
    }


def new_sizes(
    original: Weights, matched: Match, values: Mapping[str, Lazy], vocab_size: int | None
) -> dict[str, Size]:
    """The tensors that do not keep the original's shapes.

    Those that count the same thing, such as tokens, and had the same size, change together.
    """
    vocab_size = None if vocab_size is None else whole_number("vocab_size", vocab_size)
    pads = {
        step
        for recipe in matched.recipes.values()
        for step in recipe.steps()
        if isinstance(step, Resize)
        and isinstance(step.inputs[0], Load)
        and step.names[0] in original.tensors
        if step.shape[step.axis] > step.inputs[0].shape[step.axis]
    }
    axes = _without_rule(original, matched, pads)
    needed = axes.keys() | _trained(pads, matched, values)
    axes |= {pad.names[0]: (pad.axis, pad.shape[pad.axis]) for pad in pads}
    groups: dict[tuple[tuple[str, ...], int], list[str]] = {}
    for name, (axis, _) in axes.items():
        key = configs.size_keys(name), original.tensors[name].shape[axis]
        groups.setdefault(key, []).append(name)
    stored = configs.stated(original.config, configs.VOCABULARY)
    tokens = [
        names
        for (keys, old), names in groups.items()
        if keys == configs.VOCABULARY and (old in stored or not stored)
    ]
    if vocab_size is not None and len(tokens) != 1 and (tokens or vocab_size not in stored):
        raise DataError(
            f"vocab_size is given, but the model resizes {len(tokens)} sizes of {original.path} "
            "that could be its vocabulary. Leave vocab_size out."
        )
    sizes: dict[str, Size] = {}
    for names in groups.values():
        written = vocab_size if names in tokens else None
        if written or not needed.isdisjoint(names):
            own = sorted({axes[name][1] for name in names})
            if (names in tokens and len(own) > 1) or (written or 0) > own[0]:
                raise DataError(
                    f"The resized tensors, such as {names[0]}, have {own} rows in the model. Give "
                    "them one size, and a vocab_size of at most that."
                )
            sizes |= {name: Size(*axes[name], written or axes[name][1]) for name in names}
    return sizes


def _without_rule(
    original: Weights, matched: Match, pads: set[Resize]
) -> dict[str, tuple[int, int]]:
    """Finds tensors whose number of rows changed with no rule, and is stated in the config.

    A kept tensor counts only if it has grown, since a smaller one may be a head for another task.
    It then also counts if it is tied, or if another tensor of its old size is padded.
    """
    padded, axes = {pad.inputs[0].shape[pad.axis] for pad in pads}, {}
    uses = collections.Counter(tensor.identity for tensor in original.tensors.values())
    for parameter, link in (matched.links | matched.kept).items():
        for name in link.needs.keys() & original.tensors.keys():
            old, new = original.tensors[name].shape, link.needs[name]
            if not (old and new and old[1:] == new[1:]):
                continue
            counts = old[0] in configs.stated(original.config, configs.size_keys(name))
            if parameter in matched.kept:
                is_tied = uses[original.tensors[name].identity] > 1
                counts = new[0] > old[0] and (counts or is_tied or old[0] in padded)
            if counts:
                axes[name] = 0, new[0]
    return axes


def _trained(pads: set[Resize], matched: Match, values: Mapping[str, Lazy]) -> set[str]:
    """The tensors whose padding is no longer zero."""
    users = {n: x for n, x in matched.recipes.items() if not pads.isdisjoint(x.steps())}
    names = set()
    for pad, padded in undo(users, values, matched.offer.tensors, pads.__contains__).items():
        assert isinstance(pad, Resize)
        added = slice(pad.inputs[0].shape[pad.axis], pad.shape[pad.axis])
        rows = views.Sliced(padded, replaced(whole(pad.shape), pad.axis, added))
        if any(rows.read(box).any() for box in tiles(rows.shape, box_shape(rows))):
            names.add(pad.names[0])
    return names
