"""Trains a BERT-style classifier on buckets. Run it again with more steps, and it continues.

python scripts/examples/text_classifier.py runs/made-up
python scripts/examples/text_classifier.py runs/mine --data reviews.parquet --vocab-size 30522

The data has input_ids, attention_mask and label, as a tokenizer leaves them, with no padding.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata

CLS, SEP, PRAISE, BLAME = 1, 2, 3, 4
LENGTHS, WIDTH = [32, 128], 32


def made_up_reviews(count: int) -> list[dict]:
    """Most are short. Somewhere in each is the one word that decides its label."""
    rng = np.random.default_rng(0)
    rows = []
    for length in np.minimum(2 + rng.geometric(0.04, count), 126):
        words, label = rng.integers(5, 64, length), rng.integers(2)
        words[rng.integers(length)] = PRAISE if label else BLAME
        ids = [CLS, *words.tolist(), SEP]
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "label": label})
    return rows


class Encoder(nnx.Module):
    def __init__(self, vocab_size: int, classes: int, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(vocab_size, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(max(LENGTHS), WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(3)])
        self.head = nnx.Linear(WIDTH, classes, rngs=rngs)

    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array) -> jax.Array:
        x = self.norms[0](self.words(input_ids) + self.positions(np.arange(input_ids.shape[1])))
        x = self.norms[1](x + self.attention(x, mask=attention_mask[:, None, None] > 0))
        x = self.norms[2](x + self.down(nnx.gelu(self.up(x))))
        return self.head(x[:, 0])


@nnx.jit
def summed_loss(model: Encoder, batch: dict) -> jax.Array:
    logits = model(batch["input_ids"], batch["attention_mask"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return losses.sum(where=batch["valid"])


@nnx.jit
def train_step(model: Encoder, optimizer: nnx.Optimizer, batch: dict) -> None:
    optimizer.update(model, nnx.grad(summed_loss)(model, batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--data")
    parser.add_argument("--vocab-size", type=int, default=64)
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    columns = ["input_ids", "attention_mask", "label"]
    reviews = jaxdata.as_source(options.data or made_up_reviews(3000), columns=columns)
    train, held_out = jaxdata.split(reviews, 0.05)
    mesh = Mesh(np.array(jax.devices()), "data")
    sharding, batch_size = NamedSharding(mesh, P("data")), 8 * max(jax.device_count(), 4)
    train = jaxdata.bucketed(train, LENGTHS, group=batch_size, epochs=None, overlong="truncate")
    batches = iter(jaxdata.loader(train, batch_size, sharding=sharding))
    held_out = jaxdata.padded(held_out, max(LENGTHS), overlong="truncate")
    held_out_batches = jaxdata.loader(held_out, batch_size, sharding=sharding)

    with jax.set_mesh(mesh):
        model = Encoder(options.vocab_size, options.classes, nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)

    with ocp.CheckpointManager(options.output.absolute()) as manager:
        if done := manager.latest_step() or 0:
            like = ocp.args.StandardRestore(nnx.state((model, optimizer)))
            wanted = ocp.args.Composite(state=like, data=ocp.args.JsonRestore())
            saved = manager.restore(done, args=wanted)
            nnx.update((model, optimizer), saved["state"])
            batches.set_state(saved["data"])
        for step in range(done + 1, options.steps + 1):
            train_step(model, optimizer, next(batches))
            if step % 50 == 0 or step == options.steps:
                state = ocp.args.StandardSave(nnx.state((model, optimizer)))
                data = ocp.args.JsonSave(batches.get_state())
                manager.save(step, args=ocp.args.Composite(state=state, data=data))
                loss = sum(float(summed_loss(model, batch)) for batch in held_out_batches)
                print(f"held-out loss after step {step}: {loss / len(held_out):.6f}")


if __name__ == "__main__":
    main()
