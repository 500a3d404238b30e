"""Trains two MLPs apart, and plots the loss on the line between them, before and after alignment.

python scripts/examples/rebasin.py --output barrier.png

This is the first experiment of Git Re-Basin (Ainsworth et al., 2023), on the UCI handwritten
digits that come with scikit-learn.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxdata
from jaxdata import weights

SHARES = np.linspace(0, 1, 21)


def mlp(width: int, rngs: nnx.Rngs) -> nnx.Sequential:
    layers = []
    for inputs in (64, width, width):
        layers += [nnx.Linear(inputs, width, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers, nnx.Linear(width, 10, rngs=rngs))


@nnx.jit
def loss(model: nnx.Module, rows: dict) -> jax.Array:
    logits = model(rows["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows["label"]).mean()


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict) -> None:
    optimizer.update(model, nnx.grad(loss)(model, batch))


def trained(rows: dict, width: int, seed: int) -> nnx.Sequential:
    model = mlp(width, nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    for batch in jaxdata.loader(rows, 64, seed=seed, epochs=30, drop_remainder=True):
        train_step(model, optimizer, batch)
    return model


def losses_between(one: nnx.Module, other: nnx.Module, rows: dict) -> np.ndarray:
    mixed = (optax.incremental_update(other, one, share) for share in SHARES)
    return np.array([loss(each, rows) for each in mixed])


def barrier(losses: np.ndarray) -> float:
    """How far the loss rises above the straight line between its ends."""
    return (losses - np.interp(SHARES, [0, 1], losses[[0, -1]])).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 1])
    parser.add_argument("--output", default="barrier.png")
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    images, held_out = images.astype(np.float32) / 16, np.arange(len(labels)) % 4 == 0
    train, test = ({"image": images[own], "label": labels[own]} for own in (~held_out, held_out))
    one, other = (trained(train, options.width, seed) for seed in options.seeds)

    symmetry = weights.symmetry(one, images[:1])
    aligned = symmetry.align(other, one)
    print(symmetry, end="\n\n")

    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, model in {"as trained": other, "aligned": aligned}.items():
        losses = losses_between(one, model, test)
        axes.plot(SHARES, losses, label=name)
        print(f"barrier {name}: {barrier(losses):.4f}")
    axes.set(xlabel="Share of the second model", ylabel="Held-out loss", ylim=0)
    axes.legend()
    figure.savefig(options.output)


if __name__ == "__main__":
    main()
