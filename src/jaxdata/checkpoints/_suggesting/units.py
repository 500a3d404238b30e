"""The parts of a model that each take one rule."""

import dataclasses
import math
from collections.abc import Iterable

from jaxdata.checkpoints._layers.layouts import ConstantLayout
from jaxdata.checkpoints._matching.choices import Choices
from jaxdata.checkpoints._matching.offer import Offer
from jaxdata.checkpoints._matching.target import Place, Target


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """A layer of a known type, or else one parameter."""

    place: Place
    leaves: tuple[str, ...]
    """The names of its parameters. The first is its main weight."""
    shape: tuple[int, ...]
    """The shape of its main weight."""
    source: str | None
    """What torch calls that weight within its module. None for a parameter of no known layer."""
    stacked: int | None
    """How many of its axes are of stacked layers, if its type tells."""
    kind: str

    @property
    def key(self) -> str:
        return ".".join(self.place)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_embedding(self) -> bool:
        return "embed" in self.kind.lower()


def units_of(target: Target, offer: Offer, names: Iterable[str]) -> list[Unit]:
    """Attention's projections are units of their own, while a recurrent cell is one."""
    choices, layers = Choices(target, offer, {}), dict[Place, list[str]]()
    chosen, units = {}, []
    for name in names:
        typed = [each for each in choices(name, None) if each.is_typed]
        whole = [each for each in typed if each.layout.source.endswith(("_ih", "_hh"))]
        real = [each for each in typed if not isinstance(each.layout, ConstantLayout)]
        if choice := next(iter(whole), None) or max(
            real or typed, key=lambda x: len(x.layer), default=None
        ):
            chosen[name] = choice
            layers.setdefault(choice.layer, []).append(name)
        else:
            leaf = target.leaves[name]
            units.append(Unit(leaf.place, (name,), leaf.shape, None, None, ""))
    main = ["weight", "weight_ih", "running_var"]
    for place, leaves in layers.items():
        leaves.sort(key=lambda name: [*main, source := chosen[name].layout.source].index(source))
        first, kind = chosen[leaves[0]], type(target.layers[place]).__name__
        shape = target.leaves[leaves[0]].shape
        units.append(Unit(place, tuple(leaves), shape, first.layout.source, first.stacked, kind))
    return units
