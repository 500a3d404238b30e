"""Measures of a matrix's singular values. They take leading batch axes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.pythia._measures.arrays import MATRIX, anywhere, matrices, ratio, scaled


@functools.partial(jax.jit, static_argnames="proportional")
def effective_rank(m: ArrayLike, *, proportional: bool = False) -> jax.Array:
    """exp of the entropy of the normalised singular values (Roy and Vetterli, 2007); 0 for zeros.

    `proportional` divides by the smaller dimension.

    >>> round(float(effective_rank(jnp.eye(3))), 4)
    3.0
    """

    def rank(values: jax.Array, _: jax.Array) -> jax.Array:
        total = values.sum(-1, keepdims=True)
        shares = values / jnp.where(total == 0, 1, total)
        entropy = -(shares * jnp.log(jnp.where(shares == 0, 1, shares))).sum(-1)
        whole = jnp.where(total[..., 0] == 0, 0, jnp.exp(entropy))
        return whole / values.shape[-1] if proportional else whole

    return _of_spectrum(rank, m)


@jax.jit
def stable_rank(m: ArrayLike) -> jax.Array:
    """The squared Frobenius norm over the squared spectral norm; 0 for zeros.

    >>> round(float(stable_rank(jnp.diag(jnp.array([2.0, 1.0])))), 4)
    1.25
    """
    return _of_spectrum(lambda values, _: ratio((values**2).sum(-1), values[..., 0] ** 2), m)


@jax.jit
def condition_number(m: ArrayLike) -> jax.Array:
    """The largest singular value over the smallest; infinity if that is 0.

    In float32, a result above a million says only that the matrix is nearly singular.
    """

    def condition(values: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.where(values[..., -1] == 0, jnp.inf, ratio(values[..., 0], values[..., -1]))

    return _of_spectrum(condition, m)


@jax.jit
def nuclear_norm(m: ArrayLike) -> jax.Array:
    """The sum of the singular values."""
    return _of_spectrum(lambda values, scale: scale * values.sum(-1), m)


@jax.jit
def spectral_norm(m: ArrayLike) -> jax.Array:
    """The largest singular value."""
    return _of_spectrum(lambda values, scale: scale * values[..., 0], m)


def _of_spectrum(function: Callable[[jax.Array, jax.Array], jax.Array], m: ArrayLike) -> jax.Array:
    """`function` gets the singular values, largest first, and the scale that they are in."""

    def measure(m: jax.Array) -> jax.Array:
        tall = m if m.shape[-2] >= m.shape[-1] else m.mT  # LAPACK is quicker on these.
        scale = jax.lax.stop_gradient(jnp.abs(m).max(MATRIX))
        return function(jnp.linalg.svdvals(scaled(tall, MATRIX)), scale)

    return anywhere(measure, matrices("m", m))
