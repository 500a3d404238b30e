"""The rules that would give one unit tensors of the right shapes."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxdata._tensors.lazy import Shape
from jaxdata.checkpoints._matching.link import Link
from jaxdata.checkpoints._matching.linker import Linker
from jaxdata.checkpoints._matching.offer import Offer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules import expressions as x
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.expression_base import Source
from jaxdata.checkpoints._rules.names import join
from jaxdata.checkpoints._rules.patterns import opened
from jaxdata.checkpoints._suggesting.families import Families, TensorFamily
from jaxdata.checkpoints._suggesting.units import Unit

_MOST_SIBLINGS = 8


class FormStep(NamedTuple):
    name: str
    arguments: tuple[Any, ...] = ()


class Form(NamedTuple):
    """An expression of some families."""

    source: Source
    families: tuple[TensorFamily, ...]
    steps: tuple[FormStep, ...] = ()
    """What is done to them. It is equal for expressions that differ only in their paths."""
    part: tuple[int, tuple[Any, int, int]] | None = None
    """Which part it takes; and the sizes, axis and groups of the split."""

    def then(self, function: Any, *arguments: Any, **options: Any) -> "Form":
        step = FormStep(function.__name__, (*arguments, *options.items()))
        return self._replace(
            source=function(self.source, *arguments, **options), steps=(*self.steps, step)
        )

    def has(self, name: str) -> bool:
        return any(step.name == name for step in self.steps)


@dataclasses.dataclass(frozen=True, eq=False)
class Option:
    unit: Unit
    form: Form
    rules: dict[str, Source]
    is_alias: bool
    """It takes an embedding by a second name, which a saved checkpoint may not have."""

    def excludes(self, other: "Option") -> bool:
        """Whether two options that share a tensor conflict.

        Different parts of one split do not, and neither do a head and its tied embedding.
        """
        ours, theirs = self.form.part, other.form.part
        if ours and theirs:
            return ours[1] != theirs[1] or ours[0] == theirs[0]
        is_tie = self.unit.is_embedding != other.unit.is_embedding
        return bool(ours or theirs) or not (
            is_tie and self.form.families[0].path != other.form.families[0].path
        )

    @property
    def tensors(self) -> Iterator[str]:
        return (name for family in self.form.families for name in family.tensors)


@dataclasses.dataclass
class Reshapes:
    """The reshapes seen in the model's code, which hint at weights that may need reordering."""

    heads: Mapping[int, Collection[int]] = dataclasses.field(default_factory=dict)
    """For a width, the numbers of heads that it is split into."""
    images: Mapping[int, Collection[Shape]] = dataclasses.field(default_factory=dict)
    """For a width, the (C, H, W) that it is a flatten of."""
    unflattened: Mapping[int, Collection[Shape]] = dataclasses.field(default_factory=dict)
    """For a width, the (C, H, W) that it is reshaped to."""
    tries_shifts: bool = False
    tries_rotary: bool = False


