"""The lines of a text file, with errors that say where reading stopped."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

from jaxdata._files.decoding import COMPRESSIONS, as_text, decompressed, decompression_errors
from jaxdata._text.records.cursor import START, Cursor
from jaxdata._util import limits
from jaxdata.errors import DataError, warn


def read_lines(
    raw: Any, path: str, encoding: str | None, most: int = 0, start: Cursor = START
) -> Iterator[str]:
    """Yields lines with their ends turned into newlines. Those longer than `most` come in parts."""
    line, starts_line = start.lines + 1, True
    try:
        with decompressed(raw, path) as stream, _text_from(stream, encoding, start) as text:
            if not codecs.lookup(text.encoding).name.startswith("utf"):
                _warn_if_utf8(stream.peek(), path, text.encoding)
            while part := text.readline(most or limits.LONGEST_RECORD + 1):
                if len(part) > limits.LONGEST_RECORD:
                    raise too_long(path, line)
                if "\0" in part:  # What an interrupted copy leaves in place of the text.
                    raise not_text(
                        path, line, "there is a NUL byte, so the file is damaged or no text"
                    )
                # Files that were joined keep their byte-order marks.
                yield part.lstrip("\ufeff") if starts_line else part
                starts_line = part[-1] == "\n"
                line += starts_line
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line += len(re.findall("\r\n?|\n", before))
        raise not_text(
            path, line, f"this is not {encoding or error.encoding} text ({error.reason})"
        ) from None
    except decompression_errors() as error:
        raise DataError(
            f"{path} is cut or damaged, at line {line} or later: {error}. Copy it again. If it is "
            "not compressed as its suffix says, rename it."
        ) from error


def _text_from(stream: io.BufferedReader, encoding: str | None, start: Cursor) -> io.TextIOWrapper:
    if not start.offset:
        return as_text(stream, encoding)
    stream.seek(start.offset)
    return io.TextIOWrapper(stream, "utf-8")  # Only UTF-8 files are begun in the middle.


def _warn_if_utf8(start: bytes, path: str, encoding: str) -> None:
    """`encoding` applies to every file, and would garble one that is UTF-8 with no error."""
    with contextlib.suppress(UnicodeDecodeError):
        if not codecs.getincrementaldecoder("utf-8")().decode(start).isascii():
            warn(
                f"{path} looks like UTF-8, and is read as {encoding}, which garbles it. Save the "
                "other files as UTF-8, and leave out encoding."
            )


def not_text(path: str, line: int, cause: str) -> DataError:
    return DataError(
        f"{path}, line {line}: {cause}. Save the file as UTF-8; or if all files are alike, give "
        "their encoding, such as cp1252 for Western Windows. If it is compressed, its name must "
        f"end in one of {', '.join(COMPRESSIONS)}; if it is damaged, copy it again."
    )


def too_long(path: str, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: the record has more than {limits.LONGEST_RECORD:,} characters. "
        "Split it into documents; if it should be short, look for a quote that does not close."
    )
