"""What a worker does: it reads some rows, transforms them, and perhaps collates them."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxdata._files.file import ChangedError
from jaxdata._loading.rows.converting import as_arrays, as_dict, copied
from jaxdata._loading.rows.trees import map_leaves
from jaxdata._loading.source import BaseSource, Request, name_the_row
from jaxdata._loading.workers.seeding import globals_restored, rng_at, seed_globals
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError

BLANK = -1
"""The index that stands for the source's blank row."""


class Task(NamedTuple):
    positions: np.ndarray
    indices: np.ndarray


class Made(NamedTuple):
    rows: Any
    """A list of the rows that were made, or the batch that they were collated into."""
    failures: dict[int, str]
    """For each row that was skipped, its place in the task and the reason."""


@dataclasses.dataclass(frozen=True)
class RowMaker:
    source: BaseSource
    seed: int
    transform: Callable[[Any, np.random.Generator], Any] | None
    collate: Callable[[list[Any]], Any] | None
    skips: bool
    on_row: Callable[[int], None] | None = None
    """Called with each row's index. It is set only in worker processes, which seed each row."""

    def rows(self, task: Task) -> Made:
        """Rows for `collated` if there is a collate, and otherwise rows of arrays to stack."""
        real = task.indices != BLANK
        use: Literal["stack", "transform", "collate"]
        use = "transform" if self.transform else "collate" if self.collate else "stack"
        epochs = task.positions[real] // len(self.source)
        request = Request(task.indices[real], epochs, use, seeded=self.on_row is not None)
        fetched = iter(self.source.fetch(request) if real.any() else ())
        made = Made([], {})
        both = zip(task.positions.tolist(), task.indices.tolist(), strict=True)
        for place, (position, index) in enumerate(both):
            if self.on_row:
                self.on_row(index)
                seed_globals(self.seed, position)
            try:
                row = self.source.blank if index == BLANK else next(fetched)()
                made.rows.append(self._finished(row, position))
            except Exception as error:
                name = "the source's blank row" if index == BLANK else self.source.row_name(index)
                if not self.skips or isinstance(error, MemoryError | ImportError | ChangedError):
                    name_the_row(error, name)
                    raise
                made.failures[place] = f"{name}: {type(error).__name__}: {error}"
        return made

    def _finished(self, row: Any, position: int) -> Any:
        if self.transform:
            row = self.transform(copied(row), rng_at(self.seed, position))
            if row is None:
                raise DataError("The transform returned None. Make it return the row.")
        elif self.collate:
            row = copied(row)
        if not self.collate:
            return as_arrays(row)
        if isinstance(row, tuple) or type(row := as_dict(row)) is not dict:
            return row
        # transformers' collators treat any label that is not a Python int as a float.
        return map_leaves(lambda x: x.item() if isinstance(x, np.integer | np.bool_) else x, row)

    def is_repeatable(self, task: Task) -> bool:
        """Whether making these rows twice gives the same values. Faults are left for the run."""
        with globals_restored(), contextlib.suppress(Exception):
            return same_values(*(self.collated(task, self.rows(task)) for _ in range(2)))
        return True

    def collated(self, task: Task, made: Made) -> Made:
        """Collates the rows, with the first good one in place of each that was skipped.

        If all were skipped, the result has no rows.
        """
        if self.collate is None or not made.rows:
            return made
        good = iter(made.rows)
        places = range(len(task.indices))
        rows = [copied(made.rows[0]) if place in made.failures else next(good) for place in places]
        if self.on_row:
            self.on_row(BLANK)
            seed_globals(self.seed, int(task.positions[0]), len(rows))
        try:
            batch = _named(self.collate(rows), rows[0])
            if type(batch) is dict:  # transformers gives None for labels that the rows lack.
                batch = {key: value for key, value in batch.items() if value is not None}
            batch = as_arrays(batch, "What collate returned")
            return Made(map_leaves(np.asarray, batch), made.failures)
        except Exception as error:
            name_the_row(error, f"the collate of rows {task.indices.tolist()!s:.200}")
            raise


def same_values(one: Made, other: Made) -> bool:
    """Whether two results agree on the rows that both have.

    If either has a failure, they count as equal, since a row may fail only once, as over a network.
    """
    if one.failures or other.failures:
        return True
    rows = one.rows[: len(other.rows)] if type(one.rows) is list else one.rows
    return fingerprint(rows) == fingerprint(other.rows)


def _named(batch: Any, row: Any) -> Any:
    """A collate's result as a dict. torch's default collate returns a list for tuple rows."""
    if type(batch) is list and isinstance(row, tuple) and len(batch) == len(row):
        batch = tuple(batch)
    if type(batch) is tuple and len(batch) > 2:
        raise DataError(f"collate returned {len(batch)} items with no names. Return a dict.")
    return as_dict(batch)
