"""fsspec's HTTP file system, made strict.

The stock one takes any failure for a missing file, so a 503 on an index would make its shard look
like raw tokens. And it takes any answer to a ranged request for the range.
"""

import re
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from jaxdata.errors import DataError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
_LARGEST_WHOLE_ANSWER = 16 << 20


class StrictHTTPFileSystem(HTTPFileSystem):
    async def _get_range(self, url: str, start: int, end: int) -> Any:
        options = {"timeout": _TIMEOUT, **self.kwargs}
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options["headers"] = options.get("headers", {}) | headers
        return await (await self.set_session()).get(self.encode_url(url), **options)

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        async with await self._get_range(url, 0, 1) as response:
            headers = response.headers
            if response.status == 416:  # Not even its first byte exists.
                return {"type": "file", "size": 0}
            response.raise_for_status()
            if response.content_type == "text/html":  # A folder's index, or a page of error.
                return {"type": "directory"}
            if response.status == 206:
                await response.read()  # So that the connection can be used again.
                size = headers.get("Content-Range", "").rpartition("/")[2]
            else:
                size = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
        if not size.isdecimal():
            raise DataError(f"The server does not give the size of {url}. Download the file.")
        stamp = headers.get("ETag") or headers.get("Last-Modified")
        return {"type": "file", "size": int(size), "ETag": stamp}

    async def _cat_file(self, url: str, start: int, end: int, **_: Any) -> bytes:
        async with await self._get_range(url, start, end) as response:
            response.raise_for_status()
            if response.status == 206:
                answered = response.headers.get("Content-Range", "")
                if not re.match(rf"bytes {start}-", answered):
                    raise OSError(f"the server sent {answered!r} for a range from {start}")
                return await response.read()
            if (response.content_length or _LARGEST_WHOLE_ANSWER + 1) > _LARGEST_WHOLE_ANSWER:
                raise DataError(
                    f"The server of {url} ignores ranges, and would send all of it for each "
                    "read. Download the file, or use a server that supports ranges."
                )
            if response.content_type == "text/html":
                raise OSError("the server sent a web page")
            return (await response.read())[start:end]
