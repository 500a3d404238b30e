"""JSON Lines, JSON arrays and values that just follow each other, whatever the file's name.

`json` parses one record at a time, so an array need not fit in memory. ijson would do the same, but
it refuses the NaN that Python writes, and its C parser turns half a character into a "?".
msgspec is quicker, so it is tried first where a record is known to be one line.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from jaxdata._files.decoding import parse_json
from jaxdata._text.records.cursor import Cursor
from jaxdata._text.records.file_piece import LinesPiece, Values
from jaxdata._text.records.lines import read_lines, too_long
from jaxdata._text.records.record import Only
from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, OverLimit
from jaxdata.errors import DataError

_BLOCK = 1 << 16
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_BRACKET = object()
_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_decode = json.JSONDecoder().raw_decode
_decode_line = msgspec.json.Decoder().decode


class JsonFile(LinesPiece):
    format = "json"

    def values_from(self, raw: Any, only: Only, start: Cursor) -> Values:
        parsed = self._parsed(
            read_lines(raw, self.name, self.encoding, _BLOCK, start), start.lines + 1
        )
        row_like_array = None
        for place, (line, value) in enumerate(parsed, start.records):
            if row_like_array:
                raise self._ambiguous(row_like_array)
            if value is not _BRACKET:
                yield line, value
                continue
            has_text = False
            while (item := next(parsed))[1] is not _BRACKET:
                has_text = has_text or isinstance(item[1], str)
                yield item
            # Joined files also have several arrays, but of objects and over many lines.
            row_like_array = line if has_text or item[0] == line else None
            if (row_like_array and place) or (has_text and _LINES_NAME.search(self.name)):
                raise self._ambiguous(line)

    def parse_line(self, text: str, number: int) -> Any:
        try:  # A fast path for the usual line, which is many times as quick.
            value = _decode_line(text)
            if "[" in text or text.find("{", 1) > 0:  # Otherwise nothing is nested.
                limits.check_nesting(value)
            return value
        except (ValueError, OverLimit, RecursionError):
            pass  # msgspec also refuses NaN and half a character, which `json` takes.
        try:
            return parse_json(text)
        except Damaged as error:
            raise self._invalid(number, getattr(error.__cause__, "msg", str(error))) from None

    def _parsed(self, lines: Iterator[str], line: int) -> Values:
        """Yields the top-level values. An array comes as its items, between two `_BRACKET`s."""
        text, at, in_array, needs_comma = "", 0, False, False
        while True:
            start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
            line += text.count("\n", at, start)
            if text.startswith("]" if in_array else "[", start):
                yield line, _BRACKET
                at, in_array, needs_comma = start + 1, not in_array, False
                continue
            if needs_comma and start < len(text):
                if text[start] != ",":
                    raise self._invalid(line, "Expecting ',' or ']'")
                at, needs_comma = start + 1, False
                continue
            try:
                value, at = _decode(text, start)
                if at - start > 2 * limits.DEEPEST_JSON:
                    limits.check_nesting(value)
            except json.JSONDecodeError as error:
                # Reading on helps only if the parser ran into the end of what was read.
                at_end = error.msg.startswith("Unterminated") or error.pos > len(text) - 9
                if at_end and (more := self._more(lines, len(text) - start, line)):
                    text, at = text[start:] + more, 0
                    continue
                if start == len(text) and not in_array:
                    return
                fault = line + text.count("\n", start, error.pos)
                cause = error.msg.removesuffix(" at") + f", on line {fault}" * (fault != line)
                raise self._invalid(line, cause) from None
            except (ValueError, OverLimit, RecursionError) as error:
                cause = str(limits.too_deep() if isinstance(error, RecursionError) else error)
                raise self._invalid(line, cause) from None
            yield line, value
            line, needs_comma = line + text.count("\n", start, at), in_array

    def _more(self, lines: Iterator[str], held: int, line: int) -> str:
        """Reads as much text again as is held. Doubling keeps the time for a long record linear."""
        if held > limits.LONGEST_RECORD:
            raise too_long(self.name, line)
        parts, wanted = [], min(max(held, _BLOCK), limits.LONGEST_RECORD + 1 - held)
        while wanted > 0 and (part := next(lines, None)) is not None:
            parts.append(part)
            wanted -= len(part)
        return "".join(parts)

    def _invalid(self, line: int, cause: str) -> DataError:
        return DataError(
            f"{self.name}, line {line}: this is not valid JSON ({cause}). Fix or remove the "
            "record; if the file is cut, copy it again."
        )

    def _ambiguous(self, line: int) -> DataError:
        return DataError(
            f"{self.name}, line {line}: this array may be one record or a list of records. Write "
            'each record as an object, such as {"prompt": ..., "completion": ...} or '
            '{"messages": [...]}, or put all records in the one array of a .json file.'
        )
