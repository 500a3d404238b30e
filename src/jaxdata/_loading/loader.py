"""The loader: a Grain dataset whose elements are whole batches."""

import dataclasses
from collections.abc import Generator
from typing import Any

import grain
import jax

from jaxdata._loading import state as saved_state
from jaxdata._loading.batches import NEVER, Batches
from jaxdata._loading.hosts import HostCheck, compare
from jaxdata._loading.order import Order
from jaxdata._loading.placement import Batch, DevicePlacement, HostPlacement
from jaxdata._loading.prefetch import Prefetcher
from jaxdata._loading.source import RandomAccess, as_source
from jaxdata.errors import DataError, whole_number

_DEVICE_PREFETCH_BYTES = 8 << 20


def loader(
    source: RandomAccess,
    batch_size: int,
    *,
    seed: int | None = None,
    epochs: int | None = 1,
    sharding: jax.sharding.Sharding | None = None,
    drop_remainder: bool = False,
    microbatches: int | None = None,
    shuffle_block: int | None = None,
    prefetch_bytes: int | None = None,
    host_timeout: float | None = 600,
) -> grain.IterDataset[Batch]:
    """Batches of a source, the same on any mesh and any number of hosts.

    Each batch is a dict with the source's keys and `valid`, which is false on filler rows.

    Args:
        source: A `Source`, or any Grain source of dicts.
        batch_size: Rows in the global batch, over all hosts.
        seed: Gives each epoch its own permutation. None keeps the source's order.
        epochs: Passes over the source; None never ends. Batches run across epoch ends.
        sharding: Makes batches global `jax.Array`s. Each process reads only the rows that its
            devices hold. A leaf of lower rank takes the leading axes of the spec.
        drop_remainder: Drops a short last batch instead of filling it up.
        microbatches: Shapes leaves `[microbatches, batch_size / microbatches, ...]`, with each
            microbatch sharded.
        shuffle_block: Shuffles blocks of this many consecutive rows, and mixes the rows of 32
            blocks at a time. For storage on which random reads are slow.
        prefetch_bytes: How many bytes of finished batches a thread keeps ready. The default
            is 8 MiB with a sharding, and 0 without.
        host_timeout: Before the first batch, hosts compare their data, options and positions.
            This is how many seconds they wait for each other; None skips the check.

    >>> rows = [{"x": i} for i in range(5)]
    >>> for batch in loader(rows, 3):
    ...     print(batch)
    {'x': array([0, 1, 2]), 'valid': array([ True,  True,  True])}
    {'x': array([3, 4, 3]), 'valid': array([ True,  True, False])}
    """
    rows = as_source(source)
    if not len(rows):
        raise DataError("The source has no rows. Check the files and the selection behind it.")
    if rows.is_shuffled and (seed is not None or shuffle_block is not None):
        raise DataError(
            "A mixture is already shuffled, and a second shuffle would undo its proportions and "
            "stages. Give seed and shuffle_block to mix(), and not to the loader."
        )
    batch_size = whole_number("batch_size", batch_size)
    end = NEVER if epochs is None else min(whole_number("epochs", epochs) * len(rows), NEVER)
    if drop_remainder and end < batch_size:
        raise DataError(
            f"With drop_remainder, {end:,} rows make no batch of {batch_size:,}. "
            "Use a smaller batch, more epochs, or drop_remainder=False."
        )
    if microbatches is not None:
        microbatches = whole_number("microbatches", microbatches)
    if prefetch_bytes is None:
        prefetch_bytes = 0 if sharding is None else _DEVICE_PREFETCH_BYTES
    if sharding is None:
        placement = HostPlacement(batch_size, microbatches)
    else:
        placement = DevicePlacement(batch_size, microbatches, sharding)
    if shuffle_block is not None:
        shuffle_block = whole_number("shuffle_block", shuffle_block)
        if seed is None:
            raise DataError("shuffle_block needs a seed. Without one, nothing is shuffled.")
    order = Order(len(rows), None if seed is None else whole_number("seed", seed, 0), shuffle_block)
    if host_timeout is not None and not (
        isinstance(host_timeout, int | float) and host_timeout > 0
    ):
        raise DataError(f"host_timeout must be seconds above 0, or None, not {host_timeout!r}.")
    check = None
    if len(placement.hosts) > 1 and host_timeout is not None:
        check = HostCheck(placement.hosts, host_timeout)
    batches = Batches(rows, order, placement, batch_size, end, drop_remainder)
    return Loader(batches, whole_number("prefetch_bytes", prefetch_bytes, 0), check)


class Loader(grain.IterDataset[Batch]):
    def __init__(self, batches: Batches, prefetch_bytes: int, check: HostCheck | None) -> None:
        super().__init__()
        self._check = check
        self._batches = batches
        self._prefetch_bytes = prefetch_bytes

    def __iter__(self) -> "LoaderIterator":
        return LoaderIterator(self._batches, self._prefetch_bytes, self._check)

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Grain calls this in each worker of `mp_prefetch`."""
        if sequential_slice:
            raise DataError("sequential_slice would change the order of batches. Leave it out.")
        self._batches = dataclasses.replace(
            self._batches, worker=sl.start or 0, workers=sl.step or 1
        )

    def __str__(self) -> str:
        return f"jaxdata.loader(batch_size={self._batches.batch_size})"


class LoaderIterator(grain.DatasetIterator[Batch]):
    """Its whole state is the count of rows handed out; what was prefetched is made again."""

    def __init__(self, batches: Batches, prefetch_bytes: int, check: HostCheck | None) -> None:
        super().__init__()
        self._check = check
        self._batches = batches
        self._prefetch_bytes = prefetch_bytes
        self._position = 0
        self._hosts_agree = False
        self._stream: Generator[Batch, None, None] | Prefetcher[Batch] | None = None

    def __next__(self) -> Batch:
        try:
            batch = next(self._stream or self._start())
        except BaseException:
            self._stop()  # So that after an error or Ctrl-C, the next call tries this batch again.
            raise
        if "valid" not in batch:
            batch["valid"] = self._batches.placement.all_valid()
        self._position = min(self._position + self._batches.step, self._batches.end)
        return batch

    def get_state(self) -> dict[str, Any]:
        return saved_state.save(self._batches, self._position)

    def set_state(self, state: dict[str, Any]) -> None:
        self._position = saved_state.restore(self._batches, state)
        self._hosts_agree = False
        self._stop()

    def start_prefetch(self) -> None:
        if self._stream is None:
            self._start()

    def close(self) -> None:
        self._stop()
        super().close()

    def _start(self) -> Generator[Batch, None, None] | Prefetcher[Batch]:
        self._assert_not_closed()
        if self._check and not self._hosts_agree:
            compare(self._check.gather(self._batches.facts() | {"position": self._position}))
            self._hosts_agree = True
        self._stream = self._batches.starting_at(self._position)
        if self._prefetch_bytes:
            self._stream = Prefetcher(self._stream, _local_bytes, self._prefetch_bytes)
        return self._stream

    def _stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def __str__(self) -> str:
        return f"jaxdata.loader(batch_size={self._batches.batch_size})"


def _local_bytes(batch: Batch) -> int:
    """What a batch takes on this host or its devices, replicas included."""
    return sum(
        sum(shard.data.nbytes for shard in value.addressable_shards)
        if isinstance(value, jax.Array)
        else value.nbytes
        for value in batch.values()
    )
