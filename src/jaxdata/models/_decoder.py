"""A pre-norm transformer decoder with rotary positions."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxdata import tokens
from jaxdata.errors import DataError


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    width: int = 64
    num_layers: int = 2
    num_heads: int = 4
    mlp_width: int | None = None
    """Four times `width` by default."""
    rotary_base: float = 10_000.0
    norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if self.width % (2 * self.num_heads):
            raise DataError(
                f"width={self.width} does not give {self.num_heads} heads of an even size. "
                f"Use a multiple of {2 * self.num_heads}."
            )


class Decoder(nnx.Module):
    """Maps `input_ids` `[B, T]` to logits `[B, T, vocab_size]`.

    With `segment_ids`, each document in a row is processed as if it were alone.
    """

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs=rngs) for _ in range(config.num_layers)])
        self.final_norm = nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)

    def __call__(
        self,
        input_ids: ArrayLike,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> jax.Array:
        input_ids = jnp.asarray(input_ids)
        segment_ids = jnp.ones_like(input_ids) if segment_ids is None else segment_ids
        positions = tokens.positions(segment_ids) if positions is None else positions
        inputs = input_ids, tokens.attention_mask(segment_ids), jnp.asarray(positions)
        sharding = jax.typeof(input_ids).sharding
        if not sharding.mesh.explicit_axes:
            return self._logits(*inputs)
        # The model names no mesh axes, so on Explicit ones the compiler chooses for it.
        graph, state = nnx.split(self)
        return jax.sharding.auto_axes(
            lambda state, *inputs: nnx.merge(graph, state)._logits(*inputs),
            axes=sharding.mesh.explicit_axes,
            out_sharding=sharding.update(spec=PartitionSpec(*sharding.spec, None)),
        )(state, *inputs)

    def _logits(self, input_ids: jax.Array, mask: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x, mask, positions)
        return self.embed.attend(self.final_norm(x))


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        width, mlp_width = config.width, config.mlp_width or 4 * config.width
        self.config = config
        self.attention_norm = nnx.RMSNorm(width, epsilon=config.norm_epsilon, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config.norm_epsilon, rngs=rngs)
        self.up = nnx.Linear(width, mlp_width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(mlp_width, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array, positions: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(
            *x.shape[:-1], 3, self.config.num_heads, -1
        )
        query, key, value = jnp.unstack(heads, axis=-3)
        query, key = (_rotate(each, positions, self.config.rotary_base) for each in (query, key))
        x += self.out(jax.nn.dot_product_attention(query, key, value, mask=mask).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


def _rotate(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Rotary embedding of `[..., T, heads, size]`, which pairs the two halves of a head."""
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = base ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False, dtype=jnp.float32)
    angles = jnp.einsum(
        "...t,f->...tf", positions.astype(jnp.float32), frequencies, precision="highest"
    )
    sin, cos = (wave(angles)[..., None, :].astype(x.dtype) for wave in (jnp.sin, jnp.cos))
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
