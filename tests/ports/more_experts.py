"""Twins of mixtures of experts."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from tests.ports.more_decoders import SelfAttention, SwiGLU


class Routed(nnx.Module):
    def __init__(self, config, rngs):
        d, f = config.hidden_size, config.moe_intermediate_size
        keys = jax.random.split(rngs.params(), config.num_experts)
        self.k = config.num_experts_per_tok
        self.router = nnx.Linear(d, config.num_experts, use_bias=False, rngs=rngs)
        self.pool = nnx.vmap(lambda key: SwiGLU(d, f, nnx.Rngs(key)))(keys)
        self.always_on = SwiGLU(d, config.shared_expert_intermediate_size, rngs)
        self.valve = nnx.Param(jnp.zeros(d))

    def __call__(self, x):
        probs = nnx.softmax(self.router(x))
        weights = jnp.where(probs >= jax.lax.top_k(probs, self.k)[0][..., -1:], probs, 0)
        each = nnx.vmap(lambda expert, x: expert(x), in_axes=(0, None))(self.pool, x)
        shared = nnx.sigmoid(x @ self.valve[...])[..., None] * self.always_on(x)
        return jnp.einsum("ebtd,bte->btd", each, weights) + shared


class PreNorm(nnx.Module):
    def __init__(self, dim, fn, rngs):
        self.norm = nnx.RMSNorm(dim, rngs=rngs)
        self.fn = fn

    def __call__(self, x):
        return x + self.fn(self.norm(x))


class RoutedLM(nnx.Module):
    def __init__(self, config, *, rngs):
        d, sublayers = config.hidden_size, []
        for _ in range(config.num_hidden_layers):
            sublayers.append(PreNorm(d, SelfAttention(config, rngs, bias=True), rngs))
            sublayers.append(PreNorm(d, Routed(config, rngs), rngs))
        self.wte = nnx.Embed(config.vocab_size, d, rngs=rngs)
        self.trunk = nnx.Sequential(*sublayers)
        self.ln_f = nnx.RMSNorm(d, rngs=rngs)
        self.vocab_proj = nnx.Linear(d, config.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        return self.vocab_proj(self.ln_f(self.trunk(self.wte(tokens))))


class SoftMixture(nn.Module):
    def setup(self):
        init = nn.initializers.normal(0.1)
        self.f = nn.Dense(3)
        self.g = nn.Dense(16)
        self.h = nn.Dense(4)
        self.p0 = self.param("p0", init, (4, 16))
        self.p1 = self.param("p1", init, (4, 16, 16))
        self.p2 = self.param("p2", init, (4, 16, 16))
        self.p3 = self.param("p3", init, (4, 16))

    def __call__(self, x):
        x = nn.relu(self.g(x))
        y = nn.gelu(jnp.einsum("bd,edf->bef", x, self.p2) + self.p3, approximate=False)
        y = jnp.einsum("bef,efd->bed", y, self.p1) + self.p0
        return self.f(x + jnp.einsum("be,bed->bd", nn.softmax(self.h(x)), y))
