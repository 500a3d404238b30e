"""The structure of axes, and which axes must be permuted alike.

An axis begins as one *factor*: positions that may all change places. A reshape makes it a product,
as of heads and the units in a head. A slice or a concatenation makes it a sum of two stretches.
Factors that meet in an operation are linked, by union-find, and a frozen one may not be permuted.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias


class Use(enum.IntEnum):
    NONE = 0
    """No operation reduces over the factor, so its units are not hidden ones."""
    IDLE = 1
    """It only meets arrays whose values are all equal, such as a recurrent layer's first state."""
    SUMMED = 2


@dataclasses.dataclass(eq=False, slots=True)
class Factor:
    size: int
    frozen: str | None = None
    """The reason, if it is."""
    kind: Literal["product", "sum"] | None = None
    parts: tuple["Factor", ...] = ()
    """Two, if it has a kind. In a product, the second varies fastest."""
    use: Use = Use.NONE
    linked_to: "Factor | None" = None

    @property
    def root(self) -> "Factor":
        root = self
        while root.linked_to:
            root = root.linked_to
        if self.linked_to:
            self.linked_to = root
        return root


Axes: TypeAlias = tuple[Factor | None, ...]
"""Those of an array. None is an axis along which all values are equal, as after a broadcast."""


def new_axes(shape: Sequence[int], frozen: str | None = None) -> Axes:
    return tuple(Factor(size, frozen) if size > 1 else None for size in shape)


def atoms(factor: Factor | None) -> Iterator[Factor]:
    """The factors within it that have no parts."""
    pending = [factor] if factor else []
    while pending:
        root = pending.pop().root
        pending += root.parts
        if not root.parts and root.size > 1:
            yield root


def freeze(axes: Iterable[Factor | None], reason: str) -> None:
    for axis in axes:
        for atom in atoms(axis):
            atom.frozen = atom.frozen or reason


def mark_used(axes: Iterable[Factor | None], use: Use = Use.SUMMED) -> None:
    for axis in axes:
        for atom in atoms(axis):
            atom.use = max(atom.use, use)


def link(*factors: Factor | None) -> Factor | None:
    """Makes factors of one size the same."""
    real = [each for each in factors if each and each.size > 1]
    for other in real[1:]:
        _link(real[0].root, other.root)
    return real[0] if real else None


def _link(one: Factor, other: Factor) -> None:
    if one is other:
        return
    if not one.parts or not other.parts:
        atom, kept = (other, one) if not other.parts else (one, other)
        atom.linked_to = kept
        if atom.frozen:
            freeze([kept], atom.frozen)
        if atom.use:
            mark_used([kept], atom.use)
        return
    if one.kind == "product":
        halves = divide(other, one.parts[1].size)
    else:
        halves = cut(other, one.parts[0].size)
    for part, half in zip(one.parts, halves, strict=True):
        link(part, half)


def product(major: Factor, minor: Factor) -> Factor:
    if 1 in (major.size, minor.size):
        return minor if major.size == 1 else major
    return Factor(major.size * minor.size, None, "product", (major, minor))


def joined(*stretches: Factor) -> Factor:
    """A balanced sum, since a sequence may be joined from thousands of steps."""
    real = [each for each in stretches if each.size] or [stretches[0]]
    if len(real) == 1:
        return real[0]
    first, second = joined(*real[: len(real) // 2]), joined(*real[len(real) // 2 :])
    return Factor(first.size + second.size, None, "sum", (first, second))


def divide(factor: Factor, minor_size: int) -> tuple[Factor, Factor]:
    """Its major and minor factor, as a reshape to two axes gives them."""
    factor, major_size = factor.root, factor.size // minor_size
    if 1 in (major_size, minor_size):
        return (Factor(1), factor) if major_size == 1 else (factor, Factor(1))
    if not factor.parts:
        return _refined(factor, "product", major_size, minor_size)
    first, second = factor.parts
    if factor.kind == "product" and second.size % minor_size == 0:
        middle, minor = divide(second, minor_size)
        return product(first, middle), minor
    if factor.kind == "product" and minor_size % second.size == 0:
        major, middle = divide(first, minor_size // second.size)
        return major, product(middle, second)
    if factor.kind == "sum" and first.size % minor_size == 0:
        (major, minor), (later, other) = divide(first, minor_size), divide(second, minor_size)
        link(minor, other)
        return joined(major, later), minor
    freeze([factor], reason := "is reshaped in two ways that do not fit")
    return Factor(major_size, reason), Factor(minor_size, reason)


def cut(factor: Factor, at: int) -> tuple[Factor, Factor]:
    """The stretches before and from a position."""
    factor = factor.root
    if at in (0, factor.size):
        return (Factor(0), factor) if at == 0 else (factor, Factor(0))
    if not factor.parts:
        return _refined(factor, "sum", at, factor.size - at)
    first, second = factor.parts
    if factor.kind == "sum" and at <= first.size:
        before, after = cut(first, at)
        return before, joined(after, second)
    if factor.kind == "sum":
        before, after = cut(second, at - first.size)
        return joined(first, before), after
    rows, rest = divmod(at, second.size)
    before, after = cut(first, rows)
    if not rest:
        return product(before, second), product(after, second)
    (_, after), (left, right) = cut(after, 1), cut(second, rest)
    return joined(product(before, second), left), joined(right, product(after, second))


def _refined(atom: Factor, kind: Literal["product", "sum"], *sizes: int) -> tuple[Factor, Factor]:
    first, second = (Factor(size, atom.frozen, use=atom.use) for size in sizes)
    if not atom.frozen:  # A frozen one stays whole, so that it fits any other use.
        atom.kind, atom.parts = kind, (first, second)
    return first, second


def sliced(axis: Factor | None, start: int, stop: int) -> Factor | None:
    return axis and link(cut(cut(axis, stop)[0], start)[1])


def concatenated(arrays: Sequence[Axes], sizes: Sequence[int], axis: int) -> Axes:
    """`sizes` are the arrays' lengths along that axis."""
    along = joined(*(each[axis] or Factor(size) for each, size in zip(arrays, sizes, strict=True)))
    return tuple(
        link(along) if number == axis else link(*same)
        for number, same in enumerate(zip(*arrays, strict=True))
    )


def reshaped(axes: Axes, old: Sequence[int], new: Sequence[int]) -> Axes:
    """Works on the shortest runs of axes that hold the same values before and after."""
    result: list[Factor | None] = [None] * len(new)
    if not math.prod(old):
        return tuple(result)
    sources = [(axis, size) for axis, size in zip(axes, old, strict=True) if size > 1]
    places = [place for place, size in enumerate(new) if size > 1]
    while sources:
        run, targets = [sources.pop(0)], [places.pop(0)]
        while surplus := math.prod(size for _, size in run) - math.prod(new[at] for at in targets):
            if surplus > 0:
                targets.append(places.pop(0))
            else:
                run.append(sources.pop(0))
        if any(axis for axis, _ in run):
            rest = functools.reduce(product, (axis or Factor(size) for axis, size in run))
            for place in reversed(targets):
                rest, result[place] = divide(rest, new[place])
    return tuple(result)
