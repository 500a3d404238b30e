"""Threads for work that mostly waits for memory, a disk or the network."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_READ_BYTES = 5 << 20  # Enough to pay for waking a thread, and little enough to stay in cache.


def map_waiting(function: Callable[[T], R], items: Sequence[T], *, remote: bool) -> list[R]:
    """`map`, with many items at a time if each one waits for the network."""
    return list(
        map_ahead(function, items, ahead=256, threads=32) if remote else map(function, items)
    )


def map_ahead(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    ahead: int,
    threads: int = 1,
    wait: bool = False,
) -> Generator[R]:
    """Like `map`, with up to `ahead` results being made while the caller uses one.

    With `wait`, no call is still running once the iterator has ended, even by an error.
    """
    pending: collections.deque[Future[R]] = collections.deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="jaxdata")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=wait, cancel_futures=True)


def read_ahead(read: Callable[[slice], Iterable[T]], batches: int, batch_bytes: int) -> Iterator[T]:
    """Calls `read` for a few of the batches at a time, and joins its results.

    Even from the page cache, random reads mostly wait for memory. So they are made a little ahead
    in a thread, where NumPy runs them without the interpreter's lock.
    """
    size = max(_READ_BYTES // max(batch_bytes, 1), 1)
    groups = [slice(first, min(first + size, batches)) for first in range(0, batches, size)]
    reads = map_ahead(read, groups, ahead=2) if len(groups) > 1 else map(read, groups)
    return itertools.chain.from_iterable(reads)
