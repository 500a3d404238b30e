"""Reads what `torch.save` wrote, in its zip or its legacy format, without torch.

Such a file is a pickle whose tensors point into raw storages. Reading only the pickle tells where
each tensor lies, so that it can be mapped, or fetched from a bucket, by itself.
"""

import dataclasses
import io
import math
import zipfile
from collections.abc import Callable, Hashable, Sequence
from typing import IO, Any

import ml_dtypes
import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage import limits
from jaxdata.storage.columns import Extent
from jaxdata.storage.files import File
from jaxdata.storage.pickles import NUMPY, AllowList, LazyArray, Record, Unpickler, parsing
from jaxdata.storage.tensors import Box, Lazy, read_strided
from jaxdata.storage.torch_storages import KIND, Storage, read_headers

LEGACY_START = b"\x80\x02\x8a\x0a"  # How the pickle of the magic number begins.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {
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
    for name in (*STORAGE_DTYPES.values(), *_NEWER_DTYPES, "float8_e5m2fnuz", "float8_e8m0fnu")
}
"""By torch's name."""


@dataclasses.dataclass(frozen=True)
class Tensor(Lazy, LazyArray):
    """`first` and `strides` count elements."""

    storage: Storage
    dtype: np.dtype
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if type(self.storage) is not Storage or not isinstance(self.dtype, np.dtype):
            raise ValueError("a tensor has no storage or no dtype")
        limits.check_view(self.shape, self.dtype.itemsize, self.storage.size)
        limits.check_steps((self.first, *self.strides))
        last = self.first + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        if all(self.shape) and (last + 1) * self.dtype.itemsize > self.storage.size:
            raise ValueError("a tensor reaches past its storage")

    def read_box(self, box: Box) -> np.ndarray:
        with parsing(self.storage.file.path, KIND):
            file, offset = self.storage.plain()
        offset += self.first * self.dtype.itemsize
        return read_strided(file, offset, self.dtype, self.strides, box)

    @property
    def slow_axes(self) -> Sequence[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def identity(self) -> Hashable:
        return self

    def checks(self) -> list[Callable[[], None]]:
        return [self.storage.check]

    def array(self) -> np.ndarray:
        """Reads the whole storage, and checks it."""
        with parsing(self.storage.file.path, KIND):
            if not all(self.shape):
                return np.empty(self.shape, self.dtype)
            width = self.dtype.itemsize
            strides = [stride * width for stride in self.strides]
            return np.ndarray(
                self.shape, self.dtype, self.storage.data, self.first * width, strides
            )

    def extent(self) -> Extent | None:
        in_order = all(
            size == 1 or self.strides[axis] == math.prod(self.shape[axis + 1 :])
            for axis, size in enumerate(self.shape)
        )
        if self.storage.is_compressed or not in_order:
            return None
        with parsing(self.storage.file.path, KIND):
            offset = self.storage.offset + self.first * self.dtype.itemsize
        return Extent(self.storage.file, offset, math.prod(self.shape), self.dtype)


def _tensor(storage: Storage, first: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return _tensor_with_dtype(storage, first, shape, strides, None, None, storage.dtype, *rest[2:])


def _tensor_with_dtype(
    storage: Storage, first: int, shape: Any, strides: Any, *rest: Any
) -> Tensor:
    if any(flags and any(flags.values()) for flags in rest[3:]):
        raise ValueError("a tensor is a conjugate or negative view; save its resolve_conj()")
    return Tensor(storage, rest[2], first, tuple(shape), tuple(strides))


TORCH: AllowList = {
    **NUMPY,
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{kind}Storage": DTYPES[name] for kind, name in STORAGE_DTYPES.items()},
    **{f"torch.cuda.{kind}Storage": DTYPES[name] for kind, name in STORAGE_DTYPES.items()},
    **{f"torch.Q{kind}Storage": DTYPES[kind.lower()] for kind in ("Int8", "UInt8", "Int32")},
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    "torch.Size": limits.checked_shape,
    "torch.Tensor": Record,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
}


class _TorchUnpickler(Unpickler):
    def __init__(self, stream: IO[bytes], file: File, tolerant: bool) -> None:
        super().__init__(stream, file.path, TORCH, tolerant=tolerant)
        self._file = file
        self.storages: dict[str, Storage] = {}

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # The legacy format keeps a module's class with its source.
            return reference[1]
        _, dtype, key, _device, count, *view = reference
        if any(view):
            raise ValueError("it has storage views, which only very old versions of torch wrote")
        if type(key) is not str or type(count) is not int or count < 0:
            raise ValueError("a storage has no name or no size")
        return self.storages.setdefault(key, Storage(self._file, dtype, count * dtype.itemsize))


def load_torch(file: File, *, preload: bool = False, tolerant: bool = False) -> object:
    """The saved object, with a `Tensor` in place of each tensor.

    With `preload`, a file of several storages is read in one go, which suits many small ones.
    With `tolerant`, other objects become inert `Record`s instead of an error.
    """
    is_zip = file.head(2) == b"PK"
    with parsing(file.path, KIND), file.stream() as stream:
        saved, storages = (_load_zip if is_zip else _load_legacy)(stream, file, tolerant)
    if preload and len(storages) > 1:
        loaded = file.loaded()
        for storage in storages:
            storage.file = loaded
    elif is_zip and not file.is_remote:
        read_headers(file, storages)
    return saved


def _load_zip(stream: IO[bytes], file: File, tolerant: bool) -> tuple[object, list[Storage]]:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def content(entry: zipfile.ZipInfo) -> bytearray:
        limits.check_zip_entry(entry)
        return Storage(file, DTYPES["uint8"], entry.file_size, entry).data

    if "data.pkl" not in entries:
        raise ValueError("it is a zip archive with no data.pkl")
    if "constants.pkl" in entries:
        raise DataError(f"{file.path} is TorchScript. Save its state_dict() with torch.save.")
    if "byteorder" in entries and content(entries["byteorder"]) != b"little":
        raise ValueError("it was written on a big-endian machine")
    unpickler = _TorchUnpickler(io.BytesIO(content(entries["data.pkl"])), file, tolerant)
    saved = unpickler.load()
    for key, storage in unpickler.storages.items():
        storage.entry = entries.get(f"data/{key}")
        if storage.entry is None or storage.entry.file_size != storage.size:
            raise ValueError(f"its storage {key} is missing or has the wrong size")
    return saved, list(unpickler.storages.values())


def _load_legacy(stream: IO[bytes], file: File, tolerant: bool) -> tuple[object, list[Storage]]:
    """Five pickles (magic, version, system, the object, storage keys), and then the storages."""
    unpicklers = [_TorchUnpickler(stream, file, tolerant) for _ in range(5)]
    if unpicklers[0].load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _, _, saved, keys = (unpickler.load() for unpickler in unpicklers[1:])
    storages, position = unpicklers[3].storages, stream.tell()
    for key in map(str.__str__, keys):  # Nothing else is safe to hash.
        storages[key].start = position + 8  # After its count of elements.
        position += 8 + storages[key].size
    if position > file.size or len(set(keys)) != len(storages):
        raise EOFError
    return saved, list(storages.values())
