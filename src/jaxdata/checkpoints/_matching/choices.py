"""The layouts that may apply to a parameter, from its layers' types and from `layouts`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from flax import linen, nnx

from jaxdata._tensors.lazy import Shape
from jaxdata.checkpoints._layers.flax_layers import NAMED
from jaxdata.checkpoints._layers.layouts import (
    BiasLayout,
    ConstantLayout,
    Layout,
    SplitLayout,
    fits,
)
from jaxdata.checkpoints._layers.registry import is_registered, rule_for, stacked_axes
from jaxdata.checkpoints._matching.offer import Offer
from jaxdata.checkpoints._matching.target import Place, Target
from jaxdata.checkpoints._rules import names, patterns
from jaxdata.checkpoints._rules.expression_base import paths_in, transposes_in
from jaxdata.checkpoints._rules.table import AppliedRule
from jaxdata.errors import DataError, check_choice

_BIAS_NAMES = {"b", "bias", "beta", "offset", "shift"}


@dataclasses.dataclass(frozen=True)
class Choice:
    layer: Place
    """The module whose torch counterpart holds the tensors that the layout names."""
    layout: Layout
    stacked: int = 0
    """How many of the parameter's leading axes come from stacking layers."""
    is_typed: bool = False
    """Whether the layout comes from a layer's rule, and not just from the parameter's name."""
    is_given: bool = False
    """Whether it comes from the user's `layouts`."""


def with_stack_first(shape: Shape, rule: AppliedRule | None) -> Shape:
    axis = rule.axis if rule and rule.axis < len(shape) else 0
    return (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])


