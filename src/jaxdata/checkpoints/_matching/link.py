"""Makes the recipe of one parameter, from its rule and its layer's layout."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

from jaxdata._tensors.lazy import Shape
from jaxdata.checkpoints._layers.layouts import BiasLayout, SplitLayout, fits
from jaxdata.checkpoints._layers.registry import is_embedding
from jaxdata.checkpoints._matching.choices import Choice, with_stack_first
from jaxdata.checkpoints._matching.offer import LORA, FlaxOffer, Offer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules import patterns, recipes
from jaxdata.checkpoints._rules.expression_base import (
    Demand,
    Expression,
    Source,
    expressions_in,
    paths_in,
    transposes_in,
)
from jaxdata.checkpoints._rules.names import join
from jaxdata.checkpoints._rules.recipes import Load, Misfit, Recipe
from jaxdata.checkpoints._rules.table import AppliedRule

FACTORS_DO_NOT_FOLLOW = (
    "LoRA's factors follow no expression but transpose. Use nnx.Linear instead, so that the "
    "adapter is merged into the weight"
)
_OF_VOCABULARY = re.compile(
    r"(emb|embed|embedding|embeddings|embedder|embed_\w+|wte|wpe|head|logits|unembed)"
    r"(\.weight|\.kernel|\.w)?$"
)


@dataclasses.dataclass
class Link:
    """A parameter's recipe, or else why it has none."""

    choice: Choice
    rule: AppliedRule | None
    recipe: Recipe | None = None
    found: list[str] = dataclasses.field(default_factory=list)
    """The tensors that it takes, or would take."""
    missing: list[str] = dataclasses.field(default_factory=list)
    misfit: str | None = None
    needs: dict[str, Shape] = dataclasses.field(default_factory=dict)
    """The shape that a tensor should have had."""
    is_tied_head: bool = False
    """Whether it loads the embedding, because `config.json` ties the two."""


