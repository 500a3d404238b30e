"""Loading

Shuffled `[32, 2048]` int32 inputs and targets, from a 200 MB uint16 file in the page cache. Each
round opens the file, builds the loader and takes its first 600 batches, so no row comes twice. The
allocator is the default one.

- **Grain** is `source(rows).shuffle().batch().map(split)` with no threads, its fastest setting
  here. Ratios are against the faster way of running it. jaxdata reads ahead in a second thread.
- **200 shards** are opened anew in each round, which takes most of its time.
- **With Grain's prefetch**, `ThreadPrefetchIterDataset` replaces ours, at the same depth.
- **nanoGPT style** stacks slices from random offsets, so it has neither epochs nor resuming.
- **memcpy** maps the file and copies a batch's 512 KiB from it in order, on one core.
- **A cold file** has 2 GB, and leaves the page cache before each round. The disk is virtual. Its
  own rate is that of `O_DIRECT` reads of each row's two pages, from the best number of threads.
- **Peak heap** is what `tracemalloc` sees. It leaves out mapped files and the batches themselves.
"""

import functools
import gc
import itertools
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
BATCHES, COLD_BATCHES = 600, 200


def ours(path: Path, sharding: NamedSharding | None = None, **options) -> Iterable[dict]:
    rows = tokens.blocks(tokens.load(path), LENGTH)
    return jaxdata.loader(rows, BATCH, **{"seed": 0, "sharding": sharding} | options)


def split(batch: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "input_ids": batch[:, :-1].astype(np.int32),
        "target_ids": batch[:, 1:].astype(np.int32),
    }


def grain_dataset(path: Path, shuffle: bool = True) -> grain.MapDataset:
    stream = np.asarray(np.memmap(path, np.uint16, "r"))  # A plain array indexes faster.
    rows = grain.MapDataset.source(
        np.lib.stride_tricks.sliding_window_view(stream, LENGTH + 1)[::LENGTH]
    )
    return (rows.shuffle(0) if shuffle else rows).batch(BATCH).map(split)


def grain_pipelines(path: Path) -> dict[str, Callable[[], Iterable[dict]]]:
    """Both ways to run it with no threads; the faster one is the baseline."""
    return {
        "Grain, iterated": lambda: grain_dataset(path).to_iter_dataset(grain.ReadOptions(0, 0)),
        "Grain, indexed": lambda: map(grain_dataset(path).__getitem__, itertools.count()),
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


def memcpy(path: Path) -> Iterator[dict]:
    """Copies as many bytes as a batch has, in order, from the file into one buffer."""
    stream = np.asarray(np.memmap(path, np.uint8, "r"))
    buffer = np.empty(2 * BATCH * LENGTH * 4, np.uint8)
    for start in itertools.cycle(range(0, len(stream) - len(buffer), len(buffer))):
        buffer[:] = stream[start : start + len(buffer)]
        yield {}


def drain(
    make: Callable[[], Iterable[dict]], on_device: bool = False, batches: int = BATCHES
) -> Callable[[], None]:
    def run() -> None:
        for batch in itertools.islice(make(), batches):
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
    makers = {
        "jaxdata": lambda: ours(whole),
        "jaxdata, 200 shards": lambda: ours(shards),
        **grain_pipelines(whole),
        "nanoGPT style": lambda: nanogpt_style(whole),
        "memcpy": lambda: memcpy(whole),
    }
    report("NumPy batches", race({name: drain(make) for name, make in makers.items()}, tuned=False))


def device_batches(whole: Path, cpu_devices: int) -> None:
    jax.config.update("jax_num_cpu_devices", cpu_devices)
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "data"), P("data"))
    peers = {**grain_pipelines(whole), "nanoGPT style": lambda: nanogpt_style(whole)}

    def with_grains() -> Iterable[dict]:
        unfetched = ours(whole, sharding, prefetch_bytes=0)
        return grain.experimental.ThreadPrefetchIterDataset(unfetched, prefetch_buffer_size=16)

    makers = {
        "jaxdata": lambda: ours(whole, sharding),
        "jaxdata, with Grain's prefetch": with_grains,
    } | {
        f"{name} + device_put": lambda make=make: (jax.device_put(b, sharding) for b in make())
        for name, make in peers.items()
    }
    seconds = race({name: drain(make, True) for name, make in makers.items()}, tuned=False)
    count, backend = jax.device_count(), jax.default_backend().upper()
    report(f"jax.Arrays on {count} {backend} device{'s' * (count > 1)}", seconds)


def bytes_from_disk() -> int:
    return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])


def direct_reads(path: Path, threads: int) -> None:
    pages = np.random.default_rng(0).integers(
        path.stat().st_size // 4096 - 2, size=COLD_BATCHES * BATCH
    )

    def read(own: np.ndarray) -> None:
        buffer = [mmap.mmap(-1, 8192)]  # Aligned, as direct reads need.
        for page in own.tolist():
            os.preadv(descriptor, buffer, page * 4096)

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, np.array_split(pages, threads)))
    os.close(descriptor)


def cold_file(path: Path) -> None:
    def with_grain(threads: int, shuffle: bool = True) -> Iterable[dict]:
        return grain_dataset(path, shuffle).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))

    def empty_cache() -> None:
        gc.collect()  # Pages stay while a mapping holds them.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def counted(name: str, run: Callable[[], None]) -> None:
        before = bytes_from_disk()
        run()
        read[name] = bytes_from_disk() - before

    read: dict[str, int] = {}
    shuffled = {
        "jaxdata": lambda: ours(path),
        "Grain": lambda: with_grain(0),
        "Grain, 16 threads": lambda: with_grain(16),
    }
    in_order = {
        "jaxdata, in order": lambda: ours(path, seed=None),
        "Grain, in order": lambda: with_grain(0, shuffle=False),
    }
    counts = dict.fromkeys(in_order, 10 * COLD_BATCHES)
    runs = {name: drain(make, batches=COLD_BATCHES) for name, make in shuffled.items()}
    runs |= {
        f"The disk, {n} threads": functools.partial(direct_reads, path, n) for n in (4, 16, 64)
    }
    runs |= {name: drain(make, batches=counts[name]) for name, make in in_order.items()}
    runs = {name: functools.partial(counted, name, run) for name, run in runs.items()}
    seconds = race(runs, rounds=3, tuned=False, before_each=empty_cache)
    disks = sorted((name for name in seconds if name.startswith("The disk")), key=seconds.get)
    peer = min(seconds["Grain"], seconds["Grain, 16 threads"])
    headline(
        "Loading from a cold disk",
        seconds["jaxdata"],
        {"Grain": peer},
        {"The disk": seconds[disks[0]]},
    )
    rows = {
        name: counts.get(name, COLD_BATCHES) * BATCH for name in seconds if name not in disks[1:]
    }
    table = [
        (name, f"{count / seconds[name]:,.0f}", f"{read[name] / (count * 2 * LENGTH):.1f}x")
        for name, count in rows.items()
    ]
    print_table("A cold file", ("Loader", "Rows a second", "Bytes read, against the rows'"), table)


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
        cold_file(large)
        start_up({"200 MB": whole, "2 GB": large})


if __name__ == "__main__":
    if len(sys.argv) > 1:
        device_batches(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        main()
