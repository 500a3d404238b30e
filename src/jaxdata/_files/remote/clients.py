"""The fsspec client for a URL, and what its errors mean to a user."""

import os
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from jaxdata._files.access import Access, is_bucket, is_http
from jaxdata._files.remote.retries import retrying
from jaxdata._files.remote.waiting import CONCURRENCY, interruptibly
from jaxdata.errors import DataError, WriteError, missing_extra

T = TypeVar("T")

_CHECK = "Check the address, the network and storage_options."
_NEEDED = {
    "read": ": it must be allowed to list the bucket and to read objects",
    "written": ": it must be allowed to create objects",
    "deleted": ": writing a folder ends by deleting a marker, so it must be allowed to delete",
}
_systems: dict[tuple[int, str, str], Any] = {}


class AccessDenied(DataError):
    """HTTP 401 or 403, or no credentials."""


def file_system(url: str, access: Access) -> Any:
    options = dict(sorted(access.storage_options.items()))
    key = os.getpid(), url.partition("://")[0], repr(options)
    if key not in _systems:
        _systems[key] = interruptibly(lambda: _connect(url, access))
    return _systems[key]


def options_for(url: str, access: Access) -> dict[str, Any]:
    """`storage_options`, over those that fsspec's own configuration gives."""
    system = fsspec.get_filesystem_class(url.partition("://")[0])
    return fsspec.config.apply_config(system, dict(access.storage_options))


def _connect(url: str, access: Access) -> Any:
    protocol = url.partition("://")[0]
    # aiohttp ignores proxy variables unless it is told, and then looks them up for each request.
    proxied = {"trust_env": True} if urllib.request.getproxies() else {}

    def add_defaults(group: str, defaults: dict[str, Any]) -> None:
        options[group] = defaults | (options.get(group) or {})

    try:
        options = options_for(url, access)
        if is_http(url):
            from jaxdata._files.remote.http import StrictHTTPFileSystem

            add_defaults("client_kwargs", proxied)
            return StrictHTTPFileSystem(**options)
        if protocol in ("s3", "s3a"):  # Its default of 10 connections would be the bottleneck.
            add_defaults("config_kwargs", {"max_pool_connections": CONCURRENCY})
        elif protocol in ("gs", "gcs"):
            add_defaults("session_kwargs", proxied)
        return fsspec.filesystem(protocol, **options)
    except ImportError as error:
        raise missing_extra("remote", url, error) from error
    except (TypeError, ValueError) as error:
        raise DataError(f"{url} cannot be opened: {error}. {_CHECK}") from error


def call_client(url: str, request: Callable[[], T]) -> T:
    """Makes a request that reads. Raises `FileNotFoundError` if there is nothing at the URL."""
    try:
        return interruptibly(lambda: retrying(request))
    except (DataError, FileNotFoundError):
        raise
    except Exception as error:  # The clients' exceptions share no other base class.
        if status_of(error) in (404, 410):
            raise FileNotFoundError(url) from error
        if _is_denial(error):
            raise AccessDenied(_denied(url, error, "read")) from error
        raise DataError(f"{url} cannot be read: {_cause(error)}. {_CHECK}") from error


def change(url: str, access: Access, request: Callable[[Any], T], done: str) -> T:
    """Calls `request` with the file system. `done` is "written" or "deleted", for messages."""
    system = file_system(url, access)
    try:
        return interruptibly(lambda: request(system))
    except Exception as error:  # The clients' exceptions share no other base class.
        message = f"{url} cannot be {done}: {_cause(error)}. {_CHECK}"
        if _is_denial(error):
            message = _denied(url, error, done)
        elif isinstance(error, FileNotFoundError) and is_bucket(url):
            message = (
                f"{url} cannot be {done}: the bucket {url.split('/')[2]} was not found "
                f"({_cause(error)}). Check its name and the endpoint, or create it."
            )
        raise WriteError.of(url, message, error) from error


def status_of(error: BaseException | None) -> int:
    """The HTTP status, under the name that aiohttp, gcsfs or httpx gives it; 0 if there is none."""
    response = getattr(error, "response", None)
    for holder, name in ((error, "status"), (error, "code"), (response, "status_code")):
        if isinstance(status := getattr(holder, name, None), int):
            return status
    return 0


def s3_code_of(error: BaseException) -> str:
    """S3's own name for an error that s3fs has translated, or else nothing."""
    answer = getattr(error.__cause__, "response", None)
    return answer.get("Error", {}).get("Code", "") if isinstance(answer, dict) else ""


def _is_denial(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or status_of(error) in (401, 403)
        or str(error).startswith("Forbidden: ")  # gcsfs gives a 403 no type and no status.
        or "Credential" in type(error).__name__
    )


def _denied(url: str, error: Exception, done: str) -> str:
    return (
        f"Access to {url} is denied, so it cannot be {done} ({_cause(error)}). Check the account's "
        f"permissions{_NEEDED[done] if is_bucket(url) else ''}. Sign in with the provider's tool, "
        "or pass credentials or anonymous access in storage_options."
    )


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".removesuffix(": ")
