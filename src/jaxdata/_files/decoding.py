"""From a file's bytes to text, and to JSON."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._util import limits
from jaxdata._util.parsing import OverLimit, damage_on, validated
from jaxdata.errors import require

_BUFFER = 1 << 18
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def _open_zstd(raw: IO[bytes]) -> Any:
    """Not the `zstandard` package, whose reader takes a cut file for a whole one."""
    zstd = require(_ZSTD, "hf", "Reading a .zst file")
    return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})  # --long=31


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def decompressed(raw: Any, path: str) -> io.BufferedReader:
    """The content of a file, unpacked if the name's suffix says so."""
    unpack = COMPRESSIONS.get(os.path.splitext(path)[1].lower())
    return io.BufferedReader(unpack(raw) if unpack else raw, _BUFFER)


def decompression_errors() -> tuple[type[Exception], ...]:
    zstd = [sys.modules[_ZSTD].ZstdError] if _ZSTD in sys.modules else []
    return EOFError, OSError, zlib.error, lzma.LZMAError, *zstd


def as_text(stream: io.BufferedReader, encoding: str | None = None) -> io.TextIOWrapper:
    """Reads UTF-8, UTF-16 or UTF-32, or `encoding` where the file has no byte-order mark."""
    found = json.detect_encoding(stream.peek(4)[:4])
    is_marked = found in ("utf-8-sig", "utf-16", "utf-32")
    return io.TextIOWrapper(stream, found if is_marked else encoding or found)


def parse_json(text: str | bytes | bytearray, schema: Any = Any) -> Any:
    """For use inside `parsing`. `schema` is a type, as for `validated`."""
    try:
        with damage_on(ValueError):
            value = json.loads(text)
    except RecursionError:
        raise limits.too_deep() from None
    limits.check_nesting(value)
    return validated(value, schema)


def read_json(file: File, schema: Any) -> Any:
    refuse_lfs_pointer(file)
    if file.size > limits.LARGEST_JSON:
        raise OverLimit(f"it has more than {limits.LARGEST_JSON:,} bytes")
    return parse_json(file.read(), schema)
