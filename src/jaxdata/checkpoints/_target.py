"""An NNX or a Linen model, seen as parameters that each belong to layers of known types."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util

from jaxdata.errors import DataError

_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)
_NOT_WEIGHT_COLLECTIONS = {"cache", "intermediates", "perturbations"}


@dataclasses.dataclass(frozen=True)
class Leaf:
    place: tuple[str, ...]
    """The path of its layer and then its name; with no Linen collection in front."""
    value: Any
    """An array or a `ShapeDtypeStruct`."""
    spec: Any = None
    """The `PartitionSpec` of a Linen annotation."""


@dataclasses.dataclass(frozen=True)
class Target:
    model: Any
    leaves: dict[str, Leaf]
    """By dotted name in the model's own tree."""
    layers: dict[tuple[str, ...], Any]
    build: Callable[[dict[str, Any]], Any]
    """Makes the result from an array for each leaf."""

    @property
    def has_shared_weights(self) -> bool:
        if not isinstance(self.model, nnx.Module):
            return False
        shared = [
            ".".join(map(str, path)) + "."
            for group in nnx.find_duplicates(self.model)
            for path in group
        ]
        return any(f"{name}.".startswith(tuple(shared)) for name in self.leaves)

    def torch_path(self, path: tuple[str, ...]) -> str:
        """A Sequential's child is `layers.0` in NNX and `layers_0` in Linen, but `0` in torch."""
        keys = []
        for depth, key in enumerate(path):
            if isinstance(self.layers.get(path[:depth]), nnx.Sequential | linen.Sequential):
                key = key.removeprefix("layers").lstrip("_")
            keys.append(key)
        return ".".join(filter(None, keys))


def target_of(like: object) -> Target:
    if isinstance(like, nnx.Module):
        return _nnx_target(like)
    if isinstance(like, tuple) and like and isinstance(like[0], linen.Module):
        return _linen_target(*like)
    raise DataError(
        f"A model must be an NNX module, abstract or real, or (Linen module, *example inputs), "
        f"not a {type(like).__name__}. Variables alone do not say which layers they are of."
    )


def _nnx_target(model: nnx.Module) -> Target:
    graph, state = nnx.split(model)
    flat = dict(nnx.to_flat_state(state))
    leaves, layers = {}, {}
    for path, variable in flat.items():
        place, node = tuple(map(str, path)), model
        for depth, key in enumerate(path[:-1]):
            layers[place[:depth]] = node
            indexed = isinstance(node, dict | list | tuple | nnx.List | nnx.Dict)
            node = node[key] if indexed else getattr(node, str(key))  # type: ignore[index]
        layers[place[:-1]] = node
        if not isinstance(variable, _NOT_WEIGHTS):
            value = variable.get_value() if isinstance(variable, nnx.Variable) else variable
            if value is not None:
                leaves[".".join(place)] = Leaf(place, value)

    def build(arrays: dict[str, Any]) -> nnx.Module:
        def filled(path: tuple[Any, ...], variable: Any) -> Any:
            array = arrays.get(".".join(map(str, path)))
            return jax.tree.map(lambda old: _concrete(old) if array is None else array, variable)

        return nnx.merge(graph, nnx.from_flat_state({p: filled(p, v) for p, v in flat.items()}))

    return Target(model, leaves, layers, build)


def _concrete(value: Any) -> Any:
    """Stands in for the random state or cache of an abstract model."""
    if not isinstance(value, jax.ShapeDtypeStruct):
        return value
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), value.shape)
    return jnp.zeros(value.shape, value.dtype)


def _linen_target(module: linen.Module, *inputs: Any) -> Target:
    layers: dict[tuple[str, ...], Any] = {}

    def record(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        if context.module.scope is not None:
            layers.setdefault(context.module.path, context.module)
        return call(*arguments, **keywords)

    def initialize(arrays: list[Any]) -> Any:
        given = [
            each if array is None else array for each, array in zip(inputs, arrays, strict=True)
        ]
        return module.init(jax.random.key(0), *given)

    # A flag such as `train` must stay a Python value.
    arrays = [None if isinstance(each, bool | int | float | str) else each for each in inputs]
    with linen.intercept_methods(record):
        boxed = jax.eval_shape(initialize, arrays)
    flatten = functools.partial(traverse_util.flatten_dict, sep=".")
    specs = flatten(linen.get_partition_spec(boxed))
    flat = traverse_util.flatten_dict(linen.meta.unbox(boxed))
    paths = {".".join(path): path for path in flat if path[0] not in _NOT_WEIGHT_COLLECTIONS}
    leaves = {name: Leaf(path[1:], flat[path], specs[name]) for name, path in paths.items()}

    def build(arrays: dict[str, Any]) -> dict[str, Any]:
        return traverse_util.unflatten_dict({paths[name]: each for name, each in arrays.items()})

    return Target(module, leaves, layers, build)
