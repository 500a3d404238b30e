"""The storages of torch and .npz files: where their bytes are, and whether they are intact."""

import dataclasses
import functools
import os
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import DEFAULT_ACCESS
from jaxdata._files.atomic import remove_in_owner
from jaxdata._files.file import File
from jaxdata._util.parsing import Damaged, Truncated, Unsupported, damage_on, parsing
from jaxdata.errors import WriteError

_STEP = 1 << 22
_inflating = threading.Lock()
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # Magic, and the lengths of the name and the extra field.


@dataclasses.dataclass(eq=False)
class Storage:
    """Bytes in a zip entry, or at `start` of a legacy file."""

    file: File
    dtype: np.dtype
    size: int
    entry: zipfile.ZipInfo | None = None
    start: int = -1
    header: bytearray | None = None
    kind: str = "a PyTorch file"
    """What an error says that the file should be."""
    _inflated: File | None = None

    @property
    def is_compressed(self) -> bool:
        return self.entry is not None and self.entry.compress_type != zipfile.ZIP_STORED

    @functools.cached_property
    def offset(self) -> int:
        if self.entry is None:
            return self.start
        header = self.header or self.file.read(self.entry.header_offset, _ZIP_ENTRY.size)
        if len(header) < _ZIP_ENTRY.size:
            raise Truncated
        magic, name_length, extra_length = _ZIP_ENTRY.unpack(header)
        if magic != b"PK\x03\x04":
            raise Damaged(f"its entry {self.entry.filename} is not where it should be")
        offset = self.entry.header_offset + _ZIP_ENTRY.size + name_length + extra_length
        stored = self.entry.compress_size if self.is_compressed else self.size
        if offset + stored > self.file.size:
            raise Truncated
        return offset

    @functools.cached_property
    def data(self) -> bytearray:
        return bytearray().join(self.chunks())

    def check(self) -> None:
        """Compares the bytes with the zip's CRC. A legacy file has none."""
        with parsing(self.file.path, self.kind):
            if self.is_compressed:
                self.plain()
            elif self.entry is not None and self.entry.CRC:
                for _ in self.chunks():
                    pass

    def plain(self) -> tuple[File, int]:
        """A file and offset for random access. A compressed entry is first unpacked to disk."""
        if not self.is_compressed:
            return self.file, self.offset
        with _inflating:
            if self._inflated is None:
                handle, path = tempfile.mkstemp(prefix="jaxdata-")
                weakref.finalize(self, remove_in_owner, path, os.getpid())
                try:
                    with open(handle, "wb") as stream:
                        stream.writelines(self.chunks())
                except OSError as error:
                    message = (
                        f"{self.file.path} is compressed, and cannot be unpacked to {path}: "
                        f"{error.strerror}. Set TMPDIR to a folder with room."
                    )
                    raise WriteError.of(path, message, error) from error
                self._inflated = File(path, self.size, "", DEFAULT_ACCESS)
        return self._inflated, 0

    def chunks(self) -> Iterator[bytes | bytearray]:
        """All the bytes, a few at a time. After the last, they are compared with the CRC."""
        crc = size = 0
        for data in self._bytes():
            crc, size = zlib.crc32(data, crc), size + len(data)
            if size > self.size:
                break
            yield data
        # torch can be told to skip checksums, and then writes 0.
        if self.entry and (size != self.size or self.entry.CRC not in (0, crc)):
            raise Damaged(f"its entry {self.entry.filename} fails its checksum")

    def _bytes(self) -> Iterator[bytes | bytearray]:
        stored = self.entry.compress_size if self.entry and self.is_compressed else self.size
        inflater = zlib.decompressobj(-zlib.MAX_WBITS) if self.is_compressed else None
        for start in range(0, stored, _STEP):
            data: Any = self.file.read(self.offset + start, min(_STEP, stored - start))
            if inflater is None:
                yield data
            while inflater:
                with damage_on(zlib.error):
                    more = inflater.decompress(data, _STEP)
                if not more:
                    break
                yield more
                data = inflater.unconsumed_tail


def refuse_rare_compression(entries: Iterable[zipfile.ZipInfo]) -> None:
    if {entry.compress_type for entry in entries} & {zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA}:
        raise Unsupported("zip entries in bzip2 or LZMA", "Unzip it, and zip it with deflate.")


def read_headers(file: File, storages: Sequence[Storage]) -> None:
    """Reads the headers of all zip entries at once, instead of opening the file for each."""
    ranges = []
    for storage in storages:
        if storage.entry and 0 <= storage.entry.header_offset <= file.size - _ZIP_ENTRY.size:
            storage.header = bytearray(_ZIP_ENTRY.size)
            ranges.append((storage.entry.header_offset, memoryview(storage.header)))
    file.read_into(ranges)