class OptionFinder:
    def __init__(self, target: Target, offer: Offer, available: Collection[str]) -> None:
        self._target, self.offer = target, offer
        self.families = Families(offer, available)
        self._fits: dict[Hashable, list[str] | None] = {}
        self._our_lengths = _list_lengths(".".join(each.place) for each in target.leaves.values())
        self._their_lengths = set(_list_lengths(offer.for_rules).values())
        self._names: dict[Hashable, list[str]] = {}
        for name, tensor in offer.tensors.items():
            self._names.setdefault(tensor.identity, []).append(name)

    def twins(self, name: str) -> list[str]:
        """All names of this tensor."""
        return self._names[self.offer.tensors[name].identity]

    def is_numbered_alike(self, unit: Unit) -> bool:
        """Whether the list that holds this unit is as long as some list of torch's."""
        return self._our_lengths[_list_of(unit.key)[0]] in self._their_lengths

    def links(self, rules: Mapping[str, Source], leaves: Collection[str]) -> dict[str, Link]:
        linker = Linker(self._target, self.offer, Conventions(rules=rules), Conventions())
        return {name: linker.link(name) for name in leaves}

    def stackings(self, unit: Unit) -> Iterator[tuple[Shape, int, list[TensorFamily]]]:
        """Each way in which the unit may be a stack: the counts, their axis, and those families."""
        most = (
            len(unit.shape) - 1 if unit.stacked is None else unit.stacked + (unit.kind == "Einsum")
        )
        for depth in range(min(max(most, 0), 2) + 1):
            if unit.stacked or 1 not in unit.shape[:depth]:
                yield unit.shape[:depth], 0, self.families(unit.source, unit.shape[:depth])
        if unit.stacked == 1 and len(unit.shape) > 1:
            yield unit.shape[1:2], 1, self.families(unit.source, unit.shape[1:2])

    def of(self, unit: Unit, reshapes: Reshapes, is_allowed: Any = None) -> list[Option]:
        """The options that fit a unit. `is_allowed` filters the families."""
        options: list[Option] = []
        for counts, axis, families in self.stackings(unit):
            size = unit.size // max(math.prod(counts), 1)
            chosen = list(filter(is_allowed, families))
            for plain in _forms(unit, size, chosen, reshapes):
                for form in _variants(unit, size, plain, reshapes):
                    form = form.then(x.stacked, axis) if axis else form
                    if (lacking := self._lacking(unit, form, counts)) is not None:
                        zeros = dict.fromkeys((join(unit.key, each) for each in lacking), x.zeros())
                        first = form.families[0].tensors[0]
                        is_alias = unit.is_embedding and self.twins(first)[0] != first
                        options.append(
                            Option(unit, form, {unit.key: form.source, **zeros}, is_alias)
                        )
        return options

    def _lacking(self, unit: Unit, form: Form, counts: Shape) -> list[str] | None:
        """The biases that torch does not have, or None if the form does not fit."""
        leaves = [self._target.leaves[name] for name in unit.leaves]
        beside = [
            join(path, each) in self.offer.for_rules
            for family in form.families
            for path in [self.offer.short[family.tensors[0]].rpartition(".")[0]]
            for each in ("bias", "running_var")
        ]
        shapes = tuple(leaf.shape for leaf in leaves), tuple(each.shape for each in form.families)
        key = (
            unit.kind,
            unit.place[-1:] if "bias" in unit.leaves[-1] else (),
            shapes,
            form.steps,
            counts,
            tuple(beside),
        )
        if key not in self._fits:
            links = self.links({unit.key: form.source}, unit.leaves).values()
            failed = [
                (leaf, link) for leaf, link in zip(leaves, links, strict=True) if not link.recipe
            ]
            are_biases = all(
                x.missing and not x.found and leaf.place[-1] == "bias" for leaf, x in failed
            )
            fits = are_biases and len(failed) < len(leaves)
            self._fits[key] = (
                [".".join(leaf.place[len(unit.place) :]) for leaf, _ in failed] if fits else None
            )
        return self._fits[key]


def _list_of(path: str) -> tuple[str, int]:
    """What comes before the first number, and that number."""
    template, numbers = opened(path)
    return template.partition("{}")[0], numbers[0] if numbers else -1


def _list_lengths(paths: Iterable[str]) -> dict[str, int]:
    return {start: number + 1 for start, number in sorted(map(_list_of, paths))}


def _forms(
    unit: Unit, size: int, families: list[TensorFamily], reshapes: Reshapes
) -> Iterator[Form]:
    """Whole tensors, parts of larger ones, and smaller siblings fused, of the unit's size."""
    siblings = collections.defaultdict(list)
    for family in families:
        form, is_cell = Form(family.path, (family,)), unit.source == "weight_ih"
        if family.size == size or is_cell:
            yield form
        elif unit.is_embedding:
            rows = unit.shape[-2]
            if family.shape[1:] == unit.shape[-1:] and 0 < rows - family.shape[0] < min(
                rows // 4, 1024
            ):
                yield form.then(x.resized)
        elif family.size > size and "Norm" not in unit.kind:
            yield from _parts(form, size, reshapes)
        elif "Norm" not in unit.kind:
            is_bias = family.path.endswith(".bias")
            parent = family.path.rsplit(".", 2)[0] if is_bias else family.parent
            siblings[parent, is_bias, len(family.shape)].append(family)
    for group in siblings.values():
        for count in (2, 3) if len(group) <= _MOST_SIBLINGS else ():
            for members in itertools.permutations(group, count):
                if sum(each.size for each in members) == size:
                    yield from _fused(members, reshapes)


def _matrix_axes(shape: Shape) -> range:
    """The axes that may be the output axis. Conv1D and some experts keep it last."""
    return range(max(len(shape) - 2, 0), len(shape)) if len(shape) < 4 else range(1)


