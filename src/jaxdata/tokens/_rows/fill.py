"""Copies pieces of a corpus into the arrays of a batch.

A *piece* is the part of a document that goes into one row. A *cell* is a run of places in a row:
either a piece, or the padding that ends the row.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from jaxdata._files.columns import ArrayColumn, Resident
from jaxdata._loading.source import Arrays
from jaxdata._util import buffers
from jaxdata._util.ranges import join_ranges, offsets_of
from jaxdata._util.threads import read_ahead
from jaxdata.tokens._corpora.corpus import Corpus
from jaxdata.tokens._formats.shard import IGNORE
from jaxdata.tokens._rows.keys import INT32, number_segments

_Values: TypeAlias = tuple[np.ndarray, np.ndarray]
"""A column's values at a batch's inputs, and the value just after each cell."""


@dataclasses.dataclass
class _Cells:
    """The cells of one batch, in order. `places` are their starts in the flattened batch."""

    lengths: np.ndarray
    places: np.ndarray
    segment_ids: np.ndarray
    padding: list[slice]


def fill_batches(
    corpus: Corpus,
    starts: np.ndarray,
    lengths: np.ndarray,
    counts: np.ndarray,
    length: int,
    pad_id: int,
) -> Iterator[Arrays]:
    """Yields batches of rows, from the `starts` and `lengths` of all their pieces.

    `counts` is `[batches, rows]`, and says how many of the pieces each row takes.
    """
    batches, size = counts.shape
    row_bounds = offsets_of(counts.ravel())
    gaps = length - np.diff(offsets_of(lengths)[row_bounds])
    padded = np.flatnonzero(gaps)

    def with_padding(of_pieces: np.ndarray, of_padding: np.ndarray | int) -> np.ndarray:
        return np.insert(of_pieces, row_bounds[padded + 1], of_padding)

    first_rows = np.arange(batches + 1) * size
    cell_bounds = (row_bounds[first_rows] + padded.searchsorted(first_rows)).tolist()
    cell_lengths = with_padding(lengths, gaps[padded])
    places = offsets_of(cell_lengths)[:-1] % max(size * length, 1)
    segment_ids = with_padding(join_ranges(1, counts.ravel()), 0).astype(np.min_scalar_type(length))

    # A plain document's last token is only a target, so a piece is one token longer than its cell.
    ranges = starts, lengths if corpus.is_shifted else lengths + 1
    reads = {
        key: _read(
            column.resident_batches(*ranges, row_bounds[first_rows]),
            segment_ids > 0,
            cell_lengths,
            cell_bounds,
            (size, length),
        )
        for key, column in corpus.columns.items()
    }
    for first, stop in itertools.pairwise(cell_bounds):
        cells = _Cells(cell_lengths[first:stop], places[first:stop], segment_ids[first:stop], [])
        for start in cells.places[cells.segment_ids == 0].tolist():
            cells.padding.append(slice(start, start - start % length + length))
        values = {key: next(read) for key, read in reads.items()}
        yield _fill(corpus, values, cells, (size, length), pad_id)


def _read(
    groups: Iterator[tuple[Resident, int]],
    is_piece: np.ndarray,
    lengths: np.ndarray,
    bounds: list[int],
    shape: tuple[int, int],
) -> Iterator[_Values]:
    """Yields one column's values for each batch. The places of padding may hold anything."""
    sources, first = np.zeros(len(lengths), np.int64), 0
    for (values, starts), count in groups:
        if values.size <= shape[1]:  # Padding is copied from the start, and may fill a whole row.
            values = ArrayColumn(np.pad(values.slice(0, values.size), (0, shape[1] + 1)))
        own, first = bounds[first : first + count + 1], first + count
        cells = slice(own[0], own[-1])
        sources[cells][is_piece[cells]] = starts
        read = functools.partial(_laid_out, values, sources, lengths, own, math.prod(shape))
        yield from read_ahead(read, count, math.prod(shape) * values.dtype.itemsize)


def _laid_out(
    values: ArrayColumn,
    sources: np.ndarray,
    lengths: np.ndarray,
    bounds: list[int],
    batch_places: int,
    batches: slice,
) -> Iterator[_Values]:
    bounds = bounds[batches.start : batches.stop + 1]
    sources, lengths = sources[bounds[0] : bounds[-1]], lengths[bounds[0] : bounds[-1]]
    laid, lasts = values.gather(sources, lengths), values.take(sources + lengths)
    by_batch = [lasts[a - bounds[0] : b - bounds[0]] for a, b in itertools.pairwise(bounds)]
    return zip(laid.reshape(len(by_batch), batch_places), by_batch, strict=True)


def _fill(
    corpus: Corpus, values: dict[str, _Values], cells: _Cells, shape: tuple[int, int], pad_id: int
) -> Arrays:
    rows, length = shape
    block = buffers.empty((5, rows * length), INT32)
    inputs, targets, weights, segments, positions = block
    weights = weights.view(np.float32)

    def lay_out(key: str, following: np.ndarray | None = None) -> np.ndarray:
        """A column's values at the inputs. Its values at the targets are put in `following`."""
        laid, lasts = values[key]
        for padding in cells.padding:
            laid[padding] = 0
        if following is not None:
            lasts = lasts * (cells.segment_ids > 0)
            following[:-1] = laid[1:]
            following[cells.places + cells.lengths - 1] = corpus.check_ids(lasts)
        return laid

    if "target_ids" in values:
        inputs[:], targets[:] = lay_out("input_ids"), lay_out("target_ids")
        stored = lay_out("target_weights") if "target_weights" in values else 1
        np.multiply(targets != IGNORE, stored, out=weights)
    else:
        inputs[:] = corpus.check_ids(lay_out("input_ids", following=targets))
        weights[:] = 1
    if "loss_mask" in values:
        lay_out("loss_mask", following=segments)
        ignored = segments == 0
        targets[ignored], weights[ignored] = IGNORE, 0

    if "segment_starts" in values:
        firsts = lay_out("segment_starts") != 0
        firsts[cells.places] = True
        segments[:], positions[:] = (x.ravel() for x in number_segments(firsts.reshape(shape)))
    else:
        segments[:] = cells.segment_ids.repeat(cells.lengths)
        ramp = np.arange(length, dtype=cells.segment_ids.dtype)
        columns = (cells.places % length).astype(ramp.dtype).repeat(cells.lengths).reshape(shape)
        positions[:] = np.subtract(ramp, columns, out=columns).ravel()

    for padding in cells.padding:
        inputs[padding], targets[padding], block[2:, padding] = pad_id, IGNORE, 0
    return {
        "input_ids": inputs.reshape(shape),
        "target_ids": targets.reshape(shape),
        "target_weights": weights.reshape(shape),
        "segment_ids": segments.reshape(shape),
        "positions": positions.reshape(shape),
    }
