"""Rows cut from the stream at even steps, with no regard for documents."""

import numpy as np

from jaxdata.errors import DataError, check_choice, whole_number
from jaxdata.loading.source import Arrays, BaseSource, Source
from jaxdata.storage.columns import Column
from jaxdata.tokens._corpus import IGNORE, Corpus, as_corpus
from jaxdata.tokens._rows import blank_row, number_segments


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
    return Blocks(as_corpus(corpus), length, stride, bool(segments), tail)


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

    def read_checked(self, indices: np.ndarray) -> Arrays:
        corpus = self._corpus
        starts = indices * self._stride
        short = np.flatnonzero(indices == self._full_rows) if self._padded else ()
        windows = corpus.check_ids(self._windows(corpus.tokens, starts, short))
        targets = windows[:, 1:].astype(np.int32)
        rows = {"input_ids": windows[:, :-1].astype(np.int32), "target_ids": targets}
        if "loss_mask" in corpus.columns:
            targets[self._windows(corpus.columns["loss_mask"], starts, short)[:, 1:] == 0] = IGNORE
        if self._segments:
            last = corpus.last_tokens(starts, windows)
            targets[last] = IGNORE
            firsts = np.ones_like(last)
            firsts[:, 1:] = last[:, :-1]
            rows["target_weights"] = (targets != IGNORE).astype(np.float32)
            rows["segment_ids"], rows["positions"] = number_segments(firsts)
        if len(short):
            assert self.blank is not None
            pairs = corpus.num_tokens - self._full_rows * self._stride - 1
            for key, value in rows.items():
                value[short, pairs:] = self.blank[key][pairs:]
        return rows

    def _windows(
        self, column: Column, starts: np.ndarray, short: np.ndarray | tuple[()]
    ) -> np.ndarray:
        width = self._length + 1
        if not len(short):
            return column.windows(starts, width)
        lengths = np.minimum(column.size - starts, width)
        windows = np.zeros((len(starts), width), column.dtype)
        windows[np.arange(width) < lengths[:, None]] = column.gather(starts, lengths)
        return windows
