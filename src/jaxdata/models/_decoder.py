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
from jaxdata.models._names import conventions

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Decoder(nnx.Module):
    """A pre-norm transformer language model. It has no dropout and no key-value cache.

    >>> model = Decoder(DecoderConfig(vocab_size=50, num_layers=1), rngs=nnx.Rngs(0))
    >>> model(np.array([[1, 2, 3]])).shape
    (1, 3, 50)

    Args:
        config: The model's sizes and design.
        rngs: The random streams for the initial weights.
    """

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        """The `DecoderConfig` that the model was built from."""
        embed = functools.partial(nnx.Embed, param_dtype=jnp.dtype(config.dtype), rngs=rngs)
        self.embed = embed(config.vocab_size, config.width)
        if config.learned_positions:
            self.position_embed = embed(config.learned_positions, config.width)
        self.layers = nnx.List([Layer(config, window, rngs=rngs) for window in config.windows])
        self.final_norm = _norm(config, config.width, rngs)
        if not config.tied_embeddings:
            self.head = _linear(config, rngs, config.width, config.vocab_size, bias=False)

    @property
    def torch_conventions(self) -> Conventions:
        """Lets `checkpoints` restore and export it with no further rules."""
        return conventions(self.config)

    def __call__(
        self,
        input_ids: ArrayLike,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> jax.Array:
        """Computes the logits for the next token at each position.

        Args:
            input_ids: The token ids, of shape `[B, T]`.
            segment_ids: For packed rows, which document each token belongs to. Each document is
                then processed as if it were alone. By default a row is one document.
            positions: Each token's position. By default, positions count from 0 in each document.

        Returns:
            Logits of shape `[B, T, vocab_size]`.
        """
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
    def __init__(self, config: DecoderConfig, window: int | None, *, rngs: nnx.Rngs) -> None:
        width, mlp_width = config.width, config.mlp_width or 4 * config.width
        query_width = config.num_heads * config.size_of_head
        key_width = (config.num_kv_heads or config.num_heads) * config.size_of_head
        attention = functools.partial(_linear, config, rngs, bias=config.attention_bias)
        mlp = functools.partial(_linear, config, rngs, bias=config.mlp_bias)
        self.config, self.window = config, window
        self.attention_norm = _norm(config, width, rngs)
        if config.qkv == "apart":
            self.query = attention(width, query_width)
            self.key, self.value = attention(width, key_width), attention(width, key_width)
        else:
            self.qkv = attention(width, 3 * query_width)
        if config.qk_norm:
            self.query_norm = _norm(config, config.size_of_head, rngs)
            self.key_norm = _norm(config, config.size_of_head, rngs)
        self.out = attention(query_width, width, bias=config.has_out_bias)
        self.mlp_norm = _norm(config, width, rngs)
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
        query, key, value = heads
        if config.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = _rotate(query, positions, config), _rotate(key, positions, config)
        if x.dtype == jnp.float16:  # JAX has no attention in float16 on CPU.
            query, key, value = (each.astype(jnp.float32) for each in (query, key, value))
        # The window counts places in the row, and the mask keeps it within the document.
        reach = None if self.window is None else (min(self.window, outer[-1]) - 1, 0)
        attended = jax.nn.dot_product_attention(
            query, key, value, mask=mask, local_window_size=reach
        )
        return self.out(attended.astype(x.dtype).reshape(*outer, -1))

    def _mlp(self, x: jax.Array) -> jax.Array:
        activation = _ACTIVATIONS[self.config.activation]
        if self.config.gated_mlp:
            return self.down(activation(self.gate(x)) * self.up(x))
        return self.down(activation(self.up(x)))


def _linear(
    config: DecoderConfig, rngs: nnx.Rngs, inputs: int, outputs: int, *, bias: bool
) -> nnx.Linear:
    dtype = jnp.dtype(config.dtype)
    return nnx.Linear(inputs, outputs, use_bias=bias, param_dtype=dtype, rngs=rngs)


def _norm(config: DecoderConfig, width: int, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    # The fast variance loses digits on the large activations of trained models.
    norm = nnx.RMSNorm if config.norm == "rms" else nnx.LayerNorm
    return norm(
        width,
        epsilon=config.norm_epsilon,
        use_fast_variance=False,
        param_dtype=jnp.dtype(config.dtype),
        rngs=rngs,
    )


def _rotate(x: jax.Array, positions: jax.Array, config: DecoderConfig) -> jax.Array:
    """Rotary embedding of `[..., T, heads, size]`. It pairs the two halves of the rotated part."""
    if not (size := config.rotary_size):
        return x
    frequencies = config.rotary_base ** -(np.arange(0, size, 2) / size)
    if config.rotary_scaling:  # Llama 3 lowers the frequencies that have long wavelengths.
        factor, low, high, context = config.rotary_scaling
        turns = context * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    places = positions.astype(jnp.float32)[..., None, None]
    angles = places * jnp.expand_dims(jnp.asarray(frequencies, jnp.float32), range(x.ndim - 1))
    sin, cos = jnp.sin(angles).astype(x.dtype), jnp.cos(angles).astype(x.dtype)
    first, second, rest = jnp.split(x, [size // 2, size], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
