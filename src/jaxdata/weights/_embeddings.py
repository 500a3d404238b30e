"""Sinusoidal position embeddings (Vaswani et al., 2017), in one dimension and in RPG's two."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata._loading.explicit_axes import across_shards
from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError, whole_number


@functools.partial(jax.jit, static_argnames="width")
def sincos_1d(token_index: ArrayLike, width: int) -> jax.Array:
    """Computes sinusoidal position embeddings from tokens' numbers, on the device.

    For the token numbered t, entry 2i is `sin(t * 10000^(-2i / width))`, and entry 2i + 1 is the
    cosine of the same angle.

    Args:
        token_index: Integers of any shape, such as the `token_index` of a zoo's batch.
        width: The size of each embedding.

    Returns:
        A float32 array of shape `[..., width]`.

    >>> sincos_1d(jnp.array([0]), 4).tolist()
    [[0.0, 1.0, 0.0, 1.0]]
    """
    waves = functools.partial(_waves, jnp, width=_width_per_axis(width, 1))
    return across_shards(waves, lambda *axes: axes, jnp.asarray(token_index))


@functools.partial(jax.jit, static_argnames="width")
def sincos_2d(coordinates: ArrayLike, width: int) -> jax.Array:
    """Computes sinusoidal position embeddings from tokens' 2-D coordinates, on the device.

    The first half of an embedding is `sincos_1d` of the token's number within its tensor. The
    second half is that of the tensor's number.

    Args:
        coordinates: Integers of shape `[..., 2]`, such as the `coordinates` of a zoo's batch. Each
            pair is (tensor, token within that tensor).
        width: The size of each embedding, which must be even.

    Returns:
        A float32 array of shape `[..., width]`.
    """
    half, coordinates = _width_per_axis(width, 2), jnp.asarray(coordinates)
    if coordinates.shape[-1:] != (2,):
        raise DataError(f"coordinates must have the shape [..., 2], not {coordinates.shape}.")

    def both(places: jax.Array) -> jax.Array:
        return _waves(jnp, places[..., ::-1], half).reshape(*places.shape[:-1], width)

    return across_shards(both, lambda *axes: axes[:-1], coordinates)


def on_host(coordinates: np.ndarray, width: int, kind: str) -> np.ndarray:
    if kind == "none":
        return np.zeros((len(coordinates), whole_number("width", width)), np.float32)
    if kind == "1d":
        return _waves(np, np.arange(len(coordinates)), _width_per_axis(width, 1))
    # Both halves are rows of one small table, so the result is a single gather.
    table = _waves(np, np.arange(coordinates.max() + 1), _width_per_axis(width, 2))
    result = np.empty((len(coordinates), 2, width // 2), np.float32)

    def gather(start: int) -> None:
        rows = slice(start, start + step)
        table.take(coordinates[rows, ::-1], axis=0, out=result[rows], mode="clip")

    step = -(-len(coordinates) // 4)  # Most of the time goes to fresh pages, which threads share.
    list(map_ahead(gather, range(0, len(coordinates), step), ahead=4, threads=4))
    return result.reshape(-1, width)


def _width_per_axis(width: int, dimensions: int) -> int:
    if whole_number("width", width) % dimensions:
        raise DataError(f"A 2-D embedding needs an even width, not {width}.")
    return width // dimensions


def _waves(xp: Any, places: Any, width: int) -> Any:
    rates = (10_000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = places.astype(xp.float32)[..., None] * rates.reshape((1,) * places.ndim + (-1,))
    pairs = xp.stack([xp.sin(angles), xp.cos(angles)], axis=-1)
    return pairs.reshape(*places.shape, 2 * len(rates))[..., :width]
