"""How unlikely an option is, judged without running anything. Lower is likelier."""

import re
from collections.abc import Mapping

from jaxdata.checkpoints._matching.likeness import likeness
from jaxdata.checkpoints._rules.patterns import opened
from jaxdata.checkpoints._suggesting.options import Option
from jaxdata.checkpoints._suggesting.units import Unit

_PARTS = {2: ("gate", "up"), 3: ("query", "key", "value")}
_STEP, _OTHER_LAYER, _OTHER_ORDER, _OTHER_PLACE = 0.15, 0.4, 0.2, 0.5


def cost_of(option: Option, ours: Mapping[Unit, float], theirs: Mapping[str, float]) -> float:
    """`ours` and `theirs` say how far into each model a unit or a tensor is used, where known."""
    unit, form = option.unit, option.form
    paths = [re.sub(r"\{.*?\}|\.weight$", "", family.path) for family in form.families]
    own = re.sub(r"\.(w|kernel|scale|weight)$", "", unit.key)
    path, cost = paths[0], _STEP * len(form.steps) + _STEP * (len(option.rules) - 1)
    if form.part:
        number, (sizes, *_) = form.part  # type: ignore[misc]
        words = _PARTS.get(sizes if isinstance(sizes, int) else 3)
        path += f".{words[number] if words else number}"
    if words := _PARTS.get(len(paths)):
        path = path.rpartition(".")[0] + "." + "_".join(each.rpartition(".")[2] for each in paths)
        ends = (each.rpartition(".")[2] for each in paths)
        cost += (
            _OTHER_ORDER
            * sum(likeness(w, end) < 0.5 for w, end in zip(words, ends, strict=True))
            / 2
        )
    numbers = opened(unit.key)[1], opened(form.families[0].path)[1]
    if all(numbers) and numbers[0][0] != numbers[1][0]:
        cost += _OTHER_LAYER
    if unit in ours and (first := form.families[0].tensors[0]) in theirs:
        cost += _OTHER_PLACE * abs(ours[unit] - theirs[first])
    if unit.source is None and own.endswith(("bias", ".b")) != path.endswith("bias"):
        cost += _OTHER_ORDER
    return (
        cost
        - likeness(own, path)
        - likeness(unit.kind, path) / 4
        - _STEP * own.endswith(path.rpartition(".")[2])
    )


def pattern_of(option: Option) -> tuple[object, ...]:
    """Equal for the same choice in another layer."""
    paths = (opened(family.path)[0] for family in option.form.families)
    return opened(option.unit.key)[0], option.form.steps, *paths
