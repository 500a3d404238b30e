"""Reads the short headers between a file's long payloads, with few waits for a server or a disk."""

import collections
import contextlib
import io
import itertools
from collections.abc import Callable, Iterator

from jaxdata._files.file import File
from jaxdata._util.parsing import Damaged, Truncated

_WINDOW = 1 << 12
_SLACK = 1 << 10  # How far a header may lie before where it was expected.
_LONGEST_READ = 1 << 20
_LONGEST_PERIOD = 8
_PREFETCHED = 128


@contextlib.contextmanager
def skimming(file: File) -> Iterator["Skimmer"]:
    if file.is_remote:
        yield Skimmer(file, lambda offset, buffer: file.read_into([(offset, buffer)]))
    else:
        with file.reading() as fill:
            yield Skimmer(file, fill)


class Skimmer:
    """A stream for parsers that `skip` most of a file."""

    def __init__(self, file: File, fill: Callable[[int, memoryview], None]) -> None:
        self._file = file
        self._fill = fill
        self._start = 0
        self._window = io.BytesIO(file.head(_WINDOW))
        self._skip_ends = collections.deque([0], 4 * _LONGEST_PERIOD)
        self._announced = 0
        self._prefetched: dict[int, bytearray] = {}

    @property
    def position(self) -> int:
        return self._start + self._window.tell()

    def read(self, count: int) -> bytes:
        if len(data := self._window.read(count)) == count:
            return data
        self._move(self.position - len(data), count)
        return self._window.read(count)

    def readline(self) -> bytes:
        line = bytearray()
        while line[-1:] != b"\n":
            if len(line) > _WINDOW:
                raise Damaged("a name in it has no end")
            line += self.read(1)
        return bytes(line)

    def skip(self, count: int) -> None:
        if self.position + count > self._file.size:
            raise Truncated
        self._window.seek(count, io.SEEK_CUR)
        if count > _WINDOW:
            self._skip_ends.append(self.position)

    def _move(self, position: int, count: int) -> None:
        """Moves to a window that holds `count` bytes from `position`."""
        if position + count > self._file.size:
            raise Truncated
        if not 0 <= count <= _LONGEST_READ:
            raise Damaged(f"a value in it claims {count:,} bytes")
        start = self._window_holding(position, count)
        if start is None and self._skip_ends[-1] == position > self._announced:
            self._prefetch_headers(position)
            start = self._window_holding(position, count)
        if start is None:
            window = bytearray(min(max(count, _WINDOW), self._file.size - position))
            self._fill(start := position, memoryview(window))
        else:
            window = self._prefetched[start]
        self._start, self._window = start, io.BytesIO(window)
        self._window.seek(position - start)

    def _window_holding(self, position: int, count: int) -> int | None:
        windows = self._prefetched.items()
        return next((s for s, w in windows if s <= position <= s + len(w) - count), None)

    def _prefetch_headers(self, position: int) -> None:
        if not (starts := self._next_headers(position)):
            return
        if self._file.is_remote:
            self._prefetched = {s: bytearray(min(_WINDOW, self._file.size - s)) for s in starts}
            self._file.read_into([(s, memoryview(w)) for s, w in self._prefetched.items()])
        else:
            self._file.announce(starts, _WINDOW + 2 * _SLACK)
            self._announced = starts[-1]

    def _next_headers(self, position: int) -> list[int]:
        """A model's layers repeat in size, so the next headers can all be asked for at once."""
        gaps = [b - a for a, b in itertools.pairwise(self._skip_ends)]
        # Two equal layers in a row may be chance, so short periods must have held for longer.
        for period in range(1, _LONGEST_PERIOD + 1):
            pairs = list(zip(gaps[period:], gaps, strict=False))[-max(period, 3) :]
            if len(pairs) == max(period, 3) and all(abs(a - b) < _SLACK // 4 for a, b in pairs):
                steps = itertools.islice(itertools.cycle(gaps[-period:]), _PREFETCHED)
                starts = itertools.accumulate(steps, initial=position - _SLACK)
                return [start for start in starts if start < self._file.size]
        return []
