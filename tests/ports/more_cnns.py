"""Convolutional twins. Images are NHWC."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx


class LeNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(6, (5, 5))(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(nn.Conv(8, (5, 5), padding="VALID")(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = x.reshape(x.shape[0], -1)
        x = nn.relu(nn.Dense(32)(x))
        x = nn.relu(nn.Dense(32)(x))
        return nn.Dense(10)(x)


class ConvNorm(nnx.Module):
    def __init__(self, cin, cout, size, stride, rngs):
        self.conv = nnx.Conv(
            cin, cout, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(cout, use_running_average=True, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.conv(x))


class Residual(nnx.Module):
    def __init__(self, cin, cout, stride, rngs):
        self.shortcut = ConvNorm(cin, cout, 1, stride, rngs) if cin != cout else None
        self.first = ConvNorm(cin, cout, 3, stride, rngs)
        self.second = ConvNorm(cout, cout, 3, 1, rngs)

    def __call__(self, x):
        skip = x if self.shortcut is None else self.shortcut(x)
        return nnx.relu(skip + self.second(nnx.relu(self.first(x))))


class ResNet(nnx.Module):
    def __init__(self, rngs):
        plan = [(8, 8, 1), (8, 8, 1), (8, 16, 2), (16, 16, 1)]
        self.stem = ConvNorm(3, 8, 7, 2, rngs)
        self.blocks = nnx.List([Residual(*sizes, rngs) for sizes in plan])
        self.head = nnx.Linear(16, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def batch_norm(x):
    return nn.BatchNorm(use_running_average=True, epsilon=1e-3)(x)


class MBConv(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        y = nn.hard_swish(batch_norm(nn.Conv(self.width, (1, 1), use_bias=False)(x)))
        y = nn.Conv(self.width, (3, 3), feature_group_count=self.width, use_bias=False)(y)
        y = nn.hard_swish(batch_norm(y))
        squeezed = nn.relu(nn.Dense(8)(y.mean((1, 2))))
        y *= nn.hard_sigmoid(nn.Dense(self.width)(squeezed))[:, None, None]
        return x + batch_norm(nn.Conv(x.shape[-1], (1, 1), use_bias=False)(y))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.hard_swish(batch_norm(nn.Conv(8, (3, 3), 2, padding=1, use_bias=False)(x)))
        for _ in range(2):
            x = MBConv(24)(x)
        x = nn.hard_swish(nn.Dense(16)(x.mean((1, 2))))
        return nn.Dense(10)(x)


class Twice(nnx.Module):
    def __init__(self, cin, cout, rngs):
        self.p = nnx.GroupNorm(cout, 2, epsilon=1e-5, rngs=rngs)
        self.q = nnx.GroupNorm(cout, 2, epsilon=1e-5, rngs=rngs)
        self.r = nnx.Conv(cout, cout, (3, 3), rngs=rngs)
        self.s = nnx.Conv(cin, cout, (3, 3), rngs=rngs)

    def __call__(self, x):
        return nnx.silu(self.p(self.r(nnx.silu(self.q(self.s(x))))))


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.m0 = nnx.Conv(8, 2, (1, 1), rngs=rngs)
        self.m1 = Twice(16, 16, rngs)
        self.m2 = nnx.ConvTranspose(16, 8, (4, 4), (2, 2), rngs=rngs)
        self.m3 = Twice(16, 8, rngs)
        self.m4 = Twice(3, 8, rngs)
        self.m5 = Twice(32, 16, rngs)
        self.m6 = nnx.ConvTranspose(16, 16, (2, 2), (2, 2), rngs=rngs)
        self.m7 = Twice(8, 16, rngs)

    def __call__(self, x):
        a = self.m4(x)
        b = self.m7(nnx.max_pool(a, (2, 2), (2, 2)))
        x = self.m1(nnx.max_pool(b, (2, 2), (2, 2)))
        x = self.m5(jnp.concatenate([b, self.m6(x)], -1))
        return self.m0(self.m3(jnp.concatenate([a, self.m2(x)], -1)))


class NeXtBlock(nnx.Module):
    def __init__(self, dim, rngs):
        self.spatial = nnx.Conv(dim, dim, (7, 7), feature_group_count=dim, rngs=rngs)
        self.ln = nnx.LayerNorm(dim, rngs=rngs)
        self.expand = nnx.Conv(dim, 4 * dim, (1, 1), rngs=rngs)
        self.reduce = nnx.Conv(4 * dim, dim, (1, 1), rngs=rngs)
        self.gamma = nnx.Param(jnp.full((1, 1, 1, dim), 1e-6))

    def __call__(self, x):
        y = nnx.gelu(self.expand(self.ln(self.spatial(x))), approximate=False)
        return x + self.gamma[...] * self.reduce(y)


class ConvNeXt(nnx.Module):
    def __init__(self, rngs):
        self.trunk = nnx.Sequential(
            nnx.Conv(3, 8, (2, 2), 2, rngs=rngs),
            nnx.LayerNorm(8, rngs=rngs),
            NeXtBlock(8, rngs),
            NeXtBlock(8, rngs),
            nnx.LayerNorm(8, rngs=rngs),
            nnx.Conv(8, 16, (2, 2), 2, rngs=rngs),
            NeXtBlock(16, rngs),
        )
        self.pre_logits = nnx.LayerNorm(16, epsilon=1e-12, rngs=rngs)
        self.logits = nnx.Linear(16, 10, rngs=rngs)

    def __call__(self, x):
        return self.logits(self.pre_logits(self.trunk(x).mean((1, 2))))


class KeywordSpotter(eqx.Module):
    filterbank: eqx.nn.Conv1d
    norm: eqx.nn.GroupNorm
    dilated: list[eqx.nn.Conv1d]
    readout: eqx.nn.MLP

    def __init__(self, key):
        first, last, *keys = jax.random.split(key, 5)
        self.filterbank = eqx.nn.Conv1d(1, 16, 9, stride=4, key=first)
        self.norm = eqx.nn.GroupNorm(4, 16)
        self.dilated = [
            eqx.nn.Conv1d(16, 16, 3, padding=2**i, dilation=2**i, key=k) for i, k in enumerate(keys)
        ]
        self.readout = eqx.nn.MLP(16, 5, 16, depth=1, activation=jnp.tanh, key=last)

    def classify(self, wave):
        x = jax.nn.gelu(self.norm(self.filterbank(wave[None])), approximate=False)
        for conv in self.dilated:
            x += jax.nn.gelu(conv(x), approximate=False)
        return self.readout(x.mean(-1))

    def __call__(self, waves):
        return jax.vmap(self.classify)(waves)
