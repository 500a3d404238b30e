"""Continues the run of torch_run.py in JAX, and compares the losses with torch's. Needs no torch.

python continue_run.py run/
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import jaxdata
from jaxdata import checkpoints

RULES = {"hidden": "0", "norm": "1", "head": "3"}


class Classifier(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.LayerNorm(128, epsilon=1e-5, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(nnx.gelu(self.norm(self.hidden(images)), approximate=False))


def optax_twin(saved: dict) -> optax.GradientTransformation:
    group = saved["param_groups"][0]
    schedule = optax.cosine_decay_schedule(group["initial_lr"], saved["scheduler"]["T_max"])
    return optax.adamw(schedule, *group["betas"], group["eps"], weight_decay=group["weight_decay"])


def take_over(path: Path, saved: dict) -> tuple[Classifier, nnx.Optimizer]:
    model = checkpoints.restore(path, Classifier, rules=RULES)
    fresh = nnx.Optimizer(model, optax_twin(saved), wrt=nnx.Param)
    return model, checkpoints.restore_optimizer(path, fresh, model, rules=RULES)


def remaining_batches(folder: Path, saved: dict):
    rows = jaxdata.select(folder / "data.npz", np.load(folder / "order.npy"))
    batch_size = saved["arguments"]["batch_size"]
    batches = iter(jaxdata.loader(rows, batch_size))  # With no seed, it keeps that order.
    batches.seek(saved["step"] * batch_size)
    return batches


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    def loss_of(model: Classifier) -> jax.Array:
        logits = model(batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def forget_moments(optimizer: nnx.Optimizer) -> None:
    """What loading only the weights gives. The schedule stays at torch's step."""
    adam = nnx.state(optimizer.opt_state[0])
    nnx.update(optimizer.opt_state[0], jax.tree.map(jnp.zeros_like, adam))


def plot(expected: np.ndarray, runs: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((6, 3), layout="constrained")
    axes, steps = figure.subplots(), np.arange(1, len(expected) + 1)
    axes.semilogy(steps, expected, color="lightgrey", linewidth=5, label="torch")
    for name, losses in runs.items():
        axes.plot(steps[-len(losses) :], losses, linewidth=1.2, label=f"JAX, {name}")
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    saved = checkpoints.metadata(folder / "checkpoint.pt")
    print(f"torch stopped at step {saved['step']}, at a rate of {saved['learning_rate']:.5f}")
    expected, runs = np.loadtxt(folder / "losses.txt"), {}
    for name in "with the moments", "without the moments":
        model, optimizer = take_over(folder / "checkpoint.pt", saved)
        if name == "without the moments":
            forget_moments(optimizer)
        batches = remaining_batches(folder, saved)
        runs[name] = np.array([train_step(model, optimizer, batch) for batch in batches])
        difference = np.abs(runs[name] - expected[saved["step"] :]).max()
        print(f"largest difference from torch's losses, {name}: {difference:.1e}")
    plot(expected, runs, folder / "continued.png")


if __name__ == "__main__":
    main()
