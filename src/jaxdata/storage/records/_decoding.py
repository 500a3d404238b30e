"""From a file's bytes to lines of text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from typing import Any

from jaxdata.errors import DataError, require
from jaxdata.storage import limits

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, UnicodeError)
_BUFFER = 1 << 18
_UNDECODABLE = "\udc80"  # No codec gives this, and unlike an exception it keeps its line.
codecs.register_error("jaxdata.mark", lambda error: (_UNDECODABLE, error.end))


def read_text(raw: Any, path: str, encoding: str | None, most: int = 0) -> Iterator[str]:
    """Lines that end in a plain newline. One longer than `most` comes in several chunks."""
    line, starts_line, longest = 1, True, limits.LONGEST_RECORD
    try:
        with _opened(raw, encoding) as text:
            while chunk := text.readline(most or longest + 1):
                if len(chunk) > longest:
                    raise too_long(path, line)
                if _UNDECODABLE in chunk or "\0" in chunk:
                    raise DataError(f"{path}, line {line}: {_fault(chunk, text.encoding)}")
                # Joined files keep their byte-order marks.
                yield chunk.lstrip("\ufeff") if starts_line else chunk
                starts_line = chunk[-1] == "\n"
                line += starts_line
    except DAMAGE as error:
        raise DataError(
            f"{path} is cut or damaged, at line {line} or later: {error}. Copy it again."
        ) from error


def too_long(path: str, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: the record has more than {limits.LONGEST_RECORD:,} characters. "
        "Split it into documents; if it should be short, look for a quote that does not close."
    )


def decode_line(data: bytes, path: str, line: int) -> str:
    try:
        return data.decode().lstrip("\ufeff")
    except UnicodeDecodeError:
        raise DataError(f"{path}, line {line}: {_fault(_UNDECODABLE, 'utf-8')}") from None


def _fault(chunk: str, encoding: str) -> str:
    if _UNDECODABLE in chunk:
        return (
            f"this is not {encoding.removesuffix('-sig')} text. Save the file as UTF-8, or give "
            "its encoding, such as cp1252 for Western Windows."
        )
    return (
        "there is a NUL byte, so the file is damaged, or not text, or in another encoding. Copy "
        "it again, or save it as UTF-8."
    )


@contextlib.contextmanager
def decompressed(raw: Any) -> Iterator[Any]:
    with io.BufferedReader(raw, _BUFFER) as buffered, _decompressed(buffered) as stream:
        yield stream


@contextlib.contextmanager
def _opened(raw: Any, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    with decompressed(raw) as stream:
        encoding = _encoding_of(stream.peek(4)[:4], encoding)
        with io.TextIOWrapper(stream, encoding, "jaxdata.mark") as text:
            yield text


def _encoding_of(head: bytes, given: str | None) -> str:
    """A byte-order mark outranks the caller, since one list of files may hold both kinds."""
    found = json.detect_encoding(head)  # Also knows UTF-16 with no mark, by its zero bytes.
    return given if given and found not in ("utf-8-sig", "utf-16", "utf-32") else found


def _decompressed(stream: io.BufferedReader) -> Any:
    """Goes by content, because browsers unpack a download and keep its name."""
    head = stream.peek(10)[:10]
    if head.startswith(b"\x1f\x8b"):
        return io.BufferedReader(gzip.GzipFile(fileobj=stream), _BUFFER)
    if head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        return bz2.BZ2File(stream)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(stream)
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return io.BufferedReader(_Zstandard(stream), _BUFFER)
    return stream


class _Zstandard(io.RawIOBase):
    """The library's own reader takes a cut file for a whole one."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._chunks = self._decompress(stream, require("zstandard", "hf", "Reading a .zst file"))
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count

    @staticmethod
    def _decompress(stream: io.BufferedReader, zstandard: Any) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        frame, data = None, b""
        while data := data or stream.read(1 << 10):  # Small, as nothing else bounds the output.
            frame = frame or decompressor.decompressobj()
            try:
                yield frame.decompress(data)
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from error
            frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise EOFError("it ends within a compressed frame")
