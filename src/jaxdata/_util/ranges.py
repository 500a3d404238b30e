"""Index arithmetic for a sequence that is made by joining runs end to end."""

import numpy as np
from numpy.typing import ArrayLike


def offsets_of(lengths: ArrayLike) -> np.ndarray:
    """Where each run starts, and then where the last one ends.

    >>> offsets_of([2, 3])
    array([0, 2, 5])
    """
    lengths = np.asarray(lengths)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def join_ranges(starts: ArrayLike, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, one after another.

    >>> join_ranges([10, 20], np.array([2, 3]))
    array([10, 11, 20, 21, 22])
    """
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


class Runs:
    """Maps places in the joined sequence to the places that the runs were taken from."""

    def __init__(self, starts: ArrayLike, lengths: ArrayLike) -> None:
        self.starts = np.asarray(starts, np.int64)
        self.lengths = np.asarray(lengths, np.int64)
        self.offsets = offsets_of(self.lengths)
        self.ends = self.offsets[1:]
        self.shifts = self.starts - self.offsets[:-1]
        self.total = int(self.offsets[-1])

    def run_of(self, places: np.ndarray) -> np.ndarray:
        return self.ends.searchsorted(places, "right")

    def origin(self, places: np.ndarray) -> np.ndarray:
        return places + self.shifts[self.run_of(places)]

    def cut(
        self, starts: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cuts ranges at the runs' ends. Returns each piece's run, origin and length."""
        if not lengths.all():
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        stops = starts + lengths
        runs = self.run_of(starts)
        if (stops > self.ends[runs]).any():
            pieces = self.run_of(stops - 1) - runs + 1
            runs = join_ranges(runs, pieces)
            starts = np.maximum(np.repeat(starts, pieces), self.offsets[runs])
            lengths = np.minimum(np.repeat(stops, pieces), self.ends[runs]) - starts
        return runs, starts + self.shifts[runs], lengths


def runs_of(indices: np.ndarray) -> Runs:
    """The runs of consecutive values."""
    firsts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    return Runs(indices[firsts], np.diff(firsts, append=len(indices)))


def covering_spans(
    starts: np.ndarray, lengths: np.ndarray, gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Joins ranges that are at most `gap` apart. There must be at least one.

    Returns the spans' starts and lengths, and where each range begins in the spans end to end.

    >>> covering_spans(np.array([50, 0, 4]), np.array([2, 3, 2]), 1)
    (array([ 0, 50]), array([6, 2]), array([6, 0, 4]))
    """
    order = starts.argsort()
    firsts, reach = starts[order], np.maximum.accumulate((starts + lengths)[order])
    begins = np.concatenate([[True], firsts[1:] > reach[:-1] + gap])
    span_starts = firsts[begins]
    span_lengths = reach[np.roll(begins, -1)] - span_starts
    places = np.empty_like(firsts)
    places[order] = firsts + (offsets_of(span_lengths)[:-1] - span_starts)[begins.cumsum() - 1]
    return span_starts, span_lengths, places
