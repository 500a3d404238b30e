"""Shares out the rows of each batch among the workers, and puts the batch together again."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._loading.order import Order
from jaxdata._loading.rows.stacking import SameForm, stack, with_filler
from jaxdata._loading.rows.trees import map_leaves
from jaxdata._loading.source import Arrays
from jaxdata._loading.workers.making import Made, RowMaker, Task
from jaxdata._loading.workers.processes import WorkerPool
from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError

_FEWEST_FOR_A_PROCESS = 16  # Fewer rows than this are not worth a message to a process.
_MOST_TRIES = 1000


class Wanted(NamedTuple):
    """The rows of one batch that this host makes."""

    task: Task
    valid: np.ndarray
    """False on the filler of a short batch."""


class Finished(NamedTuple):
    rows: Arrays
    valid: np.ndarray
    failures: list[str]


@dataclasses.dataclass(frozen=True)
class RowWork:
    maker: RowMaker
    threads: int
    processes: int
    idle_pools: list[WorkerPool] | None = None
    """Where a pool waits for the next epoch, if it is to outlive its iterator."""
    busy_pools: list[WorkerPool] = dataclasses.field(default_factory=list)
    """Each iterator has a list of its own, to end its workers without waiting for their rows."""

    def batches(self, wanted: Iterable[Wanted], order: Order) -> Generator[Finished]:
        same_form = SameForm(check_shapes=self.maker.source.group is None)
        with self._making() as make:
            for batch, made in self._gathered(wanted, make):
                for pool in self.busy_pools:
                    pool.warn_once_if_not_repeatable()
                yield self._finished(batch, made, order, same_form)

    @contextlib.contextmanager
    def _making(self) -> Iterator[Callable[[Task], Made]]:
        if not self.processes:
            yield self.maker.rows
            return
        is_reused = bool(self.idle_pools)
        pool = self.idle_pools.pop() if self.idle_pools else WorkerPool(self.maker, self.processes)
        self.busy_pools.append(pool)
        try:
            if is_reused:
                pool.refresh()
            yield pool.make
        except BaseException:
            pool.close()
            raise
        finally:
            self.busy_pools.remove(pool)
        if self.idle_pools is None:
            pool.close()
        elif pool.close.alive:
            self.idle_pools.append(pool)

    def _gathered(
        self, wanted: Iterable[Wanted], make: Callable[[Task], Made]
    ) -> Iterator[tuple[Wanted, Made]]:
        workers = self.threads or self.processes
        if not workers:
            yield from ((batch, make(batch.task)) for batch in wanted)
            return

        def parts() -> Iterator[tuple[Wanted, slice]]:
            for batch in wanted:
                count = len(batch.valid)
                size = -(-count // workers)
                if self.processes:  # A process collates, so that it can seed that too.
                    size = count if self.maker.collate else max(size, _FEWEST_FOR_A_PROCESS)
                yield from ((batch, slice(at, at + size)) for at in range(0, count, size))

        def work(job: tuple[Wanted, slice]) -> tuple[Wanted, slice, Made]:
            batch, part = job
            return batch, part, make(Task(batch.task.positions[part], batch.task.indices[part]))

        whole = Made([], {})
        with contextlib.closing(
            map_ahead(work, parts(), ahead=2 * workers, threads=workers)
        ) as done:
            for batch, part, made in done:
                if part.start == 0:
                    whole = made
                else:
                    whole.rows.extend(made.rows)
                    whole.failures.update(
                        {part.start + at: why for at, why in made.failures.items()}
                    )
                if part.stop >= len(batch.valid):
                    yield batch, whole

    def _finished(self, batch: Wanted, made: Made, order: Order, same_form: SameForm) -> Finished:
        maker, (task, valid) = self.maker, batch
        present = np.ones(len(valid), bool)
        present[list(made.failures)] = False
        failures = [why for place, why in made.failures.items() if valid[place]]
        rows: Any = made.rows if present.any() else [self._any_good_row(task, order, made)]
        if maker.collate:
            if type(rows) is list:
                skipped = (
                    made.failures if present.any() else dict.fromkeys(range(1, len(valid)), "")
                )
                rows = maker.collated(task, Made(rows, skipped)).rows
            return Finished(rows, valid & present, failures)

        blank = None if maker.transform else maker.source.blank
        indices = task.indices[present] if present.any() else task.indices
        kept = present & valid if blank is not None else present
        name = maker.source.row_names(indices)
        stacked = same_form(stack(rows, name), name)
        if not kept.all():
            stacked = with_filler(
                map_leaves(lambda x: x[np.flatnonzero(kept[present])], stacked), kept, blank
            )
        return Finished(stacked, valid & present, failures)

    def _any_good_row(self, task: Task, order: Order, made: Made) -> Arrays:
        """A nearby row, which gives the shapes of a batch whose own rows were all skipped."""
        group = self.maker.source.group or 1
        first = task.positions[0] // group * group
        for position in first + np.arange(_MOST_TRIES)[:, None]:
            if rows := self.maker.rows(Task(position, order.indices(position))).rows:
                return rows[0]
        raise DataError(
            f"{_MOST_TRIES:,} consecutive rows cannot be made, so the fault is probably not in the "
            f"rows. The first is {next(iter(made.failures.values()))}"
        )
