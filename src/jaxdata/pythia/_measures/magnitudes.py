"""Measures of all the values of an array, whatever its shape."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.errors import DataError
from jaxdata.pythia._measures.arrays import anywhere, floats, ratio, scaled


@jax.jit
def norm(x: ArrayLike) -> jax.Array:
    """The Frobenius norm of the whole array."""
    x = floats(x)
    return max_norm(x) * jnp.sqrt((_magnitudes(x) ** 2).sum())


@jax.jit
def max_norm(x: ArrayLike) -> jax.Array:
    """The largest absolute value."""
    x = floats(x)
    # On CPU, XLA's vectorised maximum may pass over a NaN.
    return jnp.where(jnp.isnan(x).any(), jnp.nan, jnp.abs(x).max(initial=0))


@functools.partial(jax.jit, static_argnames="relative")
def distance(x: ArrayLike, start: ArrayLike, *, relative: bool = False) -> jax.Array:
    """Returns the Frobenius norm of `x - start`, as one number.

    Args:
        x: An array of any shape.
        start: The array to compare with, of the same shape.
        relative: Whether to divide by the norm of `start`. If that is all zeros, any change gives
            infinity.
    """
    x, start = floats(x), floats(start)
    if x.shape != start.shape:
        raise DataError(f"x {x.shape} and start {start.shape} must have the same shape.")
    moved = anywhere(lambda x, start: norm(x - start), x, start)
    return jnp.where(moved == 0, 0, moved / norm(start)) if relative else moved


@jax.jit
def gini(x: ArrayLike) -> jax.Array:
    """Returns the Gini index of the absolute values in `x` (Hurley and Rickard, 2009).

    It measures the sparsity of an array of any shape. It is 0 if all n values are equally large,
    and 1 - 1/n if only one is not zero.

    >>> float(gini(jnp.array([0.0, 0.0, 0.0, -3.0])))
    0.75
    """

    def index(x: jax.Array) -> jax.Array:
        # The bits of floats that are not negative have their order, and sort several times faster.
        bits = _magnitudes(x).ravel().view(f"uint{8 * x.dtype.itemsize}")
        values = jnp.sort(bits, stable=False).view(x.dtype)
        places = (2 * jnp.arange(x.size, dtype=x.dtype) + 1) / max(float(x.size), 1) - 1
        return jnp.maximum(ratio((places * values).sum(), values.sum()), 0)

    return anywhere(index, floats(x))


@jax.jit
def hoyer(x: ArrayLike) -> jax.Array:
    """Returns the Hoyer sparsity of `x`, an array of any shape (Hoyer, 2004).

    For n values, it is (sqrt n - L1 / L2) / (sqrt n - 1). That is 0 if they are equally large, and
    1 if only one of several is not zero.

    >>> float(hoyer(jnp.array([0.0, 0.0, 0.0, -3.0])))
    1.0
    """
    values = _magnitudes(floats(x))
    length, root = jnp.sqrt((values**2).sum()), math.sqrt(values.size)
    return jnp.clip(ratio(root * length - values.sum(), (root - 1) * length), 0, 1)


def _magnitudes(x: jax.Array) -> jax.Array:
    return jnp.abs(scaled(x, tuple(range(x.ndim))))
