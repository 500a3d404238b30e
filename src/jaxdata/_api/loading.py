"""The public `loader` function, which checks its arguments and puts a `Loader` together."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._loading.batches import NEVER, Batches
from jaxdata._loading.hosts import HostCheck
from jaxdata._loading.loader import Loader
from jaxdata._loading.order import Order
from jaxdata._loading.placement import DevicePlacement, HostPlacement
from jaxdata._loading.repeats import check_repeats
from jaxdata._loading.source import BaseSource
from jaxdata._loading.workers.making import RowMaker
from jaxdata._loading.workers.scheduling import RowWork
from jaxdata._sources.opening import as_source
from jaxdata.errors import DataError, check_choice, whole_number

_PREFETCH_BYTES = 8 << 20


def loader(
    source: Any,
    batch_size: int,
    *,
    seed: int | None = None,
    epochs: int | None = 1,
    sharding: jax.sharding.Sharding | Mapping[str, Any] | None = None,
    transform: Callable[[Any, np.random.Generator], Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    threads: int = 0,
    processes: int = 0,
    on_error: str = "raise",
    drop_remainder: bool = False,
    microbatches: int | None = None,
    shuffle_block: int | None = None,
    interleave: int | None = None,
    prefetch_bytes: int | None = None,
    host_timeout: float | None = 600,
) -> Loader:
    """Cuts a data set into batches that are the same on any mesh and any number of hosts.

    Args:
        source: A source, or any data that `as_source` takes.
        batch_size: The number of rows in the global batch, over all hosts.
        seed: Shuffles each epoch differently. None keeps the source's order.
        epochs: The number of passes over the source; None never ends. A batch may hold the end of
            one epoch and the start of the next.
        sharding: A `NamedSharding`, which makes the batches global `jax.Array`s. Each process reads
            only the rows that its devices hold. An array with fewer axes than the spec uses its
            first ones. A dict gives each key its own sharding, or None to keep that key on the
            host. Without a sharding, batches are NumPy arrays.
        transform: A function `transform(row, rng)` that returns a new row. `rng` is a NumPy
            `Generator` that depends only on the seed and the row's position in the run, so
            augmentation resumes exactly.
        collate: A function `collate(rows)` that makes a batch from a list of rows, like torch's
            `collate_fn`. By default the rows are stacked.
        threads: The number of threads that read, decode and transform rows.
        processes: The number of worker processes that do so instead, for work that holds the GIL.
            They seed the global generators of torch, NumPy and `random` for each row.
        on_error: What to do with a row that cannot be read or transformed. `"raise"` stops with an
            error. `"skip"` replaces the row with filler, for which `valid` is false, and counts it
            in the iterator's `skipped`.
        drop_remainder: Whether to drop a short last batch instead of filling it up.
        microbatches: For gradient accumulation. Each array gets the shape
            `[microbatches, batch_size / microbatches, ...]`, and each microbatch is sharded.
        shuffle_block: For storage on which random reads are slow. The loader shuffles blocks of
            this many consecutive rows, and then the rows within every 32 blocks.
        interleave: With `shuffle_block`, the loader takes a row from each of this many blocks in
            turn. If it is the batch size, each host reads only blocks of its own.
        prefetch_bytes: How many bytes of finished batches a background thread keeps ready. The
            default is 8 MiB with a sharding or workers, and otherwise 0.
        host_timeout: Before the first batch, hosts check that they have the same data, options and
            position. This is how many seconds they wait for each other. None skips the check.

    Returns:
        A `Loader` to iterate over. Each batch is a dict with the source's keys and `valid`, which
        is false on the rows that fill up a short last batch.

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
        makers = "bucketed()" if rows.group else "mix() or tokens.megatron()"
        spoilt = "buckets" if rows.group else "order, proportions and stages"
        raise DataError(
            f"The source is already shuffled, and a second shuffle would undo its {spoilt}. Give "
            f"the seed to {makers}, and no seed or shuffle_block to the loader."
        )
    batch_size = whole_number("batch_size", batch_size)
    if rows.group and rows.group % batch_size:
        raise DataError(
            f"batch_size={batch_size} does not divide the buckets' group={rows.group}, so a batch "
            "would have rows of two lengths. Make group a multiple of the batch size."
        )
    end = NEVER if epochs is None else min(whole_number("epochs", epochs) * len(rows), NEVER)
    if len(rows) > NEVER // 2:  # A source that never ends, by itself.
        end = NEVER
    if drop_remainder and end < batch_size:
        raise DataError(
            f"With drop_remainder, {end:,} rows make no batch of {batch_size:,}. "
            "Use a smaller batch, more epochs, or drop_remainder=False."
        )
    if microbatches is not None:
        microbatches = whole_number("microbatches", microbatches)
    if prefetch_bytes is None:
        prefetch_bytes = _PREFETCH_BYTES if sharding is not None or threads or processes else 0
    if sharding is None:
        placement = HostPlacement(batch_size, microbatches)
    else:
        placement = DevicePlacement(batch_size, microbatches, sharding)
    if shuffle_block is not None:
        shuffle_block = whole_number("shuffle_block", shuffle_block)
        if seed is None:
            raise DataError("shuffle_block needs a seed. Without one, nothing is shuffled.")
    if interleave is not None:
        interleave = whole_number("interleave", interleave)
        if shuffle_block is None:
            raise DataError(
                "interleave alternates between shuffled blocks. Give shuffle_block too."
            )
    seed = None if seed is None else whole_number("seed", seed, 0)
    order = Order(len(rows), seed, shuffle_block, interleave)
    if host_timeout is not None and not (
        isinstance(host_timeout, int | float) and host_timeout > 0
    ):
        raise DataError(f"host_timeout must be seconds above 0, or None, not {host_timeout!r}.")
    check = None
    if len(placement.hosts) > 1 and host_timeout is not None:
        check = HostCheck(placement.hosts, host_timeout)
    own_seed = next((each.seed for each in rows.lineage() if each.seed), 0)
    work = _row_work(
        rows,
        own_seed if order.seed is None else order.seed,
        transform,
        collate,
        threads,
        processes,
        on_error,
    )
    batches = Batches(rows, order, placement, batch_size, end, drop_remainder, work)
    check_repeats(rows, again=epochs != 1)
    return Loader(batches, whole_number("prefetch_bytes", prefetch_bytes, 0), check)


def _row_work(
    source: BaseSource,
    seed: int,
    transform: Any,
    collate: Any,
    threads: int,
    processes: int,
    on_error: str,
) -> RowWork | None:
    """How to make batches row by row, or None if the source can read whole batches at once."""
    check_choice("on_error", on_error, ("raise", "skip"))
    threads, processes = (
        whole_number("threads", threads, 0),
        whole_number("processes", processes, 0),
    )
    if threads and processes:
        raise DataError("Give threads or processes, and not both.")
    _check_function("transform", transform, "row", "rng")
    _check_function("collate", collate, "rows")
    users_reads = (threads or processes) and any(each.runs_users_code for each in source.lineage())
    if not (transform or collate or on_error == "skip" or source.makes_rows or users_reads):
        return None
    return RowWork(
        RowMaker(source, seed, transform, collate, on_error == "skip"), threads, processes
    )


def _check_function(name: str, function: Any, *arguments: str) -> None:
    try:
        if function is not None:
            inspect.signature(function).bind(*arguments)
    except ValueError:  # One that is written in C may have no signature.
        pass
    except TypeError:
        call = f"{name}({', '.join(arguments)})"
        raise DataError(f"{name} must be a function that can be called as {call}.") from None
