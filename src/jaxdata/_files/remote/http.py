"""fsspec's HTTP file system, made strict.

The stock one takes any failure for a missing file, so a 503 on an index would make its shard look
like raw tokens. It also accepts any answer to a ranged request, whichever bytes that holds.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from jaxdata._files.file import rewritten
from jaxdata._files.remote.retries import TransientError, is_transient
from jaxdata.errors import DataError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
_LARGEST_WHOLE_ANSWER = 16 << 20


class StrictHTTPFileSystem(HTTPFileSystem):
    @contextlib.asynccontextmanager
    async def _range(self, url: str, start: int, end: int) -> AsyncIterator[Any]:
        options = {"timeout": _TIMEOUT, **self.kwargs}
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options["headers"] = options.get("headers", {}) | headers
        with _marking_transient_errors():
            async with (await self.set_session()).get(self.encode_url(url), **options) as response:
                yield response

    async def _ls_real(self, url: str, detail: bool = True, **options: Any) -> Any:
        with _marking_transient_errors():
            return await super()._ls_real(url, detail, **options)

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        async with self._range(url, 0, 1) as response:
            headers = response.headers
            if response.status == 416:  # Not even its first byte exists.
                return {"type": "file", "size": 0}
            response.raise_for_status()
            if response.content_type == "text/html":  # A folder's index, or a page of error.
                return {"type": "directory"}
            if response.status == 206:
                await response.read()  # So that the connection can be used again.
            size = _whole_size(response)
        if not size.isdecimal():
            raise DataError(f"The server does not give the size of {url}. Download the file.")
        about = {"type": "file", "size": int(size), "ETag": _version(headers)}
        return about | {"Last-Modified": headers.get("Last-Modified", "")}

    async def _cat_file(self, url: str, start: int, end: int, file: Any = None, **_: Any) -> bytes:
        """Given the `RemoteFile`, raises unless the answer is of its version."""
        async with self._range(url, start, end) as response:
            if file and response.status == 416:  # It has become shorter.
                raise rewritten(url)
            response.raise_for_status()
            is_page = response.content_type == "text/html"
            if file and not is_page and not _is_of(file, response):
                raise rewritten(url)
            if response.status == 206:
                answered = response.headers.get("Content-Range", "")
                if not re.match(rf"bytes {start}-", answered):
                    raise TransientError(f"the server sent {answered!r} for a range from {start}")
                return await response.read()
            if (response.content_length or _LARGEST_WHOLE_ANSWER + 1) > _LARGEST_WHOLE_ANSWER:
                raise DataError(
                    f"The server of {url} ignores ranges, and would send all of it for each "
                    "read. Download the file, or use a server that supports ranges."
                )
            if is_page:
                raise TransientError("the server sent a web page")
            return (await response.read())[start:end]


def _version(headers: Any) -> str:
    """A proxy or a cache may mark the same ETag as weak."""
    return headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")


def _whole_size(response: Any) -> str:
    headers = response.headers
    if response.status == 206:
        return headers.get("Content-Range", "").rpartition("/")[2]
    return "" if "Content-Encoding" in headers else headers.get("Content-Length", "")


def _is_of(file: Any, response: Any) -> bool:
    if not file.stamp or _version(response.headers) in ("", file.stamp):
        return True
    # The mirrors behind one address may each make up an ETag.
    found = response.headers.get("Last-Modified"), _whole_size(response)
    return found == (file.modified, str(file.size))


@contextlib.contextmanager
def _marking_transient_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        if isinstance(error, aiohttp.ClientResponseError) and not is_transient(error.status):
            raise
        headers = getattr(error, "headers", None)
        raise TransientError(str(error) or type(error).__name__, headers) from error
