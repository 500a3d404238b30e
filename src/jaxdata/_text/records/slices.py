"""Divides a file into slices, which other processes parse without reading the rest of it.

A slice counts lines and records from its own start. Whoever takes the slices in order adds them up.
"""

import abc
import dataclasses
import functools
import io
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._files.decoding import COMPRESSIONS, decompressed, decompression_errors
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._text.records.cursor import Cursor
from jaxdata._text.records.file_piece import FilePiece, LinesPiece, unbuffered
from jaxdata._text.records.formats.parquet_file import ParquetFile, as_rows
from jaxdata._text.records.line_index import NotLines
from jaxdata._text.records.pieces import Piece, as_record, crc_content
from jaxdata._text.records.record import Only, Position, Record
from jaxdata._util import limits
from jaxdata.errors import DataError


class OutOfReach(Exception):
    """This process cannot read the file, or has a different file at that path."""


class SliceRecords(NamedTuple):
    records: list[Record]
    cursors: np.ndarray
    """A row for the `Cursor` after each record, and a last one for the end of the slice."""


@dataclasses.dataclass(frozen=True)
class Slice(abc.ABC):
    piece: Any
    index: int
    """The number of the piece in the input."""
    done: int
    """How many bytes of the stored file have been read by the end of this slice."""

    @abc.abstractmethod
    def read(self) -> SliceRecords:
        """Raises `NotLines` or `OutOfReach` if the file must be read in order from here on."""

    def _checked_piece(self) -> Any:
        """Returns the piece, after checking that this process has the same file at its path."""
        piece = self.piece
        try:
            if _identity_here(piece.__class__, piece.file, piece.encoding) == piece.identity:
                return piece
        except DataError as error:
            raise OutOfReach from error
        raise OutOfReach

    def _counted(
        self, values: Iterable[tuple[Any, int, int]], end: tuple[int, int]
    ) -> SliceRecords:
        """Makes records and cursors from (value, offset after it, line or row number) triples."""
        records, cursors, crc, size, origin = [], [], 0, 0, self.piece.origin
        for ordinal, (value, offset, number) in enumerate(values):
            for data in crc_content(value):
                crc, size = zlib.crc32(data, crc), size + len(data)
            records.append(as_record(value, origin, number, Position(self.index, ordinal, crc)))
            cursors.append((offset, number, ordinal + 1, crc, size))
        cursors.append((*end, len(records), crc, size))
        return SliceRecords(records, np.array(cursors, np.int64))


@dataclasses.dataclass(frozen=True)
class LineSlice(Slice):
    """The lines that begin within a range of bytes. Its records are numbered from 1."""

    start: int
    stop: int
    content: bytes | None = None
    """The lines, if the driver has read them already. It is empty if that reading failed."""

    def read(self) -> SliceRecords:
        if self.content == b"":
            raise NotLines
        start, lines = (self.start, self.content) if self.content else self._own_bytes()
        if b"\0" in lines or (b"\r" in lines and lines.count(b"\r") != lines.count(b"\r\n")):
            raise NotLines
        count = lines.count(b"\n") + (lines[-1:] not in b"\n")
        end = start + len(lines) if lines else 0
        return self._counted(self._values(lines, start), (end, count))

    def _own_bytes(self) -> tuple[int, bytes]:
        with self._checked_piece().file.opened() as raw:
            # Usually one read, or one request, brings the slice and the end of its last line.
            stream = io.BufferedReader(unbuffered(raw), self.stop - self.start + (1 << 16))
            stream.seek(max(self.start - 1, 0))
            if self.start:  # The rest of a line that began earlier belongs to an earlier slice.
                stream.readline(self.stop - self.start + 1)
            start = stream.tell()
            return start, _whole_lines(stream, self.stop - start, self.piece)

    def _values(self, lines: bytes, offset: int) -> Iterator[tuple[Any, int, int]]:
        is_json, parse = self.piece.format == "json", self.piece.parse_line
        for number, line in enumerate(io.BytesIO(lines), 1):
            offset += len(line)
            if len(line) > limits.LONGEST_RECORD:
                raise NotLines
            try:
                text = line.decode().lstrip("\ufeff").rstrip("\r\n")
            except UnicodeDecodeError:
                raise NotLines from None
            if text.strip(" \t" if is_json else None):
                yield parse(text, number), offset, number


@dataclasses.dataclass(frozen=True)
class RowSlice(Slice):
    """Rows of a Parquet file. Its records have their numbers in the whole file."""

    first: int
    rows: Any
    """A range of row groups, or an Arrow batch from a group that is too large for one slice."""
    only: Only

    def read(self) -> SliceRecords:
        if isinstance(self.rows, range):
            rows = self._checked_piece().group_rows(self.rows, self.only)
        else:
            rows = as_rows(self.rows, self.piece.name)
        return self._counted(((row, 0, n) for n, row in enumerate(rows, self.first + 1)), (0, 0))


@functools.lru_cache(256)
def _identity_here(format: Any, file: File, encoding: str | None) -> object:
    return format(file, encoding, None).identity


def can_be_sliced(piece: Piece) -> bool:
    is_lines = isinstance(piece, LinesPiece) and piece.encoding in (None, "utf-8")
    return is_lines or isinstance(piece, ParquetFile)


def slices(
    piece: Any, index: int, start: Cursor, only: Only, size: Callable[[], int], read_here: bool
) -> Iterator[Slice]:
    """Divides a piece that `can_be_sliced` from `start` on, into slices of about `size()` bytes.

    With `read_here`, and for a compressed file, the slices carry their content, not yet parsed.
    """
    refuse_lfs_pointer(piece.file)
    piece, total = _portable(piece), piece.file.size
    if isinstance(piece, ParquetFile):
        for first, rows, share in piece.divided(start.records, only, size, read_here):
            yield RowSlice(piece, index, int(share * total), first, rows, only)
    elif read_here or os.path.splitext(piece.name)[1].lower() in COMPRESSIONS:
        yield from _slices_with_content(piece, index, start.offset, size)
    else:
        stop = start.offset
        while (offset := stop) < total:
            stop = min(offset + size(), total)
            yield LineSlice(piece, index, stop, offset, stop)


def _slices_with_content(
    piece: Any, index: int, offset: int, size: Callable[[], int]
) -> Iterator[Slice]:
    with piece.file.opened() as raw, decompressed(raw, piece.name) as stream:
        try:
            stream.seek(offset)
            while lines := _whole_lines(stream, size(), piece):
                yield LineSlice(piece, index, raw.tell(), offset, offset + len(lines), lines)
                offset += len(lines)
        except _unreadable():  # The parser will say where the damage is.
            yield LineSlice(piece, index, raw.tell(), offset, offset, b"")


def _unreadable() -> tuple[type[Exception], ...]:
    return NotLines, *decompression_errors()


def _whole_lines(stream: Any, size: int, piece: Any) -> bytes:
    data: bytes = stream.read(max(size, 0))
    if data[-1:] in b"\n":
        return data
    is_array = piece.format == "json" and data.lstrip(b"\xef\xbb\xbf \t")[:1] == b"["
    if b"\n" not in data and (is_array or b"\r" in data[:-1]):  # The whole file may be this line.
        raise NotLines
    rest: bytes = stream.readline(limits.LONGEST_RECORD + 1)
    return data + rest


def _portable(piece: FilePiece) -> FilePiece:
    """A copy to send to a worker. It has no open file, and has the identity to compare."""
    copy = type(piece)(piece.file, piece.encoding, piece.quoting)
    copy.identity = piece.identity
    return copy
