"""Supervised fine-tuning on packed rows, with the loss on the answers only.

python sft.py                  # a tiny new model, and a made-up task: sort the prompt
python sft.py --data corpus/   # chats from `jaxdata tokenize`, or an .alm
python sft.py --data corpus/ --model HuggingFaceTB/SmolLM2-135M-Instruct --output tuned
"""

import argparse
from collections.abc import Iterable
from itertools import islice

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import checkpoints, models, tokens

ANSWER, END = 10, 11


def sorting_examples(count: int) -> tokens.Corpus:
    rng = np.random.default_rng(0)
    examples = []
    for size in rng.integers(2, 7, count):
        digits = rng.integers(10, size=size).tolist()
        prompt, answer = [*digits, ANSWER], [*sorted(digits), END]
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return tokens.from_arrays(examples)


def make_loaders(corpus: tokens.Corpus, length: int, batch_size: int, mesh: Mesh) -> tuple:
    train, held_out = (
        tokens.pack(part, length, overlong="truncate") for part in jaxdata.split(corpus, 0.05)
    )
    print(f"{train.stats.documents:,} examples fill {train.stats.fill:.1%} of {len(train):,} rows")
    sharding = NamedSharding(mesh, P("data"))
    return (
        jaxdata.loader(train, batch_size, seed=0, epochs=None, sharding=sharding),
        jaxdata.loader(held_out, batch_size, sharding=sharding),
    )


def load_model(name: str | None, corpus: tokens.Corpus, mesh: Mesh) -> models.Decoder:
    if name:
        return models.from_pretrained(name, mesh=mesh)
    config = models.DecoderConfig(vocab_size=tokens.id_range(corpus)["max"] + 1)
    return models.Decoder(config, rngs=nnx.Rngs(0))


def make_optimizer(model: models.Decoder, rate: float, last_layers: int | None) -> nnx.Optimizer:
    trained = nnx.Param
    if last_layers:  # A parameter's path is a tuple, such as ("layers", 29, "up", "kernel").
        numbers = range(len(model.layers))[-last_layers:]
        trained = nnx.All(nnx.Param, nnx.Any(*map(nnx.PathContains, numbers)))
    return nnx.Optimizer(model, optax.adamw(rate), wrt=trained)


@nnx.jit(static_argnames="reduce")
def loss_of(model: models.Decoder, batch: dict, reduce: str = "mean") -> jax.Array:
    logits = model(batch["input_ids"], batch["segment_ids"], batch["positions"])
    return tokens.cross_entropy(logits, batch["target_ids"], batch["target_weights"], reduce=reduce)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: models.Decoder, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    trained = nnx.DiffState(0, optimizer.wrt)
    loss, gradients = nnx.value_and_grad(loss_of, argnums=trained)(model, batch)
    optimizer.update(model, gradients)
    return loss


def evaluate(model: models.Decoder, batches: Iterable[dict]) -> float:
    """Summed and then divided, because batches differ in their number of targets."""
    model.eval()
    totals = [(loss_of(model, batch, "sum"), batch["target_weights"].sum()) for batch in batches]
    model.train()
    loss, weight = np.sum(totals, axis=0)
    return loss / weight


def export(model: models.Decoder, folder: str, original: str) -> None:
    checkpoints.export(model, folder, like=original, dtype="float32")
    print(f"wrote {folder}")


def plot(losses: list[float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, marker=".")
    axes.set(xlabel="Step", ylabel="Loss on the answers", ylim=0)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, help="rows in a step; 8 a device by default")
    parser.add_argument("--learning-rate", type=float, help="3e-3, or 1e-4 with --model")
    parser.add_argument("--model", help="a hub id or a folder to start from")
    parser.add_argument("--last-layers", type=int, help="train only this many layers")
    parser.add_argument("--output", help="a folder for transformers; needs --model")
    parser.add_argument("--plot", help="a picture of the training loss")
    options = parser.parse_args()
    if options.output and not options.model:
        parser.error("--output needs --model, whose configuration and tokenizer it copies.")

    corpus = tokens.load(options.data) if options.data else sorting_examples(4000)
    mesh = Mesh(np.array(jax.devices()), "data")
    batch_size = options.batch_size or 8 * jax.device_count()
    batches, held_out = make_loaders(corpus, options.length, batch_size, mesh)
    with jax.set_mesh(mesh):
        model = load_model(options.model, corpus, mesh)
        rate = options.learning_rate or (1e-4 if options.model else 3e-3)
        optimizer = make_optimizer(model, rate, options.last_layers)

    print(f"held-out loss before: {evaluate(model, held_out):.3f}")
    losses = [train_step(model, optimizer, batch) for batch in islice(batches, options.steps)]
    print(f"held-out loss after: {evaluate(model, held_out):.3f}")
    if options.output:
        export(model, options.output, options.model)
    if options.plot:
        plot(losses, options.plot)


if __name__ == "__main__":
    main()
