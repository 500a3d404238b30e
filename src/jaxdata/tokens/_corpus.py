"""A corpus: one long stream of tokens, and the places where its documents end."""

import abc
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np

from jaxdata.errors import DataError
from jaxdata.loading.source import Arrays, checked_indices
from jaxdata.storage.cache import cached_integers
from jaxdata.storage.columns import CHUNK, Column, SubsetColumn, join
from jaxdata.storage.fingerprint import fingerprint
from jaxdata.storage.runs import Runs, join_ranges, offsets_of
from jaxdata.tokens._shard import LARGEST_ID, Shard

IGNORE = -100
"""The target that no loss is counted on."""

CACHED_FROM = 1 << 25
"""Scans and plans of a corpus with this many tokens are kept on disk."""


class Corpus(abc.ABC):
    """Documents of tokens: `len(corpus)` of them, each as `corpus[i]["input_ids"]`.

    Attributes:
        num_tokens: The tokens in all documents, end-of-text ids included.
        eos_id: The end-of-text id, if it is known.
    """

    not_a_source = (
        "A corpus has documents of any length, not rows. Make rows from it first, as with "
        "tokens.blocks(corpus, length)."
    )

    def __init__(self, name: str, columns: dict[str, Column], eos_id: int | None) -> None:
        self.name = name
        self.columns = columns
        self.tokens = columns["input_ids"]
        self.num_tokens = self.tokens.size
        self.eos_id = eos_id
        self._ids_always_fit = self.tokens.dtype.kind == "u" and self.tokens.dtype.itemsize < 4

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Of the tokens and the documents' boundaries."""

    @property
    @abc.abstractmethod
    def stream_fingerprint(self) -> str:
        """Of the tokens alone."""

    @property
    @abc.abstractmethod
    def stamp(self) -> str | None:
        """Changes when a file is rewritten. None for a corpus that is only in memory."""

    @abc.abstractmethod
    def _find_ends(self) -> Iterator[np.ndarray]: ...

    @functools.cached_property
    def ends(self) -> np.ndarray:
        """Where each document ends in the stream."""
        return cached_integers(self.cache_name("ends"), self._find_ends)

    def cache_name(self, kind: str, *options: object) -> str | None:
        """A name for something worked out from the documents, if it is worth keeping."""
        if self.num_tokens < CACHED_FROM or self.stamp is None:
            return None
        # The fingerprint only samples the files, so alone it could miss an edit.
        return f"{kind}/{fingerprint(self.fingerprint, self.stamp, options)}"

    def starts_of(self, documents: np.ndarray) -> np.ndarray:
        return np.where(documents > 0, self.ends[documents - 1], 0)

    def lengths(self, start: int, stop: int) -> np.ndarray:
        """Of the documents from `start` to `stop`."""
        return np.diff(self.ends[start:stop], prepend=self.ends[start - 1] if start else 0)

    def last_tokens(self, starts: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """Which tokens of each window, less its last, are the end of a document."""
        return mark_last_tokens(self.ends, starts, windows.shape[1] - 1)

    def check_ids(self, ids: np.ndarray) -> np.ndarray:
        """Refuses what would turn into another id, or into -100, on the way to int32."""
        if not self._ids_always_fit and ids.size and (ids.min() < 0 or ids.max() > LARGEST_ID):
            bad = ids[(ids < 0) | (ids > LARGEST_ID)][0]
            raise DataError(
                f"{self.name} holds {bad}, which is no token id. It is damaged, or was not "
                f"written as {ids.dtype.name}."
            )
        return ids

    def keep_runs(self, runs: Runs) -> "Corpus":
        return Subset(self, runs)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: SupportsIndex) -> Arrays:
        document = checked_indices([operator.index(index)], len(self))
        start = self.starts_of(document)
        length = self.ends[document] - start
        values = {key: column.gather(start, length) for key, column in self.columns.items()}
        values["input_ids"] = self.check_ids(values["input_ids"]).astype(np.int32)
        if "loss_mask" in values:
            values["loss_mask"] = values["loss_mask"] != 0
        return values

    def __iter__(self) -> Iterator[Arrays]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "ends"}

    def __repr__(self) -> str:
        return f"Corpus({self.name}, {self.num_tokens:,} tokens)"


