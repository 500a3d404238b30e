"""Arrow data as a source, whether it is in memory, mapped, or decoded from Parquet."""

import abc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import is_url
from jaxdata._files.decoding import parse_json
from jaxdata._files.file import File
from jaxdata._files.find import read_whole
from jaxdata._loading.rows.ragged import stack_ragged
from jaxdata._loading.rows.stacking import unstack
from jaxdata._loading.source import (
    Arrays,
    BaseSource,
    Pending,
    Request,
    pending_rows,
    read_by_rows,
    then,
)
from jaxdata._sources import images
from jaxdata._sources.arrow_values import MissingValue, arrow, to_numpy
from jaxdata._sources.options import SourceOptions
from jaxdata._util.fingerprint import spread
from jaxdata._util.parsing import Damaged, validated
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError

_WINDOW_BYTES = 1 << 24


class Chunks(abc.ABC):
    """The parts in which a table is stored, such as Parquet's row groups."""

    name: str
    schema: Any
    sizes: Sequence[int]
    stay_loaded = True
    """Whether holding on to a chunk costs no memory."""

    @abc.abstractmethod
    def get(self, numbers: list[int], columns: list[str]) -> Iterator[Any]:
        """A record batch for each of the ascending numbers."""

    def origin(self, number: int, row: int) -> str | None:
        return None

    def identity(self) -> object:
        """From metadata. With None, the table is recognised by a sample of its rows."""
        return None


