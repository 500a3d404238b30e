"""One `GPTDataset`: documents shuffled through all epochs, cut into rows, and shuffled again."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._files.cache import cached_integers
from jaxdata._files.columns import Column
from jaxdata._util.ranges import join_ranges, offsets_of
from jaxdata.errors import DataError
from jaxdata.tokens._corpora.corpus import Corpus, mark_last_tokens
from jaxdata.tokens._rows.blocks import Windows
from jaxdata.tokens._rows.keys import in_groups

# If a run needs less than this share of its last epoch, Megatron shuffles that epoch separately.
_NEARLY_WHOLE = 0.8


@dataclasses.dataclass(frozen=True)
class Sampling:
    length: int
    num_samples: int | None
    seed: int
    share: tuple[float, float]
    """Where the part of the split begins and ends, from 0 to 1."""


class Epochs(Windows):
    is_shuffled = True

    def __init__(self, corpus: Corpus, sampling: Sampling, segments: bool) -> None:
        self._sampling = sampling
        name = corpus.cache_name("megatron", vars(sampling))
        plan = cached_integers(name, functools.partial(_plan, corpus, sampling))
        count = plan[0]
        self._origins, self._offsets, self._order = np.split(plan[1:], [count, 2 * count + 1])
        super().__init__(corpus, len(self._order), sampling.length, segments)
        self.seed = sampling.seed

    def _starts(self, indices: np.ndarray) -> np.ndarray:
        return self._order[indices] * self._length

    def _pieces(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ranges of the corpus that make up these windows, and how many each window has."""
        stops = starts + self._length + 1
        first = self._offsets.searchsorted(starts, "right") - 1
        counts = self._offsets.searchsorted(stops) - first
        places = join_ranges(first, counts)
        begins = self._offsets[places]
        low = np.maximum(begins, starts.repeat(counts))
        high = np.minimum(self._offsets[places + 1], stops.repeat(counts))
        return self._origins[places] + low - begins, high - low, counts

    def _windows(self, column: Column, starts: np.ndarray) -> Iterator[np.ndarray]:
        rows = starts.shape[1]
        for group in in_groups(starts, self._length):
            origins, lengths, counts = self._pieces(group.ravel())
            bounds = offsets_of(counts)[np.arange(len(group) + 1) * rows]
            for values in column.gather_batches(origins, lengths, bounds):
                yield values.reshape(rows, self._length + 1)

    def _last_tokens(self, starts: np.ndarray, windows: np.ndarray) -> np.ndarray:
        if self._corpus.eos_id is None:
            return mark_last_tokens(self._offsets, starts, self._length)
        return windows[:, :-1] == self._corpus.eos_id

    def _documents(self, index: np.ndarray) -> np.ndarray:
        origins, lengths, _ = self._pieces(self._starts(index))
        return self._corpus.ends.searchsorted(origins[lengths > 0], "right")

    def _identity(self) -> tuple[object, ...]:
        eos_id = self._corpus.eos_id if self._segments else None
        return "megatron", self._corpus.fingerprint, vars(self._sampling), self._segments, eos_id

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self._corpus, self._sampling, self._segments)


def _plan(corpus: Corpus, sampling: Sampling) -> Iterator[np.ndarray]:
    """Yields the four parts of the plan, which is stored as one array.

    They are the count of shuffled sequences, where each starts in the corpus, where each starts in
    the run's stream of tokens, and the order of the rows.
    """
    bounds = np.append(0, corpus.sequence_ends())
    first, stop = (round(each * (len(bounds) - 1)) for each in sampling.share)
    tokens, length = int(bounds[stop] - bounds[first]), sampling.length
    wanted = sampling.num_samples or 0
    epochs = -(-(wanted * length + 1) // max(tokens, 1))

    def rows_in(epochs: int) -> int:
        return (epochs * tokens - 1) // length

    if not tokens or rows_in(epochs) < 1:
        raise DataError(
            f"{corpus.name} has {tokens:,} tokens in documents {first:,} to {stop:,}, too few for "
            f"a row of {length:,}. Use more data, or a larger share of the split."
        )
    is_apart = epochs > 1 and wanted - rows_in(epochs - 1) < int(_NEARLY_WHOLE * rows_in(1))
    # NumPy promises that this legacy generator's stream never changes.
    generator = np.random.RandomState(sampling.seed)

    def shuffled(values: np.ndarray, early: int) -> np.ndarray:
        for part in np.split(values, [early] if is_apart else []):
            generator.shuffle(part)
        return values

    sequences = shuffled(np.tile(np.arange(first, stop), epochs), (epochs - 1) * (stop - first))
    yield np.array([len(sequences)])
    yield bounds[sequences]
    yield offsets_of(np.diff(bounds)[sequences])
    yield shuffled(np.arange(rows_in(epochs)), rows_in(epochs - 1))