def _unless_default(axis: int, groups: int) -> dict[str, Any]:
    return ({"axis": axis} if axis else {}) | ({"groups": groups} if groups > 1 else {})


def _parts(form: Form, size: int, reshapes: Reshapes) -> Iterator[Form]:
    (family,) = form.families
    for axis in _matrix_axes(family.shape):
        total = family.shape[axis]
        own, rest = divmod(size * total, family.size)
        if rest or not own:
            continue
        splits: list[tuple[Any, range]] = []
        if total % own == 0 and total // own in (2, 3, 4, 6):
            splits.append((total // own, range(total // own)))
        half, query = (total - own) // 2, total - 2 * own  # Grouped queries.
        if half and own + 2 * half == total and own > half and own % half == 0:
            splits.append(((own, half, half), range(1)))
        if query > own and query % own == 0:
            splits.append(((query, own, own), range(1, 3)))
        for sizes, numbers in splits:
            heads = reshapes.heads.get(own if isinstance(sizes, int) else sizes[1], ())
            for i, groups in itertools.product(numbers, [1, *heads]):
                options = _unless_default(axis, groups)
                yield form.then(x.part, i, sizes, **options)._replace(
                    part=(i, (sizes, axis, groups))
                )


def _fused(members: tuple[TensorFamily, ...], reshapes: Reshapes) -> Iterator[Form]:
    paths = [each.path for each in members]
    for axis in _matrix_axes(members[0].shape)[:1]:
        sizes = [each.shape[axis] for each in members]
        heads = {*reshapes.heads.get(sum(sizes), ())} - {len(members)}
        for groups in 1, *(each for each in heads if not any(size % each for size in sizes)):
            yield Form(
                x.concat(*paths, **_unless_default(axis, groups)),
                members,
                (FormStep("concat", (axis, groups)),),
            )
        if reshapes.tries_rotary and len(members) == 3 and not axis:
            for count in reshapes.heads.get(sizes[0], ()):
                if (keys := count * sizes[1] // sizes[0]) > 0:
                    rotated = x.interleaved(paths[0], count), x.interleaved(paths[1], keys)
                    steps = FormStep("concat"), FormStep("interleaved", (count,))
                    yield Form(x.concat(*rotated, paths[2]), members, steps)


def _variants(unit: Unit, size: int, form: Form, reshapes: Reshapes) -> Iterator[Form]:
    """The same values in other orders, or shifted."""
    shape = form.families[0].shape
    is_linear = unit.source == "weight" and not any(
        x in unit.kind for x in ("Conv", "Norm", "Embed")
    )
    forms = [form]
    if len(shape) == 1 and reshapes.tries_shifts and not form.families[0].path.endswith("bias"):
        shifts = (1, -1) if unit.source is None else (1,) * ("Norm" in unit.kind)
        forms += [form.then(x.shifted, by) for by in shifts]
    if (is_linear or unit.source is None) and len(shape) in (1, 2):
        outputs = size // math.prod(shape[1:])
        if not form.steps:
            forms += [
                form.then(x.flattened, each)
                for each in reshapes.images.get(math.prod(shape[1:]), ())
            ]
            forms += [
                form.then(x.flattened, each, axis=0)
                for each in reshapes.unflattened.get(outputs, ())
            ]
        if reshapes.tries_rotary and len(form.families) == 1:
            for heads in (
                each for each in reshapes.heads.get(outputs, ()) if outputs % (2 * each) == 0
            ):
                forms += [
                    form.then(x.interleaved, heads),
                    form.then(x.interleaved, heads, inverse=True),
                ]
    yield from forms
    if sum(length > 1 for length in shape) < 2:  # No order of its axes would change anything.
        return
    if (is_linear or unit.source is None) and len(shape) in (2, 3) and not unit.is_embedding:
        yield from (
            each.then(x.transpose) for each in (forms if unit.source is None else forms[:1])
        )
    # A convolution, as a bare kernel or as a Linear over patches.
    if len(shape) > 2 and not form.steps:
        if unit.source is None:
            yield form.then(x.transpose, (*range(2, len(shape)), 1, 0))
        elif is_linear:
            yield form.then(x.flattened, shape[1:])
            yield form.then(x.reshaped, (shape[0], math.prod(shape[1:])))
