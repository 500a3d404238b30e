"""Packing under `jit`, for sequences that are made on the device, such as RL rollouts."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata._loading.explicit_axes import across_shards
from jaxdata.errors import DataError, whole_number
from jaxdata.tokens._formats.shard import IGNORE
from jaxdata.tokens._transforms.segments import positions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedBatch:
    """The rows that `pack_batch` made, with methods that move other values to and from them.

    It is a pytree, so it can be passed into and out of `jit`.
    """

    batch: dict[str, jax.Array]
    """The packed rows: a dict with the keys of `tokens.pack`, each of shape `[rows, length]`.

    A sequence's last token is an input too, and has no target.
    """
    fits: jax.Array
    """A bool for each sequence, which is false if it found no room and was wholly left out."""
    sources: jax.Array
    """`[rows, length]`: each token's index in the flattened sequences, or -1."""
    places: jax.Array
    """`[n, L]`: each token's index in the flattened rows, or -1."""

    def pack(self, values: ArrayLike, fill: ArrayLike = 0) -> jax.Array:
        """Moves values that belong to the sequences' tokens, such as advantages, into the rows.

        Args:
            values: An array of shape `[n, L, ...]`.
            fill: The value for padding.

        Returns:
            An array of shape `[rows, length, ...]`, laid out like `batch["input_ids"]`.
        """
        return _move(values, self.places.shape, self.sources, fill)

    def unpack(self, values: ArrayLike, fill: ArrayLike = 0) -> jax.Array:
        """Moves values that belong to the rows, such as log-probabilities, back to the sequences.

        Args:
            values: An array of shape `[rows, length, ...]`.
            fill: The value past each sequence's length, and for sequences that did not fit.

        Returns:
            An array of shape `[n, L, ...]`, laid out like the `ids` that were packed.
        """
        return _move(values, self.sources.shape, self.places, fill)


@functools.partial(jax.jit, static_argnames=("rows", "length"))
def pack_batch(
    ids: ArrayLike, lengths: ArrayLike, *, rows: int, length: int, pad_id: ArrayLike = 0
) -> PackedBatch:
    """Packs sequences that are on the device into a fixed number of rows. It works under `jit`.

    The method is best-fit decreasing, as in `pack`.

    Args:
        ids: The `n` sequences, as an array of shape `[n, L]`.
        lengths: How many tokens of each sequence are real, as an array of shape `[n]`.
        rows: The number of rows to make. It must be static under `jit`.
        length: The number of tokens in a row. It must be static under `jit`.
        pad_id: The input id that pads a row.

    Returns:
        A `PackedBatch`. Check its `fits`, since a sequence that finds no room is left out.

    >>> packed = pack_batch(jnp.array([[1, 2, 0], [3, 4, 5]]), jnp.array([2, 3]), rows=1, length=6)
    >>> packed.batch["input_ids"].tolist()
    [[3, 4, 5, 1, 2, 0]]
    >>> packed.unpack(packed.batch["input_ids"] * 10).tolist()
    [[10, 20, 0], [30, 40, 50]]
    """
    rows, length = whole_number("rows", rows), whole_number("length", length)
    ids, lengths = jnp.asarray(ids).astype(jnp.int32), jnp.asarray(lengths).astype(jnp.int32)
    if ids.ndim != 2 or not ids.size or lengths.shape != ids.shape[:1]:
        raise DataError(
            f"pack_batch takes ids [n, L] and lengths [n], not {ids.shape} and {lengths.shape}."
        )
    plan = functools.partial(_plan, width=ids.shape[1], rows=rows, length=length)
    fits, sources, places, segment_ids = across_shards(plan, lambda *_: (), lengths)
    inputs = _move(ids, ids.shape, sources, pad_id)

    def finish(inputs: jax.Array, segment_ids: jax.Array) -> dict[str, jax.Array]:
        following = jnp.pad(segment_ids[:, 1:], ((0, 0), (0, 1)))
        counted = (segment_ids != 0) & (segment_ids == following)
        return {
            "input_ids": inputs,
            "target_ids": jnp.where(counted, jnp.roll(inputs, -1, axis=1), IGNORE),
            "target_weights": counted.astype(jnp.float32),
            "segment_ids": segment_ids,
            "positions": positions(segment_ids),
        }

    batch = across_shards(finish, lambda *axes: axes, inputs, segment_ids)
    return PackedBatch(batch, fits, sources, places)


def _plan(lengths: jax.Array, width: int, rows: int, length: int) -> tuple[jax.Array, ...]:
    def place(state: tuple[jax.Array, jax.Array], size: jax.Array) -> tuple[Any, Any]:
        free, held = state
        row = jnp.argmin(jnp.where(free >= size, free, length + 1)).astype(jnp.int32)
        fits = (free[row] >= size) & (size >= 0) & (size <= width)
        taken = (jnp.arange(rows) == row) & fits & (size > 0)
        state = jnp.where(taken, free - size, free), jnp.where(taken, held + 1, held)
        return state, (fits, row * length + length - free[row], held[row] + 1)

    order = jnp.argsort(-lengths, stable=True)
    empty = jnp.full_like(lengths, length, shape=rows), jnp.zeros_like(lengths, shape=rows)
    _, by_size = jax.lax.scan(place, empty, lengths[order])
    fits, starts, numbers = (each[jnp.argsort(order)] for each in by_size)

    token = jnp.arange(width, dtype=jnp.int32)[None]
    real = fits[:, None] & (token < lengths[:, None])
    places = jnp.where(real, starts[:, None] + token, -1)
    sources = jnp.full(rows * length, -1, jnp.int32)
    sources = sources.at[jnp.where(real, places, rows * length).ravel()].set(
        jnp.arange(places.size, dtype=jnp.int32), mode="drop"
    )
    sources = sources.reshape(rows, length)
    return fits, sources, places, jnp.where(sources >= 0, numbers[sources // width], 0)


@functools.partial(jax.jit, static_argnums=1)
def _move(
    values: ArrayLike, shape: tuple[int, ...], index: jax.Array, fill: ArrayLike
) -> jax.Array:
    values = jnp.asarray(values)
    if values.shape[:2] != shape:
        raise DataError(f"The values must begin with the shape {shape}, not {values.shape}.")
    mesh = jax.typeof(values).sharding.mesh

    def gather(values: jax.Array, index: jax.Array, fill: jax.Array) -> jax.Array:
        moved = values[index // shape[1], index % shape[1]]
        return jnp.where(jnp.expand_dims(index >= 0, range(2, moved.ndim)), moved, fill)

    def out_axes(*axes: Any) -> tuple[Any, ...]:
        """Keeps each of the values' mesh axes that evenly divides the new shape."""
        names = [(axis,) if isinstance(axis, str) else axis or () for axis in axes]
        ways = [math.prod(mesh.shape[name] for name in each) for each in names]
        sizes = (*index.shape, *values.shape[2:])
        return tuple(a if s % w == 0 else None for a, s, w in zip(axes, sizes, ways, strict=True))

    return across_shards(gather, out_axes, values, index, jnp.asarray(fill).astype(values.dtype))
