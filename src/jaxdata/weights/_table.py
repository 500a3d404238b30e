"""A table of results, which lists a zoo by its `path` column."""

import numbers
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._files.access import Access, is_url
from jaxdata._files.decoding import COMPRESSIONS
from jaxdata._files.find import find_file
from jaxdata._files.paths import as_path, is_folder, is_glob
from jaxdata._sources.arrow_values import arrow
from jaxdata._sources.frames import is_frame
from jaxdata._tensors.collection import checkpoints_in, find_checkpoints
from jaxdata._text.records.formats.table import open_piece
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn

_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


class Results(NamedTuple):
    """A table, with a row for each checkpoint."""

    paths: list[str]
    cells: dict[str, list[Any]]
    """The other columns, as they are stored."""
    places: list[str]
    """Each row, as errors name it."""
    is_text: bool
    """Whether numbers are stored as text, as in CSV."""

    def column(self, name: str) -> np.ndarray:
        cells = self.cells[name]
        if self.is_text:
            self._refuse_ambiguous_points(name)
            cells = _parsed(cells, name, self.places)
        return _typed(cells, name)

    def _refuse_ambiguous_points(self, name: str) -> None:
        """In a table with decimal commas, `1.400` may be a thousand and four hundred."""
        pointed = {at: cell.strip() for at, cell in enumerate(self.cells[name]) if "." in cell}
        if not pointed or not all(
            _THOUSANDS.fullmatch(c.replace(".", ",")) for c in pointed.values()
        ):
            return
        if any(re.fullmatch(r"-?\d+,\d+", cell) for each in self.cells.values() for cell in each):
            raise DataError(
                f"{self.places[min(pointed)]}: {name!r} is {pointed[min(pointed)]!r}, and other "
                "numbers have a comma, so the point may mark thousands. Write all numbers alike."
            )


def is_table(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        stem, suffix = os.path.splitext(path := as_path(given).lower())
        return (stem if suffix in COMPRESSIONS else path).endswith(_SUFFIXES)
    return is_frame(given) or hasattr(given, "iloc")


def read_table(table: Any, access: Access) -> Results:
    if isinstance(table, str | os.PathLike):
        if (file := find_file(as_path(table), access)) is None:
            raise DataError(f"{table} does not exist. Give the table of the zoo's checkpoints.")
        piece = open_piece(file, None, None)
        rows = [(f"{r.origin} {r.number}", r.fields or {}) for r in piece.read()]
        name, folder, is_text = file.path, os.path.dirname(file.path), piece.format == "csv"
    else:
        name, folder, is_text = f"The {type(table).__name__}", "", False
        rows = [(f"{name}, row {at}", row) for at, row in enumerate(_rows_of_frame(table))]
    rows = [(place, row) for place, row in rows if not all(map(_is_empty, row.values()))]
    if not rows:
        raise DataError(f"{name} has no rows. Give it one for each checkpoint, below a header.")
    # pandas writes its index as a column with no name.
    keys = list(dict.fromkeys(key for _, row in rows for key in row if key != ""))
    named = ["path"] if "path" in keys else [key for key in keys if str(key).lower() == "path"]
    if len(named) != 1:
        raise DataError(
            f"{name} has no column 'path', but only {', '.join(map(repr, keys))[:300]}. Give that "
            "name to the column of checkpoints."
        )
    found = _checkpoints_of_rows(
        [(place, row.get(named[0])) for place, row in rows], folder, access
    )
    rows = [row for row, paths in zip(rows, found, strict=True) for _ in paths]
    paths, places = [path for each in found for path in each], [place for place, _ in rows]
    seen: dict[str, int] = {}
    for number, path in enumerate(paths):
        if (first := seen.setdefault(path, number)) != number:
            raise DataError(f"{places[number]}: {path} is also in {places[first]}. Keep one row.")
    cells = {str(key): [row.get(key) for _, row in rows] for key in keys if key != named[0]}
    return Results(paths, cells, places, is_text)


def _rows_of_frame(frame: Any) -> list[Mapping[Any, Any]]:
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(frame, pandas.DataFrame)):
        return (
            frame.to_arrow() if hasattr(frame, "to_arrow") else arrow().table(frame)
        ).to_pylist()
    if any(frame.index.names):  # As after set_index("path").
        frame = frame.reset_index(drop=set(frame.index.names) <= set(frame.columns))
    if not frame.columns.is_unique:
        raise DataError("The DataFrame has two columns of one name. Rename one.")
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _checkpoints_of_rows(
    cells: Sequence[tuple[str, Any]], folder: str, access: Access
) -> list[list[str]]:
    """Each row's checkpoints. All relative paths start at one folder, so none finds a namesake."""
    paths = []
    for place, cell in cells:
        if _is_empty(cell) or not isinstance(cell, str | os.PathLike):
            raise DataError(f"{place}: the path is {cell!r}. Give a checkpoint, or remove the row.")
        paths.append(as_path(os.fspath(cell).strip().replace("\\", "/")))

    def look(path: str) -> list[str]:
        if find_file(path, access):
            return find_checkpoints([path])
        if is_folder(path, access):
            return checkpoints_in(path, access)
        return find_checkpoints(path, access) if is_glob(path) else []

    attempts = []
    for start in dict.fromkeys([folder, ""]):
        whole = [p if is_url(p) else os.path.join(start, p.removeprefix("./")) for p in paths]
        attempts.append(list(map_waiting(look, whole, remote=any(map(is_url, whole)))))
        if all(attempts[-1]):
            return attempts[-1]
    missing = min(([at for at, own in enumerate(each) if not own] for each in attempts), key=len)
    starts = "the table's folder, or else at the working folder" if folder else "the working folder"
    raise DataError(
        f"{cells[missing[0]][0]}: there is no checkpoint at {paths[missing[0]]} ({len(missing):,} "
        f"of {len(paths):,} rows have none). Correct or remove those rows. Relative paths start at "
        f"{starts}."
    )


