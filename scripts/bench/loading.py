"""Loading

Shuffled `[32, 2048]` int32 inputs and targets, from a 200 MB uint16 file in the page cache.

- **Grain** is `source(rows).shuffle().batch().map(split)` with no threads, its fastest setting
  here. Ratios are against the faster way of running it. jaxdata reads ahead in a second thread.
- **With Grain's prefetch**, `ThreadPrefetchIterDataset` replaces ours, at the same depth.
- **nanoGPT style** stacks slices from random offsets, so it has neither epochs nor resuming.
- **memcpy** copies a batch's 512 KiB from the file in order, on one core.
- **Peak heap** is what `tracemalloc` sees. It leaves out mapped files and the batches themselves.
"""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import grain
import jax
import numpy as np
from harness import headline, in_fresh_process, peak_heap, print_table, race
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import tokens

BATCH, LENGTH = 32, 2048
TOKENS = 100_000_000
BATCHES = 3000  # About two epochs, and many times what any prefetch holds.


def ours(path: Path, sharding: NamedSharding | None = None, **options) -> Iterable[dict]:
    rows = tokens.blocks(tokens.load(path), LENGTH)
    return jaxdata.loader(rows, BATCH, seed=0, epochs=None, sharding=sharding, **options)


def split(batch: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "input_ids": batch[:, :-1].astype(np.int32),
        "target_ids": batch[:, 1:].astype(np.int32),
    }


def grain_pipelines(path: Path) -> dict[str, Callable[[], Iterable[dict]]]:
    """Both ways to run it with no threads; the faster one is the baseline."""
    stream = np.asarray(np.memmap(path, np.uint16, "r"))  # A plain array indexes faster.
    rows = np.lib.stride_tricks.sliding_window_view(stream, LENGTH + 1)[::LENGTH]
    dataset = grain.MapDataset.source(rows).shuffle(0).batch(BATCH).map(split)
    iterated = dataset.to_iter_dataset(grain.ReadOptions(0, 0))
    return {
        "Grain, iterated": lambda: itertools.chain(iterated, iterated),
        "Grain, indexed": lambda: (dataset[i] for _ in range(2) for i in range(len(dataset))),
    }


def nanogpt_style(path: Path) -> Iterator[dict]:
    """Random offsets with replacement, so no epochs and no resume. Mapped once, to be fair."""
    stream = np.asarray(np.memmap(path, np.uint16, "r"))
    rng = np.random.default_rng(0)
    while True:
        starts = rng.integers(len(stream) - LENGTH, size=BATCH).tolist()
        yield {
            "input_ids": np.stack([stream[i : i + LENGTH] for i in starts], dtype=np.int32),
            "target_ids": np.stack(
                [stream[i + 1 : i + 1 + LENGTH] for i in starts], dtype=np.int32
            ),
        }


def memcpy(path: Path) -> Callable[[], Iterator[dict]]:
    """Copies as many bytes as a batch has, in order, from the file into one buffer."""
    stream = np.asarray(np.memmap(path, np.uint8, "r"))
    buffer = np.empty(2 * BATCH * LENGTH * 4, np.uint8)

    def batches() -> Iterator[dict]:
        for start in itertools.cycle(range(0, len(stream) - len(buffer), len(buffer))):
            buffer[:] = stream[start : start + len(buffer)]
            yield {}

    return batches


def drain(make: Callable[[], Iterable[dict]], on_device: bool = False) -> Callable[[], None]:
    def run() -> None:
        for batch in itertools.islice(make(), BATCHES):
            if on_device:
                for value in batch.values():
                    value.block_until_ready()

    return run


def report(title: str, seconds: dict[str, float]) -> None:
    baseline = min(time for name, time in seconds.items() if name.startswith("Grain"))
    rows = [
        (name, f"{BATCHES * BATCH * LENGTH / time / 1e6:,.0f}", f"{baseline / time:.1f}x")
        for name, time in seconds.items()
    ]
    limit = {"memcpy": seconds["memcpy"]} if "memcpy" in seconds else {}
    simple = min(time for name, time in seconds.items() if name.startswith("nanoGPT"))
    headline(
        f"Loading {title}", seconds["jaxdata"], {"Grain": baseline, "nanoGPT style": simple}, limit
    )
    print_table(title, ("Loader", "M tokens/s", "Against Grain"), rows)


def numpy_batches(whole: Path, shards: Path) -> None:
    one, many = ours(whole), ours(shards)
    makers = {
        "jaxdata": lambda: one,
        "jaxdata, 200 shards": lambda: many,
        **grain_pipelines(whole),
        "nanoGPT style": lambda: nanogpt_style(whole),
        "memcpy": memcpy(whole),
    }
    report("NumPy batches", race({name: drain(make) for name, make in makers.items()}))


def device_batches(whole: Path, cpu_devices: int) -> None:
    jax.config.update("jax_num_cpu_devices", cpu_devices)
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "data"), P("data"))
    peers = {**grain_pipelines(whole), "nanoGPT style": lambda: nanogpt_style(whole)}
    loader = ours(whole, sharding)
    unfetched = ours(whole, sharding, prefetch_bytes=0)
    with_grains = grain.experimental.ThreadPrefetchIterDataset(unfetched, prefetch_buffer_size=16)
    makers = {"jaxdata": lambda: loader, "jaxdata, with Grain's prefetch": lambda: with_grains} | {
        f"{name} + device_put": lambda make=make: (jax.device_put(b, sharding) for b in make())
        for name, make in peers.items()
    }
    seconds = race({name: drain(make, on_device=True) for name, make in makers.items()})
    count, backend = jax.device_count(), jax.default_backend().upper()
    report(f"jax.Arrays on {count} {backend} device{'s' * (count > 1)}", seconds)


def start_up(files: dict[str, Path]) -> None:
    seconds = race({name: lambda p=path: next(iter(ours(p))) for name, path in files.items()})
    rows = [
        (
            name,
            f"{seconds[name] * 1e3:.1f}",
            f"{peak_heap(drain(lambda p=path: ours(p))) / 1e6:.1f}",
        )
        for name, path in files.items()
    ]
    print_table("Start-up", ("File", "First batch, ms", "Peak heap, MB"), rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        whole, large, shards = (Path(scratch, name) for name in ("a.bin", "b.bin", "shards"))
        stream = np.random.default_rng(0).integers(50257, size=TOKENS, dtype=np.uint16)
        stream.tofile(whole)
        shards.mkdir()
        for number, part in enumerate(np.array_split(stream, 200)):
            part.tofile(shards / f"{number}.bin")
        os.sync()  # Or the write-back would run beside the measurements.
        numpy_batches(whole, shards)
        for cpu_devices in (1, 4):
            in_fresh_process(whole, cpu_devices)
        with large.open("wb") as file:
            for _ in range(10):
                stream.tofile(file)
        os.sync()
        start_up({"200 MB": whole, "2 GB": large})


if __name__ == "__main__":
    if len(sys.argv) > 1:
        device_batches(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        main()
