"""A pre-norm transformer decoder."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxdata import tokens
from jaxdata.checkpoints import Conventions
from jaxdata.models._config import DecoderConfig
from jaxdata.models._families import CONVENTIONS

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Decoder(nnx.Module):
    """Maps `input_ids` `[B, T]` to logits `[B, T, vocab_size]`.

    With `segment_ids`, each document in a row is processed as if it were alone.
    """

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        if config.learned_positions:
            self.position_embed = nnx.Embed(config.learned_positions, config.width, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs=rngs) for _ in range(config.num_layers)])
        self.final_norm = _norm(config, rngs)
        if not config.tied_embeddings:
            self.head = nnx.Linear(config.width, config.vocab_size, use_bias=False, rngs=rngs)

    @property
    def torch_conventions(self) -> Conventions:
        """Lets `checkpoints` restore and export it with no further rules."""
        return CONVENTIONS.get(self.config.family or "", Conventions())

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
        meshes = (
            jax.typeof(each).sharding.mesh for each in (input_ids, self.embed.embedding.get_value())
        )
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return self._logits(*inputs)
        # The model names no mesh axes, so on Explicit ones the compiler chooses for it.
        graph, state = nnx.split(self)
        spec = PartitionSpec(*jax.typeof(input_ids).sharding.spec, None)
        return jax.sharding.auto_axes(
            lambda state, *inputs: nnx.merge(graph, state)._logits(*inputs),
            axes=mesh.explicit_axes,
            out_sharding=jax.NamedSharding(mesh, spec),
        )(state, *inputs)

    def _logits(self, input_ids: jax.Array, mask: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.embed(input_ids)
        if self.config.learned_positions:
            x += self.position_embed(positions)
        for layer in self.layers:
            x = layer(x, mask, positions)
        x = self.final_norm(x)
        return self.embed.attend(x) if self.config.tied_embeddings else self.head(x)


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        width, mlp_width = config.width, config.mlp_width or 4 * config.width
        query_width = config.num_heads * config.size_of_head
        key_width = (config.num_kv_heads or config.num_heads) * config.size_of_head
        attention = functools.partial(nnx.Linear, use_bias=config.attention_bias, rngs=rngs)
        mlp = functools.partial(nnx.Linear, use_bias=config.mlp_bias, rngs=rngs)
        self.config = config
        self.attention_norm = _norm(config, rngs)
        if config.qkv == "apart":
            self.query = attention(width, query_width)
            self.key, self.value = attention(width, key_width), attention(width, key_width)
        else:
            self.qkv = attention(width, 3 * query_width)
        self.out = attention(query_width, width)
        self.mlp_norm = _norm(config, rngs)
        if config.gated_mlp:
            self.gate = mlp(width, mlp_width)
        self.up, self.down = mlp(width, mlp_width), mlp(mlp_width, width)

    def __call__(self, x: jax.Array, mask: jax.Array, positions: jax.Array) -> jax.Array:
        attended = x + self._attention(self.attention_norm(x), mask, positions)
        return attended + self._mlp(self.mlp_norm(x if self.config.parallel_residual else attended))

    def _attention(self, x: jax.Array, mask: jax.Array, positions: jax.Array) -> jax.Array:
        config, outer, size = self.config, x.shape[:-1], self.config.size_of_head
        if config.qkv == "apart":
            heads = [
                each(x).reshape(*outer, -1, size) for each in (self.query, self.key, self.value)
            ]
        elif config.qkv == "by_head":
            heads = list(jnp.unstack(self.qkv(x).reshape(*outer, -1, 3, size), axis=-2))
        else:
            heads = list(jnp.unstack(self.qkv(x).reshape(*outer, 3, -1, size), axis=-3))
        query, key = (_rotate(each, positions, config) for each in heads[:2])
        attended = jax.nn.dot_product_attention(query, key, heads[2], mask=mask)
        return self.out(attended.reshape(*outer, -1))

    def _mlp(self, x: jax.Array) -> jax.Array:
        activation = _ACTIVATIONS[self.config.activation]
        if self.config.gated_mlp:
            return self.down(activation(self.gate(x)) * self.up(x))
        return self.down(activation(self.up(x)))


def _norm(config: DecoderConfig, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    # The fast variance loses digits on the large activations of trained models.
    norm = nnx.RMSNorm if config.norm == "rms" else nnx.LayerNorm
    return norm(config.width, epsilon=config.norm_epsilon, use_fast_variance=False, rngs=rngs)


def _rotate(x: jax.Array, positions: jax.Array, config: DecoderConfig) -> jax.Array:
    """Rotary embedding of `[..., T, heads, size]`. It pairs the two halves of the rotated part."""
    if not (size := config.rotary_size):
        return x
    frequencies = config.rotary_base ** -(np.arange(0, size, 2) / size)
    if config.rotary_scaling:  # Slows the waves that are long against the original context.
        factor, low, high, context = config.rotary_scaling
        kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    places = positions.astype(jnp.float32)[..., None, None]
    angles = places * jnp.expand_dims(jnp.asarray(frequencies, jnp.float32), range(x.ndim - 1))
    sin, cos = jnp.sin(angles).astype(x.dtype), jnp.cos(angles).astype(x.dtype)
    first, second, rest = jnp.split(x, [size // 2, size], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
