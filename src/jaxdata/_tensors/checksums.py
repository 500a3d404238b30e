"""Verifies the stored checksums of tensors in a thread, while they are being used."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from jaxdata._tensors.lazy import Lazy


@contextlib.contextmanager
def checking(checks: Iterable[Callable[[], None]]) -> Iterator[None]:
    """Runs the checks in a thread, and ends only when all have passed."""
    stop = threading.Event()

    def run() -> None:
        for check in dict.fromkeys(checks):
            if not stop.is_set():
                check()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run)
        try:
            yield
            result.result()
        finally:
            stop.set()


def checks_of(tensors: Iterable[Lazy]) -> Iterator[Callable[[], None]]:
    return (check for tensor in tensors for check in tensor.checks())
