"""Reads ranges of remote files, with many requests at once."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, TypeAlias

from fsspec.asyn import sync

from jaxdata._files.access import cache_folder, is_http
from jaxdata._files.file import File, Range, gone, rewritten
from jaxdata._files.remote.block_cache import BLOCK_BYTES, BlockCache
from jaxdata._files.remote.clients import call_client, file_system, s3_code_of
from jaxdata._files.remote.grouping import LARGEST_GAP
from jaxdata._files.remote.retries import TransientError
from jaxdata._files.remote.waiting import as_they_come
from jaxdata._util.fingerprint import fingerprint

_LARGEST_REQUEST = 1 << 23

_Request: TypeAlias = tuple[int, int, list[Range]]
"""Where it starts and stops, and the ranges that it serves."""


@dataclasses.dataclass(frozen=True)
class RemoteFile(File):
    modified: str = dataclasses.field(default="", compare=False, kw_only=True)
    """A web server's `Last-Modified`."""

    is_remote = True
    stream_buffer = 1 << 22

    def read_into(self, ranges: Sequence[Range]) -> None:
        _read_remote([(self, ranges)])

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with self.stream() as stream:
            yield stream

    def request(self, start: int, stop: int) -> bytes:
        """The bytes are of the version that was found, wherever the protocol can tell."""
        system, protocol = file_system(self.path, self.access), self.path.partition("://")[0]
        if protocol in ("s3", "s3a"):
            return sync(system.loop, _from_s3, system, self, start, stop)
        options: dict[str, Any] = {}
        if is_http(self.path):
            options["file"] = self
        elif protocol in ("gs", "gcs") and self.stamp.isdecimal():
            options["generation"] = self.stamp
        elif protocol == "hf":  # The file objects of the hub's buckets would read far ahead.
            options["cache_type"] = "none"
        return system.cat_file(self.path, start=start, end=stop, **options)

    def fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data = self.request(start, stop)
            if len(data) != stop - start:
                raise TransientError(
                    f"the server sent {len(data):,} of {stop - start:,} bytes, as if it were cut"
                )
            return data

        try:
            return call_client(self.path, request)
        except FileNotFoundError:
            raise gone(self.path) from None

    def fetch_reusing(self, start: int, stop: int) -> bytes:
        """Like `fetch`, but uses the local cache, or the bytes that opening has already read."""
        if self.access.cache_bytes:
            return self._fetch_cached(start, stop)
        if lookups := self.access.lookups:
            return lookups.read((self.path, self.stamp), self.size, start, stop, self.fetch)
        return self.fetch(start, stop)

    def _fetch_cached(self, start: int, stop: int) -> bytes:
        """The range must lie within one block of the cache."""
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


async def _from_s3(system: Any, file: RemoteFile, start: int, stop: int) -> bytes:
    """s3fs's `cat_file` hides the ETag, and its file objects make another request for it."""
    bucket, key, version = system.split_path(file.path)
    place = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})
    try:
        reply = await system._call_s3("get_object", Range=f"bytes={start}-{stop - 1}", **place)
    except OSError as error:
        if s3_code_of(error) == "InvalidRange":  # It has become shorter.
            raise rewritten(file.path) from error
        raise
    with contextlib.closing(reply["Body"]) as body:
        etag = reply.get("ETag", file.stamp).removeprefix("W/")
        if file.stamp and etag.strip('"') != file.stamp.strip('"'):  # A listing may omit quotes.
            raise rewritten(file.path)
        try:
            return await body.read()
        except Exception as error:  # s3fs has retried the request, and not the reading of its body.
            raise TransientError(str(error)) from error


def read_files(wanted: Sequence[tuple[File, Sequence[Range]]]) -> None:
    """`read_into` for several files. The remote ones are all read at once."""
    for file, ranges in wanted:
        if not isinstance(file, RemoteFile):
            file.read_into(ranges)
    if remote := [(file, ranges) for file, ranges in wanted if isinstance(file, RemoteFile)]:
        _read_remote(remote)


def _read_remote(wanted: Sequence[tuple[RemoteFile, Sequence[Range]]]) -> None:
    fetches, served = [], []
    for file, ranges in wanted:
        for start, stop, pieces in _requests(ranges, cached=bool(file.access.cache_bytes)):
            fetches.append(functools.partial(file.fetch_reusing, start, stop))
            served.append((start, pieces))
    with contextlib.closing(as_they_come(fetches)) as answers:
        for number, answer in answers:
            (start, pieces), data = served[number], memoryview(answer)
            for offset, buffer in pieces:
                buffer[:] = data[offset - start : offset - start + buffer.nbytes]


def _requests(ranges: Sequence[Range], *, cached: bool) -> list[_Request]:
    """Joins ranges that lie close, and cuts at fixed places so that long ones go in parallel."""
    unit, gap = (BLOCK_BYTES, BLOCK_BYTES) if cached else (_LARGEST_REQUEST, LARGEST_GAP)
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
