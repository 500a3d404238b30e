"""Twins of encoders: transformers, a mixer, two towers and a deep MLP."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx


class TokenClassifier(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(50, 16)(ids) + nn.Embed(12, 16)(jnp.arange(ids.shape[1]))
        for _ in range(3):
            x = nn.LayerNorm(1e-5)(x + nn.MultiHeadDotProductAttention(4)(x))
            contract, expand = nn.Dense(16), nn.Dense(32)
            x = nn.LayerNorm(1e-5)(x + contract(nn.relu(expand(x))))
        return nn.Dense(5)(nn.LayerNorm(1e-5)(x))


class PostNormBlock(nnx.Module):
    def __init__(self, dim, hidden, heads, rngs):
        self.heads = heads
        self.to_qkv = nnx.Linear(dim, 3 * dim, rngs=rngs)
        self.to_out = nnx.Linear(dim, dim, rngs=rngs)
        self.ff_in = nnx.Linear(dim, hidden, rngs=rngs)
        self.ff_out = nnx.Linear(hidden, dim, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(dim, epsilon=1e-12, rngs=rngs) for _ in range(2)])

    def __call__(self, x, mask):
        qkv = self.to_qkv(x).reshape(*x.shape[:2], 3, self.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), mask=mask[:, None, None])
        x = self.norms[0](x + self.to_out(mixed.reshape(x.shape)))
        return self.norms[1](x + self.ff_out(nnx.gelu(self.ff_in(x), approximate=False)))


class Sentiment(nnx.Module):
    def __init__(self, config, *, rngs):
        dim = config.dim
        self.token_emb = nnx.Embed(config.vocab_size, dim, rngs=rngs)
        self.pos_emb = nnx.Param(jnp.zeros((1, config.max_position_embeddings, dim)))
        self.emb_norm = nnx.LayerNorm(dim, epsilon=1e-12, rngs=rngs)
        self.body = nnx.List(
            PostNormBlock(dim, config.hidden_dim, config.n_heads, rngs)
            for _ in range(config.n_layers)
        )
        self.to_logits = nnx.Sequential(
            nnx.Linear(dim, dim, rngs=rngs), nnx.relu, nnx.Linear(dim, config.num_labels, rngs=rngs)
        )

    def __call__(self, ids, mask):
        x = self.emb_norm(self.token_emb(ids) + self.pos_emb[:, : ids.shape[1]])
        for block in self.body:
            x = block(x, mask)
        return self.to_logits(x[:, 0])


class Mlp(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x):
        y = nn.gelu(nn.Dense(self.hidden, name="wi")(x), approximate=False)
        return nn.Dense(x.shape[-1], name="wo")(y)


class Mixing(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        y = nn.LayerNorm(1e-5, name="token_ln")(x)
        x += Mlp(16, name="token_mixing")(y.mT).mT
        y = nn.LayerNorm(1e-5, name="channel_ln")(x)
        return x + Mlp(32, name="channel_mixing")(y), None


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(16, (3, 3), 3, name="stem")(images).reshape(len(images), -1, 16)
        stack = nn.scan(Mixing, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        x, _ = stack(name="mixer")(x, None)
        x = nn.LayerNorm(1e-5, name="pre_head_ln")(x).mean(1)
        return nn.Dense(10, name="output")(x)


class Unit(nnx.Module):
    def __init__(self, rngs):
        self.a = nnx.Linear(32, 16, rngs=rngs)
        self.b = nnx.LayerNorm(16, epsilon=1e-5, rngs=rngs)
        self.c = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.d = nnx.Linear(16, 32, rngs=rngs)
        self.e = nnx.LayerNorm(16, epsilon=1e-5, rngs=rngs)

    def __call__(self, x, mask=None):
        x += self.c(self.e(x), mask=mask)
        y = self.d(self.b(x))
        return x + self.a(y * nnx.sigmoid(1.702 * y))


class TwoTowers(nnx.Module):
    """Scores each image against each text. A text ends with its last token."""

    def __init__(self, rngs):
        self.n1, self.n2, self.n3 = (nnx.LayerNorm(16, epsilon=1e-5, rngs=rngs) for _ in range(3))
        self.s1, self.s2 = (nnx.List([Unit(rngs), Unit(rngs)]) for _ in range(2))
        self.w1, self.w2 = (nnx.Param(rngs.params.normal((16, 16)) / 4) for _ in range(2))
        self.p1, self.p2 = (nnx.Param(jnp.zeros((10, 16))) for _ in range(2))
        self.p3 = nnx.Param(jnp.zeros(()))
        self.p4 = nnx.Param(jnp.zeros((1, 1, 16)))
        self.f1 = nnx.Embed(50, 16, rngs=rngs)
        self.f2 = nnx.Conv(3, 16, (4, 4), 4, use_bias=False, rngs=rngs)

    def __call__(self, images, ids):
        y = self.f1(ids) + self.p2[: ids.shape[1]]
        for unit in self.s2:
            y = unit(y, nnx.make_causal_mask(ids))
        y = self.n2(y[:, -1]) @ self.w1[...]

        x = self.f2(images).reshape(len(images), -1, 16)
        x = jnp.concatenate([jnp.tile(self.p4[...], (len(x), 1, 1)), x], 1)
        x = self.n3(x + self.p1[...])
        for unit in self.s1:
            x = unit(x)
        x = self.n1(x[:, 0]) @ self.w2[...]

        x, y = (z / jnp.linalg.norm(z, axis=-1, keepdims=True) for z in (x, y))
        return jnp.exp(self.p3[...]) * x @ y.T


class Deep(eqx.Module):
    a: eqx.nn.Linear
    b: list[eqx.nn.Linear]
    c: eqx.nn.Linear
    d: list[eqx.nn.Linear]

    def __init__(self, key):
        layers = [eqx.nn.Linear(16, 16, key=k) for k in jax.random.split(key, 12)]
        self.a, self.b, self.c, self.d = layers[0], layers[1:6], layers[6], layers[7:]

    def __call__(self, batch):
        def one(x):
            x = jnp.tanh(self.c(x))
            for f, g in zip(self.d, self.b, strict=True):
                x = jnp.tanh(g(jnp.tanh(f(x))))
            return self.a(x)

        return jax.vmap(one)(batch)
