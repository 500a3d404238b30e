"""Copies of tensors, in a bounded amount of memory."""

import dataclasses
import hashlib
import io
import tempfile
import threading
import weakref
from collections.abc import Hashable, Sequence

from jaxdata._files.access import DEFAULT_ACCESS
from jaxdata._files.file import File, Range
from jaxdata._tensors.given import Borrowed
from jaxdata._tensors.lazy import InFile, Lazy, bytes_in_order
from jaxdata.errors import WriteError

MEMORY_BYTES = 1 << 28


class Copies:
    """The first `MEMORY_BYTES` stay in memory, and the rest go to a temporary file."""

    def __init__(self) -> None:
        self._room = MEMORY_BYTES
        self._file: _SpillFile | None = None
        self._by_place: dict[Hashable, tuple[Lazy, Lazy]] = {}
        self._by_values: dict[Hashable, Lazy] = {}

    def of_weight(self, tensor: Lazy) -> Lazy:
        """Tied weights share a copy. Those that merely have equal values do not."""
        if tensor.identity not in self._by_place:
            # The original is held too, so that no other tensor can take its address.
            self._by_place[tensor.identity] = tensor, self._copy(tensor)
        return self._by_place[tensor.identity][1]

    def of_activation(self, tensor: Lazy) -> Lazy:
        """Activations with equal values share a copy.

        Only the values can tell: addresses are reused, and torch's version counter misses writes
        through `.data` and does not exist in inference mode.
        """
        digest = hashlib.sha256()
        for chunk in bytes_in_order(tensor):
            digest.update(chunk)
        key = tensor.shape, tensor.dtype, digest.digest()
        if key not in self._by_values:
            self._by_values[key] = self._copy(tensor)
        return self._by_values[key]

    def _copy(self, tensor: Lazy) -> Lazy:
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return Borrowed(tensor.read_in_order())
        try:
            self._file = self._file or _SpillFile.new()
            return self._file.append(tensor)
        except OSError as error:
            folder = tempfile.tempdir or "the temporary folder"
            message = (
                f"The trace is too large for memory, and the rest cannot be written to {folder}: "
                f"{error.strerror or error}. Make room there, set TMPDIR to another folder, or "
                "record a smaller input."
            )
            raise WriteError.of(folder, message, error) from error


@dataclasses.dataclass(frozen=True)
class _SpillFile(File):
    """It has no name, so the system deletes it with its last tensor, or if the process dies."""

    raw: io.FileIO
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @classmethod
    def new(cls) -> "_SpillFile":
        raw = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        file = cls("The trace's temporary file", 0, "", DEFAULT_ACCESS, raw)
        weakref.finalize(file, raw.close)
        return file

    def append(self, tensor: Lazy) -> Lazy:
        with self.lock:
            offset = self.raw.seek(0, io.SEEK_END)
            for chunk in bytes_in_order(tensor):
                while chunk:
                    chunk = chunk[self.raw.write(chunk) :]
        return InFile(self, offset, tensor.dtype, tensor.shape)

    def read_into(self, ranges: Sequence[Range]) -> None:
        with self.lock:
            for offset, buffer in ranges:
                self._fill(self.raw, offset, buffer)
