"""CSV, TSV and Parquet."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.errors import DataError, require
from jaxdata.storage import limits
from jaxdata.storage.records._decoding import too_long
from jaxdata.storage.records._record import Only
from jaxdata.storage.runs import offsets_of

_DELIMITERS = "\t,;|"
_UNQUOTED = "If quotes are just text in this file, give --no-quoting (quoting=False)."
_MISCOUNTED = "its counts of rows disagree"
_LONGEST_CELL = (1 << 31) - 1


def csv_rows(lines: Iterator[str], path: str, quoting: bool | None) -> Iterator[tuple[int, Any]]:
    """Each row under the header, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    before, delimiter = 0, None
    for first in lines:
        if hint := re.fullmatch(r'"?sep=(.)"?\n', first):  # Excel's way to name the delimiter.
            delimiter = hint[1]
        elif first.strip(_DELIMITERS + " \n"):
            break
        before += 1
    else:
        return
    delimiter = delimiter or _delimiter_of(first)
    # Tables with these delimiters are often written with no regard for quotes.
    in_doubt = quoting is None and (delimiter in "\t|" or ".tsv" in path.lower()[-9:])
    widths: list[int] = []  # Of the current row's lines, if quotes were text.

    if first.count(delimiter) >= limits.MOST_COLUMNS:
        raise DataError(
            f"{path}, line {before + 1}: the header has more than {limits.MOST_COLUMNS:,} "
            "columns. Check that the file is a table, with a line for each row."
        )
    size = 0  # Of the current row, which quotes can spread over any number of lines.

    def measured(text: str) -> str:
        nonlocal size
        if (size := size + len(text)) > limits.LONGEST_RECORD:
            raise too_long(path, line)
        if in_doubt and text.strip():
            widths.append(text.count(delimiter) + 1)
        return text

    reader = csv.reader(
        map(measured, itertools.chain([first], lines)),
        quoting=csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL,
        delimiter=delimiter,
        skipinitialspace=first.count(delimiter + " ") == first.count(delimiter) > 0,
        strict=True,
    )
    line = before + 1
    try:
        header = next(reader)
        names = _names(header, f"{path}, line {line}")
        line = before + reader.line_num + 1
        widths.clear()
        size = 0
        for cells in reader:
            size = 0
            if len(widths) > 1 and set(widths) == {len(header)}:
                raise DataError(
                    f"{path}, line {line}: quotes join {len(widths)} lines that each look like a "
                    f"whole row. If they are one row, give --quoting (quoting=True). {_UNQUOTED}"
                )
            widths.clear()
            if len(cells) >= len(names) and not any(map(str.strip, cells[len(names) :])):
                if cells != header or len(names) == 1:  # Joined files repeat their header.
                    yield line, dict(zip(names, cells, strict=False))
            elif any(map(str.strip, cells)):
                raise DataError(
                    f"{path}, line {line}: the row has {len(cells)} cells, and the header has "
                    f"{len(names)} ({', '.join(names)[:200]}). Put quotes around any text that "
                    f"holds {delimiter!r} or a line break, and keep the header on the first line."
                    + f" {_UNQUOTED}"
                    * (quoting is None)
                )
            line = before + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}). Put quotes "
            f"around the whole cell, and double each quote within it. {_UNQUOTED}"
        ) from None


def _delimiter_of(header: str) -> str:
    """Only the header is asked: the rows are prose, full of commas and semicolons."""
    bare = re.sub(r'"[^"]*"', "", header)
    best = max(_DELIMITERS, key=bare.count)
    return best if best in bare else "\x1f"  # One column, so nothing divides a row.


def _names(header: list[str], place: str) -> list[str]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise DataError(f"{place}: the header has {name!r} twice. Rename one of the columns.")
    return names


def parquet_rows(raw: Any, path: str, only: Only) -> Iterator[tuple[int, Any]]:
    with _parquet(raw, path) as file:
        batches = file.iter_batches(256, columns=_columns(file, only), use_threads=False)
        number = 0
        for number, row in enumerate(
            (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict")), 1
        ):
            yield number, row
        if number != file.metadata.num_rows:
            raise ValueError(_MISCOUNTED)


def parquet_count(raw: Any, path: str) -> int:
    with _parquet(raw, path) as file:
        return file.metadata.num_rows


def parquet_pick(
    raw: Any, path: str, only: Only, ordinals: np.ndarray
) -> Iterator[tuple[int, Any]]:
    """For ascending ordinals. Row groups that hold none of them are not read."""
    with _parquet(raw, path) as file:
        starts = offsets_of(_group_sizes(file))
        for group in np.unique(starts.searchsorted(ordinals, "right") - 1).tolist():
            first = starts[group]
            for batch in file.iter_batches(1024, [group], _columns(file, only), use_threads=False):
                wanted = ordinals[slice(*ordinals.searchsorted([first, first + len(batch)]))]
                rows = batch.take(wanted - first).to_pylist(maps_as_pydicts="strict")
                yield from zip((wanted + 1).tolist(), rows, strict=True)
                first += len(batch)
            if first != starts[group + 1]:
                raise ValueError(_MISCOUNTED)


def _group_sizes(file: Any) -> list[int]:
    return [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]


def _columns(file: Any, only: Only) -> list[str] | None:
    names, wanted = file.schema_arrow.names, only if isinstance(only, tuple) else (only,)
    if wanted[0] not in names:
        return None
    return [name for name in names if name == wanted[0] or name.lower() in wanted[1:]]


@contextlib.contextmanager
def _parquet(raw: Any, path: str) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "hf", "Reading Parquet")
    try:
        file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        sizes = _group_sizes(file)
        if min(sizes, default=0) < 0 or sum(sizes) != file.metadata.num_rows:
            raise ValueError(_MISCOUNTED)
        yield file
    except DataError:
        raise
    except Exception as error:  # Arrow raises Python's own too, such as for a date out of range.
        raise DataError(
            f"{path} is cut, damaged or not Parquet ({str(error).strip()}). Copy it again."
        ) from error
