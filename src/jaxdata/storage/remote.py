"""Files in buckets and on servers, through fsspec."""

import contextlib
import dataclasses
import fnmatch
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeAlias

import fsspec

from jaxdata.errors import DataError, warn
from jaxdata.storage.access import Access, is_http
from jaxdata.storage.block_cache import BLOCK_BYTES, BlockCache
from jaxdata.storage.cache import cache_folder
from jaxdata.storage.files import File, Range
from jaxdata.storage.fingerprint import fingerprint
from jaxdata.storage.retries import Forbidden, retrying

CONCURRENCY = 64
_LARGEST_GAP = 1 << 16  # Reading this much for nothing costs less than another request.
_LARGEST_REQUEST = 1 << 23

_Request: TypeAlias = tuple[int, int, list[Range]]
"""Where it starts and stops, and the ranges that it serves."""


@dataclasses.dataclass(frozen=True)
class RemoteFile(File):
    is_remote = True
    stream_buffer = 1 << 22

    def read_into(self, ranges: Sequence[Range]) -> None:
        read_remote([(self, ranges)])

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with self.stream() as stream:
            yield stream

    def request(self, start: int, stop: int) -> bytes:
        system = _file_system(self.path, self.access)
        # Clients that go through a file object would read far ahead.
        options = {"cache_type": "none"} if self.path.startswith("hf://") else {}
        return system.cat_file(self.path, start=start, end=stop, **options)

    def fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data = self.request(start, stop)
            if len(data) != stop - start:
                raise OSError(f"{len(data):,} bytes came of {stop - start:,}, as if it were cut")
            return data

        try:
            return retrying(self.path, request)
        except FileNotFoundError:
            raise DataError(f"{self.path} is gone since it was opened. Restore it.") from None
        except PermissionError as error:
            raise _denied(self.path, error) from error

    def fetch_cached(self, start: int, stop: int) -> bytes:
        """For a range within one block."""
        cache = BlockCache(os.path.join(cache_folder(), "blocks"), self.access.cache_bytes)
        first = start - start % BLOCK_BYTES
        size = min(BLOCK_BYTES, self.size - first)
        name = fingerprint(self.path, self.size, self.stamp, first)
        data = cache.get(name, size, start - first, stop - first)
        if data is None:
            block = self.fetch(first, first + size)
            cache.put(name, block)
            data = block[start - first : stop - first]
        return data


def read_remote(wanted: Sequence[tuple[Any, Sequence[Range]]]) -> None:
    """Fills the buffers of several `RemoteFile`s, with concurrent requests."""

    def serve(file: RemoteFile, start: int, stop: int, ranges: list[Range]) -> None:
        fetch = file.fetch_cached if file.access.cache_bytes else file.fetch
        data = memoryview(fetch(start, stop))
        for offset, buffer in ranges:
            buffer[:] = data[offset - start : offset - start + buffer.nbytes]

    pool = _pool(os.getpid())
    futures = [
        pool.submit(serve, file, *request)
        for file, ranges in wanted
        for request in _requests(ranges, cached=bool(file.access.cache_bytes))
    ]
    try:
        for future in futures:
            future.result()
    finally:
        for future in futures:
            future.cancel()


def _requests(ranges: Sequence[Range], *, cached: bool) -> list[_Request]:
    """Joins ranges that lie close, and cuts at fixed places so that long ones go in parallel."""
    unit, gap = (BLOCK_BYTES, BLOCK_BYTES) if cached else (_LARGEST_REQUEST, _LARGEST_GAP)
    pieces = []
    for offset, buffer in ranges:
        while buffer.nbytes > (room := unit - offset % unit):
            pieces.append((offset, buffer[:room]))
            offset, buffer = offset + room, buffer[room:]
        if buffer.nbytes:
            pieces.append((offset, buffer))
    requests: list[_Request] = []
    for piece in sorted(pieces, key=lambda piece: piece[0]):
        offset, end = piece[0], piece[0] + piece[1].nbytes
        if (
            requests
            and offset - requests[-1][1] <= gap
            and offset // unit == requests[-1][0] // unit
        ):
            start, stop, served = requests[-1]
            served.append(piece)
            requests[-1] = start, max(stop, end), served
        else:
            requests.append((offset, end, [piece]))
    return requests


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(CONCURRENCY, thread_name_prefix="jaxdata-fetch")


def _file_system(url: str, access: Access) -> Any:
    options = tuple(sorted(access.storage_options.items()))
    key = os.getpid(), url.partition("://")[0], repr(options)
    if key not in _systems:
        _systems[key] = _connect(url, dict(options))
    return _systems[key]


