"""Finds the parameters and layers of an NNX module, a Linen module, or any other tree."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen, nnx, traverse_util

from jaxdata._loading.rows.trees import dotted
from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints._matching.target import Leaf, Place, Target
from jaxdata.errors import DataError

_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)
_NOT_WEIGHT_COLLECTIONS = {"cache", "intermediates", "perturbations"}
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


def target_of(like: Any) -> Target:
    if isinstance(like, nnx.Module):
        return _nnx_target(like)
    if _is_linen(like):
        return linen_target(*like)
    if isinstance(like, linen.Module):
        raise DataError("A Linen module needs example inputs. Give (module, *inputs).")
    if callable(like) and jax.tree_util.all_leaves([like]):
        return _made_target(like)
    if (target := _tree_target(like)).leaves:
        return target
    raise DataError(
        "A model must be an NNX module, (Linen module, *example inputs), a tree of arrays such as "
        f"an Equinox model, or a function that makes one. This {type(like).__name__} has no arrays."
    )


def _is_linen(like: Any) -> bool:
    return isinstance(like, tuple) and bool(like) and isinstance(like[0], linen.Module)


def _made_target(make: Callable[[], Any]) -> Target:
    """The function is traced, so that no weight is ever initialized unless it is kept."""
    made = []

    def traced() -> nnx.Module | None:
        model = make()
        if isinstance(model, nnx.Module):
            for module, name in _holders(model):
                setattr(module, name, nnx.data(getattr(module, name)))
            return model
        made.append(jax.tree.map(_abstract, model))
        return None

    def initialize(_: Any) -> dict[str, Any]:
        real = target_of(make())
        extras = {name: variable.get_value() for name, variable in real.extras.items()}
        return extras | {name: leaf.value for name, leaf in real.leaves.items()}

    model = nnx.eval_shape(traced)
    model = made[0] if made else model
    if _is_linen(model):
        return target_of(model)
    return dataclasses.replace(target_of(model), initialize=initialize)


def _abstract(value: Any) -> Any:
    is_traced = isinstance(value, jax.core.Tracer)
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if is_traced else value


def _nnx_target(model: nnx.Module) -> Target:
    model, loose = _with_loose_arrays_as_data(model)
    graph, state = nnx.split(model)
    flat = dict(nnx.to_flat_state(state))
    leaves, layers, extras = {}, {}, dict[str, nnx.Variable]()
    for path, variable in flat.items():
        place, node = tuple(map(str, path)), model
        for depth, key in enumerate(path[:-1]):
            layers[place[:depth]] = node
            indexed = isinstance(node, dict | list | tuple | nnx.List | nnx.Dict)
            node = node[key] if indexed else getattr(node, str(key))  # type: ignore[index]
        layers[place[:-1]] = node
        value = variable.get_value() if isinstance(variable, nnx.Variable) else variable
        if isinstance(variable, _NOT_WEIGHTS):
            extras[dotted(place)] = variable
        elif value is not None:
            value = loose.get(id(value), value) if hasattr(value, "shape") else np.asarray(value)
            leaves[dotted(place)] = Leaf(
                place, value, is_buffer=not isinstance(variable, nnx.Param)
            )

    def build(arrays: dict[str, Any]) -> nnx.Module:
        def filled(path: tuple[Any, ...], variable: Any) -> Any:
            return jax.tree.map(lambda old: arrays.get(dotted(path), old), variable)

        return nnx.merge(graph, nnx.from_flat_state({p: filled(p, v) for p, v in flat.items()}))

    return Target(model, leaves, layers, build, extras)


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _is_loose(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer)


def _holders(model: nnx.Module) -> list[tuple[Any, str]]:
    """The attributes that hold an abstract array outside a variable. NNX treats them as static."""
    return [
        (module, name)
        for _, module in nnx.iter_modules(model)
        for name, value in vars(module).items()
        if any(map(_is_loose, jax.tree.leaves(value, is_leaf=_is_node)))
    ]


def _with_loose_arrays_as_data(model: nnx.Module) -> tuple[nnx.Module, dict[int, Any]]:
    """Replaces abstract arrays outside variables with empty ones, which NNX treats as data.

    Returns the new model, and the original for the id of each empty array.
    """
    loose: dict[int, Any] = {}

    def stand_in(value: Any) -> Any:
        if not _is_loose(value):
            return value
        loose[id(array := np.empty(0))] = _abstract(value) if is_abstract else value
        return array

    if not _holders(model):
        return model, loose
    # `nnx.eval_shape` lets the tracers of such arrays escape.
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(model))
    for module, name in _holders(model := nnx.clone(model)):
        value = jax.tree.map(stand_in, getattr(module, name), is_leaf=_is_node)
        setattr(module, name, nnx.data(value))
    return model, loose


def linen_target(module: linen.Module, *inputs: Any, **kwargs: Any) -> Target:
    layers: dict[Place, Any] = {}

    def record(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        if context.module.scope is not None:
            layers.setdefault(context.module.path, context.module)
        return call(*arguments, **keywords)

    # A flag such as `train` must stay a Python value.
    arrays = [None if isinstance(each, bool | int | float | str) else each for each in inputs]

    def boxed_variables(key: Any, arrays: list[Any]) -> Any:
        both = zip(inputs, arrays, strict=True)
        return module.init(
            key, *(each if array is None else array for each, array in both), **kwargs
        )

    def initialize(key: Any) -> dict[str, Any]:
        zeros = jax.tree.map(lambda each: jax.numpy.zeros(each.shape, each.dtype), arrays)
        return flatten(_unboxed(boxed_variables(key, zeros)))

    with linen.intercept_methods(record):
        boxed = jax.eval_shape(lambda given: boxed_variables(jax.random.key(0), given), arrays)
    flatten = functools.partial(traverse_util.flatten_dict, sep=".")
    specs = flatten(linen.get_partition_spec(boxed))
    flat = traverse_util.flatten_dict(_unboxed(boxed))
    paths = {".".join(path): path for path in flat if path[0] not in _NOT_WEIGHT_COLLECTIONS}
    leaves = {
        name: Leaf(path[1:], flat[path], specs[name], path[0] != "params")
        for name, path in paths.items()
    }

    def build(arrays: dict[str, Any]) -> dict[str, Any]:
        return traverse_util.unflatten_dict({paths[name]: each for name, each in arrays.items()})

    return Target(module, leaves, layers, build, initialize=initialize, inputs=inputs)


def _unboxed(variables: Any) -> Any:
    """Under a mesh, Linen's own `unbox` shards each value, which an abstract one does not allow."""

    def inside(box: Any) -> Any:
        return _unboxed(box.value if isinstance(box, linen.Partitioned) else box.unbox())

    return linen.meta.map_axis_meta(inside, variables)


