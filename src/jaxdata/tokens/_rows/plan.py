"""Plans which pieces make up each row. The plan of a large corpus is cached on disk.

A plan is one int64 array, so that it can be streamed to disk and mapped back. It is made for one
group of documents at a time. For each group it holds a pointer for each row and one past the last,
and then a (start, length) for each piece. After all groups come each group's row count and place in
the array, then the stats, and last the number of groups.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxdata._files.cache import cached_integers
from jaxdata._loading.permutation import keys_for, permute
from jaxdata._util.ranges import Runs, join_ranges, offsets_of
from jaxdata.errors import DataError
from jaxdata.tokens._corpora.corpus import Corpus
from jaxdata.tokens._rows.best_fit import best_fit
from jaxdata.tokens._rows.pieces import Stats, cut_pieces

GROUP_SIZE = 2**20
_STATS = len(dataclasses.fields(Stats))


@dataclasses.dataclass(frozen=True)
class PackingOptions:
    length: int
    overlong: str
    packed: bool
    group_size: int = GROUP_SIZE


class Plan:
    def __init__(self, corpus: Corpus, options: PackingOptions) -> None:
        name = corpus.cache_name("plans", vars(options))
        self._data = data = cached_integers(name, lambda: _build(corpus, options))
        table = data[-1 - _STATS - 2 * data[-1] : -1 - _STATS].reshape(-1, 2)
        self._pointers = Runs(table[:, 1], table[:, 0])
        self.rows = self._pointers.total
        self.stats = Stats(*data[-1 - _STATS : -1].tolist())
        if not self.stats.tokens:
            fix = "Use longer rows." if self.stats.dropped else "A document needs two tokens."
            raise DataError(f"{corpus.name} leaves nothing for rows of {options.length:,}. {fix}")

    def pieces(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The starts and lengths of the rows' pieces, and how many each row has."""
        places = self._pointers.origin(rows)
        firsts = self._data[places]
        sizes = self._data[places + 1] - firsts
        starts, lengths = self._data[join_ranges(firsts, sizes)].reshape(-1, 2).T
        return starts, lengths, sizes // 2


def _build(corpus: Corpus, options: PackingOptions) -> Iterator[np.ndarray]:
    table, stats, written = [], Stats(), 0
    for group, first in enumerate(range(0, len(corpus.ends), options.group_size)):
        stop = first + options.group_size
        starts, lengths, more = cut_pieces(corpus, first, stop, options.length, options.overlong)
        filled = lengths > 0
        starts, lengths = starts[filled], lengths[filled]
        if options.packed:
            order, offsets = _pack_group(lengths, options.length, group)
            starts, lengths = starts[order], lengths[order]
        else:
            offsets = offsets_of(filled)
        rows = len(offsets) - 1
        yield written + len(offsets) + 2 * offsets
        yield np.stack([starts, lengths], axis=1).ravel()
        table += [rows, written]
        written += len(offsets) + 2 * len(starts)
        stats += dataclasses.replace(more, capacity=rows * options.length)
    yield np.array([*table, *vars(stats).values(), len(table) // 2])


def _pack_group(lengths: np.ndarray, capacity: int, group: int) -> tuple[np.ndarray, np.ndarray]:
    """The pieces in the order of their rows, and where each row begins among them."""
    items, rows, places = best_fit(lengths, capacity)
    count = int(rows.max(initial=-1)) + 1
    # Without scattering them, a run with no seed would see all the long documents first.
    rows = permute(np.arange(count), count, keys_for("pack", 0, group))[rows]
    offsets = offsets_of(np.bincount(rows))
    order = np.empty_like(items)
    order[offsets[rows] + places] = items
    return order, offsets
