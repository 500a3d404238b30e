"""How alike two representations are, and how alike a run of gradients is."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.errors import DataError
from jaxdata.pythia._measures.arrays import (
    MATRIX,
    anywhere,
    check_batches,
    einsum,
    floats,
    matrices,
    ratio,
    scaled,
)

_ROUNDING = 64  # Singular values up to this many epsilons of the largest are rounding errors.
_OUTLIERS = 32  # This many of the largest rows are kept apart from the sums of the others.


@functools.partial(jax.jit, static_argnames="debiased")
def cka(x: ArrayLike, y: ArrayLike, *, debiased: bool = False) -> jax.Array:
    """Measures how alike two representations are, by linear CKA (Kornblith et al., 2019).

    With centred columns, centred kernel alignment is |Y'X|^2 / (|X'X| |Y'Y|) in Frobenius norms. It
    misleads if there are few rows: independent noise of 128 rows and 512 columns scores 0.80.

    Args:
        x: Activations of `[..., n, a]`, with a row for each of n inputs.
        y: Activations of `[..., n, b]`, for the same inputs.
        debiased: Whether to use the unbiased HSIC estimator (Song et al., 2012), with which noise
            scores about 0. It needs four rows, and may be negative.

    Returns:
        A similarity of at most 1 for each pair of matrices. It is 0 if all rows of either are
        equal.

    >>> x = jnp.arange(12.0).reshape(4, 3) ** 2
    >>> round(float(cka(x, 5 - 2 * x)), 5)
    1.0
    """
    x, y = _of_the_same_inputs(x, y)
    if debiased and x.shape[-2] < 4:
        raise DataError(f"Debiased CKA needs at least four rows, and x is {x.shape}. Give more.")

    def alignment(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = map(_centred_without_outliers if debiased else _centred, (x, y))
        # With few rows, the matrix of their products is smaller, and loses fewer digits.
        hsic = _hsic_by_rows if x.shape[-2] < max(x.shape[-1], y.shape[-1]) else _hsic_by_columns
        xy, xx, yy = (hsic(*pair, debiased) for pair in ((x, y), (x, x), (y, y)))
        return _over_roots(xy, *jnp.broadcast_arrays(jnp.maximum(xx, 0), jnp.maximum(yy, 0)))

    return anywhere(alignment, x, y)


def _hsic_by_rows(x: jax.Array, y: jax.Array, debiased: bool) -> jax.Array:
    """HSIC from the `[n, n]` products of rows, without its constant factor."""
    n = x.shape[-2]

    def gram(m: jax.Array) -> jax.Array:
        products = einsum("...ia,...ja->...ij", m, m)
        if not debiased:
            return products
        diagonal = jnp.broadcast_to(jnp.eye(n, dtype=bool), products.shape)
        products = jnp.where(diagonal, 0, products)
        means = products.sum(-1, keepdims=True) / (n - 2)
        means -= means.sum(-2, keepdims=True) / (2 * (n - 1))
        return jnp.where(diagonal, 0, products - means - means.mT)

    return einsum("...ij,...ij->...", gram(x), gram(y))


def _hsic_by_columns(x: jax.Array, y: jax.Array, debiased: bool) -> jax.Array:
    """Computes the same value as `_hsic_by_rows`, without an `[n, n]` matrix."""
    if not debiased:
        return (einsum("...ia,...ib->...ab", x, y) ** 2).sum(MATRIX)
    # The estimator leaves out each row's product with itself. For a huge row, as language models
    # have at their first token, subtracting that afterwards would cancel all other digits.
    n, own = float(x.shape[-2]), (x * x).sum(-1) * (y * y).sum(-1)
    large = _largest_rows(own)
    others = 1 - large.sum(-2)
    pairs = _hsic_by_columns(x * others[..., None], y, False) - (own * others).sum(-1)
    k, m = (einsum("...ka,...ja->...kj", einsum("...ki,...ia->...ka", large, z), z) for z in (x, y))
    pairs += (k * m * (1 - large) * (1 + others[..., None, :])).sum(MATRIX)
    a, b = ((z * (z.sum(-2, keepdims=True) - z)).sum(-1) for z in (x, y))
    return pairs + (a.sum(-1) / (n - 1) * b.sum(-1) - 2 * (a * b).sum(-1)) / (n - 2)


def _largest_rows(sizes: jax.Array) -> jax.Array:
    """One-hot `[..., k, n]`, for the k largest of n sizes."""
    n = sizes.shape[-1]
    return jax.nn.one_hot(jax.lax.top_k(sizes, min(_OUTLIERS, n // 2))[1], n, dtype=sizes.dtype)


@jax.jit
def pwcca(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Measures how alike two representations are, by projection-weighted CCA.

    This is the mean of the canonical correlations, each weighted by how much of `x` its direction
    accounts for (Morcos et al., 2018). So it is not symmetric. It needs several times more rows
    than columns, and raises an error if there are so few that any values would give 1.

    Args:
        x: Activations of `[..., n, a]`, with a row for each of n inputs.
        y: Activations of `[..., n, b]`, for the same inputs.

    Returns:
        A similarity from 0 to 1 for each pair of matrices.

    >>> x = jax.random.normal(jax.random.key(0), (50, 3))
    >>> round(float(pwcca(x, x @ jnp.tri(3))), 4)
    1.0
    """
    x, y = _of_the_same_inputs(x, y)
    if x.shape[-2] <= max(x.shape[-1], y.shape[-1]) + 1:
        raise DataError(
            f"x {x.shape} and y {y.shape} have too few rows for PWCCA, which would be 1 for any "
            "values. Give several times more rows than columns, or use debiased CKA."
        )

    def basis(m: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Orthonormal columns, which are zero beyond the rank; and the rank."""
        directions, values, _ = jnp.linalg.svd(m, full_matrices=False)
        kept = values > _ROUNDING * jnp.finfo(m.dtype).eps * values[..., :1]
        return directions * kept[..., None, :], kept.sum(-1, keepdims=True)

    def similarity(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = _centred(x), _centred(y)
        (of_x, rank_x), (of_y, rank_y) = basis(x), basis(y)
        overlap = einsum("...ia,...ib->...ab", of_x, of_y)
        turn, correlations, _ = jnp.linalg.svd(overlap, full_matrices=False)
        weights = jnp.abs(einsum("...ak,...ia,...ij->...kj", turn, of_x, x)).sum(-1)
        order = jax.lax.broadcasted_iota(jnp.int32, weights.shape, weights.ndim - 1)
        weights *= order < jnp.minimum(*jnp.broadcast_arrays(rank_x, rank_y))
        mean = jnp.minimum(ratio((weights * correlations).sum(-1), weights.sum(-1)), 1)
        # NaN has no rank, so the masks above would hide it.
        has_nan = jnp.broadcast_arrays(jnp.isnan(x).any(MATRIX), jnp.isnan(y).any(MATRIX))
        return jnp.where(jnp.logical_or(*has_nan), jnp.nan, mean)

    return anywhere(similarity, x, y)


@jax.jit
def gradient_similarity(g: ArrayLike) -> jax.Array:
    """Returns the mean cosine between consecutive gradients, as one number.

    Args:
        g: At least two gradients of one tensor, stacked as `[steps, ...]`. A gradient of zeros has
            a cosine of 0 with any other.
    """
    g = floats(g)
    if g.ndim < 1 or len(g) < 2 or not g.size:
        raise DataError(f"g must be [steps, ...] with at least two steps, not {g.shape}.")

    def similarity(g: jax.Array) -> jax.Array:
        g = scaled(g, axes := tuple(range(1, g.ndim)))
        squares = (g * g).sum(axes)
        return _over_roots((g[1:] * g[:-1]).sum(axes), squares[1:], squares[:-1]).mean()

    return anywhere(similarity, g)


def _of_the_same_inputs(x: ArrayLike, y: ArrayLike) -> tuple[jax.Array, jax.Array]:
    x, y = matrices("x", x), matrices("y", y)
    if x.shape[-2] != y.shape[-2]:
        raise DataError(f"x {x.shape} and y {y.shape} must have a row for each of the same inputs.")
    check_batches(x=x, y=y)
    return x, y


def _centred(m: jax.Array) -> jax.Array:
    m = scaled(m - m[..., :1, :], MATRIX)  # So that a constant column is exactly zero.
    return m - m.mean(-2, keepdims=True)


def _centred_without_outliers(m: jax.Array) -> jax.Array:
    """Centres on the mean of the ordinary rows, which leaves the unbiased HSIC unchanged.

    Subtracting the plain mean would spread one huge row over all the others.
    """
    distances = (_centred(m) ** 2).sum(-1)
    typical = jnp.take_along_axis(m, distances.argmin(-1)[..., None, None], -2)
    m, kept = scaled(m - typical, MATRIX), 1 - _largest_rows(distances).sum(-2)[..., None]
    return m - (m * kept).sum(-2, keepdims=True) / kept.sum(-2, keepdims=True)


def _over_roots(product: jax.Array, one: jax.Array, other: jax.Array) -> jax.Array:
    roots = (jnp.sqrt(jnp.where(each == 0, 1, each)) for each in (one, other))
    return jnp.clip(product / next(roots) / next(roots), -1, 1)
