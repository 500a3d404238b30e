"""Encoding and decoding as plain array expressions, for `jit`, `vmap` and `grad`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata._loading.explicit_axes import across_shards
from jaxdata.weights._grid import VARIANCE_SHIFT, Encoding


@functools.partial(jax.jit, static_argnums=(0, 1))
def encode_on_device(tokenizer: Encoding, outer: tuple[int, ...], arrays: list[Any]) -> jax.Array:
    grid, size = tokenizer.grid, tokenizer.grid.token_size

    def padded(values: jax.Array, length: int) -> jax.Array:
        widths = [(0, 0)] * (values.ndim - 1) + [(0, length - values.shape[-1])]
        return jnp.pad(values, widths, constant_values=tokenizer.fill_value)

    def encode(*arrays: jax.Array) -> jax.Array:
        pieces = []
        for number, (entry, array) in enumerate(zip(tokenizer.entries, arrays, strict=True)):
            values = jnp.broadcast_to(array, (*outer, *entry.shape)).astype(jnp.float32)
            if entry.variance_scale is not None:
                values = jnp.log(values / entry.variance_scale + VARIANCE_SHIFT)
            values = (values - entry.mean) * (1 / entry.std)
            if grid.fills[number] < size:
                values = padded(values.reshape(*outer, -1, grid.fills[number]), size)
            room = grid.stops[number] - grid.starts[number]
            pieces.append(padded(values.reshape(*outer, -1), room))
        return jnp.concatenate(pieces, axis=-1).reshape(*outer, grid.num_tokens, size)

    return across_shards(encode, lambda *axes: axes[: len(outer)], *arrays)


@functools.partial(jax.jit, static_argnums=0)
def decode_on_device(tokenizer: Encoding, tokens: jax.Array) -> list[Any]:
    return across_shards(functools.partial(decode, tokenizer, jnp), lambda *axes: axes[:-2], tokens)


def decode(tokenizer: Encoding, xp: Any, tokens: Any) -> list[Any]:
    """`xp` is `numpy` or `jax.numpy`."""
    grid, size, outer = tokenizer.grid, tokenizer.grid.token_size, tokens.shape[:-2]
    flat, arrays = tokens.reshape(*outer, grid.num_tokens * size), []
    for number, entry in enumerate(tokenizer.entries):
        start, used = grid.starts[number], grid.fills[number]
        if used == size:
            values = flat[..., start : start + entry.size]
        else:
            values = tokens[..., start // size : grid.stops[number] // size, :used]
        values = values.reshape((*outer, *entry.shape)).astype(xp.float32) * entry.std + entry.mean
        if entry.variance_scale is not None:
            share = xp.maximum(xp.exp(values) - VARIANCE_SHIFT, tokenizer.variance_floor)
            values = share * entry.variance_scale
        arrays.append(xp.asarray(values))
    return arrays
