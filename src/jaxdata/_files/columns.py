"""Long 1-D arrays that are read range by range, from memory, from files or from each other."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata._files.file import File, Range
from jaxdata._files.mapping import Watch, map_files
from jaxdata._files.paging import Pager
from jaxdata._files.remote.grouping import (
    SMALL_BYTES,
    BatchGroup,
    groups_of,
    warn_of_scattered_reads,
)
from jaxdata._files.remote.ranged import read_files
from jaxdata._util.fingerprint import spread
from jaxdata._util.ranges import Runs, join_ranges, offsets_of
from jaxdata._util.threads import map_ahead, read_ahead

CHUNK = 1 << 22
"""The number of values that a scan reads at a time."""

_STRIDE_BYTES, _MANY_RANGES = 256, 512
_SAMPLES, _SAMPLE_LENGTH = 5, 1024  # The blocks that a fingerprint reads anyway.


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

    def keep_samples(self) -> None:
        is_short = self.count <= _SAMPLES * _SAMPLE_LENGTH
        length, width = self.count if is_short else _SAMPLE_LENGTH, self.dtype.itemsize
        starts = self.offset + spread(self.count - length + 1, _SAMPLES) * width
        self.file.keep_samples(starts.tolist(), length * width)


Part: TypeAlias = Extent | np.ndarray
Resident: TypeAlias = tuple["ArrayColumn", np.ndarray]


class _Fetched(NamedTuple):
    """The values of a few batches in memory, and the starts and lengths there of their pieces."""

    values: "ArrayColumn"
    starts: np.ndarray
    lengths: np.ndarray
    bounds: list[int]
    """The number of each batch's first piece, and one past the last."""

    def batches(self) -> Iterator[tuple["ArrayColumn", np.ndarray, np.ndarray]]:
        for a, b in itertools.pairwise(self.bounds):
            yield self.values, self.starts[a:b], self.lengths[a:b]


class Column(abc.ABC):
    """Ranges must lie within the column. What is returned is always a new array."""

    def __init__(self, size: int, dtype: np.dtype, *, is_remote: bool = False) -> None:
        self.is_remote = is_remote
        self.size = size
        self.dtype = dtype
        self.slow_url: str | None = None
        """The URL to name in a warning about scattered reads; None if none is due."""

    @abc.abstractmethod
    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The ranges, joined."""

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Ranges of one width, as `[len(starts), width]`."""
        return self.gather(starts, np.full(len(starts), width)).reshape(len(starts), width)

    def resident(self, starts: np.ndarray, lengths: np.ndarray) -> Resident | None:
        """If one mapped or loaded column holds every range, returns it and their starts in it."""
        return None

    def gather_batches(
        self, starts: np.ndarray, lengths: np.ndarray, bounds: np.ndarray
    ) -> Iterator[np.ndarray]:
        """`gather` for the ranges from each of `bounds` to the next."""
        if not self.is_remote:
            pairs = itertools.pairwise(bounds.tolist())
            return (self.gather(starts[a:b], lengths[a:b]) for a, b in pairs)
        return (
            values.gather(places, pieces)
            for fetched in self._fetched(starts, lengths, bounds, self)
            for values, places, pieces in fetched.batches()
        )

    def resident_batches(
        self, starts: np.ndarray, lengths: np.ndarray, bounds: np.ndarray
    ) -> Iterator[tuple[Resident, int]]:
        """Brings batches into memory, if they are not there. Yields a few, with their count."""
        if resident := self.resident(starts, lengths):
            yield resident, len(bounds) - 1
        elif not self.is_remote:
            for a, b in itertools.pairwise(bounds.tolist()):
                yield _joined(self.gather(starts[a:b], lengths[a:b]), lengths[a:b]), 1
        else:
            for values, places, pieces, within in self._fetched(starts, lengths, bounds, self):
                count = len(within) - 1
                own, bounds = lengths[bounds[0] : bounds[count]], bounds[count:]
                if np.array_equal(pieces, own):
                    yield (values, places), count
                else:  # Some range goes on in another run of a subset.
                    yield _joined(values.gather(places, pieces), own), count

    def _fetched(
        self, starts: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, asker: "Column"
    ) -> Iterator[_Fetched]:
        """`asker` is this column, or the subset of it that is being read."""

        def fetch(group: BatchGroup) -> tuple[BatchGroup, ArrayColumn]:
            return group, ArrayColumn(self.gather(group.span_starts, group.span_lengths))

        groups = groups_of(starts, lengths, bounds, self.dtype.itemsize)
        for group, fetched in map_ahead(fetch, groups, ahead=1, threads=2):
            if asker.slow_url and (waste := group.waste()):
                url, asker.slow_url = asker.slow_url, None
                warn_of_scattered_reads(url, waste)
            first, stop = group.bounds[0], group.bounds[-1]
            within = [bound - first for bound in group.bounds]
            yield _Fetched(fetched, group.places, lengths[first:stop], within)

    def window_batches(self, starts: np.ndarray, width: int) -> Iterator[np.ndarray]:
        """`windows` for each line of `[batches, rows]` starts."""
        batches, rows = starts.shape
        if self.is_remote:
            ranges = starts.ravel(), np.full(starts.size, width), np.arange(batches + 1) * rows
            return (
                values.windows(places, width)
                if len(places) == rows
                else values.gather(places, pieces).reshape(rows, width)
                for fetched in self._fetched(*ranges, self)
                for values, places, pieces in fetched.batches()
            )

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
        for extent in extents:
            extent.keep_samples()
        return FileColumn(extents)
    if len(parts) == 1 and isinstance(parts[0], np.ndarray):
        return ArrayColumn(parts[0])
    return JoinedColumn([join([part]) for part in parts])


