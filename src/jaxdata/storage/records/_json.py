"""JSON Lines, JSON arrays and values that just follow each other, whatever the file's name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxdata.errors import DataError
from jaxdata.storage import limits
from jaxdata.storage.records._decoding import too_long

_READ_CHARACTERS = 1 << 16
_NOT_SPACE = re.compile(r"[^ \t\n]")
_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_decode = json.JSONDecoder().raw_decode


def json_values(chunks: Iterator[str], path: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top, or in an array at the top, with the line that it starts on."""
    scanner = _Scanner(chunks, path)
    named_as_lines = _LINES_NAME.search(path)
    follows = False
    while first := scanner.peek():
        if first != "[":
            yield scanner.value()
            follows = True
            continue
        start, strings = scanner.line, False
        scanner.skip()
        while scanner.peek() != "]":
            line, value = scanner.value()
            strings = strings or isinstance(value, str)
            yield line, value
            if scanner.peek() == ",":
                scanner.skip()
            elif scanner.peek() != "]":
                raise scanner.error(scanner.line, "Expecting ',' or ']'")
        scanner.skip()
        # Joined files also give several arrays, but of objects and over many lines.
        like_a_row = strings or scanner.line == start
        if (like_a_row and (follows or scanner.peek())) or (strings and named_as_lines):
            raise DataError(
                f"{path}, line {start}: this array may be one record or a list of records. Write "
                'each record as an object, such as {"prompt": ..., "completion": ...} or '
                '{"messages": [...]}, or put all records in the one array of a .json file.'
            )
        follows = True


def json_line(text: str, path: str, line: int) -> Any:
    """The value of a line that was taken out of a file."""
    try:
        return limits.parse_json(text)
    except ValueError as error:
        cause = getattr(error, "msg", str(error)).removesuffix(" at")
        raise _Scanner(iter(()), path, line).error(line, cause) from None


class _Scanner:
    """Parses one value at a time, so that an array need not fit in memory."""

    def __init__(self, chunks: Iterator[str], path: str, line: int = 1) -> None:
        self._chunks = chunks
        self._path = path
        self._text = ""
        self._at = 0
        self.line = line

    def peek(self) -> str:
        """Moves to the next character that is not space. Empty at the end of the file."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _decode(self._text, self._at)
                if end - self._at > 2 * limits.DEEPEST_JSON:
                    limits.check_nesting(value)
            except json.JSONDecodeError as error:
                # Only a fault at the very end of what was read can be mended by reading on.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 9
                fault = self.line + self._text.count("\n", self._at, error.pos)
                if not (unfinished and self._read_more()):
                    raise self.error(fault, error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self.error(self.line, str(limits.too_deep())) from None
            except ValueError as error:
                raise self.error(self.line, str(error)) from None
            else:
                line = self.line
                self._move(end)
                return line, value

    def error(self, fault: int, cause: str) -> DataError:
        where = f", on line {fault}" if fault != self.line else ""
        return DataError(
            f"{self._path}, line {self.line}: this is not valid JSON ({cause}{where}). "
            "Mend or remove the record; if the file is cut, copy it again."
        )

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        parts = [self._text[self._at :]]
        if (room := limits.LONGEST_RECORD - len(parts[0])) < 0:
            raise too_long(self._path, self.line)
        wanted = min(max(len(parts[0]), _READ_CHARACTERS), room + 1)  # Doubling keeps it linear.
        for chunk in self._chunks:
            parts.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
