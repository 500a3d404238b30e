"""Plain text, in which each line that is not blank is a record."""

from typing import Any

from jaxdata._text.records.cursor import Cursor
from jaxdata._text.records.file_piece import LinesPiece, Values
from jaxdata._text.records.lines import read_lines
from jaxdata._text.records.record import Only


class TextFile(LinesPiece):
    format = "text"

    def values_from(self, raw: Any, only: Only, start: Cursor) -> Values:
        lines = enumerate(read_lines(raw, self.name, self.encoding, start=start), start.lines + 1)
        return ((number, line.removesuffix("\n")) for number, line in lines if line.strip())

    def parse_line(self, text: str, number: int) -> str:
        return text
