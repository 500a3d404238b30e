"""Pythia

A pickle with the shapes of Pythia 410m, in the page cache.
"""

import pickle
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from harness import headline, peak_heap, print_table, race

from jaxdata import pythia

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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
