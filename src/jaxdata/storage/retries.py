"""Tries a request again while the failure may pass, and explains it when it will not."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from jaxdata.errors import DataError

T = TypeVar("T")

ATTEMPTS = 8
FIRST_WAIT_SECONDS = 0.15  # Doubled each time, so all attempts span about 20 s.


class Forbidden(PermissionError):
    """HTTP 403."""


def retrying(url: str, request: Callable[[], T], verb: str = "read") -> T:
    """Raises `FileNotFoundError` and `PermissionError` for the caller to judge, or `DataError`."""
    attempt = 1
    while True:
        try:
            return request()
        except (DataError, FileNotFoundError, PermissionError):
            raise
        except Exception as error:  # Each client has exceptions of its own.
            status = _status(error)
            if status in (404, 410):
                raise FileNotFoundError(url) from error
            if status == 403:
                raise Forbidden(_cause(error)) from error
            if status == 401 or "Credential" in type(error).__name__:
                raise PermissionError(_cause(error)) from error
            refused = 400 <= status < 500 and status not in (408, 429)
            if refused or isinstance(error, TypeError | NotImplementedError) or attempt == ATTEMPTS:
                raise DataError(
                    f"{url} cannot be {verb} after {attempt} of {ATTEMPTS} attempts: "
                    f"{_cause(error)}. Check the address, the network and storage_options."
                ) from error
        time.sleep(FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))
        attempt += 1


def _status(error: Exception) -> int:
    """The HTTP status, under the name that aiohttp, gcsfs or httpx gives it; 0 if there is none."""
    response = getattr(error, "response", None)
    for holder, name in ((error, "status"), (error, "code"), (response, "status_code")):
        if isinstance(status := getattr(holder, name, None), int):
            return status
    return 0


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".removesuffix(": ")
