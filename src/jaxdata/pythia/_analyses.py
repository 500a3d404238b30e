"""Measures of matrices. They take leading batch axes, and work in at least float32.

Each scales its input first, so that neither tiny gradients nor large activations leave the range
of float32 when they are squared.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata._loading.explicit_axes import across_shards
from jaxdata.errors import DataError, whole_number

_MATRIX = (-2, -1)
_einsum = functools.partial(jnp.einsum, precision="highest")  # A TPU would round to bfloat16.


@jax.jit
def cka(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Linear centred kernel alignment (Kornblith et al., 2019) of `[..., n, a]` and `[..., n, b]`.

    With centred columns, it is |Y'X|^2 / (|X'X| |Y'Y|) in Frobenius norms; and 0 if all rows of
    either are the same.

    >>> x = jnp.arange(12.0).reshape(4, 3) ** 2
    >>> round(float(cka(x, 5 - 2 * x)), 5)
    1.0
    """
    x, y = _matrices("x", x), _matrices("y", y)
    if x.shape[-2] != y.shape[-2]:
        raise DataError(f"x {x.shape} and y {y.shape} must have a row for each of the same inputs.")
    _check_batches(x=x, y=y)

    def alignment(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = _centred(x), _centred(y)
        pairs = (x, y), (x, x), (y, y)
        if x.shape[-2] < max(x.shape[-1], y.shape[-1]):  # Then products of rows are the smaller.
            grams = [[_einsum("...ia,...ja->...ij", m, m) for m in pair] for pair in pairs]
            xy, xx, yy = (_einsum("...ij,...ij->...", *pair) for pair in grams)
        else:
            xy, xx, yy = ((_einsum("...ia,...ib->...ab", *p) ** 2).sum(_MATRIX) for p in pairs)
        return _over_roots(xy, *jnp.broadcast_arrays(xx, yy))

    return _anywhere(alignment, x, y)


@functools.partial(jax.jit, static_argnames="proportional")
def effective_rank(m: ArrayLike, *, proportional: bool = False) -> jax.Array:
    """exp of the entropy of the normalised singular values (Roy and Vetterli, 2007); 0 for zeros.

    `proportional` divides by the smaller dimension.

    >>> round(float(effective_rank(jnp.eye(3))), 4)
    3.0
    """

    def rank(m: jax.Array) -> jax.Array:
        tall = m if m.shape[-2] >= m.shape[-1] else m.mT  # LAPACK is quicker on these.
        values = jnp.linalg.svdvals(_scaled(tall, _MATRIX))
        total = values.sum(-1, keepdims=True)
        shares = values / jnp.where(total == 0, 1, total)
        entropy = -(shares * jnp.log(jnp.where(shares == 0, 1, shares))).sum(-1)
        whole = jnp.where(total[..., 0] == 0, 0, jnp.exp(entropy))
        return whole / values.shape[-1] if proportional else whole

    return _anywhere(rank, _matrices("m", m))


@jax.jit
def gradient_similarity(g: ArrayLike) -> jax.Array:
    """The mean cosine of consecutive gradients in `[steps, ...]`. That of a zero gradient is 0."""
    g = _floats(g)
    if g.ndim < 1 or len(g) < 2 or not g.size:
        raise DataError(f"g must be [steps, ...] with at least two steps, not {g.shape}.")

    def similarity(g: jax.Array) -> jax.Array:
        g = _scaled(g, axes := tuple(range(1, g.ndim)))
        squares = (g * g).sum(axes)
        return _over_roots((g[1:] * g[:-1]).sum(axes), squares[1:], squares[:-1]).mean()

    return _anywhere(similarity, g)


@functools.partial(jax.jit, static_argnames="num_heads")
def value_weights(qkv: ArrayLike, num_heads: int) -> jax.Array:
    """W_V as `[..., heads, head size, d]`. GPT-NeoX's `[3d, d]` holds Q, K and V head by head."""
    qkv = _matrices("qkv", qkv)
    if qkv.shape[-2] % (3 * whole_number("num_heads", num_heads)):
        raise DataError(f"qkv {qkv.shape} is not [3d, d] for {num_heads} heads. Check both.")
    shape = (*qkv.shape[:-2], num_heads, 3, -1, qkv.shape[-1])
    return _anywhere(lambda qkv: qkv.reshape(shape)[..., 2, :, :], qkv)


@functools.partial(jax.jit, static_argnames=("num_heads", "by_head"))
def ov_circuit(
    qkv: ArrayLike, dense: ArrayLike, num_heads: int, *, by_head: bool = False
) -> jax.Array:
    """W_O W_V (Elhage et al., 2021), in torch's layout: `[..., d, d]` or `[..., heads, d, d]`."""
    qkv, dense = _matrices("qkv", qkv), _matrices("dense", dense)
    if 3 * dense.shape[-1] != qkv.shape[-2]:
        raise DataError(f"qkv must be [3d, d] and dense [d, d], not {qkv.shape} and {dense.shape}.")
    _check_batches(qkv=qkv, dense=dense)

    def circuit(values: jax.Array, dense: jax.Array) -> jax.Array:
        outputs = dense.reshape(*dense.shape[:-1], num_heads, -1)
        return _einsum(f"...ohs,...hsi->...{'h' * by_head}oi", outputs, values)

    return _anywhere(circuit, value_weights(qkv, num_heads), dense)


@functools.partial(jax.jit, static_argnames=("num_heads", "by_head"))
def ov_gradient(
    qkv: ArrayLike,
    dense: ArrayLike,
    qkv_gradient: ArrayLike,
    dense_gradient: ArrayLike,
    num_heads: int,
    *,
    by_head: bool = False,
) -> jax.Array:
    """G_O W_V + W_O G_V: how `ov_circuit` changes along the gradients."""
    for weights, gradient in (qkv, qkv_gradient), (dense, dense_gradient):
        if jnp.shape(weights)[-2:] != jnp.shape(gradient)[-2:]:
            raise DataError(
                f"A gradient {jnp.shape(gradient)} must have the shape of its weights "
                f"{jnp.shape(weights)}."
            )
    _check_batches(qkv=qkv, dense=dense, qkv_gradient=qkv_gradient, dense_gradient=dense_gradient)
    circuit = functools.partial(ov_circuit, num_heads=num_heads, by_head=by_head)
    return circuit(qkv, dense_gradient) + circuit(qkv_gradient, dense)


@jax.jit
def norm(m: ArrayLike) -> jax.Array:
    """Frobenius's, of the whole array."""
    m = _floats(m)
    return jnp.abs(m).max(initial=0) * jnp.sqrt((_scaled(m, tuple(range(m.ndim))) ** 2).sum())


def _anywhere(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    return across_shards(function, lambda *_: (), *arrays)


def _floats(values: ArrayLike) -> jax.Array:
    values = jnp.asarray(values)
    if jnp.iscomplexobj(values):
        raise DataError(f"These measures take real numbers, not {values.dtype}.")
    return values if values.dtype == jnp.float64 else values.astype(jnp.float32)


def _matrices(name: str, values: ArrayLike) -> jax.Array:
    values = _floats(values)
    if values.ndim < 2 or 0 in values.shape[-2:]:
        raise DataError(f"{name} must be a matrix, or a batch of them, not {values.shape}.")
    return values


def _check_batches(**matrices: ArrayLike) -> None:
    try:
        jnp.broadcast_shapes(*(jnp.shape(each)[:-2] for each in matrices.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {jnp.shape(each)}" for name, each in matrices.items())
        raise DataError(f"The batch axes must be equal or 1, and these differ: {shapes}.") from None


def _scaled(values: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    largest = jax.lax.stop_gradient(jnp.abs(values).max(axes, keepdims=True, initial=0))
    # XLA multiplies by the reciprocal, and that of the largest floats is flushed to zero.
    shrink = jnp.where(largest > 1e30, 1 / 256, 1)
    return values * shrink / jnp.where(largest == 0, 1, largest * shrink)


def _centred(m: jax.Array) -> jax.Array:
    m = _scaled(m - m[..., :1, :], _MATRIX)  # So that a constant column is exactly zero.
    return m - m.mean(-2, keepdims=True)


def _over_roots(product: jax.Array, one: jax.Array, other: jax.Array) -> jax.Array:
    roots = (jnp.sqrt(jnp.where(each == 0, 1, each)) for each in (one, other))
    return jnp.clip(product / next(roots) / next(roots), -1, 1)
