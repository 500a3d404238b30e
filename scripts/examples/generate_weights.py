"""Trains a model that generates the weights of digit classifiers, after RPG (Wang et al., 2025).

A GRU runs over each token's position embedding and the checkpoint's id, and conditions a denoiser
that predicts the clean token. It is then asked for the zoo's own models, and for new ones, halfway
between two ids. It needs scikit-learn, for its digits.
"""

import argparse
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxdata
from jaxdata import checkpoints, weights

TOKEN_SIZE, POSITION_WIDTH, WIDTH, SAMPLING_STEPS = 128, 32, 256, 20


def classifier(seed: int) -> nnx.Sequential:
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs))


def train_zoo(size: int, images: np.ndarray, labels: np.ndarray) -> list[nnx.State]:
    graph, optimizer = nnx.graphdef(classifier(0)), optax.adam(1e-2)

    def loss(state: nnx.State) -> jax.Array:
        logits = nnx.merge(graph, state)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(_: int, carry: tuple) -> tuple:
        state, moments = carry
        updates, moments = optimizer.update(jax.grad(loss)(state), moments)
        return optax.apply_updates(state, updates), moments

    train = jax.jit(
        lambda state: jax.lax.fori_loop(0, 200, step, (state, optimizer.init(state)))[0]
    )
    return [train(nnx.state(classifier(seed))) for seed in range(size)]


class Generator(nnx.Module):
    def __init__(self, zoo_size: int, rngs: nnx.Rngs) -> None:
        self.identity = nnx.Embed(zoo_size, POSITION_WIDTH, rngs=rngs)
        self.cell = nnx.GRUCell(2 * POSITION_WIDTH, WIDTH, rngs=rngs)
        self.denoiser = nnx.Sequential(
            nnx.Linear(TOKEN_SIZE + WIDTH + 1, 2 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(2 * WIDTH, TOKEN_SIZE, rngs=rngs),
        )

    def prototypes(self, coordinates: jax.Array, identity: jax.Array) -> jax.Array:
        places = weights.sincos_2d(coordinates, POSITION_WIDTH)
        identity = jnp.broadcast_to(identity[:, None], places.shape)
        inputs = jnp.concatenate([places, 4 * identity], axis=-1).swapaxes(0, 1)
        _, outputs = jax.lax.scan(self.cell, jnp.zeros((len(places), WIDTH)), inputs)
        return outputs.swapaxes(0, 1)

    def clean(self, noisy: jax.Array, level: jax.Array, prototypes: jax.Array) -> jax.Array:
        level = jnp.broadcast_to(level, (*noisy.shape[:-1], 1))
        return self.denoiser(jnp.concatenate([noisy * jnp.cos(level), level, prototypes], axis=-1))


@nnx.jit
def train_step(model: Generator, optimizer: nnx.Optimizer, batch: dict, rngs: nnx.Rngs) -> None:
    tokens = batch["tokens"]
    level = rngs.uniform((*tokens.shape[:-1], 1)) ** 0.25 * jnp.pi / 2  # Mostly heavy noise.
    noisy = jnp.cos(level) * tokens + jnp.sin(level) * rngs.normal(tokens.shape)

    def loss(model: Generator) -> jax.Array:
        prototypes = model.prototypes(batch["coordinates"], model.identity(batch["checkpoint_id"]))
        return jnp.square(model.clean(noisy, level, prototypes) - tokens).mean(where=batch["mask"])

    optimizer.update(model, nnx.grad(loss)(model))


@nnx.jit
def sample(
    model: Generator, coordinates: jax.Array, identity: jax.Array, key: jax.Array
) -> jax.Array:
    """DDIM, from pure noise."""
    prototypes = model.prototypes(
        jnp.broadcast_to(coordinates, (len(identity), *coordinates.shape)), identity
    )

    def step(noisy: jax.Array, levels: tuple) -> tuple:
        clean = model.clean(noisy, levels[0], prototypes)
        noise = (noisy - jnp.cos(levels[0]) * clean) / jnp.sin(levels[0])
        return jnp.cos(levels[1]) * clean + jnp.sin(levels[1]) * noise, clean

    levels = jnp.linspace(jnp.pi / 2, jnp.pi / 4, SAMPLING_STEPS + 1)
    noise = jax.random.normal(key, (*prototypes.shape[:-1], TOKEN_SIZE))
    return jax.lax.scan(step, noise, (levels[:-1], levels[1:]))[1][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--align", action="store_true", help="align the zoo to its first model")
    parser.add_argument("--permute", action="store_true", help="permute it afresh in each epoch")
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    images, held_out = images.astype(np.float32) / 16, np.arange(len(labels)) % 4 == 0
    zoo = train_zoo(options.zoo_size, images[~held_out], labels[~held_out])
    tokenizer = weights.fit(zoo, token_size=TOKEN_SIZE)

    rows, symmetry = weights.zoo(zoo, tokenizer), weights.symmetry(classifier(0), images[:1])
    if options.align:
        rows = symmetry.align(rows, 0)
    if options.permute:
        rows = symmetry.permute(rows, 0)

    model, rngs = Generator(len(zoo), nnx.Rngs(0)), nnx.Rngs(1)
    schedule = optax.cosine_decay_schedule(3e-3, options.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    batches = jaxdata.loader(rows, min(len(zoo), 8), seed=0, epochs=None)
    for batch in islice(batches, options.steps):
        train_step(model, optimizer, batch, rngs)

    like = nnx.eval_shape(lambda: classifier(0))

    @jax.jit
    @jax.vmap
    def accuracy(tokens: jax.Array) -> jax.Array:
        """Of a whole batch of models at once. `restore` would take a torch zoo's names too."""
        logits = checkpoints.restore(tokenizer.decode(tokens), like)(images[held_out])
        return (logits.argmax(-1) == labels[held_out]).mean()

    known, own = rows.read(range(len(zoo)))["tokens"], model.identity(jnp.arange(len(zoo)))
    print(f"accuracy of the zoo: {accuracy(known).mean():.4f}")
    for name, identity in {"known": own, "new": (own + jnp.roll(own, 1, 0)) / 2}.items():
        samples = sample(model, tokenizer.coordinates, identity, jax.random.key(2))
        differences = (np.asarray(samples)[:, None] - known)[..., tokenizer.mask]
        nearest = np.sqrt(np.square(differences).mean(axis=-1)).min(axis=1)
        print(f"accuracy with {name} ids: {accuracy(samples).mean():.4f}")
        print(f"their distance from the nearest in the zoo: {nearest.mean():.3f}")


if __name__ == "__main__":
    main()
