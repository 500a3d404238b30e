"""Work that waits for memory, disks or networks, done beside the caller."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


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
) -> Iterator[R]:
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
