"""A symmetry as a table."""

import collections
import re
from collections.abc import Sequence

from jaxdata.weights._symmetry.structure import SymmetryData

_MOST_NAMES = 3


def axes_of_groups(data: SymmetryData) -> tuple[tuple[str, ...], ...]:
    members: list[dict[str, None]] = [{} for _ in data.groups]
    for name, plan in data.flax.items():
        for region in plan.regions:
            layer = f"[{region.starts[0]}]" if plan.is_stack else ""
            for digit in region.digits:
                if digit.group is not None:
                    members[digit.group][f"{name}{layer}:{digit.axis}"] = None
    return tuple(map(tuple, members))


def describe(data: SymmetryData) -> str:
    members = axes_of_groups(data)
    frozen: dict[str, list[str]] = collections.defaultdict(list)
    for name, plan in data.flax.items():
        moving = {x.axis for region in plan.regions for x in region.digits if x.group is not None}
        for axis, reason in plan.frozen:
            frozen[reason].append(f"{name}:{axis}" + " in part" * (axis in moving))
    groups = [
        (str(at), str(each.size), " ".join(map(str, each.within)), _some(list(members[at])))
        for at, each in enumerate(data.groups)
    ]
    reasons = [(reason, _some(axes)) for reason, axes in frozen.items()]
    tables = [_table([("group", "size", "within", "tensor:axis"), *groups])] if groups else []
    tables += [_table([("frozen because it", "tensor:axis"), *reasons])] if reasons else []
    return "\n\n".join(tables if groups else ["No units may change places.", *tables])


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", ", ".join(names[:_MOST_NAMES])) + rest


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
