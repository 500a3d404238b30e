"""Plain text, in which a record is a line that is not blank, a paragraph or the whole file."""

import itertools
from collections.abc import Iterable
from typing import Any

from jaxdata._files.file import refuse_lfs_pointer
from jaxdata._text.records.cursor import Cursor
from jaxdata._text.records.file_piece import FilePiece, LinesPiece, Values
from jaxdata._text.records.lines import read_lines, too_long
from jaxdata._text.records.record import Only
from jaxdata._util import limits


class TextFile(LinesPiece):
    format = "text"

    def values_from(self, raw: Any, only: Only, start: Cursor) -> Values:
        lines = enumerate(read_lines(raw, self.name, self.encoding, start=start), start.lines + 1)
        return ((number, line.removesuffix("\n")) for number, line in lines if line.strip())

    def parse_line(self, text: str, number: int) -> str:
        return text


class ParagraphFile(FilePiece):
    """A paragraph is a run of lines that are not blank, without its last line end."""

    format = "paragraphs"

    def values(self, raw: Any, only: Only) -> Values:
        number = 1
        lines = read_lines(raw, self.name, self.encoding)
        for is_blank, run in itertools.groupby(lines, lambda line: not line.strip()):
            if is_blank:
                number += sum(1 for _ in run)
                continue
            text = _joined(run, self.name, number)
            yield number, text.removesuffix("\n")
            number += text.count("\n")


class WholeFile(FilePiece):
    """The whole file is one record, even if it is empty, so files are counted without opening."""

    format = "whole file"

    def values(self, raw: Any, only: Only) -> Values:
        refuse_lfs_pointer(self.file)  # Other formats do so when they are counted.
        yield 1, _joined(read_lines(raw, self.name, self.encoding), self.name, 1)

    def count(self) -> int:
        return 1


def _joined(lines: Iterable[str], path: str, first: int) -> str:
    held, size = [], 0
    for line in lines:
        if (size := size + len(line)) > limits.LONGEST_RECORD:
            raise too_long(path, first)
        held.append(line)
    return "".join(held)
