"""Supervised fine-tuning on packed rows, with the loss on the answers only.

python scripts/examples/sft.py                  # a made-up task: sort the prompt
python scripts/examples/sft.py --data corpus/   # chats from `jaxdata tokenize`, or an .alm
"""

import argparse
from itertools import islice

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import tokens
from jaxdata.models import Decoder, DecoderConfig

ANSWER, END = 10, 11


def sorting_examples(count: int) -> tokens.Corpus:
    rng = np.random.default_rng(0)
    examples = []
    for size in rng.integers(2, 7, count):
        digits = rng.integers(10, size=size).tolist()
        prompt, answer = [*digits, ANSWER], [*sorted(digits), END]
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return tokens.from_arrays(examples)


@nnx.jit(static_argnames="reduce")
def loss_of(model: Decoder, batch: dict, reduce: str = "mean") -> jax.Array:
    logits = model(batch["input_ids"], batch["segment_ids"], batch["positions"])
    return tokens.cross_entropy(logits, batch["target_ids"], batch["target_weights"], reduce=reduce)


@nnx.jit
def train_step(model: Decoder, optimizer: nnx.Optimizer, batch: dict) -> None:
    optimizer.update(model, nnx.grad(loss_of)(model, batch))


def evaluate(model: Decoder, batches) -> float:
    """Summed and then divided, because batches differ in their number of targets."""
    totals = [(loss_of(model, batch, "sum"), batch["target_weights"].sum()) for batch in batches]
    loss, weight = np.sum(totals, axis=0)
    return loss / weight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    corpus = tokens.load(options.data) if options.data else sorting_examples(4000)
    train, held_out = (
        tokens.pack(part, options.length, overlong="truncate")
        for part in jaxdata.split(corpus, 0.05)
    )
    print(f"{train.stats.documents:,} examples fill {train.stats.fill:.1%} of {len(train):,} rows")
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "data"), P("data"))
    batch_size = 8 * jax.device_count()
    batches = jaxdata.loader(train, batch_size, seed=0, epochs=None, sharding=sharding)
    held_out_batches = jaxdata.loader(held_out, batch_size, sharding=sharding)

    vocab_size = tokens.id_range(corpus)["max"] + 1
    model = Decoder(DecoderConfig(vocab_size=vocab_size), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    print(f"held-out loss before: {evaluate(model, held_out_batches):.3f}")
    for batch in islice(batches, options.steps):
        train_step(model, optimizer, batch)
    print(f"held-out loss after: {evaluate(model, held_out_batches):.3f}")


if __name__ == "__main__":
    main()
