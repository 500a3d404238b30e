"""Encoding in NumPy: in place, a cache-sized chunk at a time, and only the tokens asked for."""

import bisect
import math
import os

import numpy as np

from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError
from jaxdata.weights._grid import VARIANCE_SHIFT, Encoding, TensorStats
from jaxdata.weights._reader import Reader

CHUNK = 1 << 19  # Smaller chunks fit a faster cache, but threads then wait for the GIL.
_VALUES_FOR_A_THREAD, _MOST_THREADS = 1 << 21, 8


def encode_into(tokenizer: Encoding, reader: Reader, first_token: int, out: np.ndarray) -> None:
    """Fills contiguous `[tokens, token_size]` from `first_token` on. Past the last is padding."""
    threads = min(out.size // _VALUES_FOR_A_THREAD, os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2:
        _encode(tokenizer, reader, first_token, out)
        return
    step = -(-len(out) // threads)

    def encode_part(start: int) -> None:
        _encode(tokenizer, reader, first_token + start, out[start : start + step])

    list(map_ahead(encode_part, range(0, len(out), step), ahead=threads, threads=threads))


def _encode(tokenizer: Encoding, reader: Reader, first_token: int, out: np.ndarray) -> None:
    grid, size, flat = tokenizer.grid, tokenizer.grid.token_size, out.reshape(-1)
    begin, end = first_token * size, first_token * size + out.size
    flat[max(grid.stops[-1] - begin, 0) :] = tokenizer.fill_value
    numbers = range(bisect.bisect_right(grid.stops, begin), bisect.bisect_left(grid.starts, end))
    with reader.opened() as fill, np.errstate(all="ignore"):
        for number in numbers:
            entry, start, used = (
                tokenizer.entries[number],
                grid.starts[number],
                grid.fills[number],
            )
            low, high = max(start, begin), min(grid.stops[number], end)
            room = flat[low - begin : high - begin]
            if used == size:
                real = min(max(start + entry.size - low, 0), len(room))
                room[real:] = tokenizer.fill_value
                for done in range(0, real, CHUNK):
                    values = room[done : min(done + CHUNK, real)]
                    fill(number, low - start + done, values, low - start + real)
                    _normalize(values, entry, reader.where)
                continue
            rows, step = room.reshape(-1, size), max(CHUNK // used, 1)
            skipped = (low - start) // size
            for done in range(0, len(rows), step):
                tokens = rows[done : done + step]
                values = np.empty(len(tokens) * used, np.float32)
                fill(number, (skipped + done) * used, values, (skipped + len(rows)) * used)
                _normalize(values, entry, reader.where)
                tokens[:, :used], tokens[:, used:] = values.reshape(-1, used), tokenizer.fill_value


def _normalize(values: np.ndarray, entry: TensorStats, where: str) -> None:
    if entry.variance_scale is not None:
        values[values < 0] = np.nan  # The shift would hide a small one, to decode as 0.
        np.log(values / entry.variance_scale + VARIANCE_SHIFT, out=values)
    values -= entry.mean
    values *= 1 / entry.std
    # A dot product is the quickest test for NaN, but it can also overflow on valid values.
    if not math.isfinite(values.dot(values)) and not np.isfinite(values).all():
        raise DataError(
            f"{where}: {entry.name!r} holds NaN, infinity or a negative variance. Leave it out."
        )