class Attempt:
    """One rule and one layout, tried on one parameter."""

    def __init__(
        self, target: Target, offer: Offer, name: str, rule: AppliedRule | None, choice: Choice
    ) -> None:
        self._target, self._offer, self._name = target, offer, name
        self._rule, self._choice = rule or AppliedRule("", "", 0, {}, is_torch_path=False), choice
        self._link = Link(choice, rule)
        self._fields = self._rule.stacks
        self._is_exact = self._rule.depth > len(choice.layer)

    def has_tensors(self) -> bool:
        return all(self._first_tensors())

    def _first_tensors(self) -> list[str | None]:
        first, paths = (0,) * len(self._fields), paths_in(self._rule.source)
        return [self._find(p, s, first)[1] for s in self._choice.layout.sources for p in paths]

    def finish(self) -> Link:
        link, layout = self._link, self._choice.layout
        shape = with_stack_first(self._target.leaves[self._name].shape, self._rule)
        stacks, own = shape[: self._choice.stacked], shape[self._choice.stacked :]
        if self._rule.axis >= max(len(shape), 1):
            link.misfit = f"{self._name} is {shape}, and has no axis {self._rule.axis} for stacked"
        elif not fits(layout, own):
            link.misfit = f"{self._name}: {layout} cannot make a parameter of shape {own}"
            link.misfit += (
                f"; where a rule stacks layers, here {stacks}, a layout is for one of them"
                if stacks
                else "; if it holds stacked layers, put {i} on torch's side of the rule"
            )
        if link.misfit:
            link.found = list(filter(None, self._first_tensors()))
            return link
        stored = (*stacks, *layout.torch_shape(own))
        try:
            counts, each = self._counts(stored, len(shape)) if layout.sources else ((), ())
            for source, index in itertools.product(layout.sources, _indices(counts)):
                for path in paths_in(self._rule.source):
                    wanted, found = self._find(path, source, index)
                    (link.found if found else link.missing).append(found or wanted)
                    link.is_tied_head |= self._offer.is_tied_head(wanted, found or "")
            if not link.missing:
                inputs = [self._stack(source, counts, each) for source in layout.sources]
                recipe = layout.recipe([recipes.reshape(x, stored) for x in inputs], stacks, own)
                axis = self._rule.axis
                link.recipe = recipes.permute(
                    recipe, (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))[: len(shape)]
                )
        except Misfit as error:
            is_said = link.needs or isinstance(self._rule.source, str)
            whose = "the checkpoint's own" if isinstance(self._offer, FlaxOffer) else "torch's"
            start = f"{self._name} cannot be {self._rule.source}, in {whose} axes: "
            link.misfit = start * (not is_said) + str(error)
        return link

    def _find(self, path: str, source: str, index: Shape) -> tuple[str, str | None]:
        """The name that is looked for, and the tensor that has it."""
        rule, layer = self._rule, self._choice.layer
        path = patterns.filled(
            path, {**rule.numbers, **dict(zip(self._fields, index, strict=True))}
        )
        if self._is_exact:
            wanted = [path, join(path, source)]
        else:
            below = self._target.torch_path(layer, rule.depth), join(*layer[rule.depth :])
            wanted = [join(path, each, source) for each in below]
            if rule.depth == len(layer) and source in ("weight", "kernel"):
                wanted.append(path)  # torch has a bare parameter where Flax has a layer.
            if isinstance(self._offer, FlaxOffer) and not rule.is_torch_path:
                wanted.insert(0, self._name)
        found = (self._offer.find(each, rule.is_torch_path) for each in wanted)
        return wanted[0], next(filter(None, found), None)

    def _counts(self, shape: Shape, rank: int) -> tuple[Shape, Shape]:
        """How many tensors each field stacks, and the shape of each one."""
        counts: list[int] = []
        layout = self._choice.layout
        for number, field in enumerate(self._fields):
            if number >= rank or not shape:
                raise Misfit(
                    f"{self._name} has no axis for {{{field}}}, which is not in the rule's key"
                )
            if number < self._choice.stacked:
                count = shape[0]
            elif isinstance(layout, SplitLayout):
                count = layout.split[number - self._choice.stacked]
            else:  # Such as one Linear for each head.
                count = self._count_in_checkpoint(number, shape[0])
            counts.append(count)
            shape = shape[1:] if shape[0] == count else (shape[0] // count, *shape[1:])
        return tuple(counts), shape

    def _count_in_checkpoint(self, number: int, size: int) -> int:
        path, source = paths_in(self._rule.source)[0], self._choice.layout.source

        def exists(at: int) -> bool:
            index = tuple(at * (each == number) for each in range(len(self._fields)))
            return self._find(path, source, index)[1] is not None

        count = next((at for at in range(1, size + 1) if not exists(at)), 0)
        is_plain = self._choice.layout.reshape_from is None
        if is_plain or not count or size % count:
            field = self._fields[number]
            raise Misfit(
                f"{self._name} has no axis for {{{field}}}. To pair layers, put {{{field}}} in the "
                f"rule's key too, which is {self._rule.key!r}"
            )
        return count

    def _stack(self, source: str, counts: Shape, shape: Shape, index: Shape = ()) -> Recipe:
        if len(index) < len(counts):
            below = range(counts[len(index)])
            return recipes.stack([self._stack(source, counts, shape, (*index, at)) for at in below])

        def load(path: str, own: Shape | None) -> Recipe:
            return self._offer.load(self._find(path, source, index)[1] or "", own)

        wanted = Demand(load, shape, self._bias_axes())
        return self._fitted(wanted.get(self._expression(source), shape), shape)

    def _expression(self, source: str) -> Source:
        expression = self._rule.source
        for each in expressions_in(expression) if isinstance(self._offer, FlaxOffer) else ():
            has_axis = len(each.arguments) > 2 or "axis" in dict(each.options)
            if each.name in ("interleaved", "flattened") and not has_axis:
                raise Misfit(f"the default axis of {each.name} is for torch's layout, so give axis")
        if isinstance(expression, Expression) and LORA.fullmatch(source) and not self._is_exact:
            # PEFT stores the factors of a Conv1D as it does those of a Linear.
            if expression.name != "transpose" or not isinstance(expression.sources[0], str):
                raise Misfit(FACTORS_DO_NOT_FOLLOW)
            return expression.sources[0]
        return expression

    def _bias_axes(self) -> tuple[int | None, ...] | None:
        if not isinstance(layout := self._choice.layout, BiasLayout):
            return None
        carried = max(self._choice.stacked - len(self._fields), 0)  # torch has these stacked too.
        return (*range(carried), *(a if a is None else a + carried for a in layout.along))

    def _fitted(self, recipe: Recipe, shape: Shape) -> Recipe:
        """Reshapes to `shape`, if that only adds or drops axes of size 1, or splits heads.

        Heads are split only for a layer that has a rule or a layout of its own.
        """
        if recipe.shape == shape:
            return recipe
        rule, choice = self._link.rule, self._choice
        may_split = choice.is_given or (rule is not None and rule.depth >= len(choice.layer))
        # Only the rule can tell which way round a square matrix is meant.
        is_open = (
            recipe.shape == recipe.shape[::-1]
            and len(recipe.shape) == 2
            and not (
                choice.is_typed
                or self._is_exact
                or transposes_in(self._rule.source)
                or isinstance(self._offer, FlaxOffer)
            )
        )
        if (may_split and not is_open and recipes.only_splits(recipe.shape, shape)) or (
            [size for size in recipe.shape if size != 1] == [size for size in shape if size != 1]
        ):
            return recipes.reshape(recipe, shape)
        what = recipe.name if isinstance(recipe, Load) else f"{self._rule.source}"
        self._link.needs = {what: shape}
        hint = self._hint(what, recipe.shape, shape)
        raise Misfit(f"{what} is {recipe.shape}, and {self._name} needs it to be {shape}{hint}")

    def _hint(self, what: str, has: Shape, needs: Shape) -> str:
        if what in self._offer.factors and (lora := LORA.fullmatch(what)):
            rank, wanted = (each[-2 if lora["factor"] == "A" else -1] for each in (has, needs))
            fix = f"; the adapter's rank is {rank}, so give the layer lora_rank={rank}"
            return fix * (rank != wanted)
        if len(has) == 2 and recipes.only_splits(has[::-1], needs):
            if has[0] != has[1]:
                return f"; perhaps with{'out' * (transposes_in(self._rule.source) % 2)} transpose"
            if not self._choice.is_typed:
                return "; use transpose for (in, out), or name the tensor itself to keep its axes"
            return "; to split it into heads, give the layer a rule"
        if len(needs) > len(has) and math.prod(needs) % max(math.prod(has), 1) == 0:
            return "; if layers are stacked, put {i} on torch's side of the rule"
        if not len(needs) == len(has) > 1 or needs[1:] != has[1:]:
            return ""
        layer = self._target.layers.get(self._choice.layer)
        if is_embedding(layer) or any(map(_OF_VOCABULARY.search, (what, self._name))):
            return "; use resized for another vocabulary size, or keep for a new head"
        fix = "part if it is a fused tensor" if has > needs else "concat to fuse tensors"
        return f"; use {fix}, or keep for a new head"


def _indices(counts: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, counts))
