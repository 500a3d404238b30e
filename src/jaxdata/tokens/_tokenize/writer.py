"""Writes one shard: Megatron's `.bin` and `.idx`, and a `.loss` for examples."""

import array
import contextlib
import hashlib
import os
from typing import BinaryIO

import numpy as np

from jaxdata._files.atomic import atomic_write, writing
from jaxdata._util.ranges import offsets_of
from jaxdata.tokens._formats import megatron
from jaxdata.tokens._formats.manifest import StoredFile, StoredShard


class ShardWriter(contextlib.ExitStack):
    """Writes temporary files, which are renamed if the `with` block succeeds, or else deleted."""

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
        self._lengths.frombytes(lengths.astype(np.intc).tobytes())
        self.tokens += len(ids)
        # Nothing predicts a document's first token.
        if mask is None:
            self._targets += len(ids) - len(lengths)
        else:
            self._write("loss", mask.data)
            firsts = offsets_of(lengths)[:-1][lengths > 0]
            self._targets += int(np.count_nonzero(mask) - np.count_nonzero(mask[firsts]))

    def finish(self) -> StoredShard:
        for data in megatron.index_bytes(np.asarray(self._lengths), self._dtype):
            self._write("idx", data)
        files = {
            suffix: StoredFile(bytes=stream.tell(), sha256=digest.hexdigest())
            for suffix, (stream, digest) in self._streams.items()
        }
        return StoredShard(self._name, len(self._lengths), self.tokens, self._targets, files)

    def _write(self, suffix: str, data: bytes | memoryview) -> None:
        path = os.path.join(self._folder, f"{self._name}.{suffix}")
        if suffix not in self._streams:
            self._streams[suffix] = self.enter_context(atomic_write(path)), hashlib.sha256()
        stream, digest = self._streams[suffix]
        with writing(path):
            stream.write(data)
        digest.update(data)
