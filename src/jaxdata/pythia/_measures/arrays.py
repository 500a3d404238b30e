"""What the measures share. They work in at least float32, on any mesh.

Each scales its input first, so that neither tiny gradients nor large activations leave the range
of float32 when they are squared.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata._loading.explicit_axes import across_shards
from jaxdata.errors import DataError

MATRIX = (-2, -1)
einsum = functools.partial(jnp.einsum, precision="highest")  # A TPU would round to bfloat16.


def anywhere(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls a function on arrays of any sharding, and returns a replicated result."""
    return across_shards(function, lambda *_: (), *arrays)


def floats(values: ArrayLike) -> jax.Array:
    values = jnp.asarray(values)
    if jnp.iscomplexobj(values):
        raise DataError(f"These measures take real numbers, not {values.dtype}.")
    return values if values.dtype == jnp.float64 else values.astype(jnp.float32)


def matrices(name: str, values: ArrayLike) -> jax.Array:
    values = floats(values)
    if values.ndim < 2 or 0 in values.shape[-2:]:
        raise DataError(f"{name} must be a matrix, or a batch of them, not {values.shape}.")
    return values


def check_batches(**given: ArrayLike) -> None:
    try:
        jnp.broadcast_shapes(*(jnp.shape(each)[:-2] for each in given.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {jnp.shape(each)}" for name, each in given.items())
        raise DataError(f"The batch axes must be equal or 1, and these differ: {shapes}.") from None


def scaled(values: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    largest = jax.lax.stop_gradient(jnp.abs(values).max(axes, keepdims=True, initial=0))
    # XLA multiplies by the reciprocal, and that of the largest floats is flushed to zero.
    shrink = jnp.where(largest > 1e30, 1 / 256, 1)
    return values * shrink / jnp.where(largest == 0, 1, largest * shrink)


def ratio(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """Divides, and gives 0 where `bottom` is 0."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))
