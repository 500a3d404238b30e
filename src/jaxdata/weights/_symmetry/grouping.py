"""Reads the groups off the linked axes."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from jaxdata.weights._symmetry.factors import Axes, Factor, Use, atoms
from jaxdata.weights._symmetry.linking import UNUSED, LinkedTensor
from jaxdata.weights._symmetry.structure import Digit, PermutationGroup, Plans, Region, TensorPlan

_Stretch: TypeAlias = tuple[int, tuple[tuple[Factor, int], ...]]
"""Part of an axis: where it starts, and its factors, each with its step."""


def groups_of(
    tensors: Mapping[str, LinkedTensor], others: Iterable[Axes]
) -> dict[Factor, PermutationGroup]:
    """In the order of the tensors, but each after the groups that it lies within.

    A factor lies within another that is beside it in every array of the program: nothing then
    compares its units across those of the other.
    """
    layers = [axes for tensor in tensors.values() for axes in tensor.layers]
    found = dict.fromkeys(atom for axes in layers for axis in axes for atom in atoms(axis))
    for atom in found:
        atom.frozen = atom.frozen or (None if atom.use == Use.SUMMED else UNUSED)
    places = {atom: place for place, atom in enumerate(found) if not atom.frozen}
    beside = {atom: set(places) - {atom} for atom in places}
    for axes in {tuple(axis and axis.root for axis in each) for each in (*layers, *others)}:
        for stretches in itertools.product(*map(_stretches, axes)):
            counts = collections.Counter(factor for _, own in stretches for factor, _ in own)
            for atom in counts.keys() & places.keys():
                beside[atom] &= {other for other, count in counts.items() if count == 1}
    within = {  # Of two that are always together, the first is the outer one.
        atom: [x for x in others if atom not in beside[x] or places[x] < places[atom]]
        for atom, others in beside.items()
    }
    numbers: dict[Factor, int] = {}
    for atom in places:
        for each in (*sorted(within[atom], key=lambda x: (len(within[x]), places[x])), atom):
            numbers.setdefault(each, len(numbers))
    return {
        atom: PermutationGroup(atom.size, tuple(sorted(numbers[each] for each in within[atom])))
        for atom in numbers
    }


def plans_of(tensors: Mapping[str, LinkedTensor], groups: Iterable[Factor]) -> Plans:
    numbers = {atom: number for number, atom in enumerate(groups)}
    return {
        name: TensorPlan(
            tensor.shape,
            tuple(region for region in _regions(tensor, numbers) if region.groups),
            len(tensor.layers) > 1,
            tensor.is_trained,
            tuple(dict.fromkeys(_frozen(tensor, numbers))),
        )
        for name, tensor in tensors.items()
    }


def _regions(tensor: LinkedTensor, numbers: Mapping[Factor, int]) -> Iterator[Region]:
    for layer, axes in enumerate(tensor.layers):
        for stretches in itertools.product(*map(_stretches, axes)):
            yield Region(
                tuple(start + layer * (at == 0) for at, (start, _) in enumerate(stretches)),
                tuple(
                    Digit(at, factor.size, step, numbers.get(factor))
                    for at, (_, own) in enumerate(stretches)
                    for factor, step in own
                ),
            )


def _frozen(tensor: LinkedTensor, groups: Mapping[Factor, int]) -> Iterator[tuple[int, str]]:
    for axes in tensor.layers:
        for at, axis in enumerate(axes):
            yield from ((at, atom.frozen or UNUSED) for atom in atoms(axis) if atom not in groups)


def _stretches(factor: Factor | None, step: int = 1) -> list[_Stretch]:
    if factor is None or factor.size == 1:
        return [(0, ())]
    factor = factor.root
    if not factor.parts or all(atom.frozen for atom in atoms(factor)):
        return [(0, ((factor, step),))]
    first, second = factor.parts
    if factor.kind == "sum":
        later = [(start + first.size * step, own) for start, own in _stretches(second, step)]
        return _stretches(first, step) + later
    both = itertools.product(_stretches(first, step * second.size), _stretches(second, step))
    return [(start + more, major + minor) for (start, major), (more, minor) in both]
