"""Buckets and many hosts

The same 200 MB file and `[32, 2048]` batches, from an HTTP server on loopback that waits 30 ms
before each answer and shares the two cores. A real network's bandwidth is not modelled.

Packed rows are `tokens.pack(..., group_size=256)` of documents that average 450 tokens, and are
99.0% full. They have five arrays where blocks have two. With "one huge document", that holds a
tenth of the tokens, so its group's rows lie scattered over 20 MB.

Hosts are simulated in one process: the loader is the first of a mesh with one device a host, and
the copy to the device is left out. From the server, it has `shuffle_block=256` and
`interleave=batch_size`, and the file is listed 40 times, so that 64 hosts have an epoch of 950
steps. A host's own rows are 131 kB a step.
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import fsspec
import jax
import numpy as np
from harness import headline, print_table, race
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import tokens

sys.path.append(str(Path(__file__).parents[2]))
from tests.servers import serving

BATCH, LENGTH, TOKENS = 32, 2048, 100_000_000
LATENCY, HOSTS, COPIES = 0.030, 256, 40


def serve(folder: Path, pipe) -> None:
    """In a process of its own. Answers each message with the requests and bytes so far."""
    with serving(folder, LATENCY) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send((server.requests.total(), server.sent))


def drain(dataset, batches: int):
    return lambda: sum(1 for _ in itertools.islice(dataset, batches))


def packed(paths: str | list[str]):
    return tokens.pack(tokens.load(paths, eos_id=0), LENGTH, group_size=256)


def throughput(url: str, uneven: str) -> None:
    rows = tokens.blocks(tokens.load(url), LENGTH)
    system, rng = fsspec.filesystem("http"), np.random.default_rng(0)

    def ranges(starts: np.ndarray, size: int) -> list[bytes]:
        urls, stops = [url] * len(starts), (starts + size).tolist()
        return system.cat_ranges(urls, starts.tolist(), stops, batch_size=64, on_error="raise")

    row_bytes = 2 * LENGTH
    contenders = {
        "jaxdata, `shuffle_block=256`": (
            1500,
            drain(jaxdata.loader(rows, BATCH, seed=0, shuffle_block=256), 1500),
        ),
        "jaxdata, `shuffle_block=256`, packed rows": (
            1500,
            drain(jaxdata.loader(packed(url), BATCH, seed=0, shuffle_block=256), 1500),
        ),
        "The same, with one huge document": (
            1500,
            drain(jaxdata.loader(packed(uneven), BATCH, seed=0, shuffle_block=256), 1500),
        ),
        "jaxdata, full shuffle": (64, drain(jaxdata.loader(rows, BATCH, seed=0), 64)),
        "fsspec `cat_ranges`, random rows, 64 at a time": (
            64,
            lambda: ranges(rng.integers(len(rows), size=64 * BATCH) * row_bytes, row_bytes + 2),
        ),
        "Only downloading the file, 64 x 1 MB at a time": (
            1500,
            lambda: ranges(np.arange(1500 // 8) << 20, 1 << 20),
        ),
    }
    seconds = race({name: run for name, (_, run) in contenders.items()}, rounds=3)
    table = [
        (name, f"{batches * BATCH * LENGTH / seconds[name] / 1e6:.1f}")
        for name, (batches, _) in contenders.items()
    ]
    blocks, *_, full, ranged, download = (seconds[name] / n for name, (n, _) in contenders.items())
    headline(
        "From a server, in blocks",
        blocks,
        {"fsspec, random rows": ranged},
        {"Downloading": download},
    )
    headline("From a server, fully shuffled", full, {"fsspec, random rows": ranged}, {})
    print_table("At 30 ms a request", ("Reader", "M tokens/s"), table)


def as_one_of(hosts: int, rows, **options):
    """The loader of the first host, with one device each, less the copy to that device."""
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:hosts]), "data"), P("data"))

    def own_indices(self, shape):
        return dict([next(iter(self.devices_indices_map(shape).items()))])

    with mock.patch.object(NamedSharding, "addressable_devices_indices_map", own_indices):
        dataset = jaxdata.loader(
            rows, BATCH * hosts, sharding=sharding, prefetch_bytes=0, **{"epochs": None} | options
        )
    dataset._batches.placement._placed = dict
    assert len(next(iter(dataset))["input_ids"]) == BATCH
    return dataset


def many_hosts(path: Path) -> None:
    corpus = tokens.load(path, eos_id=0)
    blocks = tokens.blocks(corpus, LENGTH)
    parts = {"a": tokens.pack(corpus, LENGTH), "b": tokens.blocks(corpus, LENGTH, segments=True)}
    mixture = jaxdata.mix(parts, {"a": 3, "b": 2}, size=10**12)
    table = []
    for hosts in (1, 4, 16, 64, HOSTS):
        loaders = {
            "blocks": as_one_of(hosts, blocks, seed=0),
            "mixture": as_one_of(hosts, mixture, epochs=1),
        }
        seconds = race({name: drain(each, 2000) for name, each in loaders.items()}, rounds=3)
        local = [f"{each / 2000 * 1e6:.0f}" for each in seconds.values()]
        table.append((str(hosts), f"{BATCH * hosts:,}", *local))
    header = "Hosts", "Global batch", "Blocks, µs", "Packed mixture, µs"
    print_table("One host's step of 32 rows, from local files", header, table)


def many_hosts_from_server(urls: list[str], pipe) -> None:
    def so_far() -> np.ndarray:
        time.sleep(1)  # Lets what was asked for ahead arrive.
        pipe.send(True)
        return np.array(pipe.recv())

    sources = {"Blocks": tokens.blocks(tokens.load(urls), LENGTH), "Packed": packed(urls)}
    table, steps = [], 768
    for hosts, (name, rows) in itertools.product((1, 64), sources.items()):
        dataset = as_one_of(hosts, rows, seed=0, shuffle_block=256, interleave=BATCH * hosts)
        before = so_far()
        (seconds,) = race({name: drain(dataset, steps)}, rounds=3).values()
        requests, sent = (so_far() - before) / (3 * steps)
        speed = steps * BATCH * LENGTH / seconds / 1e6
        table.append((str(hosts), name, f"{speed:.0f}", f"{requests:.2f}", f"{sent / 1e3:,.0f}"))
    header = "Hosts", "Rows", "M tokens/s", "Requests", "Fetched, kB"
    print_table("One host's step of 32 rows, from the server", header, table)


def main() -> None:
    warnings.filterwarnings("ignore", "Each batch from")  # The full shuffle is slow on purpose.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", HOSTS)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict("os.environ", JAXDATA_CACHE=scratch),
    ):
        path = Path(scratch, "a.bin")
        stream = np.random.default_rng(0).integers(1, 50257, TOKENS, np.uint16)
        ends = np.cumsum(np.random.default_rng(1).integers(2, 900, TOKENS // 400))
        stream[ends[ends < 0.9 * TOKENS]] = 0
        stream.tofile(path.with_name("uneven.bin"))
        stream[ends[ends < TOKENS]] = 0
        stream.tofile(path)
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(path.parent, theirs), daemon=True).start()
        url = f"{pipe.recv()}/a.bin"
        throughput(url, url.replace("a.bin", "uneven.bin"))
        for number in range(COPIES):
            path.with_name(f"copy{number}.bin").hardlink_to(path)
        many_hosts_from_server([url.replace("a.bin", f"copy{n}.bin") for n in range(COPIES)], pipe)
        many_hosts(path)
        pipe.send(False)


if __name__ == "__main__":
    main()
