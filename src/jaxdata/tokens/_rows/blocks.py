"""Rows cut from the stream at even steps, with no regard for documents."""

import abc
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from jaxdata._files.columns import Column
from jaxdata._loading.source import Arrays, BaseSource, checked_index
from jaxdata._util import buffers
from jaxdata.errors import DataError, check_choice, whole_number
from jaxdata.tokens._corpora.corpus import Corpus, as_corpus
from jaxdata.tokens._formats.shard import IGNORE
from jaxdata.tokens._rows.keys import INT32, blank_row, number_segments


def blocks(
    corpus: Corpus,
    length: int,
    *,
    stride: int | None = None,
    segments: bool = False,
    tail: str = "drop",
    count_once: bool = False,
) -> "Blocks":
    """Cuts a corpus into full rows without regard to documents, as is usual in pretraining.

    Row i is made from the `length + 1` tokens that start at `i * stride`.

    Args:
        corpus: A corpus of plain documents. Its files are joined, so a row may span two of them.
        length: The number of inputs in a row.
        stride: The number of tokens from the start of one row to the next. The default, `length`,
            makes each token a target once. Pythia's stored rows are `length=2048, stride=2049`.
        segments: Whether to keep documents apart. This adds the keys `target_weights`,
            `segment_ids` and `positions`, and puts no loss on a target in the next document.
        tail: `"drop"` leaves out the tokens after the last full row. `"pad"` makes a padded row of
            them.
        count_once: Where rows overlap, whether a target gets loss only in the first row that has
            it, and is just context in later ones. With `tail="pad"`, this gives sliding-window
            perplexity.

    Returns:
        A source of rows with int32 `input_ids` and `target_ids`. The targets are already shifted,
            and are -100 where there is no loss. Its `documents(i)` gives the numbers of the
            documents in row i.

    >>> from jaxdata import tokens
    >>> row = blocks(tokens.from_arrays([[1, 2, 3], [4, 5, 6, 7]]), 3)[1]
    >>> row["input_ids"].tolist(), row["target_ids"].tolist()
    ([4, 5, 6], [5, 6, 7])
    """
    check_choice("tail", tail, ("drop", "pad"))
    length = whole_number("length", length)
    stride = length if stride is None else whole_number("stride", stride)
    if count_once and stride > length:
        raise DataError(
            f"A stride of {stride:,} would skip targets, and count_once must count each of them. "
            f"Give at most {length:,}."
        )
    context = length - stride if count_once else 0
    return Blocks(plain_documents(corpus, "blocks"), length, stride, bool(segments), tail, context)


def plain_documents(given: Any, caller: str) -> Corpus:
    if (corpus := as_corpus(given)).kind != "documents":
        raise DataError(
            f"{corpus.name} holds {corpus.kind} with targets, which {caller} would cut apart. "
            f"Use {'tokens.pairs' if corpus.kind == 'pairs' else 'tokens.pack or tokens.pad'}."
        )
    return corpus


