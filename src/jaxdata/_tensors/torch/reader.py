"""Reads what `torch.save` wrote, in its zip or its legacy format, without torch.

Such a file is a pickle whose tensors point into raw storages. Reading only the pickle tells where
each tensor lies, so that it can be mapped, or fetched from a bucket, by itself.
"""

import dataclasses
import io
import math
import struct
import zipfile
from collections.abc import Callable, Hashable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jaxdata._files.columns import Extent
from jaxdata._files.file import File
from jaxdata._tensors.dtypes import DTYPES, STORAGE_DTYPES
from jaxdata._tensors.lazy import Box, InMemory, Lazy, read_strided
from jaxdata._tensors.narrow import Float4, Unreadable
from jaxdata._tensors.pickles.placeholders import (
    NUMPY,
    AllowList,
    LazyArray,
    Placeholder,
    call_pickled,
)
from jaxdata._tensors.pickles.unpickler import Unpickler
from jaxdata._tensors.state_dict import Saved
from jaxdata._tensors.storages import Storage, read_headers, refuse_rare_compression
from jaxdata._tensors.torch import deepspeed
from jaxdata._tensors.views import cast
from jaxdata._util import limits
from jaxdata._util.parsing import (
    Damaged,
    Truncated,
    Unsupported,
    damage_on,
    expect,
    parsing,
    validated,
)

KIND = Storage.kind
LEGACY_START = b"\x80\x02\x8a\x0a"  # How the pickle of the magic number begins.
_FLOAT4_PAIRS = "torch.float4_e2m1fn_x2"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ERRORS = zipfile.BadZipFile, NotImplementedError, OSError, UnicodeDecodeError, struct.error


@dataclasses.dataclass(frozen=True)
class Tensor(Lazy, LazyArray):
    """A strided view of a storage. `first` and `strides` count elements, not bytes."""

    storage: Storage
    dtype: np.dtype
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        limits.check_view(self.shape, self.dtype.itemsize, self.storage.size)
        limits.check_steps((self.first, *self.strides))
        expect(len(self.strides) == len(self.shape), "a tensor's shape and strides disagree")
        last = self.first + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        if all(self.shape) and (last + 1) * self.dtype.itemsize > self.storage.size:
            raise Damaged("a tensor reaches past its storage")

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


def _tensor(storage: Any, first: Any, shape: Any, strides: Any, *rest: Any) -> Lazy:
    dtype = storage.dtype if isinstance(storage, Storage) else None
    return _tensor_with_dtype(storage, first, shape, strides, None, None, dtype, *rest[2:])


def _tensor_with_dtype(
    storage: Any,
    first: Any,
    shape: Any,
    strides: Any,
    _requires_grad: Any,
    _hooks: Any,
    dtype: Any,
    flags: Any = None,
    *_: Any,
) -> Lazy:
    expect(isinstance(storage, Storage), "a tensor has no storage")
    expect(isinstance(strides, tuple | list), "a tensor has no strides")
    if flags is not None and any(validated(flags, dict[str, bool]).values()):
        fix = "Save each tensor's resolve_conj().resolve_neg()."
        raise Unsupported("a conjugate or negative view of a tensor", fix)
    place = first, limits.checked_shape(shape), tuple(strides)
    if (name := _odd_dtype(dtype)) == _FLOAT4_PAIRS:
        return Float4(Tensor(storage, DTYPES["uint8"], *place))
    if name:
        return Unreadable(storage.file.path, shape, name)
    return Tensor(storage, checked_dtype(dtype), *place)


def _odd_dtype(dtype: object) -> str:
    """The dtype's name if NumPy has no equivalent, and otherwise an empty string."""
    return dtype.name if isinstance(dtype, type) and issubclass(dtype, Placeholder) else ""


def checked_dtype(dtype: object) -> np.dtype:
    if name := _odd_dtype(dtype):
        raise Unsupported(f"a tensor of {name[:60]}", "Save it in another dtype.")
    if not isinstance(dtype, np.dtype):
        raise Damaged("a tensor has no dtype")
    return dtype


def _tensor_of_subclass(rebuild: Any, _kind: Any, arguments: Any, _state: Any) -> Any:
    return call_pickled(rebuild, arguments)


def _tensor_of_device(data: Any, dtype: Any, *_: Any) -> Lazy:
    """torch_xla saves a CPU copy. Older versions save a NumPy array, maybe of a wider dtype."""
    if isinstance(data, LazyArray) and not isinstance(data, Lazy):
        data = data.array()
    if isinstance(data, np.ndarray) and data.dtype.name in DTYPES:
        data = InMemory(data)
    expect(isinstance(data, Lazy), "a tensor of another device has no values")
    return data if _odd_dtype(dtype) else cast(data, checked_dtype(dtype), "a tensor of torch_xla")


