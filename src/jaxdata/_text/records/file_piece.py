"""What the formats of record files share. A format is a subclass that implements `values`."""

import abc
import functools
import hashlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, ClassVar, TypeAlias

import numpy as np

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._text.records.cursor import START, Cursor
from jaxdata._text.records.line_index import LineIndex, NotLines
from jaxdata._text.records.lines import not_text
from jaxdata._text.records.pieces import NO_POSITION, Piece, as_record, at_ordinals, updated_crc
from jaxdata._text.records.record import Only, Position, Record
from jaxdata._util.fingerprint import fingerprint, spread

Values: TypeAlias = Iterator[tuple[int, Any]]
"""Each record's text or fields, with the number of its line or row."""

_BLOCK = 1 << 20


def unbuffered(raw: Any) -> Any:
    """The file without its read-ahead, which for a remote file is far more than a slice needs."""
    return getattr(raw, "raw", raw)


class FilePiece(Piece):
    format: str
    """Stored corpora hold this name in their fingerprint, so it may not change."""
    unit: ClassVar[str] = "line"
    """What the numbers in error messages count."""

    def __init__(self, file: File, encoding: str | None, quoting: bool | None) -> None:
        self.file = file
        self.name = file.path
        self.size = file.size
        self.encoding = encoding
        self.quoting = quoting
        self._raw: Any = None
        self.origin = f"{self.name}, {self.unit}"

    @abc.abstractmethod
    def values(self, raw: Any, only: Only) -> Values:
        """Parses the open binary file from its start."""

    def values_from(self, raw: Any, only: Only, start: Cursor) -> Values:
        """A format overrides this if it can begin in the middle."""
        return itertools.islice(self.values(raw, only), start.records, None)

    def picked_values(self, raw: Any, ordinals: np.ndarray, only: Only) -> Values:
        """The values at ascending ordinals. A format overrides this if it can skip the others."""
        return at_ordinals(self.values(raw, only), ordinals)

    def count(self) -> int:
        """A format overrides this if it can count its records without parsing them."""
        refuse_lfs_pointer(self.file)
        with self.file.opened() as raw:
            return sum(1 for _ in self.values(raw, None))

    def read(self, piece: int = 0, only: Only = None, start: Cursor = START) -> Generator[Record]:
        refuse_lfs_pointer(self.file)
        crc = start.crc
        with self.file.opened() as self._raw:
            values = self.values_from(self._raw, only, start)
            for ordinal, (number, value) in enumerate(values, start.records):
                crc = updated_crc(value, crc)
                yield as_record(value, self.origin, number, Position(piece, ordinal, crc))

    def pick(self, ordinals: np.ndarray, only: Only = None) -> Iterator[Record]:
        with self.file.opened() as raw:
            for number, value in self.picked_values(raw, ordinals, only):
                yield as_record(value, self.origin, number, NO_POSITION)

    @property
    def done(self) -> int:
        return self.file.size if self._raw is None or self._raw.closed else self._raw.tell()

    @functools.cached_property
    def identity(self) -> object:
        samples = [self.file.read(start, 1024) for start in spread(self.file.size, 4).tolist()]
        return fingerprint(self.format, self.encoding, self.file.size, samples)

    @functools.cached_property
    def checksum(self) -> str | None:
        digest = hashlib.sha256()
        for start in range(0, self.file.size, _BLOCK):
            digest.update(self.file.read(start, _BLOCK))
        return digest.hexdigest()


class LinesPiece(FilePiece):
    """A format that usually has a record on each line, and can then count and pick quickly."""

    @abc.abstractmethod
    def parse_line(self, text: str, number: int) -> Any: ...

    def values(self, raw: Any, only: Only) -> Values:
        return self.values_from(raw, only, START)

    @abc.abstractmethod
    def values_from(self, raw: Any, only: Only, start: Cursor) -> Values: ...

    def count(self) -> int:
        return super().count() if self._index is None else self._index.count

    def picked_values(self, raw: Any, ordinals: np.ndarray, only: Only) -> Values:
        if self._index is None:
            yield from super().picked_values(raw, ordinals, only)
            return
        for number, data in self._index.pick(ordinals):
            try:
                text = data.decode().lstrip("\ufeff")
            except UnicodeDecodeError:
                raise not_text(self.name, number, "this is not utf-8 text") from None
            yield number, self.parse_line(text, number)

    @functools.cached_property
    def _index(self) -> LineIndex | None:
        """The index of the lines. None unless the file is UTF-8 with one record on each line."""
        refuse_lfs_pointer(self.file)
        if self.encoding not in (None, "utf-8"):
            return None
        try:
            return LineIndex(self.file, self.format == "json", lambda: self.identity)
        except NotLines:
            return None
