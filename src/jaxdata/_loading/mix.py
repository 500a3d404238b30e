"""A weighted mixture of sources, which is itself a source."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxdata._loading.order import Order
from jaxdata._loading.permutation import keys_for
from jaxdata._loading.schedule import Schedule, Weights
from jaxdata._loading.source import Arrays, BaseSource, RandomAccess, Source, as_source
from jaxdata._util import buffers
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError, whole_number


def mix(
    sources: Mapping[str, RandomAccess],
    weights: Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]],
    *,
    size: int,
    seed: int = 0,
    shuffle_block: int | None = None,
) -> Source:
    """`size` rows, drawn from the sources in proportion. Each row gains its `source_id`.

    Every prefix is within two rows of the weights, and each source runs through shuffled epochs
    of its own. So give the loader no seed.

    Args:
        sources: By name, with equal keys and shapes. `source_id` is the place in this dict.
        weights: Shares of rows by name, on any scale; or stages, as (first row, weights). In a
            stage, a source that is left out rests, and goes on later from where it stopped.
        size: Rows in the mixture. A resumed run may raise it, or add a later stage.
        seed: For the order within each source.
        shuffle_block: Shuffles each source in blocks, as `loader` does.

    >>> rows = mix({"a": [{"x": 1}], "b": [{"x": 2}]}, {"a": 3, "b": 1}, size=8)
    >>> rows.read(range(8))["x"]
    array([1, 2, 1, 1, 1, 2, 1, 1])
    """
    if not isinstance(sources, Mapping) or not sources:
        raise DataError("sources must be a dict from name to source, with at least one.")
    parts = {name: as_source(source) for name, source in sources.items()}
    _check_alike(parts)
    stages = _stages(weights, list(parts))
    size, seed = whole_number("size", size), whole_number("seed", seed, 0)
    block = None if shuffle_block is None else whole_number("shuffle_block", shuffle_block)
    return Mixture(list(parts.values()), stages, size, seed, block)


def _check_alike(parts: dict[str, BaseSource]) -> None:
    layouts = {}
    for name, part in parts.items():
        if not len(part):
            raise DataError(f"Source {name!r} has no rows. Leave it out of the mixture.")
        layouts[name] = {k: f"{v.dtype}{list(v.shape[1:])}" for k, v in part.read([]).items()}
        if "source_id" in layouts[name]:
            raise DataError(f"Source {name!r} has a source_id. Mix all sources in one call.")
    (first, expected), *others = layouts.items()
    for name, layout in others:
        for key in expected | layout:
            if layout.get(key) != expected.get(key):
                raise DataError(
                    f"{key!r} is {layout.get(key, 'missing')} in source {name!r}, but "
                    f"{expected.get(key, 'missing')} in {first!r}. Give them the same keys and "
                    "length; tokens.blocks(..., segments=True) has the keys of pack and pad."
                )


def _stages(weights: Any, names: list[str]) -> list[tuple[int, Weights]]:
    given = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not isinstance(given, Sequence) or not all(
        isinstance(stage, Sequence) and len(stage) == 2 and isinstance(stage[1], Mapping)
        for stage in given
    ):
        raise DataError("weights must be a dict by name, or a list of (first row, such a dict).")
    firsts = [whole_number("A stage's first row", first, 0) for first, _ in given]
    if firsts[:1] != [0] or firsts != sorted(set(firsts)):
        raise DataError(f"Stages begin at rows {firsts}. Begin at 0, and go upwards.")
    if unused := [name for name in names if not any(name in shares for _, shares in given)]:
        raise DataError(f"No weight is given for {unused}. Give one, or 0.")
    return [(first, _shares(stage[1], names)) for first, stage in zip(firsts, given, strict=True)]


def _shares(weights: Mapping[str, Any], names: list[str]) -> Weights:
    for name, weight in weights.items():
        if name not in names:
            raise DataError(f"There is a weight for {name!r}, but the sources are {names}.")
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise DataError(f"The weight of {name!r} must be a number from 0, not {weight!r}.")
    # Through text, so that 0.7 and 0.3 are the same mixture as 7 and 3.
    exact = [Fraction(str(weights.get(name, 0) + 0)) for name in names]
    if not any(exact):
        raise DataError(f"The weights {dict(weights)} are all 0. Raise at least one.")
    return [weight / sum(exact) for weight in exact]


class Mixture(BaseSource):
    is_shuffled = True

    def __init__(
        self,
        parts: list[BaseSource],
        stages: list[tuple[int, Weights]],
        size: int,
        seed: int,
        block: int | None,
    ) -> None:
        blank = next((part.blank for part in parts if part.blank is not None), None)
        super().__init__(size, blank and blank | {"source_id": np.array(-1, np.int32)})
        self._parts = parts
        self._stages = stages
        self._shuffle = (seed,) if block is None else (seed, block)
        self._schedule = Schedule(stages)
        seeds = keys_for("mix", seed, np.arange(len(parts))).tolist()
        self._orders = [
            Order(len(part), each, block) for part, each in zip(parts, seeds, strict=True)
        ]
        self._no_rows = parts[0].read([])
        self._prefix_fingerprints: dict[int, str] = {}

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        source_ids, draws = self._schedule.draws(indices.ravel())
        feeds = {}
        for part in np.unique(source_ids).tolist():
            rows = self._orders[part].indices(draws[source_ids == part])
            feeds[part] = _Feed(self._parts[part], rows, len(indices))
        for ids in source_ids.reshape(indices.shape):
            batch = {
                key: buffers.empty((len(ids), *value.shape[1:]), value.dtype)
                for key, value in self._no_rows.items()
            }
            for part in set(ids.tolist()):
                feeds[part].write(batch, np.flatnonzero(ids == part))
            yield batch | {"source_id": ids.copy()}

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
        self._rows: Arrays = {}
        self._used = self._size = 0

    @staticmethod
    def _read(part: BaseSource, indices: np.ndarray, size: int) -> Iterator[Arrays]:
        whole = len(indices) // size * size
        yield from part.read_batches(indices[:whole].reshape(-1, size))
        yield from part.read_batches(indices[None, whole:])

    def write(self, batch: Arrays, slots: np.ndarray) -> None:
        while len(slots):
            if self._used == self._size:
                self._rows, self._used = next(self._reads), 0
                self._size = len(next(iter(self._rows.values())))
            count = min(len(slots), self._size - self._used)
            for key, value in self._rows.items():
                batch[key][slots[:count]] = value[self._used : self._used + count]
            self._used += count
            slots = slots[count:]
