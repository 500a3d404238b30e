"""Pythia

A pickle with the shapes of Pythia 410m, in the page cache; and a `Recorder` in a Flax loop.
"""

import functools
import itertools
import os
import pickle
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import nnx
from harness import headline, peak_heap, print_table, race

from jaxdata import models, pythia, tokens

sys.path.append(str(Path(__file__).parents[2]))
from tests.servers import serving

WIDTH, DEPTH = 1024, 24  # Pythia 410m.
SHAPES = {
    "attention.query_key_value": (3, 1),
    "attention.dense": (1, 1),
    "mlp.dense_4h_to_h": (1, 4),
}
LAYER = "gpt_neox.layers.12.attention.query_key_value"


def main(root: Path) -> None:
    path = root / "models/410m/checkpoint_0/checkpoint_weights.pickle"
    path.parent.mkdir(parents=True)
    shapes = {
        f"gpt_neox.layers.{i}.{name}": each for i in range(DEPTH) for name, each in SHAPES.items()
    }
    with path.open("wb") as stream:
        pickle.dump({n: torch.randn(a * WIDTH, b * WIDTH) for n, (a, b) in shapes.items()}, stream)

    def ours(root: object = root) -> np.ndarray:
        return pythia.metrics("weights", "410m", root=root).get(0, LAYER)

    def stock() -> torch.Tensor:
        with path.open("rb") as stream:
            return pickle.load(stream)[LAYER]

    np.testing.assert_array_equal(layer := ours(), stock())
    contenders = {
        "jaxdata: list, index and read": ours,
        "`pickle.load`": stock,
        "Only reading that many bytes": lambda: np.fromfile(path, np.uint8, layer.nbytes),
    }
    # Before the race, which tunes the allocator to keep the memory that is freed.
    fresh = min(timeit.repeat(stock, number=1, repeat=3))
    seconds = race(contenders, rounds=15)
    own, peer, limit = seconds.values()
    headline("One layer of a pickle", own, {"`pickle.load`": peer}, {"Reading its bytes": limit})
    print_table(
        f"One layer of {layer.nbytes / 1e6:.1f} MB, of {path.stat().st_size / 1e6:.0f} MB",
        ["", "ms", "Against `pickle.load`", "Peak heap, MB"],
        [
            [
                name,
                f"{1e3 * time:,.1f}",
                f"{seconds['`pickle.load`'] / time:.0f}x",
                f"{peak_heap(contenders[name]) / 1e6:.1f}",
            ]
            for name, time in seconds.items()
        ],
    )
    print(f"\nWith the allocator as it comes, `pickle.load` takes {fresh / own:.0f} times ours.")
    with serving(root, latency=0.03) as server:
        time = race({"": lambda: ours(server.url)}, rounds=2)[""]
    print(f"From a server that waits 30 ms: {time:.2f} s, and {server.sent / 2e6:.1f} MB fetched.")


def recording(root: Path, width: int = 512, depth: int = 6, rounds: int = 5) -> None:
    config = models.DecoderConfig(vocab_size=8192, width=width, num_layers=depth, num_heads=8)
    model = models.Decoder(config, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)
    ids = np.random.default_rng(0).integers(8192, size=(8, 129))

    def loss(model: models.Decoder, ids: jax.Array) -> jax.Array:
        return tokens.cross_entropy(model(ids[:, :-1]), ids[:, 1:]).mean()

    @nnx.jit
    def train(model: models.Decoder, optimizer: nnx.Optimizer) -> jax.Array:
        value, gradients = nnx.value_and_grad(loss)(model, ids)
        optimizer.update(model, gradients)
        return value

    train(model, optimizer).block_until_ready()
    step = race({"": lambda: train(model, optimizer).block_until_ready()}, rounds)[""]
    choices = {
        "All weights": {},
        "Weights of one projection in each layer": {"layers": "*.down"},
        "Those, with their activations and gradients on a batch": {
            "layers": "*.down",
            "batch": ids,
            "loss": loss,
        },
    }
    rows = []
    for number, (name, options) in enumerate(choices.items()):
        recorder, steps = pythia.Recorder(root / str(number), **options), itertools.count()

        def record(recorder: pythia.Recorder = recorder, steps: Any = steps) -> None:
            recorder.record(next(steps), model)

        record(), recorder.wait()  # It compiles once.
        size = sum(path.stat().st_size for path in (root / str(number)).rglob("*.safetensors"))
        held = race({"": record}, rounds, before_each=recorder.wait)[""]
        recorder.wait()
        stored = race({"": lambda r=recorder, f=record: (f(), r.wait())}, rounds)[""]
        plain = race({"": functools.partial(write, root / "plain", os.urandom(size))}, rounds)[""]
        times = (f"{1e3 * each:,.0f}" for each in (held, stored, plain))
        rows.append([name, f"{size / 1e6:.0f}", *times, f"{held / step:.2f}"])
    header = ["", "MB", "Loop waits, ms", "Stored after, ms", "Only writing, ms", "Wait, in steps"]
    print_table(f"One recording, where a training step takes {1e3 * step:,.0f} ms", header, rows)

    recorder, steps, calls = pythia.Recorder(root / "idle", steps=0), itertools.count(), 100_000
    recorder.record(next(steps), model), recorder.wait()
    idle = min(timeit.repeat(lambda: recorder.record(next(steps), model), number=calls, repeat=5))
    print(f"\nAt a step that is not due, `record` takes {1e6 * idle / calls:.1f} microseconds.")


def write(path: Path, data: bytes) -> None:
    with path.open("wb") as stream:
        stream.write(data)
        os.fsync(stream.fileno())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
        recording(Path(scratch))
