"""A model of any kind, seen as parameters that each belong to layers of known types."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from flax import linen, nnx

from jaxdata._loading.rows.trees import dotted

Place: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Leaf:
    place: Place
    """The path of its layer and then its name; with no Linen collection in front."""
    value: Any
    """An array or a `ShapeDtypeStruct`."""
    spec: Any = None
    """The `PartitionSpec` of a Linen annotation."""
    is_buffer: bool = False
    """Whether the model marks it as something other than a trained parameter."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)


@dataclasses.dataclass(frozen=True)
class Target:
    model: Any
    leaves: dict[str, Leaf]
    """By dotted name in the model's own tree."""
    layers: dict[Place, Any]
    build: Callable[[dict[str, Any]], Any]
    """Makes the result from an array for each leaf, and for any of `extras`."""
    extras: dict[str, nnx.Variable] = dataclasses.field(default_factory=dict)
    """The variables that are not weights: random state and caches."""
    initialize: Callable[[Any], dict[str, Any]] | None = None
    """Makes all arrays of a new model from a key, if `like` says how."""
    inputs: tuple[Any, ...] = ()
    """Linen's example inputs."""

    @functools.cached_property
    def inside(self) -> dict[Place, dict[str, str]]:
        """For each module, its leaves by their dotted names within it."""
        found: dict[Place, dict[str, str]] = {}
        for name, leaf in self.leaves.items():
            for depth in range(len(leaf.place)):
                found.setdefault(leaf.place[:depth], {})[".".join(leaf.place[depth:])] = name
        return found

    @functools.cached_property
    def collections(self) -> list[str]:
        """The names of Linen's variable collections, such as `params`."""
        named = (n for n, leaf in self.leaves.items() if n != ".".join(leaf.place))
        return list(dict.fromkeys(name.partition(".")[0] for name in named))

    @property
    def has_shared_weights(self) -> bool:
        if not isinstance(self.model, nnx.Module):
            return False
        shared = [dotted(path) + "." for group in nnx.find_duplicates(self.model) for path in group]
        return any(f"{name}.".startswith(tuple(shared)) for name in self.leaves)

    def torch_path(self, path: Place, start: int = 0) -> str:
        """A Sequential's child is `layers.0` in NNX and `layers_0` in Linen, but `0` in torch."""
        equinox = sys.modules.get("equinox")
        kinds = nnx.Sequential, linen.Sequential, *([equinox.nn.Sequential] if equinox else ())
        keys = []
        for depth, key in enumerate(path[start:], start):
            if isinstance(self.layers.get(path[:depth]), kinds):
                key = key.removeprefix("layers").lstrip("_")
            keys.append(key)
        return ".".join(filter(None, keys))
