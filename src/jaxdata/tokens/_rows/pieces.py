"""Fits documents to a row length, and accounts for all that this cuts or drops.

A *pair* is an input with its target, and a *piece* is consecutive pairs of one document.
"""

import dataclasses

import numpy as np

from jaxdata._util.ranges import join_ranges
from jaxdata.errors import DataError, check_choice, warn
from jaxdata.tokens._corpora.corpus import Corpus

_OVERLONG = ("split", "truncate", "drop", "error")


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts that show how well a corpus fitted into rows, and what was lost.

    Tokens are counted as inputs, so a plain document's last token is not among them. Each side of a
    preference pair counts as a document.
    """

    documents: int = 0
    """The number of documents in the corpus."""
    tokens: int = 0
    """The number of inputs in all the rows, without padding."""
    capacity: int = 0
    """The number of inputs that the rows have room for."""
    split: int = 0
    """The number of documents that were split over several rows."""
    truncated: int = 0
    """The number of documents that were truncated."""
    dropped: int = 0
    """The number of documents that were left out."""
    lost_tokens: int = 0
    """The number of tokens that were lost by truncating and dropping."""
    without_targets: int = 0
    """The number of documents that were kept, but have no target that gets loss."""

    @property
    def fill(self) -> float:
        """The share of the rows that is not padding, from 0 to 1: `tokens / capacity`."""
        return self.tokens / self.capacity if self.capacity else 0.0

    def __add__(self, other: "Stats") -> "Stats":
        both = zip(vars(self).values(), vars(other).values(), strict=True)
        return Stats(*(one + two for one, two in both))

    def warn_of_losses(self, name: str) -> None:
        if self.lost_tokens:
            warn(
                f"{name}: of {self.documents:,} documents, {self.truncated:,} were truncated and "
                f"{self.dropped:,} dropped, which loses {self.lost_tokens:,} tokens."
            )
        if self.without_targets:
            warn(
                f"{name}: {self.without_targets:,} of {self.documents:,} documents are left with "
                "no counted target, so they teach nothing."
            )


def overlong_policy(corpus: Corpus, overlong: str | None) -> str:
    if overlong is None:
        return "split" if corpus.kind == "documents" else "error"
    check_choice("overlong", overlong, _choices(corpus))
    return overlong


def _choices(corpus: Corpus) -> tuple[str, ...]:
    return _OVERLONG[1:] if corpus.kind == "pairs" else _OVERLONG


def pair_counts(corpus: Corpus, first: int, stop: int) -> np.ndarray:
    tokens = corpus.lengths(first, stop)
    return tokens if corpus.is_shifted else np.maximum(tokens - 1, 0)


def cut_pieces(
    corpus: Corpus, first: int, stop: int, length: int, overlong: str
) -> tuple[np.ndarray, np.ndarray, Stats]:
    """The starts and lengths of the pieces of documents `first` to `stop`. Some may be empty."""
    pairs = pair_counts(corpus, first, stop)
    starts = corpus.starts_of(np.arange(first, first + len(pairs)))
    too_long = pairs > length
    if overlong == "error" and too_long.any():
        place = int(too_long.argmax())
        choices = ", ".join(f"overlong={choice!r}" for choice in _choices(corpus)[:-1])
        raise DataError(
            f"{corpus.name}: example {(first + place) // corpus.sides} needs a length of "
            f"{pairs[place]:,}, and rows have {length:,}. Use longer rows, or one of {choices}."
        )
    documents, total, affected = len(pairs), int(pairs.sum()), int(too_long.sum())
    if overlong == "truncate":
        pairs = np.minimum(pairs, length)
    elif overlong == "drop":
        kept = np.repeat(~too_long.reshape(-1, corpus.sides).any(axis=1), corpus.sides)
        starts, pairs, affected = starts[kept], pairs[kept], documents - int(kept.sum())
    stats = Stats(
        documents=documents,
        tokens=int(pairs.sum()),
        split=affected * (overlong == "split"),
        truncated=affected * (overlong == "truncate"),
        dropped=affected * (overlong == "drop"),
        lost_tokens=total - int(pairs.sum()),
        without_targets=len(pairs) - int(corpus.has_targets(starts, pairs).sum()),
    )
    if stats.split:
        counts = np.maximum(-(-pairs // length), 1)
        skipped = join_ranges(0, counts) * length
        starts = np.repeat(starts, counts) + skipped
        pairs = np.minimum(np.repeat(pairs, counts) - skipped, length)
    return starts, pairs, stats
