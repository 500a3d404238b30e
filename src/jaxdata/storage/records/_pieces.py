"""The pieces that an input is made of: files, and streams such as a data set's shards."""

import abc
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from jaxdata.errors import DataError
from jaxdata.storage.files import File
from jaxdata.storage.fingerprint import fingerprint, spread
from jaxdata.storage.records._decoding import COMPRESSIONS, read_text
from jaxdata.storage.records._json import json_values
from jaxdata.storage.records._record import Position, Record
from jaxdata.storage.records._tables import csv_rows, parquet_rows

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_BLOCK = 1 << 20


def format_of(path: str) -> str | None:
    stem, suffix = os.path.splitext(path.lower())
    return FORMATS.get(os.path.splitext(stem)[1] if suffix in COMPRESSIONS else suffix)


class Piece(abc.ABC):
    """Records that can be read only from their start."""

    name: str
    size: int | None
    """In the unit of `done`: bytes of a file, records of a stream."""

    @property
    @abc.abstractmethod
    def done(self) -> int:
        """How far the current reading has come."""

    @property
    @abc.abstractmethod
    def identity(self) -> object:
        """Cheap, and the same wherever and whenever the content is the same."""

    @functools.cached_property
    def checksum(self) -> str | None:
        """Of all the content, where that can be had without reading the records."""
        return None

    @abc.abstractmethod
    def read(self, piece: int = 0, only: str | None = None) -> Generator[Record]:
        """`piece` is for the records' positions. Fields other than `only` may be left out."""


class FilePiece(Piece):
    def __init__(self, file: File, encoding: str | None, quoting: bool | None = None) -> None:
        self.file = file
        self.name = file.path
        self.size = file.size
        self._encoding = encoding
        self._quoting = quoting
        self._raw: Any = None
        self._format = format_of(file.path)
        if self._format is None:
            raise DataError(
                f"{file.path} has no known format. Its name must end in {', '.join(FORMATS)}, "
                f"which {', '.join(COMPRESSIONS)} may follow. Rename or convert it."
            )

    @property
    def done(self) -> int:
        return self.file.size if self._raw is None or self._raw.closed else self._raw.tell()

    @functools.cached_property
    def identity(self) -> object:
        starts = spread(self.file.size, 4).tolist()
        samples = [self.file.read(start, 1024) for start in starts]
        unquoted = self._format == "csv" and self._quoting is False
        form = "unquoted csv" if unquoted else self._format
        return fingerprint(form, self._encoding, self.file.size, samples)

    @functools.cached_property
    def checksum(self) -> str | None:
        digest = hashlib.sha256()
        for start in range(0, self.file.size, _BLOCK):
            digest.update(self.file.read(start, _BLOCK))
        return digest.hexdigest()

    def read(self, piece: int = 0, only: str | None = None) -> Generator[Record]:
        self.file.head(0)
        origin = f"{self.name}, {'row' if self._format == 'parquet' else 'line'}"
        mark = 0
        with self.file.opened() as self._raw:
            for ordinal, (number, value) in enumerate(self._values(only)):
                mark = _marked(value, mark)
                yield _record(value, origin, number, Position(piece, ordinal, mark))

    def _values(self, only: str | None) -> Iterator[tuple[int, Any]]:
        raw, path = self._raw, self.name
        if self._format == "parquet":
            return parquet_rows(raw, path, only)
        if self._format == "json":
            return json_values(read_text(raw, path, self._encoding, _BLOCK), path)
        lines = read_text(raw, path, self._encoding)
        if self._format == "csv":
            return csv_rows(lines, path, self._quoting)
        return ((n, line.removesuffix("\n")) for n, line in enumerate(lines, 1) if line.strip())


class StreamPiece(Piece):
    def __init__(
        self, name: str, items: Callable[[], Iterable[Any]], identity: object, size: int | None
    ) -> None:
        self.name = name
        self.size = size
        self._items = items
        self._identity = identity
        self._done = 0

    @property
    def done(self) -> int:
        return self._done

    @property
    def identity(self) -> object:
        return self._identity

    def read(self, piece: int = 0, only: str | None = None) -> Generator[Record]:
        origin, mark = f"{self.name}, record", 0
        for ordinal, item in enumerate(self._items()):
            self._done = ordinal + 1
            mark = _marked(item, mark)
            yield _record(item, origin, ordinal + 1, Position(piece, ordinal, mark))


# Images and the like count by type alone: their repr holds an address.
_serialized = json.JSONEncoder(
    ensure_ascii=False, skipkeys=True, default=lambda value: type(value).__name__
).encode


def _marked(value: Any, mark: int) -> int:
    if type(value) is dict and type(text := value.get("text")) is str:
        # Escaping a long text as JSON would cost more than its checksum.
        mark, value = (
            zlib.crc32(text.encode(errors="surrogatepass"), mark),
            value | {"text": len(text)},
        )
    return zlib.crc32(_serialized(value).encode(errors="surrogatepass"), mark)


def _record(value: Any, origin: str, number: int, position: Position) -> Record:
    if isinstance(value, str):
        return Record({"text": value}, origin, number, position)
    if value is None or isinstance(value, dict | Mapping):
        return Record(value, origin, number, position)
    record = Record(None, origin, number, position)
    if isinstance(value, float) and value != value:
        return record
    raise record.error(
        f"a record must be text or an object with fields, not {type(value).__name__}. "
        'Write it as {"text": ...} or {"messages": [...]}.'
    )
