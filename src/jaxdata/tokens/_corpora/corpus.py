"""A corpus: one long stream of tokens, and the places where its documents end."""

import abc
import functools
import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from jaxdata._files.cache import cached_integers
from jaxdata._files.columns import CHUNK, Column, SubsetColumn
from jaxdata._loading.source import Arrays, checked_indices
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.ranges import Runs, join_ranges
from jaxdata._util.tokenizer_identity import TokenizerNote
from jaxdata.errors import DataError
from jaxdata.tokens._formats.shard import IGNORE, LARGEST_ID, Kind
from jaxdata.tokens._rows.keys import side_by_side

CACHED_FROM = 1 << 25
"""From this many tokens on, a corpus's document boundaries and plans are cached on disk."""


class Corpus(abc.ABC):
    """A sequence of tokenized documents, as `load` and `from_arrays` return it.

    `len(corpus)` is the number of documents, and `corpus[i]` is a dict with the `input_ids` of one,
    and its `loss_mask` or `target_ids` if it has them. Documents differ in length, so make rows for
    the loader with `blocks`, `pack`, `pad` or `pairs`.

    `corpus.tokenizer` is a dict with the `name` of the tokenizer that made the corpus, or None if
    the files do not record that.
    """

    tokenizer: TokenizerNote | None = None

    not_a_source = (
        "A corpus has documents of any length, not rows. Make rows from it first, with "
        "tokens.blocks, pack, pad or pairs."
    )

    def __init__(
        self, name: str, columns: dict[str, Column], eos_id: int | None, kind: Kind, values: Arrays
    ) -> None:
        self.name = name
        self.kind = kind
        """What the corpus holds: `"documents"`, `"examples"` or `"pairs"`.

        Examples also say which of their tokens get loss. A pair is two examples, whose keys have
        the prefixes `chosen_` and `rejected_`.
        """
        self.sides = 2 if kind == "pairs" else 1
        self.values = values
        self.is_shifted = "target_ids" in columns
        self.columns = columns
        self.tokens = columns["input_ids"]
        self.num_tokens = self.tokens.size
        """The number of tokens in all documents, end-of-text ids included."""
        self.eos_id = eos_id
        """The end-of-text id, or None if it is not known."""
        self._ids_always_fit = self.tokens.dtype.kind == "u" and self.tokens.dtype.itemsize < 4

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A short string that identifies the tokens and the documents' boundaries.

        Large files are only sampled, so it tells corpora apart, but may miss a small edit.
        """

    @property
    @abc.abstractmethod
    def stream_fingerprint(self) -> str:
        """A fingerprint of the tokens alone, without the documents' boundaries."""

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

    @property
    def tokenizer_note(self) -> TokenizerNote:
        return {**(self.tokenizer or {}), "eos_id": self.eos_id}

    def sequence_ends(self) -> np.ndarray:
        """Where each sequence ends. Only in Megatron's files can a document have several."""
        return self.ends

    def cache_name(self, kind: str, *options: object) -> str | None:
        """The cache entry's name for something derived from the corpus, or None for no caching."""
        if self.num_tokens < CACHED_FROM or self.stamp is None:
            return None
        # The fingerprint only samples the files, so alone it could miss an edit.
        return f"{kind}/{fingerprint(self.fingerprint, self.stamp, options)}"

    def starts_of(self, documents: np.ndarray) -> np.ndarray:
        return np.where(documents > 0, self.ends[documents - 1], 0)

    def lengths(self, start: int, stop: int) -> np.ndarray:
        """The length in tokens of each document from `start` to `stop`."""
        return np.diff(self.ends[start:stop], prepend=self.ends[start - 1] if start else 0)

    def last_tokens(self, starts: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """Marks the inputs of each window (all tokens but its last) that end a document."""
        return mark_last_tokens(self.ends, starts, windows.shape[1] - 1)

    def has_targets(self, starts: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Whether each range has a target that gets loss. The ranges must be in ascending order."""
        if len(self.columns) == 1:
            return pairs > 0
        starts = starts if self.is_shifted else starts + 1
        stops = starts + pairs
        found = np.zeros(len(starts), bool)
        end = min(int(stops.max(initial=0)), self.num_tokens)
        for low in range(int(starts.min(initial=end)), end, CHUNK):
            high = min(low + CHUNK, end)
            counted = np.flatnonzero(self._counted(low, high)) + low
            near = slice(stops.searchsorted(low), starts.searchsorted(high))
            found[near] |= counted.searchsorted(starts[near]) < counted.searchsorted(stops[near])
        return found

    def _counted(self, start: int, stop: int) -> np.ndarray:
        counted = np.ones(stop - start, bool)
        for key, ignored in {"loss_mask": 0, "target_ids": IGNORE, "target_weights": 0}.items():
            if key in self.columns:
                counted &= self.columns[key].slice(start, stop).astype(np.float32) != ignored
        return counted

    def check_ids(self, ids: np.ndarray) -> np.ndarray:
        """Refuses ids that a conversion to int32 would turn into another id, or into -100."""
        if not self._ids_always_fit and ids.size and (ids.min() < 0 or ids.max() > LARGEST_ID):
            bad = ids[(ids < 0) | (ids > LARGEST_ID)][0]
            raise DataError(
                f"{self.name} holds {bad}, which is not a token id. It is damaged, or was not "
                f"written as {ids.dtype.name}."
            )
        return ids

    def keep_runs(self, runs: Runs) -> "Corpus":
        return Subset(self, runs)

    def __len__(self) -> int:
        return len(self.ends) // self.sides

    def __getitem__(self, index: SupportsIndex) -> Arrays:
        item = checked_indices([operator.index(index)], len(self))
        if self.kind != "pairs":
            return self._document(item)
        stored = {key: value[item[0], ...].copy() for key, value in self.values.items()}
        return side_by_side(self._document(2 * item), self._document(2 * item + 1)) | stored

    def _document(self, document: np.ndarray) -> Arrays:
        start = self.starts_of(document)
        length = self.ends[document] - start
        values = {key: column.gather(start, length) for key, column in self.columns.items()}
        values["input_ids"] = self.check_ids(values["input_ids"]).astype(np.int32)
        if "loss_mask" in values:
            values["loss_mask"] = values["loss_mask"] != 0
        if "target_ids" in values:
            values["target_ids"] = values["target_ids"].astype(np.int32)
        if "segment_starts" in values:
            firsts = np.union1d([0], np.flatnonzero(values.pop("segment_starts")))
            values["seq_lens"] = np.diff(firsts, append=length)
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


class Subset(Corpus):
    """Chosen documents of another corpus, given as runs of consecutive ones. Nothing is copied."""

    def __init__(self, parent: Corpus, items: Runs) -> None:
        documents = Runs(items.starts * parent.sides, items.lengths * parent.sides)
        starts = parent.starts_of(documents.starts)
        self._token_runs = Runs(
            starts, parent.ends[documents.starts + documents.lengths - 1] - starts
        )
        columns: dict[str, Column] = {
            key: SubsetColumn(column, self._token_runs) for key, column in parent.columns.items()
        }
        values = {k: v[join_ranges(items.starts, items.lengths)] for k, v in parent.values.items()}
        super().__init__(f"part of {parent.name}", columns, parent.eos_id, parent.kind, values)
        self.tokenizer = parent.tokenizer
        self._items = items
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
        for start in range(0, self._documents.total, CHUNK):
            places = np.arange(start, min(start + CHUNK, self._documents.total))
            run = self._documents.run_of(places)
            ends = self._parent.ends[places + self._documents.shifts[run]]
            yield ends - self._token_runs.shifts[run]

    def sequence_ends(self) -> np.ndarray:
        if not np.array_equal(self._parent.sequence_ends(), self._parent.ends):
            raise DataError(
                f"{self._parent.name} holds several sequences for a document, and Megatron "
                "shuffles those. Give the whole corpus, and choose its part with split=."
            )
        return self.ends

    def __len__(self) -> int:
        return self._items.total

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self._parent, self._items)


def as_corpus(corpus: object) -> Corpus:
    if not isinstance(corpus, Corpus):
        raise DataError(
            f"Expected a corpus, not {type(corpus).__name__}. Use tokens.load or from_arrays."
        )
    return corpus
