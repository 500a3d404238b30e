"""How unlikely an option is, judged without running anything. Lower is likelier."""

import re
from collections.abc import Container, Mapping

from jaxdata.checkpoints._rules.patterns import opened
from jaxdata.checkpoints._suggesting.likeness import likeness
from jaxdata.checkpoints._suggesting.options import Option
from jaxdata.checkpoints._suggesting.units import Unit

_PARTS = {2: ("gate", "up"), 3: ("query", "key", "value")}
_BLOCK = re.compile(r"[^{]*?[0-9]+(?=\.)")
_STEP, _OTHER_LAYER, _OTHER_ORDER, _OTHER_PLACE, _ALIAS = 0.15, 0.4, 0.2, 0.5, 3


def cost_of(option: Option, ours: Mapping[Unit, float], theirs: Mapping[str, float]) -> float:
    """`ours` and `theirs` say how far into each model a unit or a tensor is used, where known."""
    unit, form = option.unit, option.form
    paths = [re.sub(r"\{.*?\}|\.weight$", "", family.path) for family in form.families]
    own = re.sub(r"\.(w|kernel|scale|weight)$", "", unit.key)
    path, cost = paths[0], _STEP * len(form.steps) + _STEP * (len(option.rules) - 1)
    cost += _ALIAS * option.is_alias
    if form.part:
        number, (sizes, _, groups) = form.part
        cost += _STEP * (groups > 1)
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
    if (blocks := layers_of(option)) and len({re.split("[^0-9]", x)[-1] for x in blocks}) > 1:
        cost += _OTHER_LAYER
    if re.search(r"[0-9]\..*\{", form.families[0].path) and not blocks:
        cost += _OTHER_LAYER  # A stack is of whole blocks, rather than of the layers of one.
    if unit.source and form.has("flattened") and len(form.steps[0].arguments[0]) > 2:
        cost -= 2 * _STEP  # The model flattens an image, and torch has its channels first.
    if unit in ours and (first := next(option.tensors)) in theirs:
        cost += _OTHER_PLACE * abs(ours[unit] - theirs[first])
    if unit.source is None and own.endswith(("bias", ".b")) != path.endswith("bias"):
        cost += _OTHER_ORDER
    return (
        cost
        - likeness(own, path)
        - likeness(unit.kind, path) / 4
        - _STEP * own.endswith(path.rpartition(".")[2])
    )


def already_paid(option: Option, split: Container[object]) -> float:
    """Splitting a tensor head by head is one choice, though each of its parts shows it."""
    part = option.form.part
    return _STEP if part and part[1][2] > 1 and option.form.families in split else 0


def out_of_order(
    one: Option, other: Option, ours: Mapping[Unit, float], theirs: Mapping[str, float]
) -> bool:
    """Whether the two are known to come in one order here, and in the other in torch."""
    tensors = next(one.tensors), next(other.tensors)
    here = _compared((one.unit.key, other.unit.key), ours.get(one.unit), ours.get(other.unit))
    if tensors[0] == tensors[1] and one.form.part and other.form.part:
        return here * (one.form.part[0] - other.form.part[0]) < 0
    return here * _compared(tensors, *map(theirs.get, tensors)) < 0


def _compared(names: tuple[str, str], one: float | None, other: float | None) -> float:
    """Negative if the first comes first. With no places, only a number in the names can tell."""
    if one is not None and other is not None:
        return one - other
    for first, second in zip(*(re.split("([0-9]+)", name) for name in names), strict=False):
        if first != second:
            return int(first) - int(second) if first.isdigit() else 0
    return 0


def layers_of(option: Option) -> tuple[str, str] | None:
    """The numbered blocks that it pairs, such as `blocks.3` and `h.1`."""
    ours, theirs = map(_BLOCK.match, (option.unit.key, option.form.families[0].path))
    return (ours[0], theirs[0]) if ours and theirs else None


def pattern_of(option: Option) -> tuple[object, ...]:
    """Equal for the same choice in another layer."""
    paths = (opened(family.path)[0] for family in option.form.families)
    return opened(option.unit.key)[0], option.form.steps, *paths