def _joined(values: np.ndarray, lengths: np.ndarray) -> Resident:
    return ArrayColumn(values), offsets_of(lengths)[:-1]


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
        if self.size:  # Starts all the CPU's cache misses at once, not one after another.
            self._values.take(starts, mode="clip")
        # Joining memory views costs a third of what concatenating arrays does.
        values = self._values.view(f"u{self.dtype.itemsize}").data
        bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        joined = bytearray().join([values[start:stop] for start, stop in bounds])
        return np.frombuffer(joined, self.dtype)

    def _gather_in_strides(self, starts: np.ndarray, lengths: np.ndarray, step: int) -> np.ndarray:
        """Gathers with no Python loop over the ranges, so NumPy can release the GIL.

        Each range is copied in pieces of `step` values. The last piece may run past the range's
        end, and the next range then overwrites the excess.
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
        return self, starts

    def take(self, places: np.ndarray) -> np.ndarray:
        """Single values from the ranges that were just gathered, or beside them."""
        return self._values.take(places, mode="clip")


class _MappedColumn(ArrayColumn):
    """Each range lies within one of the files, which begin at `firsts`."""

    def __init__(self, values: np.ndarray, files: Sequence[File], firsts: np.ndarray) -> None:
        super().__init__(values)
        self._watch, self._later_firsts = Watch(files), firsts[1:]
        self._pager = Pager(values)
        self._pager.stop_reading_ahead()

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        self._watch.before(files := self._files_at(starts))
        self._pager.request(starts, lengths)
        values = super().gather(starts, lengths)
        self._watch.after(files)
        return values

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        self._watch.before(files := self._files_at(starts))
        self._pager.request(starts, width)
        values = super().windows(starts, width)
        self._watch.after(files)
        return values

    def take(self, places: np.ndarray) -> np.ndarray:
        values = super().take(places)
        self._watch.after(self._files_at(places))
        return values

    def _files_at(self, places: np.ndarray) -> list[int]:
        if not len(self._later_firsts):
            return [0]
        return list(set(self._later_firsts.searchsorted(places, "right").tolist()))


class FileColumn(Column):
    """Extents of one dtype: mapped on first use if that is possible, and read otherwise."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = extents
        self._runs = Runs(np.zeros(len(extents)), [len(extent) for extent in extents])
        is_remote = any(extent.file.is_remote for extent in extents)
        super().__init__(self._runs.total, extents[0].dtype, is_remote=is_remote)
        file = extents[0].file
        if is_remote and not file.access.cache_bytes:
            self.slow_url = file.path if self.size * self.dtype.itemsize > SMALL_BYTES else None

    @functools.cached_property
    def _mapped(self) -> Column | None:
        width = self.dtype.itemsize
        if any(extent.offset % width for extent in self._extents):
            return None
        files = [extent.file for extent in self._extents]
        mapping = map_files(files)
        if mapping is None:
            return None
        memory, file_offsets = mapping
        values = memory[: len(memory) // width * width].view(self.dtype)
        starts = (file_offsets + [extent.offset for extent in self._extents]) // width
        firsts = file_offsets // width
        if len(starts) == 1:
            return _MappedColumn(values[starts[0] :][: self.size], files, firsts)
        return SubsetColumn(_MappedColumn(values, files, firsts), Runs(starts, self._runs.lengths))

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
        # Scans use this. Through the mapping, they would leave the whole corpus in memory.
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
        self.slow_url = (
            parent.slow_url if runs.total * parent.dtype.itemsize > SMALL_BYTES else None
        )
        self._parent = parent
        self._runs = runs

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        _, starts, lengths = self._runs.cut(starts, lengths)
        return self._parent.gather(starts, lengths)

    def _fetched(
        self, starts: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, asker: Column
    ) -> Iterator[_Fetched]:
        # Only the parent knows which ranges lie close. Neighbours here may be far apart there.
        _, origins, pieces = self._runs.cut(starts, lengths)
        bounds = offsets_of(pieces).searchsorted(offsets_of(lengths)[bounds])
        return self._parent._fetched(origins, pieces, bounds, asker)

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
        self.slow_url = next(filter(None, (column.slow_url for column in columns)), None)

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        parts, starts, lengths = self._runs.cut(starts, lengths)
        places = offsets_of(lengths)
        values = np.empty(places[-1], self.dtype)
        for part in np.unique(parts).tolist():
            own = np.flatnonzero(parts == part)
            where = join_ranges(places[own], lengths[own])
            values[where] = self._columns[part].gather(starts[own], lengths[own])
        return values
