"""What every format's reader returns: where one file's tokens and documents are."""

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from jaxdata._files.columns import CHUNK, Extent, FileColumn, Part
from jaxdata._files.file import File
from jaxdata._util.fingerprint import fingerprint, spread
from jaxdata._util.tokenizer_identity import TokenizerNote
from jaxdata.errors import DataError, warn

Kind: TypeAlias = Literal["documents", "examples", "pairs"]
"""Examples say which tokens get loss. Pairs are examples that alternate: chosen, then rejected."""

IGNORE = -100
"""The target id that means no loss."""

SIDES = ("chosen_", "rejected_")
LARGEST_ID = np.iinfo(np.int32).max
_IMPLAUSIBLE_ID = 1 << 28  # Far above any vocabulary, but what two uint16 ids make together.
_SAMPLE_BLOCKS = 5
_SAMPLE_LENGTH = 1024


def sample(part: Part) -> np.ndarray:
    """A few evenly spread blocks of an array, each from an even index; or all of a short one."""
    if len(part) <= _SAMPLE_BLOCKS * _SAMPLE_LENGTH:
        return part[:]
    starts = 2 * spread((len(part) - _SAMPLE_LENGTH) // 2 + 1, _SAMPLE_BLOCKS)
    if isinstance(part, Extent):
        return FileColumn([part]).read(starts, np.full(len(starts), _SAMPLE_LENGTH))
    return np.concatenate([part[start : start + _SAMPLE_LENGTH] for start in starts.tolist()])


class Index(abc.ABC):
    """Stored document boundaries."""

    count: int
    files: tuple[File, ...] = ()

    @abc.abstractmethod
    def ends(self) -> Iterator[np.ndarray]:
        """Where each document ends, in tokens from the start of the file, in chunks."""

    def sequence_ends(self) -> Iterator[np.ndarray]:
        """Where each sequence ends. Only in Megatron's format can a document have several."""
        return self.ends()

    @abc.abstractmethod
    def identity(self) -> object:
        """Enough to tell this index from another, without reading it all."""


class EndsIndex(Index):
    """A plain array of ends."""

    def __init__(self, ends: Part) -> None:
        self._ends = ends
        self.count = len(ends)
        self.files = (ends.file,) if isinstance(ends, Extent) else ()

    def ends(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, CHUNK):
            yield self._ends[start : start + CHUNK].astype(np.int64)

    def identity(self) -> object:
        return sample(self._ends).astype(np.int64)


class RowsIndex(Index):
    """Each row of a 2-D array is a document."""

    def __init__(self, count: int, width: int) -> None:
        self.count = count
        self._width = width

    def ends(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, CHUNK):
            yield (np.arange(start, min(start + CHUNK, self.count)) + 1) * self._width

    def identity(self) -> object:
        return self._width


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    """The file's path, for messages."""
    format: str
    columns: dict[str, Part]
    """`input_ids`, and whatever else the file stores for each token."""
    index: Index | None = None
    eos_leads: bool = False
    """Whether the end-of-text id stands before its document, and not after it."""
    kind: Kind = "documents"
    eos_id: int | None = None
    checksum: str | None = None
    """A checksum of all the content, if the format stores one."""
    values: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Arrays with one value for each pair: the reference log-probabilities."""
    origin: File | None = None
    """Any further file that was read, besides those that hold the columns and the index."""
    tokenizer: TokenizerNote | None = None

    @property
    def tokens(self) -> Part:
        return self.columns["input_ids"]

    @property
    def files(self) -> list[File]:
        own = [part.file for part in self.columns.values() if isinstance(part, Extent)]
        indexes = self.index.files if self.index else ()
        return [*own, *indexes, *([self.origin] if self.origin else [])]

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        """A fingerprint of the tokens in any format and dtype. It also checks sampled ids."""
        samples = {key: sample(part) for key, part in self.columns.items()}
        ids = samples["input_ids"]
        if (bad := ids[(ids < 0) | (ids > LARGEST_ID)]).size:
            raise DataError(
                f"{self.name} holds {bad[0]} when it is read as {ids.dtype.name}, which is not a "
                "token id. Check the dtype that it was written with."
            )
        if ids.max(initial=0) >= _IMPLAUSIBLE_ID:
            warn(f"{self.name} holds the id {ids.max():,} as {ids.dtype.name}. Check the dtype.")
        widened = {key: values.astype(np.float64) for key, values in samples.items()}
        return fingerprint(len(self.tokens), widened, *([self.checksum] if self.checksum else []))

    def document_ends(self, eos_id: int | None) -> Iterator[np.ndarray]:
        """Where documents end, from the index or a scan for `eos_id`. The last ends the file."""
        if self.index is not None:
            yield from self._checked(self.index)
            return
        size = len(self.tokens)
        if eos_id is not None:
            occurs = False
            for start in range(0, size, CHUNK):
                found = np.flatnonzero(self.tokens[start : start + CHUNK] == eos_id)
                occurs |= bool(found.size)
                ends = found + (start if self.eos_leads else start + 1)
                yield ends[(ends > 0) & (ends < size)]
            if size and not occurs:
                warn(f"eos_id={eos_id} never occurs in {self.name}, so it is one document.")
        if size:
            yield np.array([size])

    def _checked(self, index: Index) -> Iterator[np.ndarray]:
        last = 0
        for ends in index.ends():
            steps = np.diff(ends, prepend=last)
            if ((steps < 0) | (ends < 0) | (ends > len(self.tokens))).any():
                raise mismatched(index.files[0], self.name, "its documents are not in order")
            last = int(ends[-1])
            yield ends


def mismatched(sidecar: File, data_path: str, cause: str) -> DataError:
    return DataError(
        f"{sidecar.path} does not match {data_path}: {cause}. One of them is cut or damaged, or "
        "they come from different runs. Copy both again."
    )


def damaged(file: File, cause: str) -> DataError:
    return DataError(f"{file.path} is cut or damaged: {cause}. Copy or write it again.")


def check_stored_dtype(file: File, stored: np.dtype, asked: np.dtype | None) -> None:
    if asked is not None and asked.name != stored.name:
        raise DataError(
            f"{file.path} is stored as {stored.name}, but dtype={asked.name} was given. "
            "Leave dtype out: this format records its own."
        )
