"""Zoos whose models are permuted as they are read."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.cache import cached_integers
from jaxdata._loading.permutation import keys_for
from jaxdata._loading.rows.trees import map_leaves
from jaxdata._loading.source import Pending, Request
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.progress import Progress
from jaxdata.errors import DataError
from jaxdata.weights._reader import Fill, Reader
from jaxdata.weights._symmetry.moving import AxisMove, Units, moved
from jaxdata.weights._zoo import Zoo

_FEWEST_CACHED = 1 << 18  # A model with fewer values is aligned in a moment.


@dataclasses.dataclass(frozen=True)
class Movement:
    """A symmetry, as it applies to the tensors of one tokenizer."""

    fingerprint: str
    units: Units
    moves: Mapping[int, Sequence[AxisMove]]
    """By the tensor's number."""


class _MovedReader(Reader):
    def __init__(self, reader: Reader, zoo: "_MovedZoo", shifts: np.ndarray) -> None:
        super().__init__(reader.where, [])
        self._reader, self._shifts = reader, shifts
        self._entries, self._moves = zoo._tokenizer.entries, zoo._movement.moves

    @contextlib.contextmanager
    def opened(self) -> Iterator[Fill]:
        @functools.lru_cache(1)
        def whole(number: int) -> np.ndarray:
            values = _tensor(fill_stored, number, self._entries[number].shape)
            return moved(np, values, self._moves[number], self._shifts).reshape(-1)

        def fill(number: int, first: int, out: np.ndarray, stop: int) -> None:
            if number in self._moves:
                out[:] = whole(number)[first : first + len(out)]
            else:
                fill_stored(number, first, out, stop)

        with self._reader.opened() as fill_stored:
            yield fill


def _tensor(fill: Fill, number: int, shape: tuple[int, ...]) -> np.ndarray:
    values = np.empty(shape, np.float32)
    fill(number, 0, values.reshape(-1), values.size)
    return values


class _MovedZoo(Zoo):
    def __init__(self, zoo: Zoo, movement: Movement) -> None:
        self._zoo, self._movement = zoo, movement
        super().__init__(
            zoo._members, zoo._tokenizer, zoo._length, zoo._conditions, zoo._access, zoo.columns
        )
        self.parents = (zoo,)


class AlignedZoo(_MovedZoo):
    """Aligns every model at once, so that its fingerprint holds the result."""

    def __init__(
        self,
        zoo: Zoo,
        movement: Movement,
        reference: Any,
        groups: str | None,
        match: Callable[[Mapping[str, Any], Mapping[str, Any], str], np.ndarray],
        seed: int,
        progress: Progress | None,
    ) -> None:
        if isinstance(zoo, PermutedZoo):
            raise DataError("This zoo is permuted afresh in each epoch. Align the original.")
        super().__init__(zoo, movement)
        count, leaders = len(zoo.paths), _leaders(zoo, groups)
        if not isinstance(reference, int | np.integer):
            theirs = self._tensors(zoo._tokenizer.reader(reference, "The reference", zoo._access))
        elif 0 <= reference < count:
            theirs = self._tensors(zoo._reader(int(reference)))
        else:
            raise DataError(f"The reference is model {reference}, but the zoo has {count:,}.")
        is_slow = sum(each.size for each in theirs.values()) >= _FEWEST_CACHED
        shared = fingerprint(movement.fingerprint, seed, theirs)

        def shifts_of(reader: Reader) -> np.ndarray:
            ours = self._tensors(reader)
            name = f"aligned-{fingerprint(shared, ours)}" if is_slow else None
            found = cached_integers(name, lambda: [match(ours, theirs, reader.where)])
            return found.astype(np.int32)

        shifts = dict.fromkeys(leaders)
        for done, model in enumerate(shifts, 1):
            shifts[model] = shifts_of(zoo._reader(model))
            if progress:
                progress(done, len(shifts))
        self._shifts: list[Any] = [shifts[model] for model in leaders]

    def _tensors(self, reader: Reader) -> dict[str, np.ndarray]:
        entries = self._tokenizer.entries
        with reader.opened() as fill:
            return {
                entries[n].name: _tensor(fill, n, entries[n].shape) for n in self._movement.moves
            }

    def _reader(self, model: int) -> Reader:
        return _MovedReader(self._zoo._reader(model), self, self._shifts[model])

    def _identity(self) -> tuple[object, ...]:
        return "aligned", self._zoo.fingerprint, self._movement.fingerprint, self._shifts


def _leaders(zoo: Zoo, groups: str | None) -> list[int]:
    """For each model, the last one of its group."""
    labels = ({} if zoo.runs is None else {"run": zoo.runs}) | zoo._labels()
    if (key := groups or "checkpoint_id") not in labels:
        raise DataError(f"groups is {groups!r}, but this zoo has only {list(labels)}.")
    values = list(map(repr, labels[key].tolist()))
    last = {value: model for model, value in enumerate(values)}
    return [last[value] for value in values]


class PermutedZoo(_MovedZoo):
    """A permutation depends on the seed, the epoch and the model, so its windows agree."""

    makes_rows = may_be_ragged = True  # Only `fetch` is told the epoch.

    def __init__(self, zoo: Zoo, movement: Movement, seed: int) -> None:
        self._seed = seed
        super().__init__(zoo, movement)

    def fetch(self, request: Request) -> list[Pending]:
        both = zip(request.indices.tolist(), request.epochs.tolist(), strict=True)
        return [functools.partial(self._row, index, epoch) for index, epoch in both]

    def _row(self, index: int, epoch: int) -> Any:
        rows = self._rows(np.array([index]), functools.partial(self._reader, epoch=epoch))
        return map_leaves(lambda value: value[0, ...], rows)

    def _reader(self, model: int, epoch: int = 0) -> Reader:
        units = self._movement.units
        ranks = keys_for(f"model {model} in epoch {epoch}", self._seed, np.arange(units.count))
        return _MovedReader(self._zoo._reader(model), self, units.shifts(np, ranks))

    def _identity(self) -> tuple[object, ...]:
        return "permuted", self._zoo.fingerprint, self._movement.fingerprint, self._seed
