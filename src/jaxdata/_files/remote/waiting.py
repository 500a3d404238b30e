"""Requests run in threads that nobody joins, so a stalled server cannot delay Ctrl-C or the exit.

An abandoned request may still finish later. So a request returns its bytes, and never writes into
the caller's buffer.
"""

import functools
import os
import threading
from collections.abc import Callable, Generator, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from jaxdata._util.threads import reply_to, result_from

T = TypeVar("T")

CONCURRENCY = 64


class _RequestThread(threading.Thread):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="jaxdata-request", daemon=True)


def interruptibly(request: Callable[[], T]) -> T:
    if isinstance(threading.current_thread(), _RequestThread):
        return request()
    reply: SimpleQueue = SimpleQueue()
    _RequestThread(functools.partial(reply_to, reply, request)).start()
    return result_from(reply)


def as_they_come(requests: Sequence[Callable[[], T]]) -> Generator[tuple[int, T]]:
    """The number and the result of each request. Closing it drops those that have not begun."""
    pool = _pool(os.getpid())
    replies: SimpleQueue = SimpleQueue()
    is_wanted = True

    def run(number: int) -> None:
        if is_wanted:
            reply_to(replies, lambda: (number, requests[number]()))

    try:
        for number in range(len(requests)):
            pool.submit(functools.partial(run, number))
        for _ in requests:
            yield result_from(replies)
    finally:
        is_wanted = False


class _RequestPool:
    """Python's own pool joins its threads at exit, and Ctrl-C can leave its locks held."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], Any]] = SimpleQueue()
        self._threads = 0

    def submit(self, task: Callable[[], Any]) -> None:
        self._tasks.put(task)
        if self._threads < CONCURRENCY:
            _RequestThread(self._work).start()
            self._threads += 1

    def _work(self) -> None:
        while True:
            self._tasks.get()()


@functools.cache
def _pool(_process: int) -> _RequestPool:
    """One for each process, since threads do not survive a fork."""
    return _RequestPool()
