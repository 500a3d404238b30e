"""Makes the recipe of one parameter, from its rule and its layer's layout."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jaxdata._tensors.lazy import Shape
from jaxdata.checkpoints._layers.layouts import BiasLayout, SplitLayout
from jaxdata.checkpoints._matching.choices import Choice, with_stack_first
from jaxdata.checkpoints._matching.offer import LORA, FlaxOffer, Offer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules import patterns, recipes
from jaxdata.checkpoints._rules.expressions import Demand, Expression, Source, paths_in
from jaxdata.checkpoints._rules.names import join
from jaxdata.checkpoints._rules.recipes import Load, Misfit, Recipe
from jaxdata.checkpoints._rules.table import Applied


@dataclasses.dataclass
class Link:
    """A parameter's recipe, or else why it has none."""

    choice: Choice
    rule: Applied | None
    recipe: Recipe | None = None
    found: list[str] = dataclasses.field(default_factory=list)
    """The tensors that it takes, or would take."""
    missing: list[str] = dataclasses.field(default_factory=list)
    misfit: str | None = None
    needs: dict[str, Shape] = dataclasses.field(default_factory=dict)
    """The shape that a tensor should have had."""


class Attempt:
    """One rule and one layout, tried on one parameter."""

    def __init__(
        self, target: Target, offer: Offer, name: str, rule: Applied | None, choice: Choice
    ) -> None:
        self._target, self._offer, self._name = target, offer, name
        self._rule, self._choice = rule or Applied("", "", 0, {}, is_torch_path=False), choice
        self._link = Link(choice, rule)
        self._fields = self._rule.stacks
        self._is_exact = self._rule.depth > len(choice.layer)

    def has_tensors(self) -> bool:
        first = (0,) * len(self._fields)
        paths = paths_in(self._rule.source)
        return all(self._find(p, s, first)[1] for s in self._choice.layout.sources for p in paths)

    def finish(self) -> Link:
        link, layout = self._link, self._choice.layout
        shape = with_stack_first(self._target.leaves[self._name].shape, self._rule)
        stacks, own = shape[: self._choice.stacked], shape[self._choice.stacked :]
        stored = (*stacks, *layout.torch_shape(own))
        try:
            counts, each = self._counts(stored, len(shape)) if layout.sources else ((), ())
            for source, index in itertools.product(layout.sources, _indices(counts)):
                for path in paths_in(self._rule.source):
                    wanted, found = self._find(path, source, index)
                    (link.found if found else link.missing).append(found or wanted)
            if not link.missing:
                inputs = [self._stack(source, counts, each) for source in layout.sources]
                recipe = layout.recipe([recipes.reshape(x, stored) for x in inputs], stacks, own)
                axis = self._rule.axis if self._rule.axis < len(shape) else 0
                link.recipe = recipes.permute(
                    recipe, (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))[: len(shape)]
                )
        except Misfit as error:
            is_said = link.needs or isinstance(self._rule.source, str)
            link.misfit = (
                str(error) if is_said else f"{self._name} cannot be {self._rule.source}: {error}"
            )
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
        if isinstance(expression, Expression) and LORA.fullmatch(source) and not self._is_exact:
            # PEFT stores the factors of a Conv1D as it does those of a Linear.
            if expression.name != "transpose" or not isinstance(expression.sources[0], str):
                raise Misfit(
                    "LoRA's factors follow no expression but transpose. Use nnx.Linear, into which "
                    "an adapter is merged"
                )
            return expression.sources[0]
        return expression

    def _bias_axes(self) -> tuple[int | None, ...] | None:
        if not isinstance(layout := self._choice.layout, BiasLayout):
            return None
        carried = max(self._choice.stacked - len(self._fields), 0)  # torch has these stacked too.
        return (*range(carried), *(a if a is None else a + carried for a in layout.along))

    def _fitted(self, recipe: Recipe, shape: Shape) -> Recipe:
        """Axes of size 1 may come and go. Axes are split into heads only where a rule points."""
        if recipe.shape == shape:
            return recipe
        rule, choice = self._link.rule, self._choice
        may_split = choice.is_given or (rule is not None and rule.depth >= len(choice.layer))
        if (may_split and recipes.only_splits(recipe.shape, shape)) or (
            [size for size in recipe.shape if size != 1] == [size for size in shape if size != 1]
        ):
            return recipes.reshape(recipe, shape)
        what = recipe.name if isinstance(recipe, Load) else f"{self._rule.source}"
        self._link.needs = {what: shape}
        said = f"{what} is {recipe.shape}, and {self._name} needs it to be {shape}"
        if len(recipe.shape) == 2 and recipes.only_splits(recipe.shape[::-1], shape):
            said += "; perhaps with transpose"
        elif (
            len(shape) > len(recipe.shape)
            and math.prod(shape) % max(math.prod(recipe.shape), 1) == 0
        ):
            said += "; if layers are stacked, put {i} on torch's side of the rule"
        elif len(shape) == len(recipe.shape) > 1 and shape[1:] == recipe.shape[1:]:
            said += "; use resized for a larger vocabulary, or keep for a new head"
        raise Misfit(said)


def _indices(counts: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, counts))
