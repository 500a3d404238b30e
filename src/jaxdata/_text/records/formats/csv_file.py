"""CSV and TSV: a header, and a record in each row."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from jaxdata._files.file import File
from jaxdata._text.records.file_piece import FilePiece, Values
from jaxdata._text.records.formats import csv_header
from jaxdata._text.records.lines import read_lines, too_long
from jaxdata._text.records.record import Only
from jaxdata._util import limits
from jaxdata.errors import DataError, warn

_UNQUOTED = "If quotes are just text in this file, give --no-quoting (quoting=False)."
_LONGEST_CELL = (1 << 31) - 1


class CsvFile(FilePiece):
    def __init__(self, file: File, encoding: str | None, quoting: bool | None) -> None:
        super().__init__(file, encoding, quoting)
        self.format = "unquoted csv" if quoting is False else "csv"
        self._has_warned = False

    def values(self, raw: Any, only: Only) -> Values:
        lines = read_lines(raw, self.name, self.encoding)
        delimiter = None
        for number, line in enumerate(lines, 1):
            if hint := re.fullmatch(r'"?sep=(.)"?\n', line):  # Excel's way to name the delimiter.
                delimiter = hint[1]
            elif line.strip(csv_header.DELIMITERS + " \n"):
                head, place = [line], 0
                if not csv_header.is_usual_header(line, delimiter):
                    head += itertools.islice(lines, csv_header.LINES_EXAMINED)
                    place = self._header_in(head, number, delimiter)
                delimiter = delimiter or csv_header.delimiter_of(head[place])
                rest = itertools.chain(head[place + 1 :], lines)
                yield from self._records(head[place], number + place, rest, delimiter)
                return

    def _header_in(self, head: list[str], number: int, delimiter: str | None) -> int:
        """Finds which line of `head` is the header, and warns if a record could be lost by that.

        A title of one line cannot be a record, so it is skipped without a warning.
        """
        place = csv_header.header_below_title(head, delimiter)
        first = f"line {number}, {head[0].strip()[:80]!r}"
        if sum(not csv_header.is_empty(line) for line in head[:place]) > 1:
            self._warn_once(
                f"{self.name}: line {number + place} is taken for the header, and the lines from "
                f"{first}, for a title, which is left out. To be sure, remove the title."
            )
        elif not place and csv_header.may_be_title(head):
            self._warn_once(
                f"{self.name}: {first}, is taken for the header of the only column. If it is a "
                "title, remove it; if not, put quotes around each row."
            )
        return place

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _records(self, top: str, start: int, lines: Iterator[str], delimiter: str) -> Values:
        if top.count(delimiter) >= limits.MOST_COLUMNS:
            raise DataError(
                f"{self.name}, line {start}: the header has more than {limits.MOST_COLUMNS:,} "
                "columns. Check that the file is a table, with a line for each row."
            )
        rows = self._rows(top, start, lines, delimiter)
        _, header, _ = next(rows)
        names = _names(header, f"{self.name}, line {start}")
        # Tables with these delimiters are often written with no regard for quotes.
        in_doubt = self.quoting is None and (delimiter in "\t|" or ".tsv" in self.name.lower()[-9:])
        for line, cells, texts in rows:
            widths = (
                [text.count(delimiter) + 1 for text in texts if text.strip()] if in_doubt else []
            )
            if len(widths) > 1 and set(widths) == {len(header)}:
                raise DataError(
                    f"{self.name}, line {line}: quotes join {len(widths)} lines that each look "
                    "like a whole row. If they are one row, give --quoting (quoting=True). "
                    + _UNQUOTED
                )
            if len(cells) >= len(names) and not any(map(str.strip, cells[len(names) :])):
                if cells != header or len(names) == 1:  # Joined files repeat their header.
                    yield line, dict(zip(names, cells, strict=False))
            elif any(map(str.strip, cells)):
                hint = f" {_UNQUOTED}" if self.quoting is None else ""
                raise DataError(
                    f"{self.name}, line {line}: the row has {len(cells)} cells, and the header has "
                    f"{len(names)} ({', '.join(names)[:200]}). Put quotes around any text that "
                    f"holds {delimiter!r} or a line break. If line {start} is a title and no "
                    f"header, remove it. If the file is cut, copy it again.{hint}"
                )

    def _rows(
        self, top: str, line: int, lines: Iterator[str], delimiter: str
    ) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's first line number, its cells, and the lines that it was read from."""
        texts: list[str] = []
        size = 0

        def noted(text: str) -> str:
            nonlocal size
            if (size := size + len(text)) > limits.LONGEST_RECORD:
                raise too_long(self.name, line)
            texts.append(text)
            return text

        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        try:
            for cells in csv.reader(
                map(noted, itertools.chain([top], lines)),
                quoting=csv.QUOTE_NONE if self.quoting is False else csv.QUOTE_MINIMAL,
                delimiter=delimiter,
                skipinitialspace=top.count(delimiter + " ") == top.count(delimiter) > 0,
                strict=True,
            ):
                yield line, cells, texts
                line, texts, size = line + len(texts), [], 0
        except csv.Error as error:
            raise DataError(
                f"{self.name}, line {line}: a quoted cell does not end properly ({error}). Put "
                "quotes around the whole cell, and double each quote within it. If the file is "
                f"cut, copy it again. {_UNQUOTED}"
            ) from None


def _names(header: list[str], place: str) -> list[str]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise DataError(f"{place}: the header has {name!r} twice. Rename one of the columns.")
    return names
