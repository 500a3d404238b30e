"""The parts in which a table is stored, and finding scattered rows in them."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._files.file import File
from jaxdata._files.mapping import Watch
from jaxdata._sources.arrow_gathering import Flat, Gatherer, as_flat
from jaxdata._sources.arrow_paging import ArrayLayout, Items, layout_of
from jaxdata._sources.arrow_values import arrow, to_numpy
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError


class Chunk:
    """A record batch, which keeps what was worked out about its columns."""

    def __init__(self, batch: Any, is_resident: bool = True, *, is_mapped: bool = False) -> None:
        """A chunk is resident if holding on to it costs no memory."""
        self.batch, self.is_resident, self.is_mapped = batch, is_resident, is_mapped
        self._layouts: dict[str, ArrayLayout] = {}
        self._columns: dict[str, Any] = {}
        self._flat: dict[str, Flat | None] = {}

    def column(self, key: str) -> Any:
        if key not in self._columns:
            self._columns[key] = self.batch.column(key)
        return self._columns[key]

    def flat(self, key: str) -> Flat | None:
        if key not in self._flat:
            self._flat[key] = as_flat(self.column(key))
        return self._flat[key]

    def layout(self, key: str) -> ArrayLayout:
        if key not in self._layouts:
            self._layouts[key] = layout_of(self.column(key)) if self.is_mapped else ArrayLayout()
        return self._layouts[key]


class Chunks(abc.ABC):
    """A table as a series of record batches, such as the row groups of Parquet files."""

    name: str
    schema: Any
    sizes: Sequence[int]
    watches: Sequence[Sequence[Watch]] = ()
    """For each chunk, if they lie in the user's own files: a watch on each of its files."""

    @abc.abstractmethod
    def get(self, numbers: list[int], columns: list[str]) -> Iterator[Chunk]:
        """Yields the chunks with these ascending numbers. They may have more than these columns."""

    @contextlib.contextmanager
    def watching(self, numbers: Iterable[int]) -> Iterator[None]:
        """Wraps a read of these chunks, and raises if their files have been written to."""
        with contextlib.ExitStack() as stack:
            if self.watches:
                for watch in {each for number in numbers for each in self.watches[number]}:
                    stack.enter_context(watch)
            yield

    def origin(self, number: int, row: int) -> str | None:
        return None

    def identity(self) -> object:
        """What to fingerprint, from metadata. None means that a sample of the rows is used."""
        return None


class MappedPart(NamedTuple):
    """A run of a table's rows, and the files that hold its columns."""

    rows: int
    files: list[File]


class LoadedChunks(Chunks):
    """The chunks of an Arrow table, or of a `datasets` table, which pickles as its files' paths."""

    def __init__(self, table: Any, name: str, parts: Sequence[MappedPart] = ()) -> None:
        self._table, self.name, self.schema, self._parts = table, name, table.schema, parts
        files = [file for part in parts for file in part.files]
        self._chunks = [Chunk(batch, is_mapped=bool(files)) for batch in table.to_batches()]
        self.sizes = [len(chunk.batch) for chunk in self._chunks]
        if files:
            watches = [[Watch([file]) for file in part.files] for part in parts]
            starts = offsets_of([part.rows for part in parts])[:-1]
            places = starts.searchsorted(offsets_of(self.sizes)[:-1], "right") - 1
            self.watches = [watches[place] for place in places.tolist()]

    def get(self, numbers: list[int], columns: list[str]) -> Iterator[Chunk]:
        return map(self._chunks.__getitem__, numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._table, self.name, self._parts)


def _reopened(table: Any, name: str, parts: Sequence[MappedPart]) -> LoadedChunks:
    """Checks that the files are unchanged, since unpickling mapped whatever is at their paths."""
    for part in parts:
        for file in part.files:
            file.check()
    return LoadedChunks(table, name, parts)


@dataclasses.dataclass(frozen=True)
class Located:
    """Some rows, each as a place in `chunks` and a row of that chunk."""

    table: Chunks
    chunks: list[Chunk]
    numbers: list[int]
    """Those of the chunks, in the table."""
    places: np.ndarray
    rows: np.ndarray
    gatherers: dict[str, Gatherer | None] = dataclasses.field(default_factory=dict)
    """For each column that was read. It is None unless that is flat in all the chunks."""

    def part(self, start: int, stop: int) -> "Located":
        places, rows = self.places[start:stop], self.rows[start:stop]
        return Located(self.table, self.chunks, self.numbers, places, rows, self.gatherers)

    @property
    def is_mapped(self) -> bool:
        return any(chunk.is_mapped for chunk in self.chunks)

    def items(self, keys: list[str], step: int = 1) -> list[Items]:
        """Where these columns of every `step`th row lie."""
        both = zip(self.places[::step].tolist(), self.rows[::step].tolist(), strict=True)
        return [(self.chunks[at].layout(key), row, row + 1) for at, row in both for key in keys]

    def as_arrow(self, key: str) -> Any:
        if not len(self.rows):
            return arrow().array([], self.table.schema.field(key).type)
        if len(self.chunks) == 1:
            return self.chunks[0].column(key).take(self.rows)
        both = zip(self.places.tolist(), self.rows.tolist(), strict=True)
        return arrow().concat_arrays(
            [self.chunks[at].column(key).slice(row, 1) for at, row in both]
        )

    def as_numpy(self, key: str) -> Any:
        """What `to_numpy` would make of `as_arrow`."""
        batches = self.flat_batches(key, len(self.rows))
        return next(batches) if batches else to_numpy(self.as_arrow(key), key)

    def flat_batches(self, key: str, size: int) -> Iterator[Any] | None:
        """Yields a column `size` rows at a time, if it has only numbers or lists of numbers."""
        if not len(self.rows):
            return None
        if key not in self.gatherers:
            flats = [flat for chunk in self.chunks if (flat := chunk.flat(key))]
            name = f"The column {key!r} of {self.table.name}"
            self.gatherers[key] = Gatherer(flats, name) if len(flats) == len(self.chunks) else None
        gatherer = self.gatherers[key]
        return gatherer.batches(self.places, self.rows, size) if gatherer else None


def mapped_buffer(path: str) -> Any:
    """Maps a file as one buffer. Given the file itself, Arrow would read each batch to list it."""
    try:
        with arrow().memory_map(path) as mapped:
            return mapped.read_buffer()
    except (OSError, MemoryError) as error:
        raise DataError(
            f"{path} cannot be mapped into memory: {error}. Check its permissions, and the "
            "process's limits on mappings (vm.max_map_count) and on addresses (ulimit -v)."
        ) from error


def locate_rows(
    chunks: Chunks, offsets: np.ndarray, rows: np.ndarray, columns: list[str]
) -> Located:
    """Finds the chunk of each row. `offsets` are the rows at which the chunks start."""
    numbers, places = np.unique(offsets.searchsorted(rows, "right") - 1, return_inverse=True)
    rows, found = rows - offsets[numbers[places]], []
    for place, chunk in enumerate(chunks.get(numbers.tolist(), columns)):
        if not chunk.is_resident and len(numbers) > 2:  # Keeps only the rows that are wanted.
            own = np.flatnonzero(places == place)
            chunk, rows[own] = Chunk(chunk.batch.take(rows[own])), np.arange(len(own))
        found.append(chunk)
    return Located(chunks, found, numbers.tolist(), places, rows)
