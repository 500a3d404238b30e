"""Writes pieces of a corpus into rows. A *cell* is a piece, or the padding that ends a row."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxdata.loading.source import Arrays
from jaxdata.storage import buffers
from jaxdata.storage.columns import ArrayColumn
from jaxdata.storage.runs import join_ranges, offsets_of
from jaxdata.tokens._corpus import Corpus
from jaxdata.tokens._rows import INT32, number_segments
from jaxdata.tokens._shard import IGNORE


@dataclasses.dataclass
class _Cells:
    """Those of one batch, in order."""

    lengths: np.ndarray
    sources: np.ndarray
    """Where each begins in what was read. Padding begins at the end of it."""
    places: np.ndarray
    """Where each begins in the flattened batch."""
    segment_ids: np.ndarray


def fill_batches(
    corpus: Corpus,
    starts: np.ndarray,
    lengths: np.ndarray,
    counts: np.ndarray,
    length: int,
    pad_id: int,
) -> Iterator[Arrays]:
    """Yields a batch for each line of `[batches, rows]` counts: the pieces in each row."""
    batches, size = counts.shape
    row_bounds = offsets_of(counts.ravel())
    padding = length - np.diff(offsets_of(lengths)[row_bounds])
    padded = np.flatnonzero(padding)

    def with_padding(of_pieces: np.ndarray, of_padding: np.ndarray | int) -> np.ndarray:
        return np.insert(of_pieces, row_bounds[padded + 1], of_padding)

    # A plain document's last token is only a target, so a piece is one token longer than its cell.
    read_lengths = lengths if corpus.is_shifted else lengths + 1
    read_offsets = offsets_of(read_lengths)
    first_rows = np.arange(batches + 1) * size
    piece_bounds = row_bounds[first_rows]
    cell_bounds = (piece_bounds + padded.searchsorted(first_rows)).tolist()
    read_bounds = read_offsets[piece_bounds]

    cell_lengths = with_padding(lengths, padding[padded])
    sources = with_padding(read_offsets[:-1], read_bounds[padded // max(size, 1) + 1])
    sources -= np.repeat(read_bounds[:-1], np.diff(cell_bounds))
    places = offsets_of(cell_lengths)[:-1] % max(size * length, 1)
    segment_ids = with_padding(join_ranges(1, counts.ravel()), 0).astype(np.min_scalar_type(length))

    reads = {
        key: column.gather_batches(starts, read_lengths, piece_bounds)
        for key, column in corpus.columns.items()
    }
    for number in range(batches):
        own = slice(cell_bounds[number], cell_bounds[number + 1])
        cells = _Cells(cell_lengths[own], sources[own], places[own], segment_ids[own])
        values = {key: next(read) for key, read in reads.items()}
        corpus.check_ids(values["input_ids"])
        yield _fill(values, cells, (size, length), pad_id)


def _fill(values: Arrays, cells: _Cells, shape: tuple[int, int], pad_id: int) -> Arrays:
    rows, length = shape
    block = buffers.empty((5, rows * length), INT32)
    inputs, targets, weights, segments, positions = block
    weights = weights.view(np.float32)

    def lay_out(key: str, following: np.ndarray | None = None) -> np.ndarray:
        """The values beside the inputs. Writes those one token later to `following`."""
        read = np.concatenate([values[key], np.zeros(length + 1, values[key].dtype)])
        laid = ArrayColumn(read).gather(cells.sources, cells.lengths)
        if following is not None:
            following[:-1] = laid[1:]
            following[cells.places + cells.lengths - 1] = read[cells.sources + cells.lengths]
        return laid

    if "target_ids" in values:
        inputs[:], targets[:] = lay_out("input_ids"), lay_out("target_ids")
        stored = lay_out("target_weights") if "target_weights" in values else 1
        np.multiply(targets != IGNORE, stored, out=weights)
    elif "loss_mask" in values:
        inputs[:] = lay_out("input_ids", following=targets)
        lay_out("loss_mask", following=segments)
        weights[:] = segments != 0
        targets[segments == 0] = IGNORE
    else:
        inputs[:] = lay_out("input_ids", following=targets)
        weights[:] = 1

    if "segment_starts" in values:
        firsts = lay_out("segment_starts") != 0
        firsts[cells.places] = True
        segments[:], positions[:] = (
            each.ravel() for each in number_segments(firsts.reshape(shape))
        )
    else:
        segments[:] = cells.segment_ids.repeat(cells.lengths)
        ramp = np.arange(length, dtype=cells.segment_ids.dtype)
        columns = (cells.places % length).astype(ramp.dtype).repeat(cells.lengths)
        positions[:] = (ramp - columns.reshape(shape)).ravel()

    for start in cells.places[cells.segment_ids == 0].tolist():
        padding = slice(start, start - start % length + length)
        inputs[padding], targets[padding], block[2:, padding] = pad_id, IGNORE, 0
    return {
        "input_ids": inputs.reshape(shape),
        "target_ids": targets.reshape(shape),
        "target_weights": weights.reshape(shape),
        "segment_ids": segments.reshape(shape),
        "positions": positions.reshape(shape),
    }