TORCH: AllowList = {
    **NUMPY,
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{kind}Storage": DTYPES[name] for kind, name in STORAGE_DTYPES.items()},
    **{f"torch.cuda.{kind}Storage": DTYPES[name] for kind, name in STORAGE_DTYPES.items()},
    **{f"torch.Q{kind}Storage": DTYPES[kind.lower()] for kind in ("Int8", "UInt8", "Int32")},
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    "torch.Size": lambda sizes: validated(sizes, tuple[int, ...]),
    "torch.Tensor": Placeholder,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _tensor_of_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _tensor_of_device,
    "torch._utils._rebuild_xla_tensor": _tensor_of_device,
    "torch._tensor._rebuild_from_type_v2": _tensor_of_subclass,
}


class _TorchUnpickler(Unpickler):
    def __init__(self, stream: IO[bytes], file: File, tolerant: bool) -> None:
        super().__init__(stream, file.path, TORCH, tolerant=tolerant)
        self._file = file
        self.storages: dict[str, Storage] = {}

    def persistent_load(self, reference: Any) -> Any:
        is_tagged = type(reference) is tuple and len(reference) > 1 and type(reference[0]) is str
        if is_tagged and reference[0] == "module":  # The legacy format's class with its source.
            return reference[1]
        expect(is_tagged and len(reference) >= 5, "it refers to something that is no storage")
        _, dtype, key, _device, count, *view = reference
        if any(each is not None for each in view):
            fix = "Load it with torch, and save it again."
            raise Unsupported("storage views, as very old versions of torch wrote them", fix)
        if type(key) is not str or type(count) is not int or count < 0:
            raise Damaged("a storage has no name or no size")
        if key not in self.storages:
            dtype = checked_dtype(dtype)
            self.storages[key] = Storage(self._file, dtype, count * dtype.itemsize)
        return self.storages[key]


def load_torch(file: File, *, preload: bool = False, tolerant: bool = False) -> object:
    """The saved object, with a `Tensor` in place of each tensor.

    With `preload`, a file of several storages is read in one go, which suits many small ones.
    With `tolerant`, other objects become `Placeholder`s instead of an error.
    """
    is_zip = file.head(2) == b"PK"
    with parsing(file.path, KIND), file.stream() as stream:
        unpickled = (unpickle_zip if is_zip else _unpickle_legacy)(stream, file, tolerant)
    storages = list(unpickled.storages.values())
    if preload and len(storages) > 1:
        loaded = file.loaded()
        for storage in storages:
            storage.file = loaded
    elif is_zip and not file.is_remote:
        read_headers(file, storages)
    return unpickled.saved


class Unpickled(NamedTuple):
    saved: object
    storages: dict[str, Storage]
    data: bytes = b""
    """The pickle itself, of a zip file."""


def unpickle_zip(stream: IO[bytes], file: File, tolerant: bool) -> Unpickled:
    with damage_on(*_ZIP_ERRORS), zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def content(entry: zipfile.ZipInfo) -> bytearray:
        limits.check_zip_entry(entry)
        return Storage(file, DTYPES["uint8"], entry.file_size, entry).data

    if "data.pkl" not in entries:
        if entries and all(entry.filename.endswith(".npy") for entry in archive.infolist()):
            raise Unsupported("NumPy's .npz format", "Save it with torch.save.")
        raise Damaged("it is a zip archive with no data.pkl")
    refuse_rare_compression(entries.values())
    if "constants.pkl" in entries:
        raise Unsupported("TorchScript", "Save the module's state_dict() with torch.save.")
    if "byteorder" in entries and content(entries["byteorder"]) != b"little":
        raise Unsupported("big-endian values", "Load it with torch, and save it again here.")
    data = bytes(content(entries["data.pkl"]))
    unpickler = _TorchUnpickler(io.BytesIO(data), file, tolerant)
    saved = unpickler.load()
    for key, storage in unpickler.storages.items():
        storage.entry = entries.get(f"data/{key}")
        if storage.entry is None or storage.entry.file_size != storage.size:
            raise Damaged(f"its storage {key} is missing or has the wrong size")
    return Unpickled(saved, unpickler.storages, data)


def _unpickle_legacy(stream: IO[bytes], file: File, tolerant: bool) -> Unpickled:
    """Five pickles (magic, version, system, the object, storage keys), and then the storages."""
    unpicklers = [_TorchUnpickler(stream, file, tolerant) for _ in range(5)]
    magic = unpicklers[0].load()
    expect(type(magic) is int and magic == _LEGACY_MAGIC, "torch.save did not write it")
    _, _, saved, keys = (unpickler.load() for unpickler in unpicklers[1:])
    storages, position = unpicklers[3].storages, stream.tell()
    expect(sorted(validated(keys, list[str])) == sorted(storages), "it lists the wrong storages")
    for key in keys:
        storages[key].start = position + 8  # After its count of elements.
        position += 8 + storages[key].size
    if position > file.size:
        raise Truncated
    return Unpickled(saved, storages)


def read(file: File) -> Saved:
    saved = load_torch(file, tolerant=True)
    with parsing(file.path, KIND):
        return Saved(saved, default_key=deepspeed.weights_key(file, saved))


def recognizes(file: File) -> bool:
    head = file.head(32)
    return (
        head.startswith((b"PK\x03\x04", LEGACY_START))
        or _LEGACY_MAGIC.to_bytes(10, "little") in head
    )