class Windows(BaseSource):
    """Rows that are each `length + 1` consecutive tokens of a stream."""

    def __init__(self, corpus: Corpus, size: int, length: int, segments: bool) -> None:
        super().__init__(size, blank_row(length, segments=segments))
        self.tokenizer = corpus.tokenizer_note
        self._corpus = corpus
        self._length = length
        self._segments = segments

    @abc.abstractmethod
    def _starts(self, indices: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _windows(self, column: Column, starts: np.ndarray) -> Iterator[np.ndarray]: ...

    @abc.abstractmethod
    def _last_tokens(self, starts: np.ndarray, windows: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _documents(self, index: np.ndarray) -> np.ndarray: ...

    def documents(self, index: SupportsIndex) -> np.ndarray:
        return self._documents(np.array([checked_index(index, len(self))]))

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        corpus, starts, read = self._corpus, self._starts(indices), self._windows
        masks = read(corpus.columns["loss_mask"], starts) if "loss_mask" in corpus.columns else None
        # Inputs and targets are the same bytes one token apart, so one copy makes both int32.
        shape, step = (2, starts.shape[1], self._length), corpus.tokens.dtype.itemsize
        strides = step, step * (self._length + 1), step
        for number, windows in enumerate(read(corpus.tokens, starts)):
            both = buffers.empty(shape, INT32)
            if len(windows):
                both[...] = np.ndarray(shape, windows.dtype, corpus.check_ids(windows), 0, strides)
            rows = {"input_ids": both[0], "target_ids": both[1]}
            if masks:
                rows["target_ids"][next(masks)[:, 1:] == 0] = IGNORE
            if self._segments:
                _add_segments(rows, self._last_tokens(starts[number], windows))
            yield rows


class Blocks(Windows):
    def __init__(
        self, corpus: Corpus, length: int, stride: int, segments: bool, tail: str, context: int
    ) -> None:
        total = corpus.num_tokens
        self._full_rows = max((total - length - 1) // stride + 1, 0)
        covered = (self._full_rows - 1) * stride + length + 1 if self._full_rows else 0
        rest = total - self._full_rows * stride
        self._padded = tail == "pad" and covered < total and rest >= 2
        if not self._full_rows and not self._padded:
            raise DataError(
                f"{corpus.name} has {total:,} tokens, and one row of length {length:,} needs "
                f"{length + 1:,}. Use more data, a shorter length, or tail='pad'."
            )
        super().__init__(corpus, self._full_rows + self._padded, length, segments)
        self._stride = stride
        self._context = context

    def _identity(self) -> tuple[object, ...]:
        corpus = self._corpus
        content = corpus.fingerprint if self._segments else corpus.stream_fingerprint
        identity = "blocks", content, self._length, self._stride, self._segments, len(self)
        return (*identity, "count_once") if self._context else identity

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        batches = super().read_batches(indices)
        return (
            map(self._blank_tail_and_overlap, batches, indices)
            if self._padded or self._context
            else batches
        )

    def _blank_tail_and_overlap(self, rows: Arrays, indices: np.ndarray) -> Arrays:
        """Pads the row past the corpus's end, and ignores the targets that an earlier row has."""
        assert self.blank is not None
        pairs = self._corpus.num_tokens - self._full_rows * self._stride - 1
        for key, value in rows.items():
            value[indices == self._full_rows, pairs:] = self.blank[key][pairs:]
            if key.startswith("target_"):
                value[indices > 0, : self._context] = self.blank[key][: self._context]
        return rows

    def _starts(self, indices: np.ndarray) -> np.ndarray:
        return indices * self._stride

    def _last_tokens(self, starts: np.ndarray, windows: np.ndarray) -> np.ndarray:
        return self._corpus.last_tokens(starts, windows)

    def _documents(self, index: np.ndarray) -> np.ndarray:
        (start,), corpus = self._starts(index), self._corpus
        last_token = min(start + self._length, corpus.num_tokens - 1)
        first, last = corpus.ends.searchsorted([start, last_token], "right").tolist()
        return first + np.flatnonzero(corpus.lengths(first, last + 1))

    def _windows(self, column: Column, starts: np.ndarray) -> Iterator[np.ndarray]:
        if self._padded and (starts == self._full_rows * self._stride).any():
            return self._padded_windows(column, starts)
        return column.window_batches(starts, self._length + 1)

    def _padded_windows(self, column: Column, starts: np.ndarray) -> Iterator[np.ndarray]:
        width = self._length + 1
        lengths = np.minimum(column.size - starts, width)
        bounds = np.arange(len(starts) + 1) * starts.shape[1]
        reads = column.gather_batches(starts.ravel(), lengths.ravel(), bounds)
        for batch, values in zip(lengths, reads, strict=True):
            windows = np.zeros((len(batch), width), column.dtype)
            windows[np.arange(width) < batch[:, None]] = values
            yield windows


def _add_segments(rows: Arrays, ends_document: np.ndarray) -> None:
    rows["target_ids"][ends_document] = IGNORE
    rows["target_weights"] = (rows["target_ids"] != IGNORE).astype(np.float32)
    firsts = np.ones_like(ends_document)
    firsts[:, 1:] = ends_document[:, :-1]
    rows["segment_ids"], rows["positions"] = number_segments(firsts)