_systems: dict[tuple[int, str, str], Any] = {}


def _connect(url: str, options: dict[str, Any]) -> Any:
    protocol = url.partition("://")[0]
    try:
        if protocol in ("http", "https"):
            from jaxdata.storage.http import StrictHTTPFileSystem

            return StrictHTTPFileSystem(**options)
        if protocol in ("s3", "s3a"):  # Its default of 10 connections would be the bottleneck.
            config = {"max_pool_connections": CONCURRENCY, **options.get("config_kwargs", {})}
            options = options | {"config_kwargs": config}
        return fsspec.filesystem(protocol, **options)
    except ImportError as error:
        raise DataError(
            f"{url} needs a client that is not installed ({error}). For gs, s3, hf and https, "
            "install jaxdata with its 'remote' extra: pip install '.[remote]' in its folder."
        ) from error
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{url} cannot be opened: {error}. Check it and storage_options."
        ) from error


def _ask(
    url: str, access: Access, question: Callable[[Any], Any], *, optional: bool = False
) -> Any:
    """The answer about a path, or None if there is nothing at it."""

    def request() -> Any:
        system = _file_system(url, access)
        system.invalidate_cache(system._strip_protocol(url))  # Listings are kept for ever.
        return question(system)

    try:
        return retrying(url, request)
    except FileNotFoundError:
        return None
    except PermissionError as error:
        # A bucket that may be read but not listed says "forbidden" of what is not there.
        if optional and isinstance(error, Forbidden) and is_http(url):
            warn(
                f"{os.path.dirname(url)} answers 403 for files that may be beside the data, such "
                "as an index. They are taken to be absent; if they exist, make them readable."
            )
            return None
        raise _denied(url, error) from error


def _denied(url: str, error: PermissionError) -> DataError:
    return DataError(
        f"Access to {url} is denied ({error}). Sign in with the provider's tool, or pass "
        "credentials or anonymous access in storage_options."
    )


def change(url: str, access: Access, request: Callable[[Any], object]) -> None:
    """Writes or deletes, with retries."""
    try:
        retrying(url, lambda: request(_file_system(url, access)), verb="written")
    except PermissionError as error:
        raise _denied(url, error) from error


def find(url: str, access: Access, *, optional: bool = False) -> File | None:
    def describe(system: Any) -> Any:
        info = system.info(url)
        if optional and is_http(url) and info["type"] != "file":
            raise OSError("the server sent a web page")  # Perhaps of an error that will pass.
        return info

    info = _ask(url, access, describe, optional=optional)
    if info is None or info["type"] != "file":
        return None
    stamps = (info.get(key) for key in ("ETag", "generation", "blob_id", "mtime", "created"))
    stamp = str(next(filter(None, stamps), ""))
    if access.cache_bytes and not stamp:
        warn(f"{os.path.dirname(url)} gives no ETag or date to tell a change by, so is not cached.")
        access = dataclasses.replace(access, cache_bytes=0)
    return RemoteFile(url, info["size"], stamp, access)


def is_folder(url: str, access: Access) -> bool:
    info = _ask(url, access, lambda system: system.info(url))
    return info is not None and info["type"] == "directory"


def list_folder(url: str, access: Access) -> list[str]:
    return _files(url, _ask(url, access, lambda system: system.ls(url, detail=True)) or [])


def list_names(url: str, access: Access) -> list[str]:
    """Of the files and the folders in a folder."""
    listed = _ask(
        url + "/" * is_http(url), access, lambda system: system.ls(url + "/", detail=False)
    )
    return sorted({os.path.basename(each.rstrip("/")) for each in listed or ()})


def match_glob(url: str, access: Access) -> list[str]:
    if is_http(url):  # fsspec's own glob skips a listing that fails.
        folder, _, pattern = url.rpartition("/")
        if "*" in folder or "**" in pattern:
            raise DataError(f"{url}: over HTTP, only the file's name can be a pattern.")
        listed = list_folder(folder + "/", access)
        return [path for path in listed if fnmatch.fnmatchcase(os.path.basename(path), pattern)]
    matches = _ask(url, access, lambda system: system.glob(url, detail=True)) or {}
    return _files(url, [info | {"name": name} for name, info in matches.items()])


def _files(url: str, entries: list[dict[str, Any]]) -> list[str]:
    protocol = url.partition("://")[0]
    names = {entry["name"] for entry in entries if entry["type"] == "file"}
    return [
        name if "://" in name else f"{protocol}://{name}"
        for name in names
        if os.path.basename(name)[:1] not in ("", ".")
    ]
