"""Retries for the failures that no client retries by itself.

gcsfs, s3fs and the hub's client repeat their own failed requests. fsspec's HTTP client does not,
and no client notices an answer that is short or holds the wrong range.
"""

import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_ATTEMPTS = 8
_FIRST_WAIT_SECONDS = 0.15  # Doubled each time, so all attempts span about 20 s.


class TransientError(OSError):
    """A failure that may pass, and that the client has not retried."""


def is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def retrying(request: Callable[[], T]) -> T:
    for attempt in range(_ATTEMPTS - 1):
        try:
            return request()
        except TransientError:
            time.sleep(_FIRST_WAIT_SECONDS * 2**attempt * random.uniform(0.5, 1.5))
    try:
        return request()
    except TransientError as error:
        raise TransientError(f"after {_ATTEMPTS} attempts, {error}") from error
