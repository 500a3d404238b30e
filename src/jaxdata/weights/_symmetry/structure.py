"""A symmetry as plain data: its groups, and where each lies in each tensor. It is stored so."""

from typing import Annotated, TypeAlias

import msgspec
from msgspec.structs import replace

_Index: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
_Size: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]


class PermutationGroup(msgspec.Struct, frozen=True):
    """Units that may change places."""

    size: _Size
    within: tuple[_Index, ...] = ()
    """Earlier groups, such as the heads. Each of their units has a permutation of its own."""


class Digit(msgspec.Struct, frozen=True, array_like=True):
    """`size` positions along an axis, `step` apart."""

    axis: _Index
    size: _Size
    step: _Size
    group: _Index | None


class Region(msgspec.Struct, frozen=True, array_like=True):
    """The values of a tensor at `starts` plus each combination of its digits."""

    starts: tuple[_Index, ...]
    digits: tuple[Digit, ...]

    @property
    def groups(self) -> list[int]:
        return [digit.group for digit in self.digits if digit.group is not None]


class TensorPlan(msgspec.Struct, frozen=True):
    shape: tuple[_Index, ...]
    regions: tuple[Region, ...] = ()
    """Those in which something moves. They do not overlap."""
    is_stack: bool = False
    """Whether the first axis holds layers, each with regions of its own."""
    is_trained: bool = True
    frozen: tuple[tuple[int, str], ...] = ()
    """Axes that are frozen in whole or part, each with the reason."""


Plans: TypeAlias = dict[str, TensorPlan]
"""By the tensor's name."""


class SymmetryData(msgspec.Struct, frozen=True):
    groups: tuple[PermutationGroup, ...]
    flax: Plans
    torch: Plans | None
    others: tuple[str, ...]
    """The names of arrays that are no weights, such as caches."""


def restricted(data: SymmetryData, lost: set[int]) -> SymmetryData:
    """Without those groups, and the ones within them."""
    kept = [at for at, each in enumerate(data.groups) if lost.isdisjoint((at, *each.within))]
    numbers: dict[int | None, int] = {old: new for new, old in enumerate(kept)}

    def without(plan: TensorPlan) -> TensorPlan:
        regions = [
            Region(each.starts, tuple(replace(x, group=numbers.get(x.group)) for x in each.digits))
            for each in plan.regions
        ]
        digits = (digit for region in plan.regions for digit in region.digits)
        axes = {x.axis for x in digits if x.group is not None and x.group not in numbers}
        frozen = (*plan.frozen, *((axis, "meets a tensor that is left out") for axis in axes))
        return replace(plan, regions=tuple(x for x in regions if x.groups), frozen=frozen)

    groups = (data.groups[at] for at in kept)
    return SymmetryData(
        tuple(replace(x, within=tuple(numbers[each] for each in x.within)) for x in groups),
        {name: without(plan) for name, plan in data.flax.items()},
        data.torch and {name: without(plan) for name, plan in data.torch.items()},
        data.others,
    )
