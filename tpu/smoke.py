"""Checks the loader on all hosts and devices of a job, and prints how long a step waits for input.

Each global batch is checksummed on the devices, and compared with the same batch read on the host
with no sharding. The last line, a checksum of them all, is the same on any number of hosts.
"""

import argparse
import json
import sys
import time
import zlib
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import tokens
from jaxdata._demo.hosts import join_hosts


def checksum(batch: dict, xp=jnp):
    """Wraps around in uint32, so it is exact in any order of summing; each place has its weight."""
    sums = []
    for key in sorted(batch):
        values = batch[key].astype(xp.int32).astype(xp.uint32)
        weights = 2 * xp.arange(values.size, dtype=xp.uint32).reshape(values.shape) + 1
        sums.append((values * weights).sum(dtype=xp.uint32))
    return xp.stack(sums)


def made_up_corpus() -> tokens.Corpus:
    lengths = 2 + np.arange(4000) * 7919 % 900
    return tokens.from_arrays((np.arange(n) * 31 + i) % 50_000 for i, n in enumerate(lengths))


def run(options: argparse.Namespace) -> list[str]:
    """Returns what failed on this host."""
    corpus = made_up_corpus()
    if options.data:
        corpus = tokens.load(options.data, dtype=options.dtype)
    rows = tokens.blocks(corpus, options.length)
    mesh = Mesh(np.array(jax.devices()), "data")
    on_devices = jax.jit(checksum, out_shardings=NamedSharding(mesh, P()))

    def start(sharding: NamedSharding | None):
        order = {"seed": 0, "epochs": None, "shuffle_block": options.shuffle_block}
        return iter(jaxdata.loader(rows, options.batch_size, sharding=sharding, **order))

    batches, sums, waits = start(NamedSharding(mesh, P("data"))), [], []
    for step in range(options.steps):
        if step == options.steps // 2:
            state = json.dumps(batches.get_state())
        began = time.perf_counter()
        batch = jax.block_until_ready(next(batches))
        waits.append(time.perf_counter() - began)
        sums.append(np.asarray(on_devices(batch)))
        time.sleep(options.step_seconds)
    batches.close()

    failures = []
    if not np.array_equal(sums, [checksum(each, np) for each in islice(start(None), len(sums))]):
        failures.append("the devices' batches differ from the host's")
    resumed, rest = start(NamedSharding(mesh, P("data"))), sums[options.steps // 2 :]
    resumed.set_state(json.loads(state))
    if not np.array_equal(rest, [on_devices(each) for each in islice(resumed, len(rest))]):
        failures.append("a resumed loader gives other batches")

    waits = multihost_utils.process_allgather(np.array(waits)).reshape(-1, options.steps).max(0)
    if jax.process_index() == 0:
        print(f"{jax.process_count()} hosts, {jax.device_count()} {jax.default_backend()} devices")
        print(
            f"input wait on the slowest host: first batch {waits[0] * 1e3:.1f} ms, then mean "
            f"{waits[1:].mean() * 1e3:.2f} ms and worst {waits[1:].max() * 1e3:.2f} ms"
        )
        print(f"batches and resume: {'FAILED' if failures else 'ok'}")
        print(f"checksum {zlib.crc32(np.array(sums, '<u4').tobytes()):08x}")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="token files; made-up tokens by default")
    parser.add_argument("--dtype")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--shuffle-block", type=int)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--step-seconds", type=float, default=0.1, help="stands in for a model")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    try:
        join_hosts()
        failures = run(options)
    except jaxdata.DataError as error:
        failures = [str(error)]
    if failures:
        sys.exit(f"error on host {jax.process_index()}: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
