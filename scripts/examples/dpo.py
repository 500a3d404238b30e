"""Direct preference optimization (Rafailov et al., 2023).

python scripts/examples/dpo.py                  # a made-up task: prefer a copy of the prompt
python scripts/examples/dpo.py --data corpus/   # pairs from `jaxdata tokenize`, or an .alm
"""

import argparse
from itertools import islice

import jax
import numpy as np
import optax
from flax import nnx

import jaxdata
from jaxdata import Source, tokens
from jaxdata.models import Decoder, DecoderConfig

SIDES = ("chosen", "rejected")
BATCH_SIZE, BETA = 32, 0.1


def copying_pairs(count: int) -> tokens.Corpus:
    rng = np.random.default_rng(0)
    pairs = []
    for prompt, other in rng.integers(10, size=(count, 2, 3)).tolist():
        pair = {}
        for side, answer in zip(SIDES, (prompt, other), strict=True):
            pair[f"{side}_input_ids"] = prompt + answer
            pair[f"{side}_labels"] = [-100] * len(prompt) + answer
        pairs.append(pair)
    return tokens.from_arrays(pairs)


@nnx.jit(static_argnames="side")
def log_probability(model: Decoder, batch: dict, side: str) -> jax.Array:
    logits = model(batch[f"{side}_input_ids"], batch[f"{side}_segment_ids"])
    return -tokens.cross_entropy(logits, batch[f"{side}_target_ids"], reduce="row")


def with_references(rows: Source, model: Decoder) -> Source:
    """One pass with the starting model, which then need not be kept."""
    if "reference_chosen_logps" in rows[0]:
        return rows
    columns = {
        f"reference_{side}_logps": np.concatenate(
            [log_probability(model, batch, side) for batch in jaxdata.loader(rows, BATCH_SIZE)]
        )[: len(rows)]
        for side in SIDES
    }
    return jaxdata.attach(rows, **columns)


def margins(model: Decoder, batch: dict) -> jax.Array:
    chosen, rejected = (
        log_probability(model, batch, side) - batch[f"reference_{side}_logps"] for side in SIDES
    )
    return BETA * (chosen - rejected)


@nnx.jit
def train_step(model: Decoder, optimizer: nnx.Optimizer, batch: dict) -> None:
    def loss(model: Decoder) -> jax.Array:
        return -jax.nn.log_sigmoid(margins(model, batch)).mean(where=batch["valid"])

    optimizer.update(model, nnx.grad(loss)(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--length", type=int, default=8)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    corpus = tokens.load(options.data) if options.data else copying_pairs(2000)
    vocab_size = tokens.id_range(corpus)["max"] + 1
    model = Decoder(DecoderConfig(vocab_size=vocab_size), rngs=nnx.Rngs(0))
    rows = with_references(tokens.pairs(corpus, options.length, overlong="drop"), model)
    train, held_out = jaxdata.split(rows, 0.1)

    optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    for batch in islice(jaxdata.loader(train, BATCH_SIZE, seed=0, epochs=None), options.steps):
        train_step(model, optimizer, batch)
    held_out_batches = jaxdata.loader(held_out, BATCH_SIZE)
    won = sum((margins(model, batch) > 0).sum(where=batch["valid"]) for batch in held_out_batches)
    print(f"held-out pairs that moved towards the chosen answer: {won / len(held_out):.3f}")


if __name__ == "__main__":
    main()
