"""NumPy's `.npz`: a zip archive with an `.npy` file for each array."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import IO, BinaryIO

import numpy as np

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import Box, Lazy, bytes_in_order, read_strided
from jaxdata._tensors.narrow import Unreadable
from jaxdata._tensors.npy import NpyHeader, npy_header
from jaxdata._tensors.state_dict import Saved
from jaxdata._tensors.storages import Storage, refuse_rare_compression
from jaxdata._util import limits
from jaxdata._util.parsing import damage_on, expect, parsing
from jaxdata.errors import DataError

KIND = "an .npz file"
ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    UnicodeError,
)
_BFLOAT16 = DTYPES["bfloat16"]


def open_archive(stream: IO[bytes]) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """The archive, and its entries by the name of their array. For use inside `parsing`."""
    with damage_on(OSError, *ZIP_ERRORS):
        archive = zipfile.ZipFile(stream)
    entries = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
    expect(entries, "it holds no arrays")
    for entry in entries.values():
        expect(entry.header_offset >= 0, f"{entry.filename!r} starts before the file does")
    return archive, entries


def member_header(head: File, size: int, name: str) -> NpyHeader:
    """Reads the header of a zip entry of `size` bytes. `head` holds its first bytes."""
    shape, _, dtype, start = header = npy_header(head)
    fits = start + math.prod(shape) * dtype.itemsize == size
    expect(fits or dtype.hasobject, f"{name!r} has the wrong size")
    return header


def recognizes(file: File) -> bool:
    """Goes by the name of the first entry, since torch's files are zip archives too."""
    head = file.head(1024)
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and first.endswith(b".npy")


def read(file: File) -> Saved:
    """Names that are joined by slashes, as in Google's vision models, become dotted."""
    refuse_lfs_pointer(file)
    arrays: dict[str, Lazy | None] = {}
    with parsing(file.path, KIND), file.stream() as stream:
        archive, entries = open_archive(stream)
        refuse_rare_compression(entries.values())
        for name, entry in entries.items():
            with damage_on(*ZIP_ERRORS), archive.open(entry) as member:
                head = file.holding(member.read(limits.LARGEST_NPY_HEADER))
            header = member_header(head, entry.file_size, name)
            storage = Storage(file, DTYPES["uint8"], entry.file_size, entry, kind=KIND)
            expect((dotted := name.replace("/", ".")) not in arrays, f"it has {dotted!r} twice")
            arrays[dotted] = _tensor(storage, header)
    return Saved(arrays, layout=None, default_key="")


def _tensor(storage: Storage, header: NpyHeader) -> Lazy | None:
    """NumPy saves ml_dtypes arrays as raw bytes. A width of two bytes can only be bfloat16."""
    dtype = header.dtype
    if dtype.kind in "biufc":
        return _NpzArray(storage, header)
    if dtype == np.dtype("V2"):
        return _NpzArray(storage, header._replace(dtype=_BFLOAT16))
    if dtype.kind == "V":
        return Unreadable(storage.file.path, header.shape, f"NumPy's {dtype}")
    return None


class _NpzArray(Lazy):
    def __init__(self, storage: Storage, header: NpyHeader) -> None:
        self.shape = header.shape
        self.dtype = header.dtype if header.dtype.isnative else header.dtype.newbyteorder("=")
        self._storage = storage
        self._header = header

    def read_box(self, box: Box) -> np.ndarray:
        shape, fortran_order, dtype, start = self._header
        strides = [
            math.prod(shape[:axis] if fortran_order else shape[axis + 1 :])
            for axis in range(len(shape))
        ]
        with parsing(self._storage.file.path, KIND):
            file, offset = self._storage.plain()
        values = read_strided(file, offset + start, dtype, strides, box)
        return values.astype(self.dtype, copy=False)

    @property
    def slow_axes(self) -> Sequence[int]:
        return range(len(self.shape))[:: -1 if self._header.fortran_order else 1]

    def checks(self) -> list[Callable[[], None]]:
        return [self._storage.check]


def write(tensors: Mapping[str, Lazy], stream: BinaryIO) -> None:
    """Writes the file that `np.savez` would."""
    for name, tensor in tensors.items():
        if tensor.dtype.isbuiltin == 2 and tensor.dtype != _BFLOAT16:  # From ml_dtypes.
            raise DataError(f".npz cannot hold {name!r} as {tensor.dtype}. Write a .pt.")
    with zipfile.ZipFile(stream, "w") as archive:
        for name, tensor in tensors.items():
            header = {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape}
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(bytes_in_order(tensor))
