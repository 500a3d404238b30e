"""Small models whose symmetries can be told by reading them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

X = np.random.default_rng(0).standard_normal((3, 5), np.float32)
IMAGES = np.random.default_rng(0).standard_normal((2, 6, 6, 3), np.float32)
IDS = np.random.default_rng(0).integers(11, size=(2, 7))


def randomized(model, seed=0):
    """Biases, scales and statistics begin all equal, and would then hide a missed axis."""
    rng = np.random.default_rng(seed)

    def new(path, x):
        noise = rng.normal(0, 0.4, x.shape).astype(np.float32)
        return jnp.asarray(np.exp(noise) if "'var'" in jax.tree_util.keystr(path) else noise)

    state = nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))
    nnx.update(model, jax.tree.map_with_path(new, state))
    model.eval()
    return model


class Mlp(nnx.Module):
    def __init__(self, *widths, between=nnx.relu, shrink=1):
        rngs, self.between = nnx.Rngs(0), between
        sizes = zip((5, *(each // shrink for each in widths)), (*widths, 2), strict=True)
        self.layers = nnx.List(nnx.Linear(*both, rngs=rngs) for both in sizes)

    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = self.between(layer(x))
        return self.layers[-1](x)


class Cnn(nnx.Module):
    """A residual stream of 8, a block of 6, two groups of 4 to 5, and a flatten."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.up = nnx.Conv(8, 6, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.down = nnx.Conv(6, 8, (1, 1), rngs=rngs)
        self.grouped = nnx.Conv(8, 10, (3, 3), feature_group_count=2, rngs=rngs)
        self.head = nnx.Linear(10 * 3 * 3, 4, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.stem(x))
        x += self.down(nnx.relu(self.norm(self.up(x))))
        x = nnx.max_pool(nnx.relu(self.grouped(x)), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


class Layer(nnx.Module):
    """Two key heads of 5 units, each with three query heads."""

    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(12, rngs=rngs)
        self.q = nnx.Linear(12, 30, rngs=rngs)
        self.k = nnx.Linear(12, 10, rngs=rngs)
        self.v = nnx.Linear(12, 10, rngs=rngs)
        self.out = nnx.Linear(30, 12, rngs=rngs)
        self.up = nnx.Linear(12, 16, rngs=rngs)
        self.down = nnx.Linear(16, 12, rngs=rngs)

    def __call__(self, x):
        q, k, v = (f(self.norm(x)).reshape(*x.shape[:2], -1, 5) for f in (self.q, self.k, self.v))
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += self.out(heads.reshape(*x.shape[:2], -1))
        return x + self.down(nnx.gelu(self.up(x)))


class Transformer(nnx.Module):
    """Two scanned layers, and a head that is tied to the embedding."""

    def __init__(self):
        self.embed = nnx.Embed(11, 12, rngs=nnx.Rngs(0))
        self.layers = nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0))
        )

    def __call__(self, ids):
        run = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
        return self.embed.attend(run(self.embed(ids), self.layers))


MODELS = {
    "mlp": (lambda: Mlp(8, 6), X),
    "cnn": (Cnn, IMAGES),
    "transformer": (Transformer, IDS),
}


def leaves(model):
    return [np.asarray(each) for each in jax.tree.leaves(nnx.state(model))]


def distance(one, other):
    return sum(np.square(a - b).sum() for a, b in zip(leaves(one), leaves(other), strict=True))
