"""The parts in which a table is stored, and gathering scattered rows from them.

Arrow's own `take` copies a list item by item, and needs a call for each chunk. So numbers and lists
of numbers are copied straight from the chunks' memory, at a cost that does not grow with the table.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._files.file import File
from jaxdata._files.mapping import Watch
from jaxdata._loading.rows.ragged import Ragged
from jaxdata._sources.arrow_paging import ArrayLayout, Items, layout_of
from jaxdata._sources.arrow_values import arrow, to_numpy
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError


class _Flat(NamedTuple):
    """A column of numbers, or of lists of them, with no nulls."""

    values: memoryview
    """As unsigned integers of the same width, since Python has no view of a float16."""
    offsets: memoryview | None
    """For lists."""


class Chunk:
    """A record batch, which keeps what was worked out about its columns."""

    def __init__(self, batch: Any, is_resident: bool = True, *, is_mapped: bool = False) -> None:
        """A chunk is resident if holding on to it costs no memory."""
        self.batch, self.is_resident, self.is_mapped = batch, is_resident, is_mapped
        self._layouts: dict[str, ArrayLayout] = {}
        self._columns: dict[str, Any] = {}
        self._flat: dict[str, _Flat | None] = {}

    def column(self, key: str) -> Any:
        if key not in self._columns:
            self._columns[key] = self.batch.column(key)
        return self._columns[key]

    def flat(self, key: str) -> _Flat | None:
        if key not in self._flat:
            self._flat[key] = _as_flat(self.column(key))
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

    schema: Any
    chunks: list[Chunk]
    numbers: list[int]
    """Those of the chunks, in the table."""
    places: list[int]
    rows: list[int]
    flats: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For each column that was looked at: its dtype and all chunks' views, or None."""

    def part(self, start: int, stop: int) -> "Located":
        places, rows = self.places[start:stop], self.rows[start:stop]
        return Located(self.schema, self.chunks, self.numbers, places, rows, self.flats)

    @property
    def is_mapped(self) -> bool:
        return any(chunk.is_mapped for chunk in self.chunks)

    def items(self, keys: list[str], step: int = 1) -> list[Items]:
        """Where these columns of every `step`th row lie."""
        both = zip(self.places[::step], self.rows[::step], strict=True)
        return [(self.chunks[at].layout(key), row, row + 1) for at, row in both for key in keys]

    def as_arrow(self, key: str) -> Any:
        if not self.rows:
            return arrow().array([], self.schema.field(key).type)
        if len(self.chunks) == 1:
            return self.chunks[0].column(key).take(np.array(self.rows))
        both = zip(self.places, self.rows, strict=True)
        return arrow().concat_arrays(
            [self.chunks[at].column(key).slice(row, 1) for at, row in both]
        )

    def as_numpy(self, key: str) -> Any:
        """What `to_numpy` would make of `as_arrow`."""
        if key not in self.flats:
            self.flats[key] = self._views(key)
        if self.flats[key] is None:
            return to_numpy(self.as_arrow(key), key)
        dtype, values, offsets = self.flats[key]
        both = zip(self.places, self.rows, strict=True)
        if offsets[0] is None and len(values) == 1:
            return np.frombuffer(values[0], dtype).take(self.rows)
        if offsets[0] is None:
            return np.array([values[at][row] for at, row in both], values[0].format).view(dtype)
        parts = [values[at][offsets[at][row] : offsets[at][row + 1]] for at, row in both]
        joined = np.frombuffer(bytearray().join(parts), dtype)
        return Ragged(joined, offsets_of(np.fromiter(map(len, parts), np.int64, len(parts))))

    def _views(self, key: str) -> tuple[np.dtype, Any, Any] | None:
        flats = [chunk.flat(key) for chunk in self.chunks]
        if not flats or None in flats:
            return None
        kind = self.schema.field(key).type
        dtype = np.dtype(getattr(kind, "value_type", kind).to_pandas_dtype())
        values, offsets = zip(*flats, strict=True)
        return dtype, values, offsets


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
    return Located(chunks.schema, found, numbers.tolist(), places.tolist(), rows.tolist())


def _as_flat(array: Any) -> _Flat | None:
    types, offsets = arrow().types, None
    if (types.is_list(array.type) or types.is_large_list(array.type)) and not array.null_count:
        array, offsets = array.values, np.require(array.offsets.to_numpy(), requirements="A").data
    if array.null_count or not (types.is_integer(array.type) or types.is_floating(array.type)):
        return None
    values = np.require(array.to_numpy(), requirements="A")
    return _Flat(values.view(f"u{values.itemsize}").data, offsets)
