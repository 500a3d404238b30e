"""A `BlendedDataset`: each row comes from the data set that is furthest behind its share."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._files.cache import cached_integers
from jaxdata._loading.mix import Interleaved
from jaxdata._loading.source import BaseSource
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError

CACHED_FROM = 1 << 22
LANE = 1024
_LANE_VALUES = 1 << 15  # Lanes times data sets, so that a step stays in the processor's cache.


class Blend(Interleaved):
    def __init__(
        self, parts: Sequence[BaseSource], shares: list[float], size: int, uses_all: bool
    ) -> None:
        super().__init__(parts, size)
        self.seed = parts[0].seed
        self._recipe = shares, size, uses_all
        limits = [len(part) for part in parts] if uses_all else None
        name = f"blends/{fingerprint(shares, size, limits)}" if size >= CACHED_FROM else None
        plan = cached_integers(name, functools.partial(blended, shares, size, limits))
        self._rows, taken = plan[:size], plan[size:]
        for number, (part, count) in enumerate(zip(parts, taken.tolist(), strict=True)):
            if count > len(part):
                raise DataError(
                    f"The blend takes {count:,} rows from corpus {number}, which has "
                    f"{len(part):,}. Megatron fails there too, so give the run's "
                    "--mid-level-dataset-surplus as surplus."
                )

    def _draws(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        draws, parts = np.divmod(self._rows[rows], len(self._parts))
        return parts.astype(np.int32), draws

    def _identity(self) -> tuple[object, ...]:
        return "blend", [part.fingerprint for part in self._parts], self._recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return Blend, (self._parts, *self._recipe)


def blended(shares: list[float], size: int, limits: list[int] | None) -> Iterator[np.ndarray]:
    """Yields `draw * len(shares) + part` for each row, and then how many rows each part gave.

    `part` is the data set that a row comes from, and `draw` its number within that data set.

    Each choice depends on all earlier ones, so a plain loop would be slow. Instead the rows are
    divided into *lanes* of `LANE` rows, which NumPy works through side by side. Each lane starts
    from a guess of how many rows each part gave before it. Even from a wrong guess, a lane soon
    falls into step with the true sequence. Lanes are run again until each starts with the counts
    that the one before it ended on.
    """
    weights, counts = np.array(shares), np.zeros(len(shares))
    step = LANE * max(_LANE_VALUES // len(shares), 1)
    for first in range(0, size, step):
        starts = np.arange(first, min(first + step, size), LANE)
        before = _apportioned(weights, starts)
        before[0] = counts
        rows, after = _run(weights, limits, starts, before)
        while len(stale := np.flatnonzero((before[1:] != after[:-1]).any(axis=1)) + 1):
            before[stale] = after[stale - 1]
            rows[stale], after[stale] = _run(weights, limits, starts[stale], before[stale])
        yield (own := rows.ravel()[: size - first])
        counts += np.bincount(own % len(shares), minlength=len(shares))
    yield counts.astype(np.int64)


def _apportioned(weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Counts that sum to each total, rounded up where the remainders are largest."""
    counts, remainders = np.divmod(totals[:, None] * weights, 1)
    ranks = (-remainders).argsort(axis=1).argsort(axis=1)
    return counts + (ranks < (totals - counts.sum(axis=1))[:, None])


def _run(
    weights: np.ndarray, limits: list[int] | None, starts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's rows, and its counts after them. The floats round as Megatron's do."""
    counts, rows = counts.copy(), np.empty((LANE, len(starts)), np.int64)
    flat, firsts = counts.reshape(-1), np.arange(len(starts)) * len(weights)
    for step in range(LANE):
        behind = np.maximum(starts + step, 1.0)[:, None] * weights
        behind -= counts
        if limits is not None:
            behind[counts >= limits] = -np.inf
        parts = behind.argmax(axis=1)
        draws = flat[places := firsts + parts]
        rows[step], flat[places] = draws * len(weights) + parts, draws + 1
    return rows.T, counts
