"""An input is made of pieces: files, shards of a hub data set, or an iterable in memory."""

import abc
import contextlib
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._text.records.record import Only, Position, Record
from jaxdata._text.records.sharding import can_be_sharded

NO_POSITION = Position(0, 0, 0)
"""The position of a record that was picked by its number. Reading cannot resume after it."""


class Piece(abc.ABC):
    """One file, shard or iterable of the input, whose records are read in order."""

    name: str
    size: int | None
    """The total that `done` counts up to: the bytes of a file, or the records of a stream."""

    @property
    @abc.abstractmethod
    def done(self) -> int:
        """How far the current reading has come."""

    @property
    @abc.abstractmethod
    def identity(self) -> object:
        """A value that is quick to get, and the same for the same content on any machine."""

    @functools.cached_property
    def checksum(self) -> str | None:
        """A checksum of all the content, if that can be had without parsing the records."""
        return None

    @abc.abstractmethod
    def read(self, piece: int = 0, only: Only = None) -> Generator[Record]:
        """Yields the records, with `piece` in their positions. They may lack all but `only`."""

    @abc.abstractmethod
    def count(self) -> int:
        """Counts the records, which may take a pass over them. The piece must have a `size`."""

    def pick(self, ordinals: np.ndarray, only: Only = None) -> Iterator[Record]:
        """The records at ascending ordinals."""
        with contextlib.closing(self.read(only=only)) as records:
            yield from at_ordinals(records, ordinals)

    def shards(self) -> list["Piece"]:
        """Parts that together are the piece, and that can each be read from their start."""
        return [self]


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

    def read(self, piece: int = 0, only: Only = None) -> Generator[Record]:
        origin, crc = f"{self.name}, record", 0
        for ordinal, item in enumerate(self._items()):
            self._done = ordinal + 1
            crc = updated_crc(item, crc)
            yield as_record(item, origin, ordinal + 1, Position(piece, ordinal, crc))

    def count(self) -> int:
        return self.size or 0

    def pick(self, ordinals: np.ndarray, only: Only = None) -> Iterator[Record]:
        items: Any = self._items()
        if not isinstance(items, Sequence | np.ndarray) and not hasattr(items, "num_rows"):
            return super().pick(ordinals, only)
        origin = f"{self.name}, record"
        return (as_record(items[i], origin, i + 1, NO_POSITION) for i in ordinals.tolist())

    def shards(self) -> list[Piece]:
        stream: Any = self._items()
        count = getattr(stream, "num_shards", 1)
        if count == 1 or not can_be_sharded(stream):
            return [self]
        shard = functools.partial(functools.partial, stream.shard, count)
        return [StreamPiece(f"{self.name}, shard {i}", shard(i), None, None) for i in range(count)]


# Images and the like count by type alone: their repr holds an address.
_serialized = json.JSONEncoder(
    ensure_ascii=False, skipkeys=True, default=lambda value: type(value).__name__
).encode


def updated_crc(value: Any, crc: int) -> int:
    for data in crc_content(value):
        crc = zlib.crc32(data, crc)
    return crc


def crc_content(value: Any) -> tuple[bytes, ...]:
    """The bytes of a record that go into the running CRC. Manifests store it, so this is fixed."""
    if type(value) is dict and type(text := value.get("text")) is str:
        # Escaping a long text as JSON would cost more than its checksum.
        rest = _serialized(value | {"text": len(text)})
        return text.encode(errors="surrogatepass"), rest.encode(errors="surrogatepass")
    return (_serialized(value).encode(errors="surrogatepass"),)


def at_ordinals(items: Iterator[Any], ordinals: np.ndarray) -> Iterator[Any]:
    for gap in (np.diff(ordinals, prepend=-1) - 1).tolist():
        yield from itertools.islice(items, gap, gap + 1)


def as_record(value: Any, origin: str, number: int, position: Position) -> Record:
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
