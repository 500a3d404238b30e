"""Mixtral in NNX: scanned layers, experts stacked inside them, and one projection for q, k and v.

Axes: B batch, T time, D model, N heads, H head, E experts, F hidden, K chosen experts.
"""

import jax
import jax.numpy as jnp
from flax import nnx


def rope(x, theta):
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), theta ** (-jnp.arange(half) / half))[None, :, None]
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class GroupedAttention(nnx.Module):
    def __init__(self, config, rngs):
        d, n, kv = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
        h = config.head_dim or d // n
        self.splits = (n, n + kv)
        self.theta = config.rope_parameters["rope_theta"]
        self.qkv = nnx.Einsum("BTD,DNH->BTNH", (d, n + 2 * kv, h), rngs=rngs)
        self.out = nnx.Einsum("BTNH,NHD->BTD", (n, h, d), rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(x), self.splits, axis=2)
        q, k = rope(q, self.theta), rope(k, self.theta)
        return self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True))


class MoE(nnx.Module):
    def __init__(self, config, rngs):
        e, d, f = config.num_local_experts, config.hidden_size, config.intermediate_size
        init = nnx.initializers.lecun_normal(batch_axis=0)
        self.top_k = config.num_experts_per_tok
        self.router = nnx.Linear(d, e, use_bias=False, rngs=rngs)
        self.wi_0 = nnx.Param(init(rngs.params(), (e, d, f)))
        self.wi_1 = nnx.Param(init(rngs.params(), (e, d, f)))
        self.wo = nnx.Param(init(rngs.params(), (e, f, d)))

    def __call__(self, x):
        logits = self.router(x)
        top, chosen = jax.lax.top_k(logits, self.top_k)
        mix = jnp.einsum("BTK,BTKE->BTE", nnx.softmax(top), nnx.one_hot(chosen, logits.shape[-1]))
        gate = jnp.einsum("BTD,EDF->BTEF", x, self.wi_0[...])
        hidden = nnx.silu(gate) * jnp.einsum("BTD,EDF->BTEF", x, self.wi_1[...])
        return jnp.einsum("BTEF,EFD,BTE->BTD", hidden, self.wo[...], mix)


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        self.attn_norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.attn = GroupedAttention(config, rngs)
        self.moe_norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.moe = MoE(config, rngs)

    def __call__(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.moe(self.moe_norm(x))


class SparseLM(nnx.Module):
    def __init__(self, config, *, rngs):
        d = config.hidden_size
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.embedder = nnx.Embed(config.vocab_size, d, rngs=rngs)
        self.stack = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.out_norm = nnx.RMSNorm(d, epsilon=config.rms_norm_eps, rngs=rngs)
        self.unembed = nnx.Linear(d, config.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        @nnx.remat
        def step(layer, x):
            return layer(x)

        return self.unembed(self.out_norm(step(self.stack, self.embedder(tokens))))
