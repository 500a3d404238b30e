"""Long 1-D arrays that are read range by range, from memory, from files or from each other."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata._files.file import File, Range
from jaxdata._files.mapping import map_files
from jaxdata._files.remote.ranged import read_files
from jaxdata._util.ranges import Runs, join_ranges, offsets_of
from jaxdata._util.threads import map_ahead, read_ahead

CHUNK = 1 << 22
"""Values in one step of a scan."""

_STRIDE_BYTES, _MANY_RANGES = 256, 512
_REMOTE_READ_BYTES, _REMOTE_REQUESTS = 1 << 26, 512


@dataclasses.dataclass(frozen=True)
class Extent:
    """An array that lies in a file. Slicing reads it."""

    file: File
    offset: int
    count: int
    dtype: np.dtype

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, where: slice) -> np.ndarray:
        start, stop, _ = where.indices(self.count)
        width = self.dtype.itemsize
        data = self.file.read(self.offset + start * width, max(stop - start, 0) * width)
        return np.frombuffer(data, self.dtype)


Part: TypeAlias = Extent | np.ndarray
Resident: TypeAlias = tuple[np.ndarray, np.ndarray]


class Column(abc.ABC):
    """Ranges must lie within the column. What is returned is always a new array."""

    def __init__(self, size: int, dtype: np.dtype, *, is_remote: bool = False) -> None:
        self.is_remote = is_remote
        self.size = size
        self.dtype = dtype

    @abc.abstractmethod
    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The ranges, joined."""

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Ranges of one width, as `[len(starts), width]`."""
        return self.gather(starts, np.full(len(starts), width)).reshape(len(starts), width)

    def resident(self, starts: np.ndarray, lengths: np.ndarray) -> Resident | None:
        """If one mapped or loaded array holds every range, returns it and their starts in it."""
        return None

    def gather_batches(
        self, starts: np.ndarray, lengths: np.ndarray, bounds: np.ndarray
    ) -> Iterator[np.ndarray]:
        """`gather` for the ranges from each of `bounds` to the next."""
        offsets = offsets_of(lengths)

        def read(group: list[int]) -> list[np.ndarray]:
            values = self.gather(starts[group[0] : group[-1]], lengths[group[0] : group[-1]])
            return np.split(values, offsets[group[1:-1]] - offsets[group[0]])

        if self.is_remote:
            reads = map_ahead(
                read, self._remote_groups(starts, offsets, bounds), ahead=1, threads=2
            )
        else:
            reads = (read(list(pair)) for pair in itertools.pairwise(bounds.tolist()))
        return itertools.chain.from_iterable(reads)

    def _remote_groups(
        self, starts: np.ndarray, offsets: np.ndarray, bounds: np.ndarray
    ) -> Iterator[list[int]]:
        """The bounds of batches to fetch together, so that neighbours can share a request."""
        width, group = self.dtype.itemsize, [int(bounds[0])]
        regions: set[int] = set()
        for first, stop in itertools.pairwise(bounds.tolist()):
            group.append(stop)
            regions.update((starts[first:stop] * width >> 18).tolist())
            size = (offsets[stop] - offsets[group[0]]) * width
            if size >= _REMOTE_READ_BYTES or len(regions) >= _REMOTE_REQUESTS:
                yield group
                group, regions = [stop], set()
        if len(group) > 1:
            yield group

    def window_batches(self, starts: np.ndarray, width: int) -> Iterator[np.ndarray]:
        """`windows` for each line of `[batches, rows]` starts."""
        batches, rows = starts.shape
        if self.is_remote:
            ranges = starts.ravel(), np.full(starts.size, width), np.arange(batches + 1) * rows
            return (values.reshape(rows, width) for values in self.gather_batches(*ranges))

        def read(group: slice) -> np.ndarray:
            return self.windows(starts[group].ravel(), width).reshape(*starts[group].shape, width)

        return read_ahead(read, batches, rows * width * self.dtype.itemsize)

    def slice(self, start: int, stop: int) -> np.ndarray:
        return self.gather(np.array([start]), np.array([stop - start]))

    def chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.size, CHUNK):
            yield self.slice(start, min(start + CHUNK, self.size))


def join(parts: Sequence[Part]) -> Column:
    """The parts as one column, of a dtype that holds them all."""
    extents = [part for part in parts if isinstance(part, Extent)]
    if len(extents) == len(parts) and len({extent.dtype for extent in extents}) == 1:
        return FileColumn(extents)
    if len(parts) == 1 and isinstance(parts[0], np.ndarray):
        return ArrayColumn(parts[0])
    return JoinedColumn([join([part]) for part in parts])


def _windows_of(values: np.ndarray, width: int) -> np.ndarray:
    """Each window as one opaque item, which NumPy moves with a single memcpy."""
    step = values.itemsize
    return np.ndarray(len(values) - width + 1, f"V{width * step}", values, strides=(step,))


class ArrayColumn(Column):
    def __init__(self, values: np.ndarray) -> None:
        super().__init__(len(values), values.dtype)
        self._values = values

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if not self._values.flags.c_contiguous:
            return self._values[join_ranges(starts, lengths)]
        step = _STRIDE_BYTES // self.dtype.itemsize
        worth_it = len(starts) >= _MANY_RANGES and 4 * lengths.mean() >= step
        if worth_it and (starts + lengths).max() + step <= self.size:
            return self._gather_in_strides(starts, lengths, step)
        if self.size:  # Starts all the cache misses at once, and not one after another.
            self._values.take(starts, mode="clip")
        # Joining memory views costs a third of what concatenating arrays does.
        values = self._values.view(f"u{self.dtype.itemsize}").data
        bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        joined = bytearray().join([values[start:stop] for start, stop in bounds])
        return np.frombuffer(joined, self.dtype)

    def _gather_in_strides(self, starts: np.ndarray, lengths: np.ndarray, step: int) -> np.ndarray:
        """With no Python for each range, and so without the interpreter's lock.

        A range is copied in whole strides, and what it overshoots the next one overwrites.
        """
        counts, places = -(-lengths // step), offsets_of(lengths)
        within = join_ranges(0, counts) * step
        joined = np.empty(places[-1] + step, self.dtype)
        strides = _windows_of(self._values, step)[starts.repeat(counts) + within]
        _windows_of(joined, step)[places[:-1].repeat(counts) + within] = strides
        return joined[:-step]

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        if width > self.size or not self._values.flags.c_contiguous:
            return super().windows(starts, width)
        return _windows_of(self._values, width)[starts].view(self.dtype).reshape(-1, width)

    def resident(self, starts: np.ndarray, lengths: np.ndarray) -> Resident | None:
        return self._values, starts


class FileColumn(Column):
    """Extents of one dtype: mapped on first use if that is possible, and read otherwise."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = extents
        self._runs = Runs(np.zeros(len(extents)), [len(extent) for extent in extents])
        is_remote = any(extent.file.is_remote for extent in extents)
        super().__init__(self._runs.total, extents[0].dtype, is_remote=is_remote)

    @functools.cached_property
    def _mapped(self) -> Column | None:
        width = self.dtype.itemsize
        if any(extent.offset % width for extent in self._extents):
            return None
        mapping = map_files([extent.file for extent in self._extents])
        if mapping is None:
            return None
        memory, file_offsets = mapping
        values = memory[: len(memory) // width * width].view(self.dtype)
        starts = (file_offsets + [extent.offset for extent in self._extents]) // width
        if len(starts) == 1:
            return ArrayColumn(values[starts[0] :][: self.size])
        return SubsetColumn(ArrayColumn(values), Runs(starts, self._runs.lengths))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if self._mapped is None:
            return self.read(starts, lengths)
        return self._mapped.gather(starts, lengths)

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        if self._mapped is None:
            return super().windows(starts, width)
        return self._mapped.windows(starts, width)

    def resident(self, starts: np.ndarray, lengths: np.ndarray) -> Resident | None:
        return None if self._mapped is None else self._mapped.resident(starts, lengths)

    def slice(self, start: int, stop: int) -> np.ndarray:
        # Scans go through here: mapped, they would leave the whole corpus resident.
        return self.read(np.array([start]), np.array([stop - start]))

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`gather`, with no mapping."""
        parts, starts, lengths = self._runs.cut(starts, lengths)
        width = self.dtype.itemsize
        places = (offsets_of(lengths) * width).tolist()
        data = np.empty(places[-1], np.uint8)
        buffer = data.data
        ranges: dict[int, list[Range]] = {}
        for i, (part, start) in enumerate(zip(parts.tolist(), starts.tolist(), strict=True)):
            offset = self._extents[part].offset + start * width
            ranges.setdefault(part, []).append((offset, buffer[places[i] : places[i + 1]]))
        read_files([(self._extents[part].file, wanted) for part, wanted in ranges.items()])
        return data.view(self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileColumn, (self._extents,)


class SubsetColumn(Column):
    """Runs of another column, joined."""

    def __init__(self, parent: Column, runs: Runs) -> None:
        super().__init__(runs.total, parent.dtype, is_remote=parent.is_remote)
        self._parent = parent
        self._runs = runs

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        _, starts, lengths = self._runs.cut(starts, lengths)
        return self._parent.gather(starts, lengths)

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        if self.is_remote or width > self._parent.size:
            return super().windows(starts, width)
        run = self._runs.run_of(starts)
        origins = starts + self._runs.shifts[run]
        (pieced,) = (starts + width > self._runs.ends[run]).nonzero()
        origins[pieced] = 0
        windows = self._parent.windows(origins, width)
        if len(pieced):
            windows[pieced] = super().windows(starts[pieced], width)
        return windows

    def resident(self, starts: np.ndarray, lengths: np.ndarray) -> Resident | None:
        _, origins, pieces = self._runs.cut(starts, lengths)
        return self._parent.resident(origins, pieces) if np.array_equal(pieces, lengths) else None


class JoinedColumn(Column):
    """Columns of different kinds or dtypes, end to end."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._runs = Runs(np.zeros(len(columns)), [column.size for column in columns])
        dtypes = {column.dtype for column in columns}
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and all(each.kind != "f" for each in dtypes):
            dtype = np.dtype(np.int64)  # NumPy promotes uint64 and a signed type to float.
        super().__init__(self._runs.total, dtype, is_remote=any(c.is_remote for c in columns))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        parts, starts, lengths = self._runs.cut(starts, lengths)
        places = offsets_of(lengths)
        values = np.empty(places[-1], self.dtype)
        for part in np.unique(parts).tolist():
            own = np.flatnonzero(parts == part)
            where = join_ranges(places[own], lengths[own])
            values[where] = self._columns[part].gather(starts[own], lengths[own])
        return values
