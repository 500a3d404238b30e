"""Learns to predict a classifier's accuracy from its weights, after Unterthiner et al. (2020).

python predict_accuracy.py zoo/results.csv   # the zoo from `sample_data.py zoo`
"""

import argparse
from itertools import islice

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import jaxdata
from jaxdata import Source, weights

RULES = {"layers.{i}": "{i}"}


def classifier() -> nnx.Sequential:
    """The zoo's architecture, in Flax."""
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(64, 16, rngs=rngs), nnx.relu, nnx.Linear(16, 10, rngs=rngs))


def open_zoo(table: str) -> tuple[weights.Tokenizer, weights.Zoo]:
    broken = weights.survey(table).problems
    tokenizer = weights.fit(table, token_size=16, scaling="zoo", leave_out=broken)
    zoo = weights.zoo(table, tokenizer, leave_out=broken, columns=["run", "accuracy"])
    print(f"{len(zoo)} models, each of {tokenizer.num_tokens} tokens")
    return tokenizer, zoo


def versions(zoo: weights.Zoo) -> dict[str, tuple[Source, Source]]:
    """Three pairs of training and held-out rows. All three hold out the same runs."""

    def by_run(rows: Source) -> tuple[Source, Source]:
        return jaxdata.split(rows, 0.25, groups="run")

    train, held_out = by_run(zoo)
    symmetry = weights.symmetry(classifier(), np.ones((1, 64), np.float32), rules=RULES)
    reference = int(train[0]["checkpoint_id"])
    return {
        "as saved": (train, held_out),
        "aligned": by_run(symmetry.align(zoo, reference)),
        "augmented": (by_run(symmetry.permute(zoo, 0))[0], held_out),
    }


class Predictor(nnx.Module):
    def __init__(self, inputs: int, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(inputs, 128, rngs=rngs)
        self.head = nnx.Linear(128, 1, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        features = nnx.relu(self.hidden(tokens.reshape(len(tokens), -1)))
        return nnx.sigmoid(self.head(features)[:, 0])


@nnx.jit
def train_step(model: Predictor, optimizer: nnx.Optimizer, tokens, accuracy) -> None:
    def loss_of(model: Predictor) -> jax.Array:
        return optax.squared_error(model(tokens), accuracy).mean()

    optimizer.update(model, nnx.grad(loss_of)(model))


def trained(rows: Source, inputs: int, steps: int) -> Predictor:
    model = Predictor(inputs, nnx.Rngs(0))
    update = optax.adamw(optax.cosine_decay_schedule(1e-3, steps), weight_decay=1.0)
    optimizer = nnx.Optimizer(model, update, wrt=nnx.Param)
    for batch in islice(jaxdata.loader(rows, 32, seed=0, epochs=None), steps):
        train_step(model, optimizer, batch["tokens"], batch["accuracy"])
    return model


def plot(results: dict[str, tuple], path: str) -> None:
    figure = Figure((7, 2.7), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (name, (true, predicted)) in zip(panels, results.items(), strict=True):
        axes.axline((0, 0), slope=1, color="lightgrey", zorder=0)
        axes.scatter(true, predicted, s=8)
        axes.set(title=name.capitalize(), xlabel="True accuracy", xlim=(0, 1), ylim=(0, 1))
    panels[0].set(ylabel="Predicted accuracy")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="with the columns path, run and accuracy")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--plot", default="predictions.png")
    options = parser.parse_args()

    tokenizer, zoo = open_zoo(options.table)
    results = {}
    for name, (train, held_out) in versions(zoo).items():
        model = trained(train, tokenizer.mask.size, options.steps)
        rows = held_out.read(range(len(held_out)))
        true, predicted = results[name] = rows["accuracy"], np.asarray(model(rows["tokens"]))
        explained = 1 - np.square(predicted - true).mean() / true.var()
        print(f"R² on held-out runs, {name}: {explained:.2f}")
    plot(results, options.plot)


if __name__ == "__main__":
    main()
