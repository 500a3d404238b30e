"""Arrays that are slow to work out, kept on disk between runs. Deleting them is always safe."""

import os
import struct
import zlib
from collections.abc import Callable, Iterable

import numpy as np

from jaxdata._files.access import cache_folder
from jaxdata._files.atomic import atomic_write, remove_abandoned
from jaxdata._files.find import find_file
from jaxdata._files.mapping import map_files
from jaxdata.errors import DataError, warn

_FOOTER = struct.Struct("<8sQQ")  # A magic word with the version, the count of values, their CRC.
_MAGIC = b"jaxdata2"
_CHECKED_AT_ONCE = 1 << 22


def cached_integers(name: str | None, build: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """The int64 chunks that `build` yields, joined.

    With a `name`, they are streamed to the cache once and mapped from there, so they take no
    heap. Without one, they are built in memory.
    """
    if name is not None:
        path = os.path.join(cache_folder(), name)
        remove_abandoned(os.path.dirname(path))
        try:
            values = _open(path)
            if values is None:
                _write(path, build())
                values = _open(path)
            if values is not None:
                return values
        except OSError as error:
            warn(
                f"{path} cannot be written: {error.strerror}. Every start will repeat this work, "
                "in memory. Set JAXDATA_CACHE to a writable folder."
            )
    return np.concatenate([np.empty(0, np.int64), *build()], dtype=np.int64)


def _write(path: str, chunks: Iterable[np.ndarray]) -> None:
    count = crc = 0
    with atomic_write(path) as stream:
        for chunk in chunks:
            stream.write(data := np.ascontiguousarray(chunk, "<i8").data)
            count, crc = count + chunk.size, zlib.crc32(data, crc)
        stream.write(_FOOTER.pack(_MAGIC, count, crc))


def _open(path: str) -> np.ndarray | None:
    """The array at `path`, or None if it is missing or damaged."""
    try:
        file = find_file(path)
        if file is None or file.size < _FOOTER.size:
            return None
        size = file.size - _FOOTER.size
        crc = 0
        for start in range(0, size, _CHECKED_AT_ONCE):  # A mapping would stay in memory.
            crc = zlib.crc32(file.read(start, min(_CHECKED_AT_ONCE, size - start)), crc)
        if _FOOTER.unpack(file.read(size)) != (_MAGIC, size / 8, crc):
            return None
        mapping = map_files([file])
        return np.frombuffer(file.read() if mapping is None else mapping[0], "<i8", size // 8)
    except DataError:
        return None
