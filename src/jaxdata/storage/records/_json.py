"""JSON Lines, JSON arrays and values that just follow each other, whatever the file's name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxdata.errors import DataError

_READ_CHARACTERS = 1 << 16
_NOT_SPACE = re.compile(r"[^ \t\n]")
_decode = json.JSONDecoder().raw_decode


def json_values(chunks: Iterator[str], path: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top, or in an array at the top, with the line that it starts on."""
    scanner = _Scanner(chunks, path)
    while first := scanner.peek():
        if first != "[":
            yield scanner.value()
            continue
        scanner.skip()
        while scanner.peek() != "]":
            yield scanner.value()
            if scanner.peek() == ",":
                scanner.skip()
            elif scanner.peek() != "]":
                raise scanner.error(scanner.line, "Expecting ',' or ']'")
        scanner.skip()


class _Scanner:
    """Parses one value at a time, so that an array need not fit in memory."""

    def __init__(self, chunks: Iterator[str], path: str) -> None:
        self._chunks = chunks
        self._path = path
        self._text = ""
        self._at = 0
        self.line = 1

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
            except json.JSONDecodeError as error:
                # Only a fault at the very end of what was read can be mended by reading on.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 9
                fault = self.line + self._text.count("\n", self._at, error.pos)
                if not (unfinished and self._read_more()):
                    raise self.error(fault, error.msg.removesuffix(" at")) from None
            except (RecursionError, ValueError) as error:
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
        wanted = max(len(parts[0]), _READ_CHARACTERS)  # Doubling keeps a long value linear.
        for chunk in self._chunks:
            parts.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
