"""Fetches for many batches at once, so that ranges that lie close can share a request."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxdata._util.ranges import covering_spans, offsets_of
from jaxdata.errors import warn

LARGEST_GAP = 1 << 16
"""Reading this many bytes for nothing costs less than another request."""
SMALL_BYTES = 1 << 26
"""Data up to this size gets no warning about scattered reads, since it is read quickly anyway."""

_REGION_BYTES, _MOST_REGIONS = 1 << 18, 512
_FEWEST_JUDGED, _MOST_REQUESTS, _MOST_SURPLUS = 8, 4, 3


@dataclasses.dataclass(frozen=True)
class BatchGroup:
    bounds: list[int]
    """The number of each batch's first range, and one past the last."""
    wanted: int
    span_starts: np.ndarray
    span_lengths: np.ndarray
    places: np.ndarray
    """Where each range begins in the spans, end to end."""
    is_full: bool

    def waste(self) -> str | None:
        """Says what a batch costs, if that is far more than it need be."""
        batches = len(self.bounds) - 1
        requests = len(self.span_starts) / batches
        surplus = self.span_lengths.sum() / max(self.wanted, 1)
        is_typical = self.is_full or batches >= _FEWEST_JUDGED
        is_scattered = requests > _MOST_REQUESTS and self.wanted < LARGEST_GAP * requests * batches
        if not is_typical or not (is_scattered or surplus > _MOST_SURPLUS):
            return None
        return f"{requests:.1f} requests and {surplus:.1f} times its own bytes"


def groups_of(
    starts: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, width: int
) -> Iterator[BatchGroup]:
    """A group ends once its ranges, of values of `width` bytes, touch 128 MiB of the data."""
    offsets = offsets_of(lengths)

    def group(bounds: list[int], is_full: bool) -> BatchGroup:
        own = slice(bounds[0], bounds[-1])
        real = lengths[own] > 0
        places = np.zeros(len(real), np.int64)
        spans = places[:0], places[:0]
        if real.any():
            ranges = starts[own][real], lengths[own][real]
            found = covering_spans(*ranges, LARGEST_GAP // width)
            if np.quantile(found[1], 0.25) * width < LARGEST_GAP:
                # Many spans are tiny, so join them across wider gaps if that adds few bytes.
                wider = covering_spans(*ranges, _REGION_BYTES // width)
                found = wider if wider[1].sum() <= _MOST_SURPLUS * ranges[1].sum() else found
            spans, places[real] = found[:2], found[2]
        return BatchGroup(bounds, int(lengths[own].sum()), *spans, places, is_full)

    taken = [int(bounds[0])]
    regions: set[int] = set()
    for first, stop in itertools.pairwise(bounds.tolist()):
        taken.append(stop)
        regions.update((starts[first:stop] * width // _REGION_BYTES).tolist())
        size = (offsets[stop] - offsets[taken[0]]) * width
        if max(len(regions), size // _REGION_BYTES) >= _MOST_REGIONS:
            yield group(taken, True)
            taken, regions = [stop], set()
    if len(taken) > 1:
        yield group(taken, False)


def warn_of_scattered_reads(url: str, waste: str) -> None:
    warn(
        f"Each batch from {url} takes {waste}, which will be slow. To keep what is fetched on the "
        "local disk, give cache_bytes to tokens.load. Or check these settings, which change the "
        "order and so are for a new run: shuffle_block of the loader or the mixture should make "
        "blocks of about 1 MB, and at least 64 of them; group_size of tokens.pack should be as "
        "many documents as fill about 64 rows; and on many hosts, the loader needs "
        "interleave=batch_size."
    )
