"""Measures the rows of a source, to tell which columns are ragged and how long each row is."""

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._loading.rows.converting import as_arrays
from jaxdata._loading.rows.ragged import Ragged
from jaxdata._loading.rows.trees import Path, leaves_of, map_leaves
from jaxdata._loading.source import Arrays, BaseSource, Request
from jaxdata.errors import DataError

_STEP = 256


class ListColumn(NamedTuple):
    """A column whose rows have a length."""

    no_values: np.ndarray
    """Empty, with the column's dtype and its axes after the ragged one."""
    lengths: set[int]


def sample_columns(source: BaseSource) -> dict[Path, ListColumn]:
    """Looks at rows from the start, the middle and the end."""
    count = min(64 if source.makes_rows else 1024, len(source))
    starts = np.array([0, (len(source) - count) // 2, len(source) - count])
    indices = np.unique(starts[:, None] + np.arange(count))
    no_values: dict[Path, np.ndarray] = {}
    lengths: dict[Path, set[int]] = {}
    for _, columns in _scan(source, indices, 64):
        for path, column in columns.items():
            if path not in no_values or len(column.values):
                no_values[path] = column.values[:0].copy()
            lengths.setdefault(path, set()).update(column.lengths.tolist())
    return {path: ListColumn(each, lengths[path]) for path, each in no_values.items()}


def measure(source: BaseSource, paths: Collection[Path]) -> dict[Path, np.ndarray]:
    """Reads every row. One that cannot be read has length 0, and fails again in its batch."""
    lengths = {path: np.zeros(len(source), np.int32) for path in paths}
    for indices, columns in _scan(source, np.arange(len(source)), _STEP):
        for path in lengths.keys() & columns.keys():
            lengths[path][indices] = columns[path].lengths
    return lengths


def _scan(
    source: BaseSource, indices: np.ndarray, step: int
) -> Iterator[tuple[np.ndarray, dict[Path, Ragged]]]:
    for part in np.split(indices, range(step, len(indices), step)):
        if not source.makes_rows:
            with contextlib.suppress(DataError):
                yield part, _as_ragged(next(source.read_ragged(part[None])))
                continue
        for index, pending in zip(part[:, None], source.fetch(Request.of(part)), strict=True):
            try:
                row = as_arrays(pending())
            except Exception:  # The loader will name it, or skip it if it is told to.
                continue
            yield index, _as_ragged(map_leaves(lambda value: np.asarray(value)[None], row))


def _as_ragged(batch: Arrays) -> dict[Path, Ragged]:
    return {
        path: column if type(column) is Ragged else Ragged.of_stacked(column)
        for path, column in leaves_of(batch).items()
        if type(column) is Ragged or column.ndim > 1
    }
