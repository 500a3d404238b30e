"""Twins of decoders. Axes: B batch, T time, D model, N heads, H head, F hidden."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from tests.ports.mixtral import rope

THETA = 10_000.0


def attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def rotate_pairs(x):
    """Rotary embedding in which features 2i and 2i + 1 are one complex number."""
    _, length, _, size = x.shape
    angles = jnp.outer(jnp.arange(length), THETA ** (-jnp.arange(0, size, 2) / size))
    z = jax.lax.complex(x[..., ::2], x[..., 1::2]) * jnp.exp(1j * angles)[:, None]
    return jnp.stack([z.real, z.imag], -1).reshape(x.shape)


class LlamaBlock(nnx.Module):
    def __init__(self, config, rngs):
        dim, kv = config.hidden_size, config.num_key_value_heads * config.head_dim
        self.head_dim = config.head_dim
        self.wq = nnx.Linear(dim, dim, use_bias=False, rngs=rngs)
        self.wk = nnx.Linear(dim, kv, use_bias=False, rngs=rngs)
        self.wv = nnx.Linear(dim, kv, use_bias=False, rngs=rngs)
        self.wo = nnx.Linear(dim, dim, use_bias=False, rngs=rngs)
        self.w13 = nnx.Linear(dim, 2 * config.intermediate_size, use_bias=False, rngs=rngs)
        self.w2 = nnx.Linear(config.intermediate_size, dim, use_bias=False, rngs=rngs)
        self.attention_norm = nnx.RMSNorm(dim, rngs=rngs)
        self.ffn_norm = nnx.RMSNorm(dim, rngs=rngs)

    def __call__(self, x):
        h = self.attention_norm(x)
        q, k, v = (
            w(h).reshape(*x.shape[:2], -1, self.head_dim) for w in (self.wq, self.wk, self.wv)
        )
        x += self.wo(attend(rotate_pairs(q), rotate_pairs(k), v).reshape(x.shape))
        gate, up = jnp.split(self.w13(self.ffn_norm(x)), 2, -1)
        return x + self.w2(nnx.silu(gate) * up)


class Llama(nnx.Module):
    def __init__(self, config, *, rngs):
        self.tok_embeddings = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List(LlamaBlock(config, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(config.hidden_size, rngs=rngs)
        self.output = nnx.Linear(config.hidden_size, config.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.output(self.norm(x))


class GemmaBlock(nnx.Module):
    def __init__(self, config, rngs):
        d, f, h = config.hidden_size, config.intermediate_size, config.head_dim
        n, kv = config.num_attention_heads, config.num_key_value_heads
        self.pre_attention_norm = nnx.RMSNorm(d, rngs=rngs)
        self.q_einsum = nnx.Einsum("BTD,NDH->BTNH", (n, d, h), rngs=rngs)
        self.kv_einsum = nnx.Einsum("BTD,CNDH->CBTNH", (2, kv, d, h), rngs=rngs)
        self.attn_vec_einsum = nnx.Einsum("BTNH,NHD->BTD", (n, h, d), rngs=rngs)
        self.pre_ffw_norm = nnx.RMSNorm(d, rngs=rngs)
        self.gating_einsum = nnx.Einsum("BTD,CDF->CBTF", (2, d, f), rngs=rngs)
        self.linear = nnx.Linear(f, d, use_bias=False, rngs=rngs)

    def __call__(self, x):
        h = self.pre_attention_norm(x)
        k, v = self.kv_einsum(h)
        x += self.attn_vec_einsum(attend(rope(self.q_einsum(h), THETA), rope(k, THETA), v))
        gate, up = self.gating_einsum(self.pre_ffw_norm(x))
        return x + self.linear(nnx.gelu(gate) * up)


class Gemma(nnx.Module):
    def __init__(self, config, *, rngs):
        self.embedder = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.blocks = nnx.List(GemmaBlock(config, rngs) for _ in range(config.num_hidden_layers))
        self.final_norm = nnx.RMSNorm(config.hidden_size, rngs=rngs)

    def __call__(self, tokens):
        x = self.embedder(tokens) * self.embedder.features**0.5
        for block in self.blocks:
            x = block(x)
        return self.embedder.attend(self.final_norm(x))


class Parallel(nn.Module):
    """Attention beside the MLP, with half of each head rotated."""

    def setup(self):
        self.l0 = nn.Dense(32)
        self.l1 = nn.Dense(32)
        self.l2 = nn.Dense(32)
        self.l3 = nn.Dense(48)
        self.l4 = nn.Dense(32)
        self.l5 = nn.Dense(32)
        self.n0 = nn.LayerNorm(1e-5)
        self.n1 = nn.LayerNorm(1e-5)

    def __call__(self, x):
        h = self.n1(x)
        q, k, v = (f(h).reshape(*x.shape[:2], 4, 8) for f in (self.l4, self.l0, self.l2))
        q, k = (jnp.concatenate([rope(y[..., :4], THETA), y[..., 4:]], -1) for y in (q, k))
        mixed = self.l1(attend(q, k, v).reshape(x.shape))
        return x + mixed + self.l5(nn.gelu(self.l3(self.n0(x)), approximate=False))


class NeoX(nn.Module):
    def setup(self):
        self.a = nn.Dense(50, use_bias=False)
        self.b = [Parallel() for _ in range(3)]
        self.c = nn.LayerNorm(1e-5)
        self.d = nn.Embed(50, 32)

    def __call__(self, ids):
        x = self.d(ids)
        for f in self.b:
            x = f(x)
        return self.a(self.c(x))


class SelfAttention(nnx.Module):
    def __init__(self, config, rngs, *, bias=False):
        d, n, kv = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
        self.query = nnx.LinearGeneral(d, (n, d // n), use_bias=bias, rngs=rngs)
        self.key = nnx.LinearGeneral(d, (kv, d // n), use_bias=bias, rngs=rngs)
        self.value = nnx.LinearGeneral(d, (kv, d // n), use_bias=bias, rngs=rngs)
        self.out = nnx.LinearGeneral((n, d // n), d, axis=(-2, -1), use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.out(attend(rope(self.query(x), THETA), rope(self.key(x), THETA), self.value(x)))


class SwiGLU(nnx.Module):
    def __init__(self, d, f, rngs):
        self.wi_0 = nnx.Linear(d, f, use_bias=False, rngs=rngs)
        self.wi_1 = nnx.Linear(d, f, use_bias=False, rngs=rngs)
        self.wo = nnx.Linear(f, d, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.wo(nnx.silu(self.wi_0(x)) * self.wi_1(x))


class PhiLayer(nnx.Module):
    def __init__(self, config, rngs):
        self.ln1 = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.attention = SelfAttention(config, rngs)
        self.ln2 = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.ffn = SwiGLU(config.hidden_size, config.intermediate_size, rngs)

    def __call__(self, x):
        x += self.attention(self.ln1(x))
        return x + self.ffn(self.ln2(x))


class Phi(nnx.Module):
    def __init__(self, config, *, rngs):
        d, keys = config.hidden_size, jax.random.split(rngs.params(), config.num_hidden_layers)
        self.token_embedder = nnx.Embed(config.vocab_size, d, rngs=rngs)
        # The layers are stacked on the second axis, which leaves the first for sharding.
        self.decoder = nnx.vmap(lambda key: PhiLayer(config, nnx.Rngs(key)), out_axes=1)(keys)
        self.decoder_norm = nnx.RMSNorm(d, epsilon=config.rms_norm_eps, rngs=rngs)
        self.logits_dense = nnx.Linear(d, config.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)
        return self.logits_dense(self.decoder_norm(run(self.token_embedder(tokens), self.decoder)))
