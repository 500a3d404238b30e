"""Finds a table's header and its delimiter. A spreadsheet may have a title above the header."""

import csv
import re

DELIMITERS = "\t,;|"
LINES_EXAMINED = 24

_USUAL_NAMES = frozenset(
    {"text", "content", "messages", "conversations", "prompt", "completion", "chosen", "rejected"}
    | {"instruction", "input", "output", "question", "answer", "response", "id"}
)
_LONE_NAMES = ("text", "content", "messages", "conversations")  # Other names could also be data.
_NAME = re.compile(r"[^\W\d].{0,63}|#")
_EXAMINED = 1 << 12  # Characters of each line.
_LONGEST_TITLE = 12  # In lines, with the empty ones.


def is_empty(line: str) -> bool:
    return not line.strip(DELIMITERS + ' "\n') and line.count('"') % 2 == 0


def delimiter_of(header: str) -> str:
    """Only the header is sniffed, since the rows are prose, full of commas and semicolons."""
    # Quotes are removed, or the sniffer would take the character beside one for the delimiter.
    header = re.sub(r'"[^"]*"|\'', "x", header[: 1 << 16])
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(DELIMITERS, key=header.count, reverse=True)
    try:
        return sniffer.sniff(header, DELIMITERS).delimiter
    except csv.Error:
        return "\x1f"  # There is one column, so nothing divides a row.


def is_usual_header(line: str, delimiter: str | None) -> bool:
    cells = _cells(line, delimiter or delimiter_of(line))
    return not _USUAL_NAMES.isdisjoint(cell.lower() for cell in cells)


def header_below_title(lines: list[str], named_delimiter: str | None) -> int:
    """Which of a table's first lines is its header: 0, unless the lines above are a title.

    >>> header_below_title(["Export of March,,\\n", ",,\\n", "key,body,source\\n"], None)
    2
    >>> header_below_title(["review\\n", "good, thanks\\n", "bad, sorry\\n"], None)
    0
    """
    lines = [line[:_EXAMINED] for line in lines]
    places = [
        place
        for place, line in enumerate(lines[: _LONGEST_TITLE + 1])
        if place and "".join(lines[:place]).count('"') % 2 == 0  # Not within a quoted cell.
        if _is_header(lines, place, named_delimiter or delimiter_of(line))
    ]
    usual = [place for place in places if is_usual_header(lines[place], named_delimiter)]
    return next(iter(usual or places), 0)


def may_be_title(lines: list[str]) -> bool:
    """Whether a header of one column may really be a title, above a table of several columns."""
    if len(lines) < 3 or len(_cells(lines[0], delimiter_of(lines[0]))) > 1:
        return False
    lines = [line[:_EXAMINED] for line in lines]
    delimiter = delimiter_of(lines[1])
    return len(_names(lines[1], delimiter)) > 1 and _is_table(lines[1:], delimiter)


def _is_header(lines: list[str], place: int, delimiter: str) -> bool:
    if not (names := _names(lines[place], delimiter)):
        return False
    above = [_cells(line, delimiter) for line in lines[:place] if not is_empty(line)]
    is_usual, after_gap = is_usual_header(lines[place], delimiter), is_empty(lines[place - 1])
    if len(names) == 1 and (names[0].lower() not in _LONE_NAMES or len(above) > 1):
        is_usual = is_usual and all(cells[0].startswith("# ") for cells in above)
    # If the line above has as many filled cells, this may be a data row that says "question".
    is_sure = sum(map(bool, above[0])) < len(names) or {x.lower() for x in names} <= _USUAL_NAMES
    if is_usual and after_gap and is_sure:
        return True
    if any(sum(map(bool, cells)) > 1 for cells in above):
        return False
    if all(cells[0].startswith("# ") for cells in above) and not names[0].startswith("#"):
        return is_usual or (len(names) > 1 and _is_table(lines[place:], delimiter))
    is_phrase = " " in lines[0].strip()
    if len(names) == 1:
        return is_usual and is_phrase and place == 1
    if len(above[0]) > 1:
        # A spreadsheet pads the title to the table's width. pandas leaves its first name out.
        header = _cells(lines[place], delimiter)
        return is_usual or after_gap or bool(above[0][0]) >= bool(header[0])
    return (after_gap or (is_usual and is_phrase)) and _is_table(lines[place:], delimiter)


def _is_table(lines: list[str], delimiter: str) -> bool:
    """Whether the first line does not look like prose, and the rows below are all as wide as it."""
    if delimiter + " " in lines[0] and not is_usual_header(lines[0], delimiter):
        return False
    rows = csv.reader((line for line in lines if not is_empty(line)), delimiter=delimiter)
    widths = [len(row) for row in rows]
    # The lines may end within the last row.
    return len(widths) > 1 and len(set(widths[: max(len(widths) - 1, 2)])) == 1


def _names(line: str, delimiter: str) -> list[str]:
    """The line's filled cells, if they could be the names of columns."""
    names = list(filter(None, _cells(line, delimiter)))
    return names if all(map(_NAME.fullmatch, names)) or is_usual_header(line, delimiter) else []


def _cells(line: str, delimiter: str) -> list[str]:
    rows = csv.reader([line[: 1 << 16]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for row in rows for cell in row]
