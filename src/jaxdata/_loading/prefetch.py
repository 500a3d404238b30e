"""Runs an iterator ahead in a thread, by a bounded number of bytes."""

import atexit
import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_ITEMS = 256  # For tiny items, whose real cost is not their bytes.
_POLL_SECONDS = 0.001
_running: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Prefetcher(Generic[T]):
    """Holds items of equal size: as many as fit in `budget` bytes, and at least one.

    Waking a thread costs more than making a batch. So the producer sleeps from when the queue is
    full until it is half empty, and a consumer that has run dry looks again after a moment.
    """

    def __init__(
        self,
        items: Generator[T],
        size_of: Callable[[T], int],
        budget: int,
        context: AbstractContextManager,
    ) -> None:
        """The thread runs within `context`, since it inherits none of the caller's."""
        self._ready: collections.deque[T] = collections.deque()
        self._changed = threading.Condition()
        self._capacity = 1
        self._stopping = False
        self._end: BaseException | None = None
        self._thread = threading.Thread(
            target=self._produce,
            args=(items, size_of, budget, context),
            name="jaxdata",
            daemon=True,
        )
        _running.add(self)
        self._thread.start()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        with self._changed:
            while not self._ready:
                if self._end is not None:
                    raise self._end
                self._changed.wait(_POLL_SECONDS)
            item = self._ready.popleft()
            if len(self._ready) == self._capacity // 2:
                self._changed.notify()
            return item

    def close(self) -> None:
        with self._changed:
            if self._stopping:
                return
            self._stopping = True
            self._changed.notify_all()
        # The garbage collector may call this from any thread, our own included.
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._ready.clear()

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
                    with self._changed:
                        self._ready.append(item)
                        if len(self._ready) >= self._capacity and not self._stopping:
                            self._changed.notify()
                            self._changed.wait()
                        if self._stopping:
                            break
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify_all()


@atexit.register
def _close_all() -> None:
    """A thread that is still inside JAX when the interpreter ends aborts the process."""
    for prefetcher in list(_running):
        prefetcher.close()
