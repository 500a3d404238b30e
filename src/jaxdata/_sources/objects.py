"""Users' own objects with a length and items: lists of rows, torch data sets and Grain sources."""

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._loading.rows.converting import as_array, as_arrays, as_dict, item_names
from jaxdata._loading.rows.stacking import SameForm, stack_values
from jaxdata._loading.rows.trees import map_leaves
from jaxdata._loading.source import (
    Arrays,
    BaseSource,
    Pending,
    Request,
    RowSource,
    Source,
    name_the_row,
    pending_rows,
    then,
)
from jaxdata._loading.workers.seeding import globals_restored, seed_globals
from jaxdata._sources.options import SourceOptions
from jaxdata._util.fingerprint import fingerprint, spread
from jaxdata.errors import DataError

_SAMPLED_ROWS = 8
_ORDER_KEEPING_GRAIN_STEPS = ("Source", "Range", "Map", "RandomMap", "_WithSeed")


class ObjectSource(RowSource):
    """Rows are read one by one, or with `__getitems__` where the object has it."""

    runs_users_code = True

    def __init__(self, data: Any, options: SourceOptions) -> None:
        options.decoders((), f"a {type(data).__name__}")
        super().__init__(len(data), _blank_of(data, options))
        self._data = data
        self._options = options
        if isinstance(classes := getattr(data, "classes", None), list | tuple):
            self.classes = list(classes)
        # Grain seeds a random_map by an index that runs on through the epochs. Other steps, such as
        # a shuffle, would then also change the order, which saved states depend on.
        steps = _grain_steps(data)
        keeps_order = steps <= set(_ORDER_KEEPING_GRAIN_STEPS)
        self._counts_epochs = "RandomMap" in steps and keeps_order
        self.repeats_its_randomness = "RandomMap" in steps and not keeps_order

    def fetch(self, request: Request) -> list[Pending]:
        indices = request.indices
        if self._counts_epochs:
            indices = indices + request.epochs * len(self)
        if hasattr(self._data, "__getitems__") and not request.seeded:
            pending = pending_rows(self._read_together, indices)
        else:
            pending = [
                functools.partial(self._data.__getitem__, index) for index in indices.tolist()
            ]
        keeps_tuples = request.use == "collate" and self._options.columns is None
        return [then(row, self._named, keeps_tuples) for row in pending]

    def _read_together(self, indices: np.ndarray) -> Sequence[Any]:
        rows = self._data.__getitems__(indices.tolist()) if len(indices) > 1 else None
        # Some return a finished batch, for a collate that does nothing.
        if type(rows) is not list or len(rows) != len(indices):
            return [self._data[index] for index in indices.tolist()]
        return rows

    def _named(self, row: Any, keeps_tuples: bool) -> Any:
        columns = self._options.columns
        if isinstance(row, bytes):
            return {"record": row} if columns is None else {columns[0]: row}
        if columns is None:
            return row if keeps_tuples and isinstance(row, tuple) else as_dict(row)
        if type(row) is tuple or (type(row) is list and len(columns) > 1):
            return dict(zip(item_names(len(row), columns), row, strict=True))
        if type(row := as_dict(row)) is not dict:
            return {item_names(1, columns)[0]: row}
        return {key: row[key] for key in self._options.chosen(list(row), "The row")}

    def origin(self, index: int) -> str | None:
        """torchvision's folder data sets list their files as `samples`."""
        samples = getattr(self._data, "samples", None)
        if type(samples) is list and len(samples) == len(self) and type(samples[index]) is tuple:
            return path if isinstance(path := next(iter(samples[index]), None), str) else None
        return None

    def _identity(self) -> tuple[object, ...]:
        if hasattr(self._data, "fingerprint"):
            return "source", len(self), self._data.fingerprint, *(self._options.columns or ())
        with globals_restored():
            one, other = self._sample(0), self._sample(1)
        # A key that differs between two readings is augmented, and says nothing of the data.
        steady = {
            key: one[key] for key in one if fingerprint(one[key]) == fingerprint(other.get(key))
        }
        self.is_random = len(steady) < len(one)
        return "sampled", len(self), steady

    def _sample(self, seed: int) -> dict[Any, Any]:
        """A few rows by key: stacked if they can be, as every release has done."""
        indices, columns = spread(len(self), _SAMPLED_ROWS), dict[Any, list[Any]]()
        for index, pending in zip(
            indices.tolist(),
            self.fetch(Request.of(indices)._replace(use="collate", seeded=True)),
            strict=True,
        ):
            seed_globals(seed, index)
            try:
                row = pending()
            except Exception as error:
                # The loader will name or skip a bad row. These errors are not the row's fault.
                if isinstance(error, ConnectionError | TimeoutError | MemoryError):
                    raise
                continue
            if type(row) is tuple and len(row) > 2:
                row = dict(enumerate(row))
            for key, value in _plain_leaves(as_dict(row)):
                columns.setdefault(key, []).append(value)
        return {key: _stacked_if_possible(values) for key, values in columns.items()}


class BatchedSource(BaseSource):
    """An object that has all of the `Source` protocol, and so reads whole batches."""

    runs_users_code = True

    def __init__(self, data: Source, options: SourceOptions) -> None:
        options.decoders((), f"a {type(data).__name__}")
        super().__init__(len(data), _blank_of(data, options))
        self._data = data
        self._options = options
        self._same_form = SameForm()

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        for batch in indices:
            try:
                rows = self._data.read(batch)
                rows = {key: rows[key] for key in self._options.chosen(list(rows), "The source")}
                rows = map_leaves(np.asarray, as_arrays(rows))
            except Exception as error:
                name_the_row(error, f"one of rows {batch.tolist()!s:.500}")
                raise
            yield self._same_form(rows, self.row_names(batch)) if len(batch) else rows

    def fetch(self, request: Request) -> list[Pending]:
        if not request.seeded:
            return super().fetch(request)
        return [functools.partial(self.__getitem__, index) for index in request.indices.tolist()]

    def _identity(self) -> tuple[object, ...]:
        return "source", len(self), self._data.fingerprint, *(self._options.columns or ())


def _blank_of(data: Any, options: SourceOptions) -> Arrays | None:
    if not isinstance(blank := getattr(data, "blank", None), Mapping):
        return None
    kept = {key: each for key, each in blank.items() if key in (options.columns or blank)}
    return map_leaves(np.asarray, as_arrays(kept))


def _grain_steps(data: Any) -> set[str]:
    grain = sys.modules.get("grain")  # Whoever holds one of its objects has imported it.
    if not (grain and isinstance(data, grain.MapDataset)):
        return set()
    return {type(data).__name__.removesuffix("MapDataset")}.union(*map(_grain_steps, data.parents))


def _plain_leaves(row: Any, above: str = "") -> Iterator[tuple[Any, Any]]:
    for key, value in row.items() if isinstance(row, Mapping) else [("", row)]:
        name = f"{above}{key}" if above else key
        if isinstance(value, Mapping):
            yield from _plain_leaves(value, f"{name}.")
            continue
        try:
            yield name, as_array(value).copy()
        except ValueError:  # It is ragged within the row.
            yield name, np.array([len(value)])


def _stacked_if_possible(values: list[np.ndarray]) -> Any:
    try:
        return stack_values(values, str, ())
    except (DataError, TypeError):
        return values
