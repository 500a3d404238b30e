"""Sources made from another: some of its rows, or its rows with more keys."""

from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from jaxdata._loading.rows.converting import as_dict
from jaxdata._loading.rows.ragged import stack_ragged
from jaxdata._loading.source import (
    Arrays,
    BaseSource,
    Kinship,
    Pending,
    Request,
    checked_index,
    read_by_rows,
    then,
)
from jaxdata._util.ranges import Runs, runs_of


class OneColumn(BaseSource):
    """A single column that is in memory, which `BaseSource.only` may return."""

    def __init__(self, key: str, values: np.ndarray) -> None:
        super().__init__(len(values))
        self._key, self._values = key, values

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return ({self._key: self._values[batch]} for batch in indices)

    def _identity(self) -> tuple[object, ...]:
        return "column", self._key, self._values


class Derived(BaseSource):
    """A source whose rows each come from one row of another."""

    def __init__(self, parent: BaseSource, size: int, blank: Arrays | None) -> None:
        super().__init__(size, blank)
        self.parent, self.parents = parent, (parent,)
        self.makes_rows, self.may_be_ragged = parent.makes_rows, parent.may_be_ragged
        if hasattr(parent, "classes"):
            self.classes = parent.classes

    def parent_indices(self, indices: np.ndarray) -> np.ndarray:
        return indices

    def fetch(self, request: Request) -> list[Pending]:
        return self.parent.fetch(request._replace(indices=self.parent_indices(request.indices)))

    def documents(self, index: SupportsIndex) -> np.ndarray:
        own = np.array([checked_index(index, len(self))])
        return self.parent.documents(self.parent_indices(own)[0])

    def kinships(self) -> list[Kinship]:
        return [
            each._replace(numbers=each.numbers[self.parent_indices(np.arange(len(self)))])
            for each in self.parent.kinships()
        ]

    def origin(self, index: int) -> str | None:
        inner = int(self.parent_indices(np.array([index]))[0])
        return self.parent.origin(inner) or (f"row {inner} of the data" if inner != index else None)


class SelectedRows(Derived):
    def __init__(self, parent: BaseSource, runs: Runs, is_shuffled: bool = False) -> None:
        super().__init__(parent, runs.total, parent.blank)
        self._runs = runs
        self.is_shuffled = is_shuffled

    @classmethod
    def at(cls, parent: BaseSource, indices: np.ndarray) -> "SelectedRows":
        return cls(parent, runs_of(indices))

    def parent_indices(self, indices: np.ndarray) -> np.ndarray:
        return self._runs.origin(indices)

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return self.parent.read_batches(self._runs.origin(indices))

    def read_ragged(self, indices: np.ndarray) -> Iterator[Arrays]:
        return self.parent.read_ragged(self._runs.origin(indices))

    def only(self, key: str) -> BaseSource:
        return SelectedRows(self.parent.only(key), self._runs)

    def _identity(self) -> tuple[object, ...]:
        return "select", self.parent.fingerprint, self._runs.starts, self._runs.lengths


class ChosenColumns(Derived):
    def __init__(self, parent: BaseSource, keys: list[Any]) -> None:
        self._keys = keys
        super().__init__(parent, len(parent), parent.blank and self._chosen(parent.blank))
        self.is_shuffled, self.group = parent.is_shuffled, parent.group

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        if self.may_be_ragged and not self.makes_rows:  # The others may not be stackable.
            return map(stack_ragged, self.read_ragged(indices), map(self.row_names, indices))
        if self.makes_rows:
            return (read_by_rows(self, batch) for batch in indices)
        return map(self._chosen, self.parent.read_batches(indices))

    def read_ragged(self, indices: np.ndarray) -> Iterator[Arrays]:
        return map(self._chosen, self.parent.read_ragged(indices))

    def fetch(self, request: Request) -> list[Pending]:
        return [then(row, self._chosen) for row in super().fetch(request)]

    def only(self, key: str) -> BaseSource:
        part = self.parent.only(key)
        return part if key in self._keys or isinstance(part, OneColumn) else self

    def _chosen(self, rows: Arrays) -> Arrays:
        rows = as_dict(rows)
        return {key: rows[key] for key in self._keys}

    def _identity(self) -> tuple[object, ...]:
        return "columns", self.parent.fingerprint, self._keys


class Attached(Derived):
    def __init__(self, parent: BaseSource, columns: Arrays) -> None:
        blank = None
        if parent.blank is not None:
            blank = parent.blank | {
                key: np.full(column.shape[1:], "" if column.dtype == object else 0, column.dtype)
                for key, column in columns.items()
            }
        super().__init__(parent, len(parent), blank)
        self._columns = columns
        self.is_shuffled, self.group = parent.is_shuffled, parent.group

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return map(self._with_columns, self.parent.read_batches(indices), indices)

    def read_ragged(self, indices: np.ndarray) -> Iterator[Arrays]:
        return map(self._with_columns, self.parent.read_ragged(indices), indices)

    def fetch(self, request: Request) -> list[Pending]:
        both = zip(super().fetch(request), request.indices.tolist(), strict=True)
        return [then(pending, self._with_columns, index) for pending, index in both]

    def only(self, key: str) -> BaseSource:
        if key in self._columns:
            return OneColumn(key, self._columns[key])
        return Attached(self.parent.only(key), self._columns)

    def _with_columns(self, rows: Arrays, at: Any) -> Arrays:
        return as_dict(rows) | {key: column[at] for key, column in self._columns.items()}

    def _identity(self) -> tuple[object, ...]:
        return "attach", self.parent.fingerprint, self._columns
