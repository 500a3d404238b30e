"""Trains a tiny Flax decoder at two learning rates, records both runs, and plots them side by side.

python scripts/examples/training_dynamics.py run/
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


def loss(model: models.Decoder, ids: jax.Array) -> jax.Array:
    return tokens.cross_entropy(model(ids[:, :-1]), ids[:, 1:]).mean()


loss_and_gradients = nnx.jit(nnx.value_and_grad(loss))
update = nnx.jit(nnx.Optimizer.update)


def train(folder: Path, rate: float, steps: int) -> list[float]:
    model = models.Decoder(models.DecoderConfig(vocab_size=256, num_layers=4), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)
    held_out, losses = rows(TEXT[-20_000:], 32, seed=0), []
    with pythia.Recorder(
        folder, ["*.out", "*.down"], every="doubling", batch=held_out, gradient_steps=2
    ) as recorder:
        for step in range(steps + 2):
            value, gradients = loss_and_gradients(model, rows(TEXT[:-20_000], 16, seed=step))
            recorder.record(step, model, gradients)
            update(optimizer, model, gradients)
            losses.append(value)
    return list(map(float, losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--steps", type=int, default=512)
    options = parser.parse_args()

    folders = {f"rate {rate}": options.root / f"rate_{rate}" for rate in RATES}
    losses = [
        train(f, rate, options.steps) for f, rate in zip(folders.values(), RATES, strict=True)
    ]
    print(f"loss at first: {losses[0][0]:.3f}\nloss at last: {losses[0][-1]:.3f}")
    for metric in METRICS:
        tables = {label: pythia.analyze(metric, folder) for label, folder in folders.items()}
        pythia.side_by_side(tables).save(options.root / f"{metric}.png")
        print(f"mean {metric} at first: {next(iter(tables.values())).values[:, 0].mean():.3f}")


if __name__ == "__main__":
    main()
