"""Measures of a matrix's singular values. They take leading batch axes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.pythia._measures.arrays import MATRIX, anywhere, matrices, ratio, scaled


@functools.partial(jax.jit, static_argnames="proportional")
def effective_rank(m: ArrayLike, *, proportional: bool = False) -> jax.Array:
    """Returns the effective rank of each matrix (Roy and Vetterli, 2007).

    It is the exponential of the entropy of the singular values, once they are scaled to sum to 1. A
    matrix of zeros gives 0.

    Args:
        m: A matrix, or a batch of them as `[..., rows, columns]`.
        proportional: Whether to divide by the smaller dimension, so that the result is at most 1.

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
    """Returns each matrix's squared Frobenius norm, divided by its squared spectral norm.

    Args:
        m: A matrix, or a batch of them as `[..., rows, columns]`. A matrix of zeros gives 0.

    >>> round(float(stable_rank(jnp.diag(jnp.array([2.0, 1.0])))), 4)
    1.25
    """
    return _of_spectrum(lambda values, _: ratio((values**2).sum(-1), values[..., 0] ** 2), m)


@jax.jit
def condition_number(m: ArrayLike) -> jax.Array:
    """Returns each matrix's largest singular value, divided by its smallest.

    The result is infinite if the smallest is 0. In float32, a result above a million says only that
    the matrix is nearly singular.

    Args:
        m: A matrix, or a batch of them as `[..., rows, columns]`.
    """

    def condition(values: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.where(values[..., -1] == 0, jnp.inf, ratio(values[..., 0], values[..., -1]))

    return _of_spectrum(condition, m)


@jax.jit
def nuclear_norm(m: ArrayLike) -> jax.Array:
    """Returns the sum of each matrix's singular values.

    Args:
        m: A matrix, or a batch of them as `[..., rows, columns]`.
    """
    return _of_spectrum(lambda values, scale: scale * values.sum(-1), m)


@jax.jit
def spectral_norm(m: ArrayLike) -> jax.Array:
    """Returns each matrix's largest singular value.

    Args:
        m: A matrix, or a batch of them as `[..., rows, columns]`.
    """
    return _of_spectrum(lambda values, scale: scale * values[..., 0], m)


def _of_spectrum(function: Callable[[jax.Array, jax.Array], jax.Array], m: ArrayLike) -> jax.Array:
    """Calls `function` with the scaled singular values, largest first, and with their scale."""

    def measure(m: jax.Array) -> jax.Array:
        tall = m if m.shape[-2] >= m.shape[-1] else m.mT  # LAPACK is quicker on these.
        scale = jax.lax.stop_gradient(jnp.abs(m).max(MATRIX))
        return function(jnp.linalg.svdvals(scaled(tall, MATRIX)), scale)

    return anywhere(measure, matrices("m", m))
