"""Pretrains a small decoder on token files. Run the same command again, and it continues.

python pretrain.py corpus/ runs/first
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure

import jaxdata
from jaxdata import tokens
from jaxdata.models import Decoder, DecoderConfig

SAVE_EVERY = 50


def make_loaders(corpus: tokens.Corpus, length: int, batch_size: int, mesh: Mesh) -> tuple:
    train, held_out = jaxdata.split(corpus, 0.05)
    train = tokens.blocks(train, length, segments=True)
    held_out = tokens.blocks(held_out, length, segments=True, tail="pad")
    sharding = NamedSharding(mesh, P("data"))
    return (
        jaxdata.loader(train, batch_size, seed=0, epochs=None, sharding=sharding),
        jaxdata.loader(held_out, batch_size, sharding=sharding),
    )


def make_model(vocab_size: int, steps: int, mesh: Mesh) -> tuple[Decoder, nnx.Optimizer]:
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 10, steps)
    update = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    with jax.set_mesh(mesh):  # The parameters are then made on the devices that get the batches.
        config = DecoderConfig(vocab_size=vocab_size, width=64, num_layers=2)
        model = Decoder(config, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, update, wrt=nnx.Param)


@nnx.jit(static_argnames="reduce")
def loss_of(model: Decoder, batch: dict, reduce: str = "mean") -> jax.Array:
    logits = model(batch["input_ids"], batch["segment_ids"], batch["positions"])
    return tokens.cross_entropy(logits, batch["target_ids"], batch["target_weights"], reduce=reduce)


@nnx.jit
def train_step(model: Decoder, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


def evaluate(model: Decoder, batches: Iterable[dict]) -> float:
    """Summed and then divided, because batches differ in their number of targets."""
    model.eval()
    totals = [(loss_of(model, batch, "sum"), batch["target_weights"].sum()) for batch in batches]
    model.train()
    loss, weight = np.sum(totals, axis=0)
    return loss / weight


def save(manager: ocp.CheckpointManager, step: int, modules: tuple, batches, losses: list) -> None:
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(nnx.state(modules)),
        data=ocp.args.JsonSave(batches.get_state()),
        log=ocp.args.JsonSave({"losses": losses}),
    )
    manager.save(step, args=items)


def resume(manager: ocp.CheckpointManager, modules: tuple, batches) -> list[float]:
    """Puts the modules and the iterator back as they were, and returns the losses so far."""
    if (step := manager.latest_step()) is None:
        return []
    items = ocp.args.Composite(
        state=ocp.args.StandardRestore(nnx.state(modules)),
        data=ocp.args.JsonRestore(),
        log=ocp.args.JsonRestore(),
    )
    saved = manager.restore(step, args=items)
    nnx.update(modules, saved["state"])
    batches.set_state(saved["data"])
    print(f"resuming after step {step}, with {saved['data']['rows']} rows read")
    return saved["log"]["losses"]


def train(model: Decoder, optimizer: nnx.Optimizer, loaders: tuple, options) -> list[float]:
    batches, held_out = iter(loaders[0]), loaders[1]
    with ocp.CheckpointManager(options.output.absolute() / "checkpoints") as manager:
        losses = resume(manager, (model, optimizer), batches)
        for step in range(len(losses) + 1, (options.stop_after or options.steps) + 1):
            losses.append(float(train_step(model, optimizer, next(batches))))
            if step % SAVE_EVERY == 0 or step == options.steps:
                save(manager, step, (model, optimizer), batches, losses)
                print(f"held-out loss after step {step}: {evaluate(model, held_out):.4f}")
    return losses


def write_losses(losses: list[float], folder: Path) -> None:
    np.savetxt(folder / "losses.txt", losses)
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses)
    axes.set(xlabel="Step", ylabel="Training loss")
    figure.savefig(folder / "pretraining.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="token files: a folder, a file or a glob")
    parser.add_argument("output", type=Path)
    parser.add_argument("--eos-id", type=int, help="ends the documents of files with no index")
    parser.add_argument("--vocab-size", type=int, help="found by reading all tokens by default")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stop-after", type=int, help="end early, with no last checkpoint")
    options = parser.parse_args()

    corpus = tokens.load(options.data, eos_id=options.eos_id)
    mesh = Mesh(np.array(jax.devices()), "data")
    loaders = make_loaders(corpus, options.length, options.batch_size, mesh)
    needed = tokens.id_range(corpus, full=not options.vocab_size)["max"] + 1
    if (vocab_size := options.vocab_size or needed) < needed:
        parser.error(f"The tokens need a --vocab-size of at least {needed}.")
    model, optimizer = make_model(vocab_size, options.steps, mesh)
    write_losses(train(model, optimizer, loaders, options), options.output)


if __name__ == "__main__":
    main()
