"""Writes one shard: Megatron's `.bin` and `.idx`, and a `.loss` for examples."""

import array
import contextlib
import hashlib
import os
from typing import BinaryIO

import numpy as np

from jaxdata.storage.atomic import atomic_write
from jaxdata.storage.runs import offsets_of
from jaxdata.tokens._formats import megatron
from jaxdata.tokens._manifest import StoredShard

_CODES = {np.dtype(dtype).name: code for code, dtype in megatron.DTYPES.items()}


class ShardWriter(contextlib.ExitStack):
    """The files take their names when the block ends well, and vanish otherwise."""

    def __init__(self, folder: str, name: str, dtype: str) -> None:
        super().__init__()
        self._folder = folder
        self._name = name
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._streams: dict[str, tuple[BinaryIO, hashlib._Hash]] = {}
        self._lengths = array.array("i")
        self._targets = 0
        self.tokens = 0

    def add(self, ids: np.ndarray, lengths: np.ndarray, mask: np.ndarray | None) -> None:
        self._write("bin", ids.astype(self._dtype, copy=False).data)
        self._lengths.fromlist(lengths.tolist())
        self.tokens += len(ids)
        # Nothing predicts a document's first token.
        if mask is None:
            self._targets += len(ids) - len(lengths)
        else:
            self._write("loss", mask.data)
            firsts = offsets_of(lengths)[:-1][lengths > 0]
            self._targets += int(np.count_nonzero(mask) - np.count_nonzero(mask[firsts]))

    def finish(self) -> StoredShard:
        """Adds the index, in which each document is one sequence."""
        lengths, count = np.asarray(self._lengths, "<i4"), len(self._lengths)
        header = megatron.HEADER.pack(megatron.MAGIC, 1, _CODES[self._dtype.name], count)
        self._write("idx", header + (count + 1).to_bytes(8, "little"))
        self._write("idx", lengths.data)
        self._write("idx", (offsets_of(lengths)[:-1] * self._dtype.itemsize).astype("<i8").data)
        self._write("idx", np.arange(count + 1, dtype="<i8").data)
        files = {
            suffix: {"bytes": stream.tell(), "sha256": digest.hexdigest()}
            for suffix, (stream, digest) in self._streams.items()
        }
        return StoredShard(self._name, count, self.tokens, self._targets, files)

    def _write(self, suffix: str, data: bytes | memoryview) -> None:
        if suffix not in self._streams:
            path = os.path.join(self._folder, f"{self._name}.{suffix}")
            self._streams[suffix] = self.enter_context(atomic_write(path)), hashlib.sha256()
        stream, digest = self._streams[suffix]
        stream.write(data)
        digest.update(data)
