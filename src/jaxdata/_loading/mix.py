"""A weighted mixture of sources, which is itself a source."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np

from jaxdata._loading.order import Order
from jaxdata._loading.permutation import keys_for
from jaxdata._loading.rows.converting import as_dict
from jaxdata._loading.rows.trees import Path, leaves_of, tree_of
from jaxdata._loading.schedule import Schedule, Weights
from jaxdata._loading.source import (
    Arrays,
    BaseSource,
    Pending,
    Request,
    checked_index,
    read_by_rows,
    then,
)
from jaxdata._util import buffers
from jaxdata._util.fingerprint import fingerprint


class Interleaved(BaseSource):
    """Rows that are drawn from several sources by turns."""

    is_shuffled = True

    def __init__(self, parts: Sequence[BaseSource], size: int) -> None:
        blank = next((part.blank for part in parts if part.blank is not None), None)
        super().__init__(size, blank and blank | {"source_id": np.array(-1, np.int32)})
        self._parts = self.parents = parts
        self.may_be_ragged = any(part.may_be_ragged for part in parts)
        self.makes_rows = self.may_be_ragged
        forms = [leaves_of(part.read([])) for part in parts]
        self._no_rows = forms[0]
        self._widened = {
            path: np.result_type(*dtypes)
            for path in forms[0]
            if len(dtypes := {form[path].dtype for form in forms}) > 1
        }

    @abc.abstractmethod
    def _draws(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row: the part that it comes from, and how many earlier rows came from there."""

    def _indices(self, part: int, draws: np.ndarray) -> np.ndarray:
        """The part's rows that those draws take."""
        return draws

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        if self.makes_rows:
            return (read_by_rows(self, batch) for batch in indices)
        return self._read_stacked(indices)

    def fetch(self, request: Request) -> list[Pending]:
        source_ids, draws = self._draws(request.indices)
        found = {}
        for part in np.unique(source_ids):
            places = np.flatnonzero(source_ids == part)
            source, own = self._parts[part], draws[places]
            indices, epochs = self._indices(part, own), own // len(source)
            pending = source.fetch(request._replace(indices=indices, epochs=epochs))
            for place, row in zip(places.tolist(), pending, strict=True):
                found[place] = then(row, self._finished, part)
        return [found[place] for place in range(len(draws))]

    def _finished(self, row: Any, part: np.integer) -> Arrays:
        row = as_dict(row)
        if self._widened:
            leaves = leaves_of(row)
            wide = {path: np.asarray(leaves[path], dtype) for path, dtype in self._widened.items()}
            row = tree_of(leaves | wide)
        return row | {"source_id": part}

    def origin(self, index: int) -> str | None:
        part, row = self._place(index)
        return f"{self._parts[part].row_name(row)} of source {part}"

    def documents(self, index: SupportsIndex) -> np.ndarray:
        part, row = self._place(checked_index(index, len(self)))
        return self._parts[part].documents(row)

    def _place(self, index: int) -> tuple[int, int]:
        (part,), draws = self._draws(np.array([index]))
        return int(part), int(self._indices(part, draws)[0])

    def _read_stacked(self, indices: np.ndarray) -> Iterator[Arrays]:
        source_ids, draws = self._draws(indices.ravel())
        feeds = {}
        for part in np.unique(source_ids).tolist():
            rows = self._indices(part, draws[source_ids == part])
            feeds[part] = _Feed(self._parts[part], rows, len(indices))
        for ids in source_ids.reshape(indices.shape):
            batch = {
                key: buffers.empty(
                    (len(ids), *value.shape[1:]), self._widened.get(key, value.dtype)
                )
                for key, value in self._no_rows.items()
            }
            for part in set(ids.tolist()):
                feeds[part].write(batch, np.flatnonzero(ids == part))
            yield tree_of(batch) | {"source_id": ids.copy()}


class Mixture(Interleaved):
    def __init__(
        self,
        parts: list[BaseSource],
        stages: list[tuple[int, Weights]],
        size: int,
        seed: int,
        block: int | None,
    ) -> None:
        super().__init__(parts, size)
        self._stages = stages
        self._shuffle = (seed,) if block is None else (seed, block)
        self._schedule = Schedule(stages)
        seeds = keys_for("mix", seed, np.arange(len(parts))).tolist()
        self._orders = [
            Order(len(part), each, block) for part, each in zip(parts, seeds, strict=True)
        ]
        self.seed = seed
        self._prefix_fingerprints: dict[int, str] = {}

    def _draws(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._schedule.draws(rows)

    def _indices(self, part: int, draws: np.ndarray) -> np.ndarray:
        return self._orders[part].indices(draws)

    def fingerprint_before(self, position: int) -> str:
        if position > len(self):
            return self.fingerprint
        begun = sum(first < position for first, _ in self._stages)
        if begun not in self._prefix_fingerprints:
            stages = [
                (
                    first,
                    [(i, str(w), self._parts[i].fingerprint) for i, w in enumerate(weights) if w],
                )
                for first, weights in self._stages[:begun]
            ]
            self._prefix_fingerprints[begun] = fingerprint("mix", *self._shuffle, stages)
        return self._prefix_fingerprints[begun]

    def _identity(self) -> tuple[object, ...]:
        return self.fingerprint_before(len(self)), len(self)


class _Feed:
    """One part's rows, read in batches of its own so that it can read ahead."""

    def __init__(self, part: BaseSource, indices: np.ndarray, batches: int) -> None:
        self._reads = self._read(part, indices, -(-len(indices) // batches))
        self._rows: dict[Path, np.ndarray] = {}
        self._used = self._size = 0

    @staticmethod
    def _read(part: BaseSource, indices: np.ndarray, size: int) -> Iterator[Arrays]:
        whole = len(indices) // size * size
        yield from part.read_batches(indices[:whole].reshape(-1, size))
        yield from part.read_batches(indices[None, whole:])

    def write(self, batch: dict[Path, np.ndarray], slots: np.ndarray) -> None:
        while len(slots):
            if self._used == self._size:
                self._rows, self._used = leaves_of(next(self._reads)), 0
                self._size = len(next(iter(self._rows.values())))
            count = min(len(slots), self._size - self._used)
            for key, value in self._rows.items():
                batch[key][slots[:count]] = value[self._used : self._used + count]
            self._used += count
            slots = slots[count:]
