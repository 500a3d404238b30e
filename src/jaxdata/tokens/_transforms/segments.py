"""JAX transforms on batches of tokens. They work under `jit`, `vmap`, `grad` and any sharding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata._loading.explicit_axes import across_shards
from jaxdata.errors import DataError, check_choice
from jaxdata.tokens._formats.shard import IGNORE


def _same_axes(*axes: Any) -> tuple[Any, ...]:
    return axes


@functools.partial(jax.jit, static_argnames="leading")
def segment_ids(input_ids: ArrayLike, eos_id: ArrayLike, *, leading: bool = False) -> jax.Array:
    """Numbers the documents in each row from 1, by finding the end-of-text ids.

    Args:
        input_ids: Token ids, of shape `[..., T]`.
        eos_id: The end-of-text id.
        leading: Whether that id begins a document, as in llm.c's files. By default it ends one.

    Returns:
        An int32 array of shape `[..., T]`.

    >>> segment_ids(jnp.array([5, 6, 0, 7, 0, 8]), eos_id=0).tolist()
    [1, 1, 1, 2, 2, 3]
    """

    def number(is_eos: jax.Array) -> jax.Array:
        marks = is_eos.astype(jnp.int32)
        return 1 + jnp.cumsum(marks, axis=-1) - (marks[..., :1] if leading else marks)

    ids = jnp.asarray(input_ids).astype(jnp.int32)
    return across_shards(number, _same_axes, ids == jnp.asarray(eos_id).astype(jnp.int32))


@jax.jit
def positions(segment_ids: ArrayLike) -> jax.Array:
    """Numbers the tokens of each segment from 0, for position embeddings.

    Args:
        segment_ids: Segment ids of shape `[..., T]`, in which 0 is padding.

    Returns:
        An int32 array of shape `[..., T]`, which is 0 on padding.

    >>> positions(jnp.array([1, 1, 1, 2, 2, 0])).tolist()
    [0, 1, 2, 0, 1, 0]
    """

    def count(ids: jax.Array) -> jax.Array:
        axis = ids.ndim - 1
        place = jax.lax.broadcasted_iota(jnp.int32, ids.shape, axis)
        start = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis), place, 0), axis)
        return jnp.where(ids == 0, 0, place - start)

    return across_shards(count, _same_axes, jnp.asarray(segment_ids))


@jax.jit
def attention_mask(segment_ids: ArrayLike) -> jax.Array:
    """Makes a causal attention mask in which each token sees only its own segment.

    Padding sees only itself, so that no row of a softmax is empty.

    Args:
        segment_ids: Segment ids of shape `[..., T]`, in which 0 is padding.

    Returns:
        A bool array of shape `[..., 1, T, T]`, which is true where a query may attend to a key. The
            last three axes are heads, queries and keys.

    >>> attention_mask(jnp.array([[1, 1, 2, 0]]))[0, 0].astype(int).tolist()
    [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    """

    def mask(ids: jax.Array) -> jax.Array:
        queries, keys = ids[..., None, :, None], ids[..., None, None, :]
        shape = (*ids.shape[:-1], 1, ids.shape[-1], ids.shape[-1])
        query = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)
        key = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        return ((queries == keys) & (keys != 0) & (key < query)) | (key == query)

    return across_shards(
        mask, lambda *axes: (*axes[:-1], None, axes[-1], None), jnp.asarray(segment_ids)
    )


@functools.partial(jax.jit, static_argnames="reduce")
def cross_entropy(
    logits: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None, *, reduce: str = "mean"
) -> jax.Array:
    """Computes the weighted negative log-likelihood of the targets, ignoring those that are -100.

    Args:
        logits: The model's output, of shape `[..., T, vocabulary]`.
        targets: Target ids of shape `[..., T]`, already shifted, as in a batch's `target_ids`. An
            id outside the vocabulary gives NaN, so that the mistake cannot pass for a real loss.
        weights: A weight for each target, of shape `[..., T]`. By default all are 1.
        reduce: `"mean"` divides the sum by the total weight of the targets that are not ignored,
            and gives 0 if there are none. `"sum"` gives the sum, `"row"` sums over T only, and
            `"none"` gives the loss of each target.

    Returns:
        The loss, in float32, or in float64 if the logits are.

    >>> print(f"{cross_entropy(jnp.zeros((3, 4)), jnp.array([1, 2, -100])):.4f}")  # ln 4
    1.3863
    """
    check_choice("reduce", reduce, ("mean", "sum", "row", "none"))
    logits, targets = jnp.asarray(logits), jnp.asarray(targets).astype(jnp.int32)
    weights = jnp.ones_like(targets) if weights is None else jnp.asarray(weights)
    if not logits.shape[:-1] == targets.shape == weights.shape:
        raise DataError(
            f"Logits {logits.shape} need targets and weights of shape {logits.shape[:-1]}, not "
            f"{targets.shape} and {weights.shape}. Rows are already shifted: do not slice them."
        )
    dtype = jnp.float64 if logits.dtype == jnp.float64 else jnp.float32

    def weighted(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> Any:
        weights = jnp.where(targets == IGNORE, 0, weights)
        counted = weights != 0
        # Masked before the softmax, or a NaN on padding would come back in the gradient.
        logits = jnp.where(counted[..., None], logits, 0).astype(dtype)
        # A comparison fuses into the sum and, unlike a gather, keeps the vocabulary sharded.
        ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
        chosen = jnp.where(ids == targets[..., None], logits, 0).sum(-1)
        known = (targets >= 0) & (targets < logits.shape[-1])
        losses = jnp.where(known, jax.nn.logsumexp(logits, axis=-1) - chosen, jnp.nan)
        return jnp.where(counted, losses, 0) * weights, weights

    losses, counted = across_shards(
        weighted, lambda *axes: axes[: targets.ndim], logits, targets, weights.astype(dtype)
    )
    if reduce == "none":
        return losses
    if reduce == "row":
        return losses.sum(-1)
    if reduce == "sum":
        return losses.sum()
    total = counted.sum()
    return losses.sum() / jnp.where(total == 0, 1, total)
