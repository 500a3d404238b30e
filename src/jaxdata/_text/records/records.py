"""The records of a whole input: reading in order, dividing among jobs, and resuming."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from jaxdata._text.records.cursor import START, Cursor
from jaxdata._text.records.file_piece import FilePiece
from jaxdata._text.records.pieces import Piece, updated_crc
from jaxdata._text.records.record import Only, Position, Record
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError


@dataclasses.dataclass(frozen=True)
class Records:
    name: str
    pieces: Sequence[Piece]
    interleave: tuple[int, int] = (0, 1)
    """(index, count): this reader keeps one record in every `count`."""
    revision: str | None = None
    """The commit of a hub data set."""

    @property
    def fingerprint(self) -> str:
        """A quick fingerprint, from the pieces' sizes and a few samples."""
        return fingerprint([piece.identity for piece in self.pieces])

    def checksum(self, upto: Position) -> str:
        """A checksum of the pieces before a position's. The position's CRC covers its own piece."""
        before = [(piece.identity, piece.checksum) for piece in self.pieces[: upto.piece]]
        return fingerprint(before, self.interleave, upto.piece < len(self.pieces))

    def first(self) -> Record | None:
        """The first record that is not null."""
        with contextlib.closing(self.read()) as records:
            return next((record for record in records if record.fields is not None), None)

    def share(self, index: int, count: int) -> "Records":
        """One of `count` shares, which together hold each record once."""
        size = len(self.pieces)
        if size < count:
            return dataclasses.replace(self, interleave=(index, count))
        return Records(self.name, self.pieces[index * size // count : (index + 1) * size // count])

    def head(self, count: int) -> "Records":
        return Records(self.name, [_FirstRecords(self, count)])

    def read(self, after: Position | None = None, only: Only = None) -> Generator[Record]:
        """The records, or those after a position. Fields other than `only` may be left out."""
        for number in range(after.piece if after else 0, len(self.pieces)):
            yield from self.read_piece(number, after, only)

    def read_piece(
        self, number: int, after: Position | None, only: Only, start: Cursor = START
    ) -> Generator[Record]:
        """Does for one piece what `read` does for all. A file may be begun at a cursor."""
        index, count = self.interleave
        piece = self.pieces[number]
        if isinstance(piece, FilePiece):
            records = piece.read(number, only, start)
        else:
            records = piece.read(number, only)
        with contextlib.closing(records):
            if after and number == after.piece:
                self._skip(records, after)
            for record in records:
                # Each round of `count` records starts at the next reader. Otherwise, if long and
                # short records alternate, one reader could get all the long ones.
                if count == 1 or sum(divmod(record.position.ordinal, count)) % count == index:
                    yield record

    @property
    def is_stream(self) -> bool:
        """Whether its length is unknown, so that it can neither be counted nor picked from."""
        return any(piece.size is None for piece in self.pieces)

    @property
    def stored_bytes(self) -> int:
        return sum(piece.file.size for piece in self.pieces if isinstance(piece, FilePiece))

    @property
    def count(self) -> int:
        return int(self._offsets[-1])

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return offsets_of([piece.count() for piece in self.pieces])

    def pick(self, ordinals: np.ndarray, only: Only = None) -> Iterator[Record]:
        """The records at ascending ordinals, which count through all pieces."""
        shares = np.split(ordinals, ordinals.searchsorted(self._offsets[1:-1]))
        for piece, first, own in zip(self.pieces, self._offsets[:-1], shares, strict=True):
            if len(own):
                yield from piece.pick(own - first, only)

    def progress(self, piece: int, done: int | None = None) -> tuple[int, int | None]:
        """Returns (done, total) for the whole input, when `done` of that piece has been read."""
        done = self.pieces[piece].done if done is None else done
        if self._sizes is not None:
            return int(self._sizes[piece]) + done, int(self._sizes[-1])
        return (piece, len(self.pieces)) if len(self.pieces) > 1 else (done, None)

    @functools.cached_property
    def _sizes(self) -> np.ndarray | None:
        """The total size of the pieces before each piece. None for a stream."""
        return None if self.is_stream else offsets_of([each.size or 0 for each in self.pieces])

    def _skip(self, records: Iterator[Record], after: Position) -> None:
        reached = next((each for each in records if each.position.ordinal == after.ordinal), None)
        if reached is None or reached.position != after:
            raise DataError(
                f"{self.pieces[after.piece].name} is not the input that was read before: its "
                f"first {after.ordinal + 1:,} records differ. "
                "Continue with that input, in the same order, or start again in an empty folder."
            )


class _FirstRecords(Piece):
    def __init__(self, records: Records, count: int) -> None:
        self.name, self.size = records.name, None
        self._records, self._count, self._done = records, count, 0

    @property
    def done(self) -> int:
        return self._done

    @property
    def identity(self) -> object:
        return self._records.fingerprint, self._count

    def read(self, piece: int = 0, only: Only = None) -> Generator[Record]:
        with contextlib.closing(self._records.read(only=only)) as records:
            crc = 0
            for ordinal, record in enumerate(itertools.islice(records, self._count)):
                self._done, crc = ordinal + 1, updated_crc(record.position.crc, crc)
                yield record._replace(position=Position(piece, ordinal, crc))

    def count(self) -> int:
        return sum(1 for _ in self.read())
