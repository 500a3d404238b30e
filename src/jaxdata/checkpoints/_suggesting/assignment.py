"""Gives each unit one option, so that no value is used twice and the total cost is least."""

import collections
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from scipy import optimize, sparse

from jaxdata.checkpoints._suggesting.options import Option
from jaxdata.checkpoints._suggesting.units import Unit

_SERVED = 100  # A unit with any option is better than one with none.
_SECONDS = 20


class Claims:
    """Which options hold each tensor."""

    def __init__(self, options: Iterable[Option]) -> None:
        self._holders: dict[str, list[Option]] = collections.defaultdict(list)
        for option in options:
            for name in option.tensors:
                self._holders[name].append(option)

    def against(self, option: Option) -> set[Option]:
        held = {other for name in option.tensors for other in self._holders.get(name, ())}
        return {other for other in held if other.unit is not option.unit and option.excludes(other)}


def cheapest(costs: Mapping[Option, float]) -> dict[Unit, Option]:
    """An integer program, with a variable for each option and for each way to split a tensor."""
    columns: dict[Hashable, int] = {option: at for at, option in enumerate(costs)}
    at_most_once: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
    parts: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
    for option in costs:
        column = taker = columns[option]
        at_most_once[option.unit][column] = 1
        if option.form.part:  # If a tensor is split, then each of its parts is taken once.
            number, way = option.form.part
            taker = columns.setdefault((option.form.families, way), len(columns))
            for each in range(way[0] if isinstance(way[0], int) else len(way[0])):
                parts[taker, each][taker] = -1
            parts[taker, number][column] = 1
        for name in option.tensors:  # A head that a config ties has its embedding's tensor.
            at_most_once[name, option.form.families[0].path == "lm_head"][taker] = 1
    if not columns:
        return {}
    rows = [*at_most_once.values(), *parts.values()]
    weights, *places = zip(
        *((x, at, column) for at, row in enumerate(rows) for column, x in row.items()), strict=True
    )
    limits = np.arange(len(rows)) < len(at_most_once)
    taken = optimize.milp(
        np.pad(np.array([*costs.values()]) - _SERVED, (0, len(columns) - len(costs))),
        integrality=1,
        bounds=(0, 1),
        constraints=(sparse.coo_array((weights, places)), 0, limits),
        options={"mip_rel_gap": 0, "time_limit": _SECONDS},
    ).x
    return {} if taken is None else {x.unit: x for x in costs if taken[columns[x]] > 0.5}