class LoadedChunks(Chunks):
    """Of an Arrow table, or of a `datasets` table, which pickles by its paths."""

    def __init__(self, table: Any, name: str) -> None:
        self._table, self.name, self.schema = table, name, table.schema
        self._batches = table.to_batches()
        self.sizes = [len(batch) for batch in self._batches]

    def get(self, numbers: list[int], columns: list[str]) -> Iterator[Any]:
        batches = (self._batches[number] for number in numbers)
        return (
            batches if columns == self.schema.names else (each.select(columns) for each in batches)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedChunks, (self._table, self.name)


class TableSource(BaseSource):
    """Rows of many batches are taken together, with one `take` from each chunk that has any."""

    def __init__(
        self,
        chunks: Chunks,
        options: SourceOptions,
        order: np.ndarray | None = None,
        modes: Mapping[str, str] | None = None,
    ) -> None:
        """`order` has the table's row for each of ours. `modes` are images' defaults."""
        self._chunks, self._options, self._order = chunks, options, order
        self._offsets = offsets_of(chunks.sizes)
        super().__init__(int(self._offsets[-1]) if order is None else len(order))
        self._columns = options.chosen(chunks.schema.names, chunks.name)
        if not self._columns or any(chunks.schema.names.count(each) > 1 for each in self._columns):
            raise DataError(f"{chunks.name} has no columns, or two of one name. Write it again.")
        self._features = _features_in(chunks.schema)
        self._decoders = options.decoders(
            filter(self._holds_images, self._columns), chunks.name, modes
        )
        self.makes_rows = bool(self._decoders)
        self.may_be_ragged = self.makes_rows or any(
            _has_lists(chunks.schema.field(each).type) for each in self._columns
        )
        self._row_bytes = 0
        if isinstance(names := self._features.get("label", {}).get("names"), list):
            self.classes = names

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        if self.makes_rows:
            return (read_by_rows(self, batch) for batch in indices)
        return map(stack_ragged, self.read_ragged(indices), map(self.row_names, indices))

    def read_ragged(self, indices: np.ndarray) -> Iterator[Arrays]:
        done, size = 0, indices.shape[1]
        while done < len(indices):
            count = (
                max(_WINDOW_BYTES // max(self._row_bytes * size, 1), 1) if self._row_bytes else 1
            )
            window = indices[done : done + count]
            taken = self._take(window.ravel())
            for number, batch in enumerate(window):
                yield self._arrays(taken.slice(number * size, size), batch)
            done += count

    def fetch(self, request: Request) -> list[Pending]:
        def read(indices: np.ndarray) -> list[Arrays]:
            taken = self._take(indices)
            return unstack(
                {key: self._values(taken[key], key, request) for key in self._columns}, len(indices)
            )

        pending = pending_rows(read, request.indices)
        return [then(row, self._decoded) for row in pending] if self._decoders else pending

    def _take(self, indices: np.ndarray) -> Any:
        """The rows as one record batch."""
        pa = arrow()
        rows = indices if self._order is None else self._order[indices]
        order = rows.argsort(kind="stable")
        rows = rows[order]
        chunk_of = self._offsets.searchsorted(rows, "right") - 1
        firsts = np.flatnonzero(np.diff(chunk_of, prepend=-1))
        local = rows - self._offsets[chunk_of]
        wanted, parts = pa.array(local), []
        chunks = self._chunks.get(chunk_of[firsts].tolist(), self._columns)
        for chunk, (first, stop) in zip(
            chunks, itertools.pairwise([*firsts.tolist(), len(rows)]), strict=True
        ):
            # A slice costs a fraction of a take, and the last take copies anyway.
            parts.append(
                chunk.slice(local[first], 1)
                if stop - first == 1 and self._chunks.stay_loaded
                else chunk.take(wanted[first:stop])
            )
        if not parts:
            return pa.RecordBatch.from_pylist(
                [], pa.schema(map(self._chunks.schema.field, self._columns))
            )
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        taken = (parts[0] if len(parts) == 1 else pa.concat_batches(parts)).take(inverse)
        self._row_bytes = taken.nbytes // len(taken) + 1
        return taken

    def _arrays(self, taken: Any, indices: np.ndarray) -> Arrays:
        try:
            return {
                key: to_numpy(each, key)
                for key, each in zip(self._columns, taken.columns, strict=True)
            }
        except MissingValue as error:
            if len(indices) > 1:  # Raises for the row at fault.
                for number in range(len(indices)):
                    self._arrays(taken.slice(number, 1), indices[number : number + 1])
            raise DataError(f"In {self.row_name(int(indices[0]))}: {error}") from None

    def _values(self, column: Any, key: str, request: Request) -> Any:
        """A column as something that `unstack` can divide into rows."""
        if key in self._decoders or request.use == "collate":
            return column.to_pylist()
        try:
            return to_numpy(column, key)
        except MissingValue as error:
            if request.use == "stack":
                raise DataError(str(error)) from None
        return [_value_or_none(column.slice(number, 1), key) for number in range(len(column))]

    def _decoded(self, row: Arrays) -> Arrays:
        return row | {
            key: decode(_image_bytes(row[key], key), f"The image {key!r}")
            for key, decode in self._decoders.items()
        }

    def _holds_images(self, key: str) -> bool:
        pa, kind = arrow(), self._chunks.schema.field(key).type
        if (feature := self._features.get(key, {})).get("_type", "Value") != "Value":
            return feature["_type"] == "Image" and feature.get("decode", True)
        is_pair = pa.types.is_struct(kind) and set(kind.names) == {"bytes", "path"}
        if not len(self) or not (is_pair or kind in (pa.binary(), pa.large_binary())):
            return False
        (chunk,) = self._chunks.get([int(np.flatnonzero(self._chunks.sizes)[0])], [key])
        values = filter(None, chunk[key].slice(0, 16).to_pylist())
        return any(images.is_encoded_image(each["bytes"] if is_pair else each) for each in values)

    def origin(self, index: int) -> str | None:
        row = index if self._order is None else int(self._order[index])
        number = int(self._offsets.searchsorted(row, "right")) - 1
        return self._chunks.origin(number, row - int(self._offsets[number]))

    def only(self, key: str) -> BaseSource:
        top = key if key in self._columns else key.partition(".")[0]
        if top not in self._columns or top in self._decoders:
            return self
        return TableSource(self._chunks, SourceOptions((top,)), self._order)

    def _identity(self) -> tuple[object, ...]:
        content = self._chunks.identity() or self._take(spread(len(self), 64)).to_pydict()
        return "table", len(self), self._columns, content, *self._options.identity()


def _features_in(schema: Any) -> dict[str, dict[str, Any]]:
    """What `datasets` notes of each column in the files that it writes."""
    try:
        notes = parse_json(
            (schema.metadata or {}).get(b"huggingface", b"{}"), dict[str, dict[str, Any]]
        )
        features = validated(notes.get("info", {}).get("features", {}), dict[str, Any])
    except Damaged:  # The columns can be read without them.
        return {}
    return {key: each for key, each in features.items() if isinstance(each, dict)}


def _has_lists(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if arrow().types.is_list(kind) or arrow().types.is_large_list(kind):
        return True
    return any(_has_lists(kind.field(number).type) for number in range(kind.num_fields))


def _value_or_none(row: Any, key: str) -> Any:
    """For a transform, which may fill in what is missing."""
    try:
        return unstack({key: to_numpy(row, key)}, 1)[0][key]
    except MissingValue:
        return row[0].as_py()


def _image_bytes(value: Any, key: str) -> bytes:
    """`datasets` stores an image as its bytes, or as the path of a local file."""
    if isinstance(value, dict) and value["bytes"] is None and value["path"]:
        if is_url(value["path"]):
            raise DataError(f"{key!r} is only the address {value['path']}. Download the images.")
        return read_whole(value["path"])
    if not isinstance(data := value["bytes"] if isinstance(value, dict) else value, bytes):
        raise DataError(f"The image {key!r} is null. Remove the row, or give on_error='skip'.")
    return data


def check_same_columns(schema: Any, file: File, expected: Any, first: File) -> None:
    """Columns may be in another order."""
    found, wanted = ({field.name: str(field.type) for field in each} for each in (schema, expected))
    for key in wanted | found:
        if (
            key not in found
            or key not in wanted
            or schema.field(key).type != expected.field(key).type
        ):
            raise DataError(
                f"{key!r} is {found.get(key, 'missing')} in {file.path}, but "
                f"{wanted.get(key, 'missing')} in {first.path}. Write all with one schema."
            )
