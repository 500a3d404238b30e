"""Verifies the stored checksums of tensors in a thread, while they are being used."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue

from jaxdata._tensors.lazy import Lazy
from jaxdata._util.threads import reply_to, result_from, started


@contextlib.contextmanager
def checking(checks: Iterable[Callable[[], None]]) -> Iterator[None]:
    """Runs the checks in a background thread. Leaving the block waits for them to pass."""
    stop = threading.Event()
    reply: SimpleQueue = SimpleQueue()

    def run() -> None:
        for check in dict.fromkeys(checks):
            if not stop.is_set():
                check()

    thread = started(lambda: reply_to(reply, run), stop.set)
    try:
        yield
        result_from(reply)
    finally:  # Not joined, since a check may be waiting for a stalled server.
        stop.set()
        thread.is_abandoned = True


def checks_of(tensors: Iterable[Lazy]) -> Iterator[Callable[[], None]]:
    return (check for tensor in tensors for check in tensor.checks())
