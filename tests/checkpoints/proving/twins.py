"""A small encoder and a small CNN, into whose Flax halves faults can be put."""

import functools

import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jaxdata import checkpoints
from tests.optional import torch

IDS = np.random.default_rng(0).integers(0, 20, (2, 6), np.int32)
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 6, 8), np.float32)

BLOCK = {"norm": "ln", "wq": "q", "wk": "k", "wv": "v", "wo": "o"}
BLOCK |= {"w1": "gate", "w3": "up", "w2": "down"}
CNN = {"a": "conv", "b": "bn", "c": checkpoints.flattened("fc", (4, 3, 4))}


def torch_model(name):
    from tests.checkpoints.proving import torch_twins  # Its classes need torch.

    model, rng = getattr(torch_twins, name)(), np.random.default_rng(0)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            is_scale = key.endswith(("var", "ln.weight", "bn.weight"))
            tensor.copy_(torch.tensor(rng.normal(float(is_scale), 0.3, tensor.shape)))
    return model.eval()


@functools.cache
def trace_of(name):
    return checkpoints.record(torch_model(name), torch.tensor(IDS if name == "Encoder" else IMAGES))


def encoder_rules(blocks="blocks.{i}", **changes):
    rules = {f"{blocks}.{ours}": f"layers.{{i}}.{theirs}" for ours, theirs in BLOCK.items()}
    rules[f"{blocks}.rms"] = checkpoints.shifted("layers.{i}.post", 1)
    rules |= {f"{blocks}.{ours}": theirs for ours, theirs in changes.items()}
    return rules | {"tok": "embed", "out": "head"}


class Block(nnx.Module):
    def __init__(self, rngs, epsilon=1e-5, approximate=False, scale=8**-0.5, training=False):
        self.approximate, self.scale = approximate, scale
        self.norm, self.rms = (
            nnx.LayerNorm(8, epsilon=epsilon, rngs=rngs),
            nnx.RMSNorm(8, rngs=rngs),
        )
        self.wq, self.wk, self.wv, self.wo = (nnx.Linear(8, 8, rngs=rngs) for _ in range(4))
        self.w1, self.w3 = (nnx.Linear(8, 12, rngs=rngs) for _ in range(2))
        self.w2 = nnx.Linear(12, 8, rngs=rngs)
        self.drop = nnx.Dropout(0.5, deterministic=not training, rngs=rngs)

    def __call__(self, x):
        h = self.norm(x)
        x += self.wo(nnx.softmax(self.wq(h) @ self.wk(h).mT * self.scale) @ self.wv(h))
        h = self.rms(x)
        return x + self.drop(self.w2(nnx.gelu(self.w1(h), self.approximate) * self.w3(h)))


class Encoder(nnx.Module):
    """The faults go into its second block."""

    def __init__(self, labels=5, **faults):
        rngs = nnx.Rngs(0)
        self.tok, self.out = nnx.Embed(20, 8, rngs=rngs), nnx.Linear(8, labels, rngs=rngs)
        self.blocks = nnx.List([Block(rngs), Block(rngs, **faults), Block(rngs)])

    def __call__(self, ids):
        return self.out(functools.reduce(lambda x, block: block(x), self.blocks, self.tok(ids)))


class Scanned(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tok, self.out = nnx.Embed(20, 8, rngs=rngs), nnx.Linear(8, 5, rngs=rngs)
        self.blocks = nnx.vmap(Block)(rngs.split(3))

    def __call__(self, ids):
        run = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.out(run(self.tok(ids), self.blocks))


class Cnn(linen.Module):
    padding: object = 1
    training: bool = False

    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 3), 2, self.padding, name="a")(x)
        x = linen.relu(linen.BatchNorm(not self.training, name="b")(x))
        return linen.Dense(5, name="c")(jnp.reshape(x, (len(x), -1)))


def cnn_like(**faults):
    return Cnn(**faults), IMAGES.transpose(0, 2, 3, 1)


def two_heads(theirs, ours):
    """A trace and its restored twin, which end in these functions of two layers' outputs."""
    from tests.checkpoints.proving.torch_twins import TwoHeads

    class Twin(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.Linear(5, 4, rngs=nnx.Rngs(0)) for _ in range(2))

        def __call__(self, x):
            return ours(self.a(x), self.b(x))

    torch.manual_seed(0)
    trace = checkpoints.record(TwoHeads(theirs), torch.randn(3, 5))
    return trace, checkpoints.restore(trace, Twin)
