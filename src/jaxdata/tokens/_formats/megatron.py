"""The `.bin` and `.idx` pairs of Megatron-LM and GPT-NeoX, and fairseq's older variant."""

import os
import struct
from collections.abc import Iterator

import numpy as np

from jaxdata._files.columns import CHUNK, Extent
from jaxdata._files.file import File
from jaxdata._files.find import find_sidecar
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError
from jaxdata.tokens._formats.shard import (
    Index,
    Shard,
    check_stored_dtype,
    damaged,
    mismatched,
    sample,
)

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQ")  # Magic, version, dtype code, sequences.
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")


def data_path_of(path: str) -> str | None:
    stem, suffix = os.path.splitext(path)
    is_sidecar = suffix == ".idx" or (suffix == ".loss" and not stem.endswith(".ds"))
    return stem + ".bin" if is_sidecar else None


def index_bytes(lengths: np.ndarray, dtype: np.dtype) -> Iterator[bytes]:
    """The `.idx` for documents of these lengths, in which each document is one sequence."""
    code = next(code for code, each in DTYPES.items() if np.dtype(each).name == dtype.name)
    yield HEADER.pack(MAGIC, 1, code, len(lengths)) + (len(lengths) + 1).to_bytes(8, "little")
    yield lengths.astype(_INT32).tobytes()
    yield (offsets_of(lengths)[:-1] * dtype.itemsize).astype(_INT64).tobytes()
    yield np.arange(len(lengths) + 1, dtype=_INT64).tobytes()


def open_file(data: File, _head: bytes, dtype: np.dtype | None) -> Shard | None:
    stem, suffix = os.path.splitext(data.path)
    if suffix != ".bin" or (index_file := find_sidecar(data, stem + ".idx")) is None:
        return None
    head = index_file.head(HEADER.size + 8)
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise DataError(
            f"{index_file.path} is not a Megatron or fairseq index: it does not begin with "
            f"MMIDIDX. Write it again with the mmap implementation, or move it away to read "
            f"{data.name} as raw tokens."
        )
    if len(head) < HEADER.size:
        raise damaged(index_file, f"it ends {len(head)} bytes into its header")
    _, version, code, sequences = HEADER.unpack_from(head)
    if version != 1 or code not in DTYPES:
        raise damaged(index_file, f"version {version} with dtype code {code} is not a known index")
    stored = np.dtype(DTYPES[code])
    check_stored_dtype(data, stored, dtype)

    # Only the file's size tells whether a document index is there.
    is_fairseq = index_file.size == HEADER.size + 12 * sequences
    entries = 0 if is_fairseq else int.from_bytes(head[HEADER.size :], "little")
    start = HEADER.size if is_fairseq else HEADER.size + 8
    expected = start + 12 * sequences + 8 * entries
    if index_file.size not in (expected, expected + sequences):  # Multimodal: a byte a sequence.
        raise damaged(
            index_file, f"its header promises {expected:,} bytes, and it has {index_file.size:,}"
        )
    tokens = Extent(data, 0, data.size // stored.itemsize, stored)
    index = MegatronIndex(
        tokens,
        lengths=Extent(index_file, start, sequences, _INT32),
        offsets=Extent(index_file, start + 4 * sequences, sequences, _INT64),
        first_sequences=Extent(index_file, start + 12 * sequences, entries, _INT64),
    )
    return Shard(data.path, "fairseq" if is_fairseq else "megatron", {"input_ids": tokens}, index)


class MegatronIndex(Index):
    def __init__(
        self, tokens: Extent, lengths: Extent, offsets: Extent, first_sequences: Extent
    ) -> None:
        self._tokens = tokens
        self._lengths = lengths
        self._offsets = offsets
        self._first_sequences = first_sequences
        # Without a document index, or with just its leading 0, each sequence is a document.
        self._grouped = len(first_sequences) > 1
        self.count = len(first_sequences) - 1 if self._grouped else len(lengths)
        self.files = (lengths.file,)
        self._check_extremes()

    def _check_extremes(self) -> None:
        size, described = self._tokens.file.size, 0
        if len(self._lengths):
            last_length = int(self._lengths[-1:][0]) * self._tokens.dtype.itemsize
            described = int(self._offsets[-1:][0]) + last_length
        if described != size:
            raise self._mismatch(f"it describes {described:,} bytes, and the data has {size:,}")
        if self._grouped:
            extremes = self._first_sequences[:1][0], self._first_sequences[-1:][0]
            if extremes != (0, len(self._lengths)):
                raise self._mismatch("its documents do not cover its sequences")

    def ends(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, CHUNK):
            stop = min(start + CHUNK, self.count)
            firsts = np.arange(start, stop + 1)
            if self._grouped:
                firsts = self._first_sequences[start : stop + 1]
            outside = (firsts < 0) | (firsts > len(self._lengths))
            if outside.any() or (np.diff(firsts) < 0).any():
                raise self._mismatch("its documents are not in order")
            yield self._sequence_starts(int(firsts[0]), int(firsts[-1]))[firsts[1:] - firsts[0]]

    def sequence_ends(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self._lengths), CHUNK):
            yield self._sequence_starts(start, min(start + CHUNK, len(self._lengths)))[1:]

    def _sequence_starts(self, first: int, last: int) -> np.ndarray:
        """The starts, in tokens, of sequences `first` to `last`. One past the last is the total."""
        offsets = self._offsets[first : last + 1]
        if last == len(self._offsets):
            offsets = np.append(offsets, self._tokens.file.size)
        width = self._tokens.dtype.itemsize
        lengths = self._lengths[first:last].astype(np.int64)
        if (first == 0 and offsets[0]) or (np.diff(offsets) != lengths * width).any():
            raise self._mismatch("its offsets and lengths disagree")
        return offsets // width

    def identity(self) -> object:
        return sample(self._lengths), sample(self._first_sequences)

    def _mismatch(self, cause: str) -> DataError:
        return mismatched(self._lengths.file, self._tokens.file.path, cause)
