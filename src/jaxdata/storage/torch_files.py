"""Reads what `torch.save` wrote, in its zip or its legacy format, without torch.

Such a file is a pickle whose tensors point into raw storages. Reading only the pickle tells where
each tensor lies, so that it can be mapped, or fetched from a bucket, by itself.
"""

import dataclasses
import functools
import io
import math
import struct
import zipfile
import zlib
from typing import IO, Any

import ml_dtypes
import numpy as np

from jaxdata.storage.columns import Extent
from jaxdata.storage.files import File
from jaxdata.storage.pickles import NUMPY, AllowList, LazyArray, Record, Unpickler, parsing

_KIND = "a PyTorch file"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # Magic, and the lengths of the name and the extra field.
_STORAGE_DTYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_NEWER_DTYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (*_STORAGE_DTYPES.values(), *_NEWER_DTYPES, "float8_e5m2fnuz", "float8_e8m0fnu")
}
"""By torch's name."""


@dataclasses.dataclass(eq=False)
class Storage:
    """Bytes in a zip entry, or at `start` of a legacy file."""

    file: File
    dtype: np.dtype
    size: int
    entry: zipfile.ZipInfo | None = None
    start: int = -1

    @property
    def is_compressed(self) -> bool:
        return self.entry is not None and self.entry.compress_type != zipfile.ZIP_STORED

    @functools.cached_property
    def offset(self) -> int:
        if self.entry is None:
            return self.start
        header = self.file.read(self.entry.header_offset, _ZIP_ENTRY.size)
        magic, name_length, extra_length = _ZIP_ENTRY.unpack(header)
        if magic != b"PK\x03\x04":
            raise ValueError(f"its entry {self.entry.filename} is not where it should be")
        return self.entry.header_offset + _ZIP_ENTRY.size + name_length + extra_length

    @functools.cached_property
    def data(self) -> bytes | bytearray:
        """All the bytes, checked against the zip's CRC."""
        if self.entry is None:
            return self.file.read(self.offset, self.size)
        data: bytes | bytearray = self.file.read(self.offset, self.entry.compress_size)
        if self.is_compressed:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self.size + 1)
        # torch can be told to skip checksums, and then writes 0.
        if len(data) != self.size or self.entry.CRC not in (0, zlib.crc32(data)):
            raise ValueError(f"its entry {self.entry.filename} fails its checksum")
        return data


@dataclasses.dataclass(frozen=True)
class Tensor(LazyArray):
    """`first` and `strides` count elements."""

    storage: Storage
    dtype: np.dtype
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        numbers = self.first, *self.shape, *self.strides
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError("a tensor has an impossible shape")
        last = self.first + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        if all(self.shape) and (last + 1) * self.dtype.itemsize > self.storage.size:
            raise ValueError("a tensor reaches past its storage")

    def read(self) -> np.ndarray:
        with parsing(self.storage.file.path, _KIND):
            if not all(self.shape):
                return np.empty(self.shape, self.dtype)
            width = self.dtype.itemsize
            strides = [stride * width for stride in self.strides]
            return np.ndarray(
                self.shape, self.dtype, self.storage.data, self.first * width, strides
            )

    def extent(self) -> Extent | None:
        """Where the values lie in the file, if they lie there plainly and in order."""
        in_order = all(
            size == 1 or self.strides[axis] == math.prod(self.shape[axis + 1 :])
            for axis, size in enumerate(self.shape)
        )
        if self.storage.is_compressed or not in_order:
            return None
        with parsing(self.storage.file.path, _KIND):
            if self.storage.offset + self.storage.size > self.storage.file.size:
                raise EOFError
        offset = self.storage.offset + self.first * self.dtype.itemsize
        return Extent(self.storage.file, offset, math.prod(self.shape), self.dtype)


def _tensor(storage: Storage, first: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    return Tensor(storage, storage.dtype, first, tuple(shape), tuple(strides))


def _tensor_with_dtype(
    storage: Storage, first: int, shape: Any, strides: Any, *rest: Any
) -> Tensor:
    return Tensor(storage, rest[2], first, tuple(shape), tuple(strides))


TORCH: AllowList = {
    **NUMPY,
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{kind}Storage": DTYPES[name] for kind, name in _STORAGE_DTYPES.items()},
    **{f"torch.cuda.{kind}Storage": DTYPES[name] for kind, name in _STORAGE_DTYPES.items()},
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    "torch.Size": lambda sizes: tuple(sizes),
    "torch.Tensor": Record,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
}


class _TorchUnpickler(Unpickler):
    def __init__(self, stream: IO[bytes], file: File) -> None:
        super().__init__(stream, file.path, TORCH)
        self._file = file
        self.storages: dict[str, Storage] = {}

    def persistent_load(self, reference: Any) -> Storage:
        _, dtype, key, _device, count, *view = reference
        if any(view):
            raise ValueError("it has storage views, which only very old versions of torch wrote")
        return self.storages.setdefault(key, Storage(self._file, dtype, count * dtype.itemsize))


def load_torch(file: File, *, preload: bool = False) -> object:
    """The saved object, with a `Tensor` in place of each tensor.

    With `preload`, a file of several storages is read in one go, which suits many small ones.
    """
    is_zip = file.head(2) == b"PK"
    with parsing(file.path, _KIND), file.stream() as stream:
        saved, storages = _load_zip(stream, file) if is_zip else _load_legacy(stream, file)
    if preload and len(storages) > 1:
        loaded = file.loaded()
        for storage in storages:
            storage.file = loaded
    return saved


def _load_zip(stream: IO[bytes], file: File) -> tuple[object, list[Storage]]:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries:
            raise ValueError("it is a zip archive with no data.pkl")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it was written on a big-endian machine")
        pickled = entries["data.pkl"]
        data = Storage(file, DTYPES["uint8"], pickled.file_size, pickled).data
    unpickler = _TorchUnpickler(io.BytesIO(data), file)
    saved = unpickler.load()
    for key, storage in unpickler.storages.items():
        storage.entry = entries.get(f"data/{key}")
        if storage.entry is None or storage.entry.file_size != storage.size:
            raise ValueError(f"its storage {key} is missing or has the wrong size")
    return saved, list(unpickler.storages.values())


def _load_legacy(stream: IO[bytes], file: File) -> tuple[object, list[Storage]]:
    """Five pickles (magic, version, system, the object, storage keys), and then the storages."""
    unpicklers = [_TorchUnpickler(stream, file) for _ in range(5)]
    if unpicklers[0].load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _, _, saved, keys = (unpickler.load() for unpickler in unpicklers[1:])
    storages, position = unpicklers[3].storages, stream.tell()
    for key in keys:
        storages[key].start = position + 8  # After its count of elements.
        position += 8 + storages[key].size
    if position > file.size or len(set(keys)) != len(storages):
        raise EOFError
    return saved, list(storages.values())
