"""Runs an iterator ahead in a thread, by a bounded number of bytes."""

import collections
import contextlib
import functools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from jaxdata._util.threads import started

T = TypeVar("T")

_MOST_ITEMS = 256  # For tiny items, whose real cost is not their bytes.
_POLL_SECONDS = 0.001


class Prefetcher(Generic[T]):
    """Holds items of equal size: as many as fit in `budget` bytes, and at least one.

    Waking a thread costs more than making a batch. So the producer sleeps from when the queue is
    full until it is half empty, and a consumer that has run dry looks again after a moment.
    """

    def __init__(self) -> None:
        self._ready: collections.deque[T] = collections.deque()
        # These queues act as signals. Ctrl-C could leave the lock of a `Condition` held.
        self._has_room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_items: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._capacity = 1
        self._stopping = False
        self._end: BaseException | None = None
        self._thread: Any = None
        self._is_finalizing = sys.is_finalizing  # By then, this module's globals are cleared.

    def start(
        self,
        items: Generator[T],
        size_of: Callable[[T], int],
        budget: int,
        context: AbstractContextManager,
    ) -> None:
        """Starts the thread. Store the prefetcher first, so that Ctrl-C always finds it to close.

        The thread runs within `context`, since it inherits none of the caller's.
        """
        work = functools.partial(self._produce, items, size_of, budget, context)
        self._thread = started(work, self._tell_to_stop)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        while not self._ready:
            if self._end is not None and not self._ready:
                raise self._end
            with contextlib.suppress(queue.Empty):
                self._has_items.get(timeout=_POLL_SECONDS)
        item = self._ready.popleft()
        if len(self._ready) <= self._capacity // 2:
            _signal(self._has_room)
        return item

    def close(self, timeout: float | None = None) -> None:
        """After `timeout` seconds the thread is left to end by itself."""
        must_wait = not self._stopping and not self._is_finalizing()
        self._tell_to_stop()
        self._end = self._end or StopIteration()  # For a consumer that waits in another thread.
        if self._thread is not None:
            self._thread.is_abandoned = True  # It may be waiting for a stalled server.
            # The garbage collector may call this from any thread, our own included.
            if must_wait and threading.current_thread() is not self._thread:
                self._thread.join(timeout)
        self._ready.clear()

    def _tell_to_stop(self) -> None:
        self._stopping = True
        self._has_room.put(None)

    def _produce(
        self,
        items: Generator[T],
        size_of: Callable[[T], int],
        budget: int,
        context: AbstractContextManager,
    ) -> None:
        end: BaseException = StopIteration()
        try:
            with context, contextlib.closing(items):
                for number, item in enumerate(items):
                    if number == 0:
                        self._capacity = min(max(budget // max(size_of(item), 1), 1), _MOST_ITEMS)
                    self._ready.append(item)
                    if len(self._ready) >= self._capacity:
                        _signal(self._has_items)
                        while len(self._ready) > self._capacity // 2 and not self._stopping:
                            self._has_room.get()
                    if self._stopping:
                        break
        except BaseException as error:
            end = error
        self._end = end
        _signal(self._has_items)


def _signal(signals: "queue.SimpleQueue[None]") -> None:
    if signals.empty():
        signals.put(None)
