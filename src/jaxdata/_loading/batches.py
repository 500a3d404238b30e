"""A run's batches, as a pure function of the position that they start from."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from jaxdata._loading.bucketing import Bucketed
from jaxdata._loading.order import Order
from jaxdata._loading.placement import Batch, HostPlacement
from jaxdata._loading.rows.stacking import with_filler
from jaxdata._loading.source import BaseSource
from jaxdata._loading.workers.making import BLANK, Task
from jaxdata._loading.workers.scheduling import RowWork, Wanted

# Indices are worked out for many batches at once, but few at first, for a quick first batch.
_FIRST_INDICES, _FEWEST_INDICES, _MOST_INDICES = 1 << 8, 1 << 10, 1 << 16
NEVER = 2**62

Delivery: TypeAlias = tuple[Batch, Sequence[str]]
"""A batch, and the reason for each row that was skipped in it."""


@dataclasses.dataclass(frozen=True)
class Batches:
    source: BaseSource
    order: Order
    placement: HostPlacement
    batch_size: int
    end: int
    """The position at which the last epoch ends, or `NEVER`."""
    drop_remainder: bool
    work: RowWork | None = None
    """Set if the batches are made row by row."""
    start: int = 0
    worker: int = 0
    workers: int = 1
    """Under Grain's `mp_prefetch`, each worker makes one batch in every `workers`."""

    @functools.cached_property
    def step(self) -> int:
        return self.batch_size * self.workers

    @functools.cached_property
    def epoch_rows(self) -> int:
        """The rows in one epoch. A bucketed source holds all its epochs, so its parent is used."""
        held = (len(each.parent) for each in self.source.lineage() if isinstance(each, Bucketed))
        return next(held, len(self.source))

    def epoch_start(self, number: int) -> int:
        """An epoch's first position. With buckets it is rounded up, to keep batches in a group."""
        position = number * self.epoch_rows
        if not self.source.group:
            return position
        return min(position + -position % self.batch_size, len(self.source))

    def facts(self) -> dict[str, object]:
        """Everything that decides the batches, for hosts to compare. The keys appear in errors."""
        return {
            "number of rows": len(self.source),
            "data's fingerprint": self.source.fingerprint,
            "seed": self.order.seed,
            "shuffle_block": self.order.block,
            "interleave": self.order.interleave,
            "batch size": self.batch_size,
            "number of epochs": None if self.end == NEVER else self.end // len(self.source),
            "drop_remainder": self.drop_remainder,
            "layout": self.placement.layout(),
        }

    def starting_at(self, position: int) -> Generator[Delivery, None, None]:
        position += self.worker * self.batch_size
        if self.work is None:
            return self._stacked(position)
        return self._by_rows(self.work, position)

    def count_from(self, position: int) -> int:
        """How many batches are left."""
        rows = self.end - position - self.worker * self.batch_size
        return max((rows - (self.batch_size if self.drop_remainder else 1)) // self.step + 1, 0)

    def _stacked(self, position: int) -> Generator[Delivery, None, None]:
        slots, place = self.placement.slots, self.placement.place
        for _, indices in self._full_batches(position, slots):
            for rows in self.source.read_batches(indices):
                yield place(rows), ()
        if (last := self._short_batch_at(position)) is not None:
            (_, indices), valid = self._short_batch(last, slots)
            if self.source.blank is None:
                rows = self.source.read(indices)
            else:
                rows = with_filler(self.source.read(indices[valid]), valid, self.source.blank)
            yield place(rows, valid), ()

    def _by_rows(self, work: RowWork, position: int) -> Generator[Delivery, None, None]:
        # A collate may look at all rows, as when it pads to the longest. So each host makes all.
        collates, own = work.maker.collate is not None, self.placement.slots
        slots = np.arange(self.batch_size) if collates else own

        def wanted() -> Iterator[Wanted]:
            everything = np.ones(len(slots), bool)
            for positions, indices in self._full_batches(position, slots):
                yield from (
                    Wanted(Task(*both), everything) for both in zip(positions, indices, strict=True)
                )
            if (last := self._short_batch_at(position)) is not None:
                task, valid = self._short_batch(last, slots)
                if self.source.blank is not None and (collates or work.maker.transform):
                    task = Task(last + slots, np.where(valid, task.indices, BLANK))
                yield Wanted(task, valid)

        with contextlib.closing(work.batches(wanted(), self.order)) as batches:
            for rows, valid, failures in batches:
                if collates:
                    rows, valid = self.placement.own_rows(rows), valid[own]
                yield self.placement.place(rows, valid), failures

    def _full_batches(
        self, position: int, slots: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Positions and indices, as `[batches, rows]`, for a few batches at a time."""
        at_once = _FIRST_INDICES
        while (full := (self.end - self.batch_size - position) // self.step + 1) > 0:
            count = min(full, self._batches_at_once(position, at_once))
            at_once = min(at_once * 16, _MOST_INDICES)
            positions = (position + self.step * np.arange(count))[:, None] + slots
            yield positions, self.order.indices(positions.ravel()).reshape(positions.shape)
            position += count * self.step

    def _short_batch_at(self, position: int) -> int | None:
        """Where the short last batch starts, if this run has one."""
        position += max((self.end - self.batch_size - position) // self.step + 1, 0) * self.step
        return position if position < self.end and not self.drop_remainder else None

    def _batches_at_once(self, position: int, indices: int) -> int:
        rows = max(len(self.placement.slots), 1)
        if self.order.block is None:
            return max(indices // rows, 1)
        # To the end of a window, so that the source sees all that it needs of each block.
        end = self.order.window_end(position + min(indices, _FEWEST_INDICES) // rows * self.step)
        return min(-(-(end - position) // self.step), max(_MOST_INDICES // rows, 1))

    def _short_batch(self, position: int, slots: np.ndarray) -> tuple[Task, np.ndarray]:
        """Its rows, with real ones repeated as filler, and which of them are valid."""
        real = self.end - position
        positions = position + slots % real
        return Task(positions, self.order.indices(positions)), slots < real
