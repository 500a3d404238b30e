"""A file of records, in any of the formats."""

import functools
import hashlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage.files import File
from jaxdata.storage.fingerprint import fingerprint, spread
from jaxdata.storage.records import _lines
from jaxdata.storage.records._decoding import COMPRESSIONS, decode_line, read_text
from jaxdata.storage.records._json import json_line, json_values
from jaxdata.storage.records._pieces import UNPLACED, Piece, as_record, marked
from jaxdata.storage.records._record import Only, Position, Record
from jaxdata.storage.records._tables import csv_rows, parquet_count, parquet_pick, parquet_rows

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


class FilePiece(Piece):
    def __init__(self, file: File, encoding: str | None, quoting: bool | None = None) -> None:
        self.file = file
        self.name = file.path
        self.size = file.size
        self._encoding = encoding
        self._quoting = quoting
        self._raw: Any = None
        self._format = format_of(file.path)
        self._origin = f"{self.name}, {'row' if self._format == 'parquet' else 'line'}"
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

    def read(self, piece: int = 0, only: Only = None) -> Generator[Record]:
        self.file.head(0)
        mark = 0
        with self.file.opened() as self._raw:
            for ordinal, (number, value) in enumerate(self._values(only)):
                mark = marked(value, mark)
                yield as_record(value, self._origin, number, Position(piece, ordinal, mark))

    def _values(self, only: Only) -> Iterator[tuple[int, Any]]:
        raw, path = self._raw, self.name
        if self._format == "parquet":
            return parquet_rows(raw, path, only)
        if self._format == "json":
            return json_values(read_text(raw, path, self._encoding, _BLOCK), path)
        lines = read_text(raw, path, self._encoding)
        if self._format == "csv":
            return csv_rows(lines, path, self._quoting)
        return ((n, line.removesuffix("\n")) for n, line in enumerate(lines, 1) if line.strip())

    def count(self) -> int:
        if self._blocks is not None:
            return sum(block.records for block in self._blocks)
        with self.file.opened() as self._raw:
            if self._format == "parquet":
                return parquet_count(self._raw, self.name)
            return sum(1 for _ in self._values(None))

    def pick(self, ordinals: np.ndarray, only: Only = None) -> Iterator[Record]:
        if self._blocks is None and self._format != "parquet":
            yield from super().pick(ordinals, only)
            return
        with self.file.opened() as raw:
            for number, value in self._picked_values(raw, ordinals, only):
                yield as_record(value, self._origin, number, UNPLACED)

    def _picked_values(
        self, raw: Any, ordinals: np.ndarray, only: Only
    ) -> Iterator[tuple[int, Any]]:
        if self._blocks is None:
            yield from parquet_pick(raw, self.name, only, ordinals)
            return
        for number, data in _lines.pick(raw, self._format == "json", self._blocks, ordinals):
            text = decode_line(data, self.name, number)
            yield number, json_line(text, self.name, number) if self._format == "json" else text

    @functools.cached_property
    def _blocks(self) -> list[_lines.Block] | None:
        """None unless the file is UTF-8 with a record a line."""
        self.file.head(0)
        if self._format not in ("text", "json") or self._encoding not in (None, "utf-8"):
            return None
        with self.file.opened() as raw:
            try:
                return _lines.measure(raw, self._format == "json")
            except _lines.NotLines:
                return None