class Choices:
    def __init__(self, target: Target, offer: Offer, layouts: Mapping[str, Any] | None) -> None:
        """`layouts=None` means a Flax checkpoint, for which no layout is converted."""
        self._target, self._offer, self._layouts = target, offer, layouts
        self._known: dict[Any, dict[str, list[Choice]]] = {}
        self.unmatched = dict.fromkeys(layouts or ())
        paths = offer.for_model.items() if layouts else ()
        self._torch_paths = {
            n.rpartition(".")[0]: offer.short[s].rpartition(".")[0] for n, s in paths
        }

    def __call__(self, name: str, rule: AppliedRule | None) -> list[Choice]:
        """In order of preference: outer layers first, and then the parameter's own name."""
        leaf, depth = self._target.leaves[name], rule.depth if rule else 0
        typed: list[Choice] = []
        for length in range(len(leaf.place) if self._layouts is not None else 0):
            found = self._of_layer(leaf.place[:length], rule, strict=not typed)
            typed += found.get(".".join(leaf.place[length:]), [])
        constants = [each for each in typed if isinstance(each.layout, ConstantLayout)]
        typed = [each for each in typed if each not in constants]
        stacked = len(rule.stacks) if rule else 0
        own = Choice(leaf.place[:-1], Layout(leaf.place[-1]), stacked)
        if depth == len(leaf.place):
            inner = max(typed, key=lambda each: len(each.layer), default=own)
            return [dataclasses.replace(inner, layout=_of_one_tensor(inner.layout))]
        below = [each for each in typed if len(each.layer) >= depth]
        if self._layouts is None:
            return [self._of_flax(own)]
        if not below:
            return (
                [*constants, own]
                if constants and not typed
                else [*self._untyped(own, rule), *constants]
            )
        # A vector has no layout to get wrong, and LoRA's factors may be stored as NNX has them.
        is_safe = len(leaf.shape) - below[0].stacked < 2 or "lora_" in leaf.place[-1]
        # torch has no einsum layer, so a tensor with Flax's name will have Flax's layout too.
        is_safe |= isinstance(self._target.layers.get(own.layer), nnx.Einsum | linen.Einsum)
        return [*below, *[own] * is_safe, *constants]

    def _of_layer(
        self, path: Place, rule: AppliedRule | None, strict: bool
    ) -> dict[str, list[Choice]]:
        layer = self._target.layers.get(path)
        if not self._layouts and rule_for(layer) is None:
            return {}
        if (key := (path, rule and rule.key)) in self._known:
            return self._known[key]
        leaves, inside = self._target.leaves, self._target.inside[path]
        globs = self._globs(path, rule)
        found: dict[str, list[Choice]] = {}
        for is_given, each in (
            (True, globs and (self._layouts or {})[globs[0]]),
            (False, rule_for(layer)),
        ):
            if not each:
                continue
            # If torch stores the layers already stacked, a user's layout may cover the whole stack.
            is_users = not isinstance(each, str) and (is_given or is_registered(layer))
            is_whole = is_users and not (rule and rule.stacks)
            if isinstance(each, str):
                check_choice("A named layout", each, NAMED)
                each = NAMED[each]
            shapes = {own: with_stack_first(leaves[n].shape, rule) for own, n in inside.items()}
            if (stacked := stacked_axes(layer, shapes)) is None:
                stacked = len(rule.stacks) if rule else 0
            if callable(each):
                start = 0 if is_whole else stacked
                each = each(layer, {own: shape[start:] for own, shape in shapes.items()})
            for own in inside.keys() & (each or {}).keys() - found.keys():
                layouts: Any = each[own] if isinstance(each[own], list) else [each[own]]
                count = 0 if is_whole and fits(layouts[0], shapes[own]) else stacked
                found[own] = [Choice(path, x, count, True, is_given) for x in layouts]
            if is_given and found:
                self.unmatched = {glob: None for glob in self.unmatched if glob not in globs}
            if each and strict and not found and not globs:
                raise DataError(
                    f"The rule for {type(layer).__name__} names {list(each)}, but that layer has "
                    f"{list(inside)}. Register a rule with its parameters' names."
                )
        self._known[key] = found
        return found

    def _globs(self, path: Place, rule: AppliedRule | None) -> list[str]:
        """Those of `layouts` that match the layer's path, in Flax or in torch."""
        if not self._layouts:
            return []
        own = names.join(*path)
        spellings = [own, self._target.torch_path(path), self._torch_paths.get(own, own)]
        if rule and rule.depth <= len(path):
            numbers = dict.fromkeys(rule.stacks, 0) | dict(rule.numbers)
            below = self._target.torch_path(path, rule.depth)
            spellings += [
                names.join(patterns.filled(p, numbers), below) for p in paths_in(rule.source)
            ]
        return [g for g in self._layouts if any(names.matches(each, [g]) for each in spellings)]

    def _of_flax(self, own: Choice) -> Choice:
        """No layout changes, but under an expression a bias follows its kernel's last axis."""
        inside = self._target.inside[own.layer]
        if own.layout.source != "bias" or "kernel" not in inside:
            return own
        kernel, bias = (
            self._target.leaves[inside[x]].shape[own.stacked :] for x in ("kernel", "bias")
        )
        along = (*(None for _ in kernel[1:]), 0)
        return (
            dataclasses.replace(own, layout=BiasLayout("bias", along=along))
            if len(bias) == 1
            else own
        )

    def _untyped(self, own: Choice, rule: AppliedRule | None) -> Iterator[Choice]:
        """The choices in an unknown layer, where any names may mean `weight` and `bias`."""
        leaves, name = self._target.leaves, own.layout.source
        inside = self._target.inside[own.layer]
        weights = [each for each in inside if each not in _BIAS_NAMES] if len(inside) < 3 else []
        if len(weights) != 1 or "." in weights[0]:
            yield own
            return
        shape = with_stack_first(leaves[inside[weights[0]]].shape, rule)[own.stacked :]
        turns = transposes_in(rule.source) if rule else 0
        if name in _BIAS_NAMES:
            along = (0, None)[:: (-1) ** turns]
            for source in name, "bias":
                layout = BiasLayout(source, along=along) if len(shape) > 1 else Layout(source)
                yield dataclasses.replace(own, layout=layout)
            return
        yield own
        # Only the rule can tell which way round a square matrix is meant.
        if turns or len(shape) < 2 or (len(shape) == 2 and shape[0] != shape[1]):
            yield dataclasses.replace(own, layout=Layout("weight"))


def _of_one_tensor(layout: Layout) -> Layout:
    """For a rule that names a tensor and not a module, keeps only the moves of axes."""
    if isinstance(layout, SplitLayout):
        return layout
    return Layout(
        layout.source, flip=layout.flip, axes=layout.axes, reshape_from=layout.reshape_from
    )
