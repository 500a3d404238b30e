"""Parquet, which is counted from its footer and read a row group at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._files.file import refuse_lfs_pointer
from jaxdata._text.records.file_piece import FilePiece, Values
from jaxdata._text.records.record import Only
from jaxdata._util.parsing import Unsupported, damage_on, expect, parsing
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import require

_MISCOUNTED = "its counts of rows disagree"


class ParquetFile(FilePiece):
    format = "parquet"
    unit = "row"

    def values(self, raw: Any, only: Only) -> Values:
        with opened_parquet(raw, self.name) as file:
            batches = file.iter_batches(256, columns=_columns(file, only), use_threads=False)
            number = 0
            for number, row in enumerate((row for batch in batches for row in _rows(batch)), 1):
                yield number, row
            expect(number == file.metadata.num_rows, _MISCOUNTED)

    def count(self) -> int:
        refuse_lfs_pointer(self.file)
        with self.file.opened() as raw, opened_parquet(raw, self.name) as file:
            return file.metadata.num_rows

    def picked_values(self, raw: Any, ordinals: np.ndarray, only: Only) -> Values:
        with opened_parquet(raw, self.name) as file:
            starts, columns = offsets_of(_group_sizes(file)), _columns(file, only)
            for group in np.unique(starts.searchsorted(ordinals, "right") - 1).tolist():
                first = starts[group]
                for batch in file.iter_batches(1024, [group], columns, use_threads=False):
                    wanted = ordinals[slice(*ordinals.searchsorted([first, first + len(batch)]))]
                    rows = _rows(batch.take(wanted - first))
                    yield from zip((wanted + 1).tolist(), rows, strict=True)
                    first += len(batch)
                expect(first == starts[group + 1], _MISCOUNTED)


def _rows(batch: Any) -> list[dict[str, Any]]:
    # Such as for text that is not UTF-8, a date out of range, or a map with a key twice.
    with damage_on(ValueError, OverflowError, KeyError):
        return batch.to_pylist(maps_as_pydicts="strict")


def _group_sizes(file: Any) -> list[int]:
    return [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]


def _columns(file: Any, only: Only) -> list[str] | None:
    names, wanted = file.schema_arrow.names, only if isinstance(only, tuple) else (only,)
    if wanted[0] not in names:
        return None
    return [name for name in names if name == wanted[0] or name.lower() in wanted[1:]]


@contextlib.contextmanager
def opened_parquet(raw: Any, path: str) -> Iterator[Any]:
    arrow, parquet = (
        require(name, "hf", "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet")
    )
    with parsing(path, "Parquet"), damage_on(arrow.ArrowException, OSError, UnicodeDecodeError):
        try:
            file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            sizes = _group_sizes(file)
            expect(min(sizes, default=0) >= 0 and sum(sizes) == file.metadata.num_rows, _MISCOUNTED)
            yield file
        except arrow.ArrowNotImplementedError as error:
            feature = f"what pyarrow cannot read ({error})"
            raise Unsupported(feature, "Write it again with pyarrow's defaults.") from error
