"""Trains a tiny Flax decoder at two learning rates, records both runs, and plots them side by side.

python training_dynamics.py runs/
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx

from jaxdata import models, pythia, tokens

LENGTH = 32
RATES = (3e-3, 3e-4)
METRICS = ("debiased_cka", "pwcca", "stable_rank", "relative_distance", "gradient_similarity")
TEXT = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)


def rows(text: np.ndarray, count: int, seed: int) -> np.ndarray:
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH - 1, size=(count, 1))
    return text[starts + np.arange(LENGTH + 1)]


def make_recorder(folder: Path) -> pythia.Recorder:
    held_out = rows(TEXT[-20_000:], 32, seed=0)
    return pythia.Recorder(
        folder, layers=["*.out", "*.down"], every="doubling", batch=held_out, num_gradient_steps=2
    )


def loss_of(model: models.Decoder, ids: jax.Array) -> jax.Array:
    return tokens.cross_entropy(model(ids[:, :-1]), ids[:, 1:])


loss_and_gradients = nnx.jit(nnx.value_and_grad(loss_of))
update = nnx.jit(nnx.Optimizer.update)


def train(folder: Path, rate: float, steps: int) -> None:
    model = models.Decoder(models.DecoderConfig(vocab_size=256, num_layers=4), rngs=nnx.Rngs(0))
    optimizer, losses = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param), []
    with make_recorder(folder) as recorder:
        for step in range(steps + 2):  # The last recording also needs the next step's gradients.
            loss, gradients = loss_and_gradients(model, rows(TEXT[:-20_000], 16, seed=step))
            recorder.record(step, model, gradients)
            update(optimizer, model, gradients)
            losses.append(loss)
    print(f"at rate {rate}, the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")


def plot(metric: str, folders: dict[str, Path], path: Path) -> None:
    tables = {label: pythia.analyze(metric, pythia.run(each)) for label, each in folders.items()}
    pythia.side_by_side(tables).save(path)
    print(f"wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--metrics", nargs="+", default=METRICS, help="each gets a picture")
    options = parser.parse_args()

    folders = {f"rate {rate}": options.root / f"rate_{rate}" for rate in RATES}
    for folder, rate in zip(folders.values(), RATES, strict=True):
        train(folder, rate, options.steps)
    for metric in options.metrics:
        plot(metric, folders, options.root / f"{metric}.png")


if __name__ == "__main__":
    main()