def _tree_target(tree: Any) -> Target:
    """The target for any pytree. Its nodes count as layers, and only arrays as parameters."""
    leaves: dict[str, Leaf] = {}
    layers: dict[Place, Any] = {}

    def walk(node: Any, place: Place) -> Callable[[dict[str, Any]], Any]:
        if isinstance(node, _ARRAYS) and not jax.numpy.issubdtype(node.dtype, jax.dtypes.prng_key):
            leaf = Leaf(place, node)
            if leaves.setdefault(name := dotted(place), leaf) is not leaf or not place:
                raise DataError(f"The model's array {name!r} has no name of its own. Give it one.")
            return lambda arrays: arrays[name]
        if isinstance(node, _NOT_WEIGHTS) or jax.tree_util.all_leaves([node]):
            return lambda _: node
        layers.setdefault(place, node)
        children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
        is_box = isinstance(node, nnx.Variable | linen.meta.AxisMetadata)
        builders = [
            walk(
                child,
                place if is_box else (*place, *jax.tree_util.keystr(key, simple=True).split(".")),
            )
            for key, child in children
        ]
        return lambda arrays: jax.tree.unflatten(structure, [build(arrays) for build in builders])

    return Target(tree, leaves, layers, walk(tree, ()))


def arrays_of(target: Target, variables: Any) -> dict[str, Any]:
    """The values of a real model, or of Linen's `variables`."""
    given = {name: leaf.value for name, leaf in target.leaves.items()}
    if variables is not None:
        given = traverse_util.flatten_dict(_unboxed(variables), sep=".")
    for name, leaf in target.leaves.items():
        if (
            not isinstance(array := given.get(name), jax.Array | np.ndarray)
            or array.shape != leaf.shape
        ):
            raise DataError(
                f"{name} has no values of shape {leaf.shape}. Give a real NNX model, or "
                "its variables or checkpoint as variables."
            )
    return {name: given[name] for name in target.leaves}


def learned_leaves(target: Target) -> set[str]:
    """Parameters and running statistics. In a plain tree, any floats may be trained."""
    if isinstance(target.model, nnx.Module):
        nodes = nnx.iter_graph(target.model)
        return {dotted(path) for path, x in nodes if isinstance(x, nnx.Param | nnx.BatchStat)}
    if isinstance(target.model, linen.Module):
        return {name for name in target.leaves if name.startswith(("params.", "batch_stats."))}
    return {name for name, leaf in target.leaves.items() if is_float(leaf.value.dtype)}
