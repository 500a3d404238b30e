"""The OV circuits of GPT-NeoX's attention."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.errors import DataError, whole_number
from jaxdata.pythia._measures.arrays import anywhere, check_batches, einsum, matrices


@functools.partial(jax.jit, static_argnames="num_heads")
def value_weights(qkv: ArrayLike, num_heads: int) -> jax.Array:
    """Takes the value weights W_V out of GPT-NeoX's fused matrix, which interleaves Q, K and V.

    Args:
        qkv: The weight of `query_key_value` in torch's layout, `[..., 3d, d]`.
        num_heads: The number of attention heads.

    Returns:
        An array of `[..., heads, head size, d]`.
    """
    qkv = matrices("qkv", qkv)
    if qkv.shape[-2] % (3 * whole_number("num_heads", num_heads)):
        raise DataError(f"qkv {qkv.shape} is not [3d, d] for {num_heads} heads. Check both.")
    shape = (*qkv.shape[:-2], num_heads, 3, -1, qkv.shape[-1])
    return anywhere(lambda qkv: qkv.reshape(shape)[..., 2, :, :], qkv)


@functools.partial(jax.jit, static_argnames=("num_heads", "by_head"))
def ov_circuit(
    qkv: ArrayLike, dense: ArrayLike, num_heads: int, *, by_head: bool = False
) -> jax.Array:
    """Computes W_O W_V, the OV circuit of a GPT-NeoX attention layer (Elhage et al., 2021).

    Args:
        qkv: The weight of `query_key_value` in torch's layout, `[..., 3d, d]`.
        dense: The weight of the attention's output layer in torch's layout, `[..., d, d]`.
        num_heads: The number of attention heads.
        by_head: Whether to return each head's part, instead of their sum.

    Returns:
        An array of `[..., d, d]` in torch's layout, or `[..., heads, d, d]` with `by_head`.
    """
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
    """Computes G_O W_V + W_O G_V, which is how `ov_circuit` changes along the gradients.

    Args:
        qkv: The weight of `query_key_value` in torch's layout, `[..., 3d, d]`.
        dense: The weight of the attention's output layer in torch's layout, `[..., d, d]`.
        qkv_gradient: The gradient of `qkv`, whose value part is G_V.
        dense_gradient: The gradient of `dense`, which is G_O.
        num_heads: The number of attention heads.
        by_head: Whether to return each head's part, instead of their sum.

    Returns:
        An array of `[..., d, d]` in torch's layout, or `[..., heads, d, d]` with `by_head`.
    """
    for weights, gradient in (qkv, qkv_gradient), (dense, dense_gradient):
        if jnp.shape(weights)[-2:] != jnp.shape(gradient)[-2:]:
            raise DataError(
                f"A gradient {jnp.shape(gradient)} must have the shape of its weights "
                f"{jnp.shape(weights)}."
            )
    check_batches(qkv=qkv, dense=dense, qkv_gradient=qkv_gradient, dense_gradient=dense_gradient)
    circuit = functools.partial(ov_circuit, num_heads=num_heads, by_head=by_head)
    return circuit(qkv, dense_gradient) + circuit(qkv_gradient, dense)
