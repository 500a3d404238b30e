"""Pads the ragged columns of a source."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata._loading.rows.converting import as_array, as_arrays
from jaxdata._loading.rows.ragged import Ragged, stack_ragged
from jaxdata._loading.rows.stacking import stack
from jaxdata._loading.rows.trees import Path, dotted, leaves_of, tree_of
from jaxdata._loading.source import (
    Arrays,
    BaseSource,
    Pending,
    Request,
    name_the_row,
    read_rows,
    then,
)
from jaxdata._loading.views import Derived
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError


class Padded(Derived):
    """`lengths` and `fills` are by the path of each padded column.

    A fill is an array of length 1, with the dtype and the further axes of its column.
    """

    def __init__(
        self,
        parent: BaseSource,
        lengths: Mapping[Path, Any],
        fills: Mapping[Path, np.ndarray],
        truncate: bool,
    ) -> None:
        super().__init__(parent, len(parent), None if fills else parent.blank)
        self._lengths = lengths
        self._fills = fills
        self._truncate = truncate
        self.is_shuffled = parent.is_shuffled
        self.may_be_ragged = parent.makes_rows

    def widths(self, indices: np.ndarray) -> Mapping[Path, np.ndarray]:
        """For each padded column, the length that each of these rows gets."""
        return {path: np.full(indices.shape, length) for path, length in self._lengths.items()}

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        inner, widths = self.parent_indices(indices), self.widths(indices)
        batches = self._by_rows(inner) if self.makes_rows else self.parent.read_ragged(inner)
        for number, batch in enumerate(batches):
            leaves, name = leaves_of(batch), self.row_names(indices[number])
            for path, width in widths.items():
                column = leaves[path]
                column = column if type(column) is Ragged else Ragged.of_stacked(column)
                widest = int(width[number].max(initial=np.min(self._lengths[path])))
                if not self._truncate and column.lengths.max(initial=0) > widest:
                    longest = int(column.lengths.argmax())
                    error = too_long(path, column.lengths[longest], widest)
                    name_the_row(error, name(longest))
                    raise error
                leaves[path] = column.padded(widest, self._fills[path].item(0))
            yield stack_ragged(tree_of(leaves), name)

    def fetch(self, request: Request) -> list[Pending]:
        widths = {path: each.tolist() for path, each in self.widths(request.indices).items()}
        pending = super().fetch(
            request._replace(use="stack") if request.use == "collate" else request
        )
        return [
            then(
                row,
                self._padded_row,
                {path: each[number] for path, each in widths.items()},
                request.use == "transform",
            )
            for number, row in enumerate(pending)
        ]

    def _by_rows(self, indices: np.ndarray) -> Iterator[Arrays]:
        for batch in indices:
            rows = [leaves_of(row) for row in read_rows(self.parent, batch)]
            ragged = {
                path: Ragged.of([self._column(row, path) for row in rows]) for path in self._fills
            }
            rest = [tree_of({p: 0 if p in ragged else v for p, v in row.items()}) for row in rows]
            whole: dict[Path, Any] = leaves_of(stack(rest, self.parent.row_names(batch))) | ragged
            yield tree_of(whole)

    def _padded_row(self, row: Any, widths: Mapping[Path, int], for_transform: bool) -> Arrays:
        leaves = leaves_of(row if for_transform else as_arrays(row))
        for path, width in widths.items():
            values = self._column(leaves, path)
            if len(values) > width and not self._truncate:
                raise too_long(path, len(values), width)
            leaves[path] = np.full(
                (width, *values.shape[1:]), self._fills[path].item(0), values.dtype
            )
            leaves[path][: len(values)] = values[:width]
        return tree_of(leaves)

    def _column(self, leaves: Mapping[Path, Any], path: Path) -> np.ndarray:
        if not (values := as_array(leaves.get(path, 0))).ndim:
            raise DataError(
                f"{dotted(path)!r} is missing or is not a list, so it cannot be padded."
            )
        # An empty list has no dtype or further axes of its own.
        return values if len(values) else self._fills[path][:0]

    def fingerprint_before(self, position: int) -> str:
        return fingerprint(*self._identity_over(self.parent.fingerprint_before(position)))

    def _identity(self) -> tuple[object, ...]:
        return self._identity_over(self.parent.fingerprint)

    def _identity_over(self, parent: str) -> tuple[object, ...]:
        options = [(dotted(p), self._lengths[p], fill) for p, fill in self._fills.items()]
        return "padded", parent, options, self._truncate


def too_long(path: Path, length: int, most: int) -> DataError:
    return DataError(
        f"{dotted(path)!r} has the length {length:,}, and the limit is {most:,}. Give a greater "
        "length, or overlong='truncate' or 'drop'."
    )
