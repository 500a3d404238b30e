"""Puts parameters on their devices, and fills in a model's caches and random keys."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxdata._tensors.checksums import checking, checks_of
from jaxdata._tensors.given import Traced
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.views import cast
from jaxdata._util.threads import map_ahead
from jaxdata.checkpoints._matching.target import Leaf, Target
from jaxdata.checkpoints._rules.recipes import Recipe
from jaxdata.errors import DataError, warn

_STARTS_AT_ZERO = ("cached_key", "cached_value", "cache_index")


def parameters(
    recipes: Mapping[str, Recipe],
    tensors: Mapping[str, Lazy],
    leaves: Mapping[str, Leaf],
    mesh: Any,
) -> dict[str, jax.Array]:
    """An array for each recipe, in the dtype and on the sharding of its leaf."""
    dtypes = {name: jax.dtypes.canonicalize_dtype(leaves[name].value.dtype) for name in recipes}
    shardings = {name: sharding_of(name, leaves[name], mesh) for name in recipes}
    if not any(isinstance(each, Traced) for each in tensors.values()):
        made = {n: cast(recipe.make(tensors), dtypes[n], n) for n, recipe in recipes.items()}
        return _from_host(made, shardings)
    arrays = {
        n: jnp.asarray(recipe.trace(tensors).read(), dtypes[n]) for n, recipe in recipes.items()
    }
    return {name: _constrained(array, shardings[name]) for name, array in arrays.items()}


def _constrained(array: jax.Array, sharding: Any) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        return array
    place = (
        jax.sharding.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    )
    return place(array, sharding)


def _from_host(tensors: Mapping[str, Lazy], shardings: Mapping[str, Any]) -> dict[str, jax.Array]:
    # Where all hosts restore together, each verifies its share of the checksums.
    hosts = {device.process_index for each in shardings.values() for device in each.device_set}
    ranks = sorted(hosts | {jax.process_index()})
    checks = list(dict.fromkeys(checks_of(tensors.values())))
    with checking(checks[ranks.index(jax.process_index()) :: len(ranks)]):
        slices = map_ahead(
            lambda name: _local_slices(tensors[name], shardings[name]), tensors, ahead=2, threads=2
        )
        return {
            name: jax.make_array_from_callback(tensor.shape, shardings[name], own, tensor.dtype)
            for (name, tensor), own in zip(tensors.items(), slices, strict=True)
        }


def current_mesh(mesh: Any) -> Any:
    if mesh is not None:
        return mesh
    try:
        return jax.sharding.get_mesh()
    except ValueError:  # Under `jit` there is only the abstract one.
        return jax.sharding.get_abstract_mesh()


def sharding_of(name: str, leaf: Leaf, mesh: Any) -> Any:
    own = None if isinstance(leaf.value, jax.core.Tracer) else getattr(leaf.value, "sharding", None)
    if isinstance(own, NamedSharding) and isinstance(own.mesh, Mesh):
        sharding = own
    elif not mesh.empty:
        spec = own.spec if isinstance(own, NamedSharding) else leaf.spec or PartitionSpec()
        sharding = NamedSharding(mesh, spec)
    elif isinstance(own, NamedSharding) and not own.mesh.empty:
        raise DataError(
            f"{name} is sharded on an abstract mesh. Give restore the real one as mesh."
        )
    else:
        is_placed = own is not None and not isinstance(own, NamedSharding)
        return own if is_placed else make_single_device_sharding(jax.local_devices()[0])
    try:
        sharding.shard_shape(leaf.value.shape)
    except ValueError as error:
        raise DataError(f"{name} {leaf.value.shape} cannot be cut as {sharding}.") from error
    return sharding


def _local_slices(tensor: Lazy, sharding: Any) -> Callable[[Any], np.ndarray]:
    """Reads each of this host's slices once. Returns a function from index to slice."""
    indices = {
        str(at): at for at in sharding.addressable_devices_indices_map(tensor.shape).values()
    }
    values = {text: tensor.read_in_order(index) for text, index in indices.items()}
    return lambda index: values[str(index)]


def initial_values(target: Target, names: list[str], rngs: Any = None) -> dict[str, Any]:
    """Computes the initial values of these arrays, without initializing the others."""
    values = {name: target.leaves[name].value for name in names if name in target.leaves}
    abstract = [name for name in names if isinstance(values.get(name), jax.ShapeDtypeStruct | None)]
    if not abstract:
        return values
    if (initialize := target.initialize) is None:
        raise DataError(
            f"keep names {abstract[0]}, but the model is abstract and has no values to keep. As "
            "like, give the real model, or a function of no arguments that makes it."
        )
    chosen = jax.jit(
        lambda key: {name: x for name, x in initialize(key).items() if name in abstract}
    )
    return values | chosen(_next_key(_as_rngs(rngs), "params"))


def other_state(target: Target, rngs: Any) -> dict[str, Any]:
    """Makes the random state and caches that the model lacks, or that `rngs` replaces."""
    values = {name: variable.get_value() for name, variable in target.extras.items()}
    abstract = [name for name, value in values.items() if isinstance(value, jax.ShapeDtypeStruct)]
    state = initial_values(target, abstract) if target.initialize else {}
    streams, zeroed = None, []
    for name, variable in target.extras.items():
        is_needed = name in abstract and name not in state
        if not is_needed and (rngs is None or not isinstance(variable, nnx.RngState)):
            continue
        shape, dtype = values[name].shape, values[name].dtype
        if isinstance(variable, nnx.RngKey):  # Each layer draws its own key, as when it was made.
            streams = _as_rngs(rngs) if streams is None else streams
            seed = jax.random.bits(_next_key(streams, getattr(variable, "tag", "default")))
            state[name] = jax.random.split(jax.random.key(seed, dtype=dtype), shape)
            continue
        state[name] = jnp.zeros(shape, dtype)
        if isinstance(variable, nnx.Cache) and not name.endswith(_STARTS_AT_ZERO):
            zeroed.append(name)
    if zeroed:
        warn(
            f"{len(zeroed):,} caches of the abstract model, such as {zeroed[0]}, are filled with "
            "zeros, which is wrong for a constant such as a rotary table. To have their real "
            "values, give a function of no arguments that makes the model as like."
        )
    return state


def _as_rngs(rngs: Any) -> nnx.Rngs:
    rngs = rngs if isinstance(rngs, nnx.Rngs) else nnx.Rngs(rngs)
    return rngs if len(rngs) else nnx.Rngs(0)


def _next_key(rngs: nnx.Rngs, stream: str) -> jax.Array:
    """A key from that stream, or else from the default stream, or else from any."""
    given = dict(rngs.items())
    return next(given[name] for name in (stream, "default", *given) if name in given)()
