"""The keys of a row of tokens, and what fills them where there is no token."""

import numpy as np

from jaxdata._loading.source import Arrays
from jaxdata.tokens._formats.shard import IGNORE, SIDES

INT32 = np.dtype(np.int32)
_PLACES_AT_ONCE = 1 << 27


def blank_row(length: int, *, segments: bool, pad_id: int = 0) -> Arrays:
    row: Arrays = {
        "input_ids": np.full(length, pad_id, np.int32),
        "target_ids": np.full(length, IGNORE, np.int32),
    }
    if segments:
        row["target_weights"] = np.zeros(length, np.float32)
        row["segment_ids"] = np.zeros(length, np.int32)
        row["positions"] = np.zeros(length, np.int32)
    return row


def side_by_side(chosen: Arrays, rejected: Arrays) -> Arrays:
    sides = zip(SIDES, (chosen, rejected), strict=True)
    return {prefix + key: value for prefix, side in sides for key, value in side.items()}


def number_segments(firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Segment ids and positions, from a bool `[rows, length]` of each segment's first token."""
    rows, length = firsts.shape
    starts = np.flatnonzero(firsts)
    lengths = np.diff(starts, append=firsts.size)
    row, column = np.divmod(starts, length)
    numbers = np.arange(len(starts)) - row.searchsorted(row) + 1
    segment_ids = np.repeat(numbers.astype(np.int32), lengths).reshape(rows, length)
    positions = np.repeat(column.astype(np.int32), lengths).reshape(rows, length)
    np.subtract(np.arange(length, dtype=np.int32), positions, out=positions)
    return segment_ids, positions


def in_groups(batches: np.ndarray, length: int) -> list[np.ndarray]:
    """Divides `[batches, rows]` into groups of batches, to bound the memory for their pieces."""
    size = max(_PLACES_AT_ONCE // max(batches.shape[1] * length, 1), 1)
    return np.split(batches, range(size, len(batches), size))
