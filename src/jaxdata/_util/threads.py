"""Threads for work that mostly waits for memory, a disk or the network."""

import atexit
import collections
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_READ_BYTES = 5 << 20  # Enough to pay for waking a thread, and little enough to stay in cache.
_EXIT_SECONDS = 5  # A thread that takes longer is stuck inside another library.
_INTERRUPT_SECONDS = 0.5
POLL_SECONDS = 0.1
_running: dict["_Helper", Callable[[], None]] = {}


class Abandoned(BaseException):
    """Ends the wait of a thread whose result is no longer wanted, as Ctrl-C ends the main one's."""


class _Helper(threading.Thread):
    is_abandoned = False


def raise_if_abandoned() -> None:
    if getattr(threading.current_thread(), "is_abandoned", False):
        raise Abandoned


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

    With `wait`, no call is still running once the iterator has ended, even by an error. After
    Ctrl-C they are abandoned, and only briefly waited for.
    """
    # Ctrl-C can leave the lock of a `Future` held for ever, but not that of a `SimpleQueue`.
    tasks: SimpleQueue[tuple[T, SimpleQueue] | None] = SimpleQueue()
    pending: collections.deque[SimpleQueue] = collections.deque()
    workers: list[_Helper] = []
    is_ended = may_finish = False
    # At exit this may be closed after the module's globals are cleared, so `finally` uses none.
    now, deadline = time.monotonic, None

    def work() -> None:
        while task := tasks.get():
            if is_ended:
                task[1].put((None, Abandoned()))
            else:
                reply_to(task[1], functools.partial(function, task[0]))
            del task  # Otherwise its result would be kept until the next one comes.

    def end() -> None:
        nonlocal is_ended
        is_ended = True
        for _ in range(threads):
            tasks.put(None)

    try:
        for item in items:
            pending.append(SimpleQueue())
            tasks.put((item, pending[-1]))
            if len(workers) < threads:
                workers.append(started(work, end))
            if len(pending) > ahead:
                yield result_from(pending.popleft())
        while pending:
            yield result_from(pending.popleft())
    except KeyboardInterrupt:
        # A call may need a lock that another thread holds while it waits for a server.
        deadline = now() + _INTERRUPT_SECONDS
        raise
    except Exception:
        may_finish = wait  # Otherwise an upload might land after the caller has begun again.
        raise
    finally:
        end()
        for worker in workers:
            worker.is_abandoned = not may_finish
        for worker in workers if wait else ():
            worker.join(deadline and max(deadline - now(), 0))


def reply_to(reply: SimpleQueue, function: Callable[[], object]) -> None:
    """Calls the function, for `result_from` in another thread."""
    try:
        reply.put((function(), None))
    except BaseException as error:
        reply.put((None, error))


def result_from(reply: SimpleQueue) -> Any:
    while True:
        try:
            result, error = reply.get(timeout=POLL_SECONDS)
            break
        except Empty:
            pass
        raise_if_abandoned()
    if error is not None:
        raise error
    return result


def started(work: Callable[[], None], stop: Callable[[], None]) -> _Helper:
    """A thread that is told to `stop`, and is abandoned, when the program ends."""

    def run() -> None:
        try:
            with contextlib.suppress(Abandoned):
                work()
        finally:
            _running.pop(thread, None)

    thread = _Helper(target=run, name="jaxdata", daemon=True)
    _running[thread] = stop  # The program may end before the thread runs its first line.
    try:
        thread.start()
    except BaseException:  # After Ctrl-C it may be running, and the caller will never have it.
        thread.is_abandoned = True
        stop()
        if thread.ident is None:
            _running.pop(thread, None)
        raise
    return thread


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside JAX when the interpreter ends aborts the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    running = _running.copy()
    for thread in running:
        thread.is_abandoned = True
    for thread, stop in running.items():
        stop()
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


def read_ahead(read: Callable[[slice], Iterable[T]], batches: int, batch_bytes: int) -> Iterator[T]:
    """Calls `read` for a few of the batches at a time, and joins its results.

    Even from the page cache, random reads mostly wait for memory. So they are made a little ahead
    in a thread, where NumPy runs them without the interpreter's lock.
    """
    size = max(_READ_BYTES // max(batch_bytes, 1), 1)
    groups = [slice(first, min(first + size, batches)) for first in range(0, batches, size)]
    reads = map_ahead(read, groups, ahead=2) if len(groups) > 1 else map(read, groups)
    return itertools.chain.from_iterable(reads)
