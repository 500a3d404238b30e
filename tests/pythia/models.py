"""Small Flax models, and the values that they should give, computed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((40, 4), np.float32), RNG.standard_normal((40, 2), np.float32)


class Mlp(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.fc1, self.fc2 = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.fc2(self.dropout(nnx.relu(self.fc1(x))))


class LinenMlp(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(2, name="fc2")(linen.relu(linen.Dense(8, name="fc1")(x)))


def loss(model, batch):
    return jnp.mean((model(batch[0]) - batch[1]) ** 2)


def parameters(model):
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): np.array(each[...]) for path, each in flat}


def by_hand(weights, x=X, y=Y):
    """The activations and the gradients of `loss`."""
    hidden = x @ weights["fc1.kernel"] + weights["fc1.bias"]
    out = hidden.clip(0) @ weights["fc2.kernel"] + weights["fc2.bias"]
    outer = 2 * (out - y) / y.size
    inner = outer @ weights["fc2.kernel"].T * (hidden > 0)
    gradients = {"fc1.bias": inner.sum(0), "fc1.kernel": x.T @ inner}
    gradients |= {"fc2.bias": outer.sum(0), "fc2.kernel": hidden.clip(0).T @ outer}
    return {"fc1": hidden, "dropout": hidden.clip(0), "fc2": out}, gradients


def assert_step(source, step, expected, gradient_step=None):
    assert source.layers == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(source.get(step, name, gradient_step), value, atol=1e-5)


@nnx.jit(donate_argnums=0)
def train_step(model):
    gradients = nnx.grad(loss)(model, (X, Y))
    nnx.update(model, jax.tree.map(lambda p, g: p - g / 10, nnx.state(model, nnx.Param), gradients))
    return gradients
