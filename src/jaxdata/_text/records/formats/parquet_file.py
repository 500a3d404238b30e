"""Parquet, which is counted from its footer and read a row group at a time."""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata._files.file import refuse_lfs_pointer
from jaxdata._text.records.file_piece import FilePiece, Values, unbuffered
from jaxdata._text.records.record import Only
from jaxdata._util.parsing import Unsupported, damage_on, expect, parsing
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import require

_MISCOUNTED = "its counts of rows disagree"
_ROW_COST = 64  # Parquet stores a repeated value once, so bytes alone can understate the work.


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

    def divided(
        self, start: int, only: Only, size: Callable[[], int], read_here: bool
    ) -> Iterator[tuple[int, Any, float]]:
        """The rows from `start` on, in runs of about `size()` bytes.

        Yields each run's first row, its rows, and the share of the file that is read with it. The
        rows are a range of groups. But a group can be read only from its start, so a large one is
        read here, as all are with `read_here`, and comes as Arrow batches.
        """
        with self.file.opened() as raw, opened_parquet(raw, self.name) as file:
            starts, columns = offsets_of(_group_sizes(file)).tolist(), _columns(file, only)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            costs = offsets_of([max(g.total_byte_size, g.num_rows * _ROW_COST) for g in groups])
            group = bisect.bisect_right(starts, start) - 1
            while (first := starts[group]) < starts[-1]:
                stop = max(int(costs.searchsorted(costs[group] + size(), "right")) - 1, group + 1)
                cost = int(costs[stop] - costs[group])
                is_small = cost <= np.clip(costs[-1] // 16, size(), 32 * size())
                if is_small and first >= start and not read_here:
                    yield first, range(group, stop), starts[stop] / starts[-1]
                else:
                    count = max((starts[stop] - first) * size() // max(cost, 1), 1)
                    for batch in file.iter_batches(count, range(group, stop), columns, False):
                        rest, first = batch[max(start - first, 0) :], first + len(batch)
                        if len(rest):
                            yield first - len(rest), rest, first / starts[-1]
                    expect(first == starts[stop], _MISCOUNTED)
                group = stop

    def group_rows(self, groups: range, only: Only) -> list[dict[str, Any]]:
        with self.file.opened() as raw, opened_parquet(unbuffered(raw), self.name) as file:
            batches = file.iter_batches(256, groups, _columns(file, only), use_threads=False)
            rows = [row for batch in batches for row in _rows(batch)]
            counts = (file.metadata.row_group(group).num_rows for group in groups)
            expect(len(rows) == sum(counts), _MISCOUNTED)
            return rows


def as_rows(batch: Any, path: str) -> list[dict[str, Any]]:
    with parsing(path, "Parquet"):
        return _rows(batch)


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