def mark_last_tokens(ends: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """Bool `[len(starts), width]`, true on the token before each of `ends`."""
    first = ends.searchsorted(starts, "right")
    counts = ends.searchsorted(starts + width, "right") - first
    rows = np.repeat(np.arange(len(starts)), counts)
    marks = np.zeros((len(starts), width), bool)
    marks[rows, ends[join_ranges(first, counts)] - starts[rows] - 1] = True
    return marks


class ShardedCorpus(Corpus):
    """Files, joined in order."""

    def __init__(self, shards: Sequence[Shard], eos_id: int | None) -> None:
        columns = {"input_ids": join([shard.tokens for shard in shards])}
        if any("loss_mask" in shard.columns for shard in shards):
            columns["loss_mask"] = join(
                [
                    shard.columns.get("loss_mask", np.broadcast_to(np.uint8(1), len(shard.tokens)))
                    for shard in shards
                ]
            )
        others = f" and {len(shards) - 1:,} more" if len(shards) > 1 else ""
        super().__init__(shards[0].name + others, columns, eos_id)
        self.shards = shards
        self._offsets = offsets_of([len(shard.tokens) for shard in shards])
        self._indexed = all(shard.index for shard in shards)
        self._scanned_alike = not any(
            shard.index or shard.eos_leads != shards[0].eos_leads for shard in shards
        )

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        return fingerprint([shard.stream_fingerprint for shard in self.shards])

    @functools.cached_property
    def fingerprint(self) -> str:
        boundaries = [
            ("index", shard.index.count, shard.index.identity())
            if shard.index
            else ("scan", self.eos_id, shard.eos_leads)
            for shard in self.shards
        ]
        return fingerprint(self.stream_fingerprint, boundaries)

    @functools.cached_property
    def stamp(self) -> str | None:
        if not all(shard.files for shard in self.shards):
            return None
        return fingerprint([file.stamp for shard in self.shards for file in shard.files])

    def _find_ends(self) -> Iterator[np.ndarray]:
        for shard, offset in zip(self.shards, self._offsets[:-1], strict=True):
            for ends in shard.document_ends(self.eos_id):
                yield ends + offset

    def last_tokens(self, starts: np.ndarray, windows: np.ndarray) -> np.ndarray:
        if not self._scanned_alike:
            return super().last_tokens(starts, windows)
        # The windows show their own boundaries, which spares a scan of the corpus.
        marks = mark_last_tokens(self._offsets, starts, windows.shape[1] - 1)
        if self.eos_id is not None:
            marks |= (
                windows[:, 1:] if self.shards[0].eos_leads else windows[:, :-1]
            ) == self.eos_id
        return marks

    def __len__(self) -> int:
        return self._indexed_count if self._indexed else super().__len__()

    @functools.cached_property
    def _indexed_count(self) -> int:
        return sum(shard.index.count for shard in self.shards if shard.index)


class Subset(Corpus):
    """Runs of another corpus's documents."""

    def __init__(self, parent: Corpus, documents: Runs) -> None:
        starts = parent.starts_of(documents.starts)
        self._token_runs = Runs(
            starts, parent.ends[documents.starts + documents.lengths - 1] - starts
        )
        columns: dict[str, Column] = {
            key: SubsetColumn(column, self._token_runs) for key, column in parent.columns.items()
        }
        super().__init__(f"part of {parent.name}", columns, parent.eos_id)
        self._parent = parent
        self._documents = documents

    @functools.cached_property
    def fingerprint(self) -> str:
        runs = self._documents
        return fingerprint("subset", self._parent.fingerprint, runs.starts, runs.lengths)

    @property
    def stream_fingerprint(self) -> str:
        return self.fingerprint

    @property
    def stamp(self) -> str | None:
        return self._parent.stamp

    def _find_ends(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), CHUNK):
            places = np.arange(start, min(start + CHUNK, len(self)))
            run = self._documents.run_of(places)
            ends = self._parent.ends[places + self._documents.shifts[run]]
            yield ends - self._token_runs.shifts[run]

    def __len__(self) -> int:
        return self._documents.total

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self._parent, self._documents)


def as_corpus(corpus: object) -> Corpus:
    if not isinstance(corpus, Corpus):
        raise DataError(
            f"Expected a corpus, not {type(corpus).__name__}. Open one with tokens.load(paths)."
        )
    return corpus
