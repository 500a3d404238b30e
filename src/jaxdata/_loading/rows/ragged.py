"""Columns whose rows differ in length, held as one array and the offsets into it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._loading.rows.stacking import RowName, stack_values
from jaxdata._loading.rows.trees import Path
from jaxdata._util import buffers
from jaxdata._util.ranges import join_ranges, offsets_of


@dataclasses.dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    """The rows, joined along their first axis."""
    offsets: np.ndarray
    """Where each row starts, from 0, and then where the last one ends."""
    were_lists: bool = False
    """Whether the user gave the rows as lists, which is then how a collate gets them."""

    @classmethod
    def of(cls, rows: Sequence[np.ndarray]) -> "Ragged":
        filled = [row for row in rows if len(row)] or rows[:1]  # An empty list has no real dtype.
        return cls(np.concatenate(filled), offsets_of([len(row) for row in rows]))

    @classmethod
    def of_stacked(cls, rows: np.ndarray) -> "Ragged":
        count, width, *rest = rows.shape
        return cls(rows.reshape(count * width, *rest), np.arange(count + 1) * width)

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[a:b] for a, b in itertools.pairwise(self.offsets.tolist()))

    def take(self, indices: np.ndarray) -> "Ragged":
        starts = self.offsets[indices]
        lengths = self.offsets[indices + 1] - starts
        return Ragged(self.values[join_ranges(starts, lengths)], offsets_of(lengths))

    def stacked(self) -> np.ndarray | None:
        """None if the rows differ in length."""
        lengths = self.lengths
        width = int(lengths[0]) if len(lengths) else 0
        if (lengths != width).any():
            return None
        return self.values.reshape(len(self), width, *self.values.shape[1:])

    def padded(self, width: int, fill: Any) -> np.ndarray:
        """Longer rows are cut."""
        lengths, values = self.lengths, self.values
        if lengths.max(initial=0) > width:
            lengths = np.minimum(lengths, width)
            values = values[join_ranges(self.offsets[:-1], lengths)]
        rows = buffers.empty((len(self), width, *values.shape[1:]), values.dtype)
        rows.fill(fill)
        rows[np.arange(width) < lengths[:, None]] = values
        return rows


def stack_ragged(batch: dict[Any, Any], name: RowName, above: Path = ()) -> dict[Any, Any]:
    """The same batch with an array for each `Ragged`, whose rows must then have one length."""
    stacked = {}
    for key, value in batch.items():
        if type(value) is dict:
            value = stack_ragged(value, name, (*above, key))
        elif type(value) is Ragged:
            even = value.stacked()
            value = stack_values(list(value), name, (*above, key)) if even is None else even
        stacked[key] = value
    return stacked
