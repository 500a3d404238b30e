"""joblib's files, such as allamo's `.alm`: a pickle with its arrays' bytes spliced in."""

import bz2
import functools
import io
import lzma
import math
import zlib
from collections.abc import Callable
from typing import Any, Literal, NotRequired, TypedDict

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._tensors.pickles.placeholders import NUMPY, Placeholder, from_buffer, numpy_dtype
from jaxdata._tensors.pickles.unpickler import Unpickler
from jaxdata._util import limits
from jaxdata._util.parsing import Truncated, Unsupported, damage_on, parsing, validated
from jaxdata.errors import DataError

_lzma = functools.partial(lzma.LZMADecompressor, memlimit=limits.LARGEST_DICTIONARY)
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x78": zlib.decompressobj,
    b"\x1f\x8b": functools.partial(zlib.decompressobj, wbits=31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": _lzma,
    b"\x5d\0\0": _lzma,
}
"""Keyed by a file's first bytes, since joblib's suffixes do not show the compression."""
_LZ4 = b"\x04\x22\x4d\x18"


class _ArrayHeader(Placeholder):
    """The array's bytes follow it, outside the pickle's own grammar."""


class _ArrayState(TypedDict):
    shape: Any
    dtype: Any
    order: Literal["C", "F"]
    numpy_array_alignment_bytes: NotRequired[int | None]


class _JoblibUnpickler(Unpickler):
    def with_state(self, target: Any, state: Any) -> Any:
        if not isinstance(target, _ArrayHeader):
            return super().with_state(target, state)
        header = validated(state, _ArrayState)
        if header.get("numpy_array_alignment_bytes"):
            self._stream.read(int.from_bytes(self._stream.read(1)))
        shape, dtype = limits.checked_shape(header["shape"]), header["dtype"]
        data = self._stream.read(math.prod(shape) * numpy_dtype(dtype).itemsize)
        return from_buffer(data, dtype, shape, header["order"])


def load_joblib(file: File) -> object:
    """What `joblib.dump` or `pickle.dump` wrote, if it is only plain values and NumPy arrays."""
    refuse_lfs_pointer(file)
    allowed = {**NUMPY, "joblib.numpy_pickle.NumpyArrayWrapper": _ArrayHeader}
    with parsing(file.path, "a joblib file"):
        data = _unpacked(bytes(file.read()), file.path)
        return _JoblibUnpickler(io.BytesIO(data), file.path, allowed).load()


def _unpacked(data: bytes, path: str) -> bytes:
    if data.startswith(_LZ4):
        raise Unsupported("lz4-compressed data", "Save it again with compress='zlib', or none.")
    make = next((each for magic, each in _DECOMPRESSORS.items() if data.startswith(magic)), None)
    if make is None:
        return data
    most, decompressor = limits.most_bytes_from(len(data)), make()
    with damage_on(OSError, zlib.error, lzma.LZMAError):
        data = decompressor.decompress(data, most + 1)
    if len(data) > most:
        raise DataError(
            f"{path} unpacks to more than {limits.MOST_GROWTH:,} times its size. If it is sound, "
            "save it without compression."
        )
    if not decompressor.eof:
        raise Truncated
    return data
