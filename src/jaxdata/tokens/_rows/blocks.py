"""Rows cut from the stream at even steps, with no regard for documents."""

from collections.abc import Iterator

import numpy as np

from jaxdata._files.columns import Column
from jaxdata._loading.source import Arrays, BaseSource, Source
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
) -> Source:
    """Rows of `input_ids` and `target_ids`: row i is the `length + 1` tokens from `i * stride`.

    Args:
        corpus: Its files are joined, so a row may span two of them.
        length: Inputs in a row.
        stride: Tokens from one row to the next. The default, `length`, makes each token a
            target once. Pythia's stored rows are `length=2048, stride=2049`.
        segments: Adds `target_weights`, `segment_ids` and `positions`, and counts no target
            across the end of a document.
        tail: `"drop"` leaves out the tokens after the last full row; `"pad"` keeps them.
    """
    check_choice("tail", tail, ("drop", "pad"))
    length = whole_number("length", length)
    stride = length if stride is None else whole_number("stride", stride)
    if as_corpus(corpus).kind != "documents":
        raise DataError(
            f"{corpus.name} holds {corpus.kind} with targets, which blocks would cut apart. "
            f"Use {'tokens.pairs' if corpus.kind == 'pairs' else 'tokens.pack or tokens.pad'}."
        )
    return Blocks(corpus, length, stride, bool(segments), tail)


class Blocks(BaseSource):
    def __init__(self, corpus: Corpus, length: int, stride: int, segments: bool, tail: str) -> None:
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
        super().__init__(self._full_rows + self._padded, blank_row(length, segments=segments))
        self._corpus = corpus
        self._length = length
        self._stride = stride
        self._segments = segments

    def _identity(self) -> tuple[object, ...]:
        corpus = self._corpus
        content = corpus.fingerprint if self._segments else corpus.stream_fingerprint
        return "blocks", content, self._length, self._stride, self._segments, len(self)

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        corpus, starts = self._corpus, indices * self._stride
        reaches_tail = self._padded and bool((indices == self._full_rows).any())
        read = self._padded_windows if reaches_tail else self._windows
        masks = read(corpus.columns["loss_mask"], starts) if "loss_mask" in corpus.columns else None
        # One pass widens inputs and targets: they are the same bytes, seen one token apart.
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
                _add_segments(rows, corpus.last_tokens(starts[number], windows))
            if reaches_tail:
                self._blank_tail(rows, indices[number] == self._full_rows)
            yield rows

    def _windows(self, column: Column, starts: np.ndarray) -> Iterator[np.ndarray]:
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

    def _blank_tail(self, rows: Arrays, is_tail: np.ndarray) -> None:
        assert self.blank is not None
        pairs = self._corpus.num_tokens - self._full_rows * self._stride - 1
        for key, value in rows.items():
            value[is_tail, pairs:] = self.blank[key][pairs:]


def _add_segments(rows: Arrays, ends_document: np.ndarray) -> None:
    rows["target_ids"][ends_document] = IGNORE
    rows["target_weights"] = (rows["target_ids"] != IGNORE).astype(np.float32)
    firsts = np.ones_like(ends_document)
    firsts[:, 1:] = ends_document[:, :-1]
    rows["segment_ids"], rows["positions"] = number_segments(firsts)
