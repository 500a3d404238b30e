"""The OV circuits of GPT-NeoX's attention."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.errors import DataError, whole_number
from jaxdata.pythia._measures.arrays import anywhere, check_batches, einsum, matrices


@functools.partial(jax.jit, static_argnames="num_heads")
def value_weights(qkv: ArrayLike, num_heads: int) -> jax.Array:
    """W_V as `[..., heads, head size, d]`. GPT-NeoX's `[3d, d]` holds Q, K and V head by head."""
    qkv = matrices("qkv", qkv)
    if qkv.shape[-2] % (3 * whole_number("num_heads", num_heads)):
        raise DataError(f"qkv {qkv.shape} is not [3d, d] for {num_heads} heads. Check both.")
    shape = (*qkv.shape[:-2], num_heads, 3, -1, qkv.shape[-1])
    return anywhere(lambda qkv: qkv.reshape(shape)[..., 2, :, :], qkv)


@functools.partial(jax.jit, static_argnames=("num_heads", "by_head"))
def ov_circuit(
    qkv: ArrayLike, dense: ArrayLike, num_heads: int, *, by_head: bool = False
) -> jax.Array:
    """W_O W_V (Elhage et al., 2021), in torch's layout: `[..., d, d]` or `[..., heads, d, d]`."""
    qkv, dense = matrices("qkv", qkv), matrices("dense", dense)
    if 3 * dense.shape[-1] != qkv.shape[-2]:
        raise DataError(f"qkv must be [3d, d] and dense [d, d], not {qkv.shape} and {dense.shape}.")
    check_batches(qkv=qkv, dense=dense)

    def circuit(values: jax.Array, dense: jax.Array) -> jax.Array:
        outputs = dense.reshape(*dense.shape[:-1], num_heads, -1)
        return einsum(f"...ohs,...hsi->...{'h' * by_head}oi", outputs, values)

    return anywhere(circuit, value_weights(qkv, num_heads), dense)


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
    check_batches(qkv=qkv, dense=dense, qkv_gradient=qkv_gradient, dense_gradient=dense_gradient)
    circuit = functools.partial(ov_circuit, num_heads=num_heads, by_head=by_head)
    return circuit(qkv, dense_gradient) + circuit(qkv_gradient, dense)
