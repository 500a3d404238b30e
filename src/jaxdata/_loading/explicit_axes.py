"""Lets one transform work on batches of any sharding, on Auto and Explicit meshes alike."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def across_shards(
    function: Callable[..., Any], out_axes: Callable[..., tuple[Any, ...]], *arrays: jax.Array
) -> Any:
    """Calls `function`, leaving to the compiler what Explicit mesh axes would refuse.

    Scans, shifts and gathers along a sharded axis have no one right sharding, so JAX asks for
    it. `out_axes` gives the result's mesh axes from those of the first sharded array.
    """
    for array in arrays:
        sharding = jax.typeof(array).sharding
        if any(sharding.spec):
            out = sharding.update(spec=PartitionSpec(*out_axes(*sharding.spec)))
            axes = sharding.mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=out)(*arrays)
    return function(*arrays)
