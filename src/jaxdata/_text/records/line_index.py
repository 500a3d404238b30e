"""Counts and finds the records of a file with one on each line, without parsing the others."""

import codecs
import contextlib
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._files.cache import cached_integers
from jaxdata._files.decoding import COMPRESSIONS, decompressed, decompression_errors
from jaxdata._files.file import File, rewritten
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.ranges import offsets_of
from jaxdata._util.threads import map_ahead

_BLOCK = 1 << 20
_BLOCKS_FOR_A_THREAD = 16
_STRETCH = 1 << 12
_MOST_STRETCHES = 1 << 16
_CACHED_FROM = 1 << 23
_LONGEST_LINE = 1 << 26
_NEWLINE, _RETURN, _OPENING, _CLOSING = b"\n\r{}"
_JOINED = re.compile(rb'}[ \t]*{[ \t]*"')
_MAY_JOIN = np.isin(np.arange(256), list(b' \t{"'))
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff"
_IS_NOT_SPACE = np.isin(np.arange(256), list(_SPACES.encode()), invert=True)
"""True for each byte that occurs in no white-space character."""


class NotLines(Exception):
    """The file's records are not one to a line, so only parsing it all can tell them apart."""


class _Lines(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray
    filled: np.ndarray
    """The indices of the lines that hold a record."""


class LineIndex:
    """Divides a file into stretches of a few kilobytes, and counts the records in each.

    Counting takes a pass over the file, so the counts of a large file are kept in the cache.
    Raises `NotLines` unless each record is alone on one line.
    """

    def __init__(self, file: File, is_json: bool, identity: Callable[[], object]) -> None:
        self._file, self._is_json = file, is_json
        self._is_compressed = os.path.splitext(file.path)[1].lower() in COMPRESSIONS
        self._stretch = max(_STRETCH, file.size // _MOST_STRETCHES) * (
            8 if self._is_compressed else 1
        )
        name = None
        if file.size >= _CACHED_FROM and file.stamp:
            name = "lines/" + fingerprint(file.path, file.stamp, file.inode, identity())
        table = cached_integers(name, lambda: [self._table().ravel()])
        # The bytes, lines and records before each stretch. The last items are the file's totals.
        self._offsets, self._lines, self._records = table.reshape(3, -1)
        self.count = int(self._records[-1])

    def pick(self, ordinals: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Yields the line number and the bytes of the records at ascending `ordinals`."""
        homes = self._records.searchsorted(ordinals, "right") - 1
        wanted, owners = np.unique(homes, return_inverse=True)
        sizes, lines, records = (
            offsets_of(each[wanted + 1] - each[wanted])
            for each in (self._offsets, self._lines, self._records)
        )
        # Stretches are whole lines, so a block's worth of them is joined and searched at once.
        places = records[owners] + ordinals - self._records[homes]
        shifts = self._lines[homes] - lines[owners] + 1
        cuts = np.flatnonzero(np.diff(sizes[:-1] // _BLOCK, prepend=-1)).tolist()
        with self._reader() as read:
            for first, stop in itertools.pairwise([*cuts, len(wanted)]):
                data = read(self._offsets[wanted[first:stop]], sizes[first : stop + 1])
                found = _find(np.frombuffer(data, np.uint8), self._is_json, wanted[first] == 0)
                if len(found.filled) != records[stop] - records[first]:
                    raise rewritten(self._file.path)
                own = slice(*owners.searchsorted([first, stop]))
                rows = found.filled[places[own] - records[first]]
                spans = rows + lines[first] + shifts[own], found.starts[rows], found.stops[rows]
                for number, start, end in zip(*(each.tolist() for each in spans), strict=True):
                    yield number, data[start:end]

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Callable[[np.ndarray, np.ndarray], bytes]]:
        """Gives a function that reads ranges and joins them, from offsets and cumulative sizes."""

        def read(fill: Callable[..., object], offsets: np.ndarray, sizes: np.ndarray) -> bytes:
            bounds = sizes - sizes[0]
            apart = np.flatnonzero(np.diff(offsets - bounds[:-1], prepend=-1))
            view = memoryview(bytearray(int(bounds[-1])))
            spans = itertools.pairwise([*bounds[apart].tolist(), len(view)])
            for offset, (start, stop) in zip(offsets[apart].tolist(), spans, strict=True):
                fill(offset, view[start:stop])
            self._file.check()
            return bytes(view)

        if not self._is_compressed and not self._file.is_remote:
            with self._file.reading() as fill:
                yield functools.partial(read, fill)
            return
        with self._file.opened() as raw, decompressed(raw, self._file.path) as stream:
            yield functools.partial(read, lambda at, view: (stream.seek(at), stream.readinto(view)))

    def _table(self) -> np.ndarray:
        size, step = self._file.size, _BLOCK * _BLOCKS_FOR_A_THREAD
        if self._is_compressed or self._file.is_remote or size <= step:
            counts = self._scan(0, None)
        else:
            threads = min(os.cpu_count() or 1, 4)
            starts = range(0, size, step)
            scans = map_ahead(
                lambda at: self._scan(at, at + step), starts, ahead=2 * threads, threads=threads
            )
            counts = list(itertools.chain.from_iterable(scans))
        return np.hstack([np.zeros((3, 1), np.int64), *counts]).cumsum(axis=1)

    def _scan(self, start: int, stop: int | None) -> list[np.ndarray]:
        """Counts the bytes, lines and records of each stretch, for lines that begin in a range."""
        counts: list[np.ndarray] = []
        try:
            with self._file.opened() as raw, self._buffered(raw) as stream:
                if start:  # The rest of a line that began earlier belongs to an earlier range.
                    stream.seek(start - 1)
                    start += len(stream.readline(_LONGEST_LINE)) - 1
                for values in _blocks(stream, start, stop, self._is_json):
                    found = _find(values, self._is_json, not (start or counts), check=True)
                    bounds = np.concatenate([[0], found.starts[1:], [len(values)]])
                    marks = np.arange(0, len(values) + self._stretch, self._stretch)
                    lines = bounds[:-1].searchsorted(marks)
                    counts.append(np.diff([bounds[lines], lines, found.filled.searchsorted(lines)]))
        except decompression_errors():
            raise NotLines from None  # The parser will say where the damage is.
        return counts

    def _buffered(self, raw: io.RawIOBase) -> io.BufferedReader:
        if self._is_compressed or self._file.is_remote:
            return decompressed(raw, self._file.path)
        return io.BufferedReader(raw)  # A larger buffer would only copy more of each block twice.


def _blocks(
    stream: io.BufferedReader, at: int, stop: int | None, is_json: bool
) -> Iterator[np.ndarray]:
    """Yields blocks of whole lines. They share one buffer, so each overwrites the one before."""
    buffer = np.empty(2 * _BLOCK, np.uint8)
    while count := stream.readinto(buffer[: _BLOCK if stop is None else _room(at, stop)].data):
        if not at:  # Checked early, since the first line might be the whole of a huge file.
            _check_start(buffer[:count].tobytes(), is_json)
        rest = b"" if buffer[count - 1] == _NEWLINE else stream.readline(_LONGEST_LINE)
        if len(rest) == _LONGEST_LINE:
            raise NotLines
        if (size := count + len(rest)) > len(buffer):
            buffer = np.resize(buffer, size)
        buffer[count:size] = np.frombuffer(rest, np.uint8)
        yield buffer[:size]
        at += size


def _room(at: int, stop: int) -> int:
    return max(min(stop - at, _BLOCK), 0)


def _check_start(data: bytes, is_json: bool) -> None:
    text = data.removeprefix(codecs.BOM_UTF8).lstrip()
    if (is_json and text[:1] not in b"{") or text[:2] in (codecs.BOM_LE, codecs.BOM_BE):
        raise NotLines


def _find(values: np.ndarray, is_json: bool, is_start: bool, check: bool = False) -> _Lines:
    if values[-1] != _NEWLINE:
        values = np.append(values, np.uint8(_NEWLINE))
    stops = _checked_line_ends(values, is_json) if check else _sparse_nonzero(values == _NEWLINE)
    has_mark = is_start and values[:3].tobytes() == codecs.BOM_UTF8
    starts = np.concatenate([[3 * has_mark], stops[:-1] + 1])
    stops = stops - (values[stops - 1] == _RETURN)
    filled = stops > starts
    if is_json and check:
        whole = (values[starts] == _OPENING) & (values[stops - 1] == _CLOSING)
        if (filled > whole).any():
            raise NotLines
    elif not is_json:
        has_text = _IS_NOT_SPACE[values[starts]] | _IS_NOT_SPACE[values[(starts + stops) // 2]]
        for i in np.flatnonzero(filled & ~has_text).tolist():
            line = values[starts[i] : stops[i]].tobytes().decode(errors="replace")
            filled[i] = bool(line.lstrip("\ufeff").strip())
    return _Lines(starts, stops, np.flatnonzero(filled))


def _sparse_nonzero(mask: np.ndarray) -> np.ndarray:
    """As `np.flatnonzero`, and twice as quick where few are true: it skips eight at a time."""
    whole = len(mask) // 8 * 8
    words = mask[:whole].view(np.uint64)
    hits = np.flatnonzero(words != 0)
    within = np.flatnonzero(words[hits].view(bool))
    last = whole + np.flatnonzero(mask[whole:])
    return np.concatenate([hits[within >> 3] * 8 + (within & 7), last])


def _checked_line_ends(values: np.ndarray, is_json: bool) -> np.ndarray:
    """Finds the line ends, and raises `NotLines` unless each line is at most one record.

    One search finds both the line ends and the bytes that could break that rule.
    """
    matters = values <= _RETURN
    if is_json:
        matters |= values == _CLOSING
    places = _sparse_nonzero(matters)
    found = values[places]
    if not found.all() or (values[places[found == _RETURN] + 1] != _NEWLINE).any():
        raise NotLines
    if is_json:
        # In valid JSON, a closing brace meets an opening one only between two values at the top.
        closings = places[found == _CLOSING]
        closings = closings[_MAY_JOIN[values[closings + 1]]]
        likely = closings[_MAY_JOIN[values[closings + 2]]]
        if any(_JOINED.match(values.data, at) for at in likely.tolist()):
            raise NotLines
    return places[found == _NEWLINE]
