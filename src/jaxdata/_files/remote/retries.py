"""Retries for the failures that no client retries by itself.

gcsfs, s3fs and the hub's client repeat most of their own failed requests. fsspec's HTTP client does
not, and no client notices an answer that is short or holds the wrong range.
"""

import email.utils
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from jaxdata.errors import warn

T = TypeVar("T")

_ATTEMPTS = 8
_FIRST_WAIT_SECONDS = 0.15  # Doubled each time, so all attempts span about 20 s.
_SILENT_WAIT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 3600


class TransientError(OSError):
    """A failure that may pass, and that the client has not retried."""

    def __init__(self, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.wait = _asked_wait(headers or {})


def is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds until a quota that is used up is renewed, or those that `Retry-After` gives."""
    if quota := re.search(r"\br=0\s*;\s*t=([0-9]+)", headers.get("RateLimit", "")):
        return float(quota[1])
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    date = email.utils.parsedate_tz(after)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else 0


def retrying(request: Callable[[], T]) -> T:
    for attempt in range(_ATTEMPTS - 1):
        try:
            return request()
        except TransientError as error:
            if error.wait > _LONGEST_WAIT_SECONDS:
                raise TransientError(
                    f"the server asks for a wait of {error.wait:,.0f} s, after {error}"
                ) from error
            if error.wait > _SILENT_WAIT_SECONDS:
                warn("A server limits the rate of requests, so reading waits as long as it asks.")
            time.sleep(error.wait + _FIRST_WAIT_SECONDS * 2**attempt * random.uniform(0.5, 1.5))
    try:
        return request()
    except TransientError as error:
        raise TransientError(f"after {_ATTEMPTS} attempts, {error}") from error