def _parsed(cells: list[str], name: str, places: list[str]) -> list[Any]:
    """A column of text as numbers or truth values, if all of it reads so."""
    cells = [cell.strip() for cell in cells]
    filled = {at: cell for at, cell in enumerate(cells) if cell.lower() not in _MISSING}
    if filled and all(cell.lower() in ("true", "false") for cell in filled.values()):
        return [cell.lower() == "true" if at in filled else None for at, cell in enumerate(cells)]
    texts = {at: _plain_number(cell) for at, cell in filled.items()}
    commas = [at for at, text in texts.items() if "," in text]
    # A decimal comma, as spreadsheets write it in many countries, or one between thousands?
    is_decimal = any(not _THOUSANDS.fullmatch(texts[at]) for at in commas)
    is_sure = is_decimal or any(texts[at].count(",") > 1 or "." in texts[at] for at in commas)
    texts = {at: text.replace(",", "." * is_decimal) for at, text in texts.items()}
    if odd := [at for at, text in texts.items() if not _NUMBER.fullmatch(text)]:
        if 2 * len(odd) <= len(texts):
            warn(
                f"{places[odd[0]]}: {name!r} is {cells[odd[0]]!r}, so that column of numbers is "
                "kept as text. To have numbers, correct or empty the cell."
            )
        return cells
    if commas and not is_sure:
        raise DataError(
            f"{places[commas[0]]}: {name!r} is {cells[commas[0]]!r}, where the comma may mark "
            "decimals or thousands. Write the column without commas."
        )
    values = {at: int(t) if t.lstrip("-+").isdecimal() else float(t) for at, t in texts.items()}
    return [values.get(at) for at in range(len(cells))]


def _plain_number(cell: str) -> str:
    """Without the typographic minus, and the spaces and apostrophes that group digits."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    return re.sub(r"(?<=\d)[\s'](?=\d{3}(?!\d))", "", cell)


def _typed(cells: list[Any], name: str) -> np.ndarray:
    """Numbers, with NaN where one is missing; arrays of one shape; or else text."""
    filled = [cell for cell in cells if cell is not None]
    if all(isinstance(cell, numbers.Real | np.bool_) for cell in filled):
        array = np.array([np.nan if cell is None else cell for cell in cells])
        if array.dtype != object:  # Integers beyond 64 bits are ids, and stay text.
            return array
    elif all(isinstance(cell, list | tuple | np.ndarray) for cell in filled):
        if len({np.shape(cell) for cell in cells}) > 1:
            raise DataError(
                f"The rows of the column {name!r} differ in shape. Pad them, or choose the other "
                "columns with columns=."
            )
        array = np.array(cells)
        return array if array.dtype.kind in "biuf" else array.astype(str).astype(object)
    return np.array(["" if cell is None else str(cell) for cell in cells], object)
