"""Arrow data as a source, whether it is in memory, mapped, or decoded from Parquet."""

import contextlib
from collections.abc import Iterator, Mapping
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
from jaxdata._sources import arrow_paging, images
from jaxdata._sources.arrow_values import MissingValue, arrow, to_numpy
from jaxdata._sources.chunks import Chunks, Located, locate_rows
from jaxdata._sources.mapped_arrays import is_scan
from jaxdata._sources.options import SourceOptions
from jaxdata._util.fingerprint import spread
from jaxdata._util.parsing import Damaged, validated
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError

_WINDOW_ROWS = 1 << 13
_ROWS_FOR_A_CHUNK = 32  # Looking up a chunk costs as much as reading several rows.
_GROUP_BYTES = 1 << 22  # Mapped rows are read this many at once, to share the checks around them.
_PROBED_ROWS = 4


class TableSource(BaseSource):
    """Rows of a table. Lists come as `Ragged` columns, and encoded images are decoded."""

    def __init__(
        self,
        chunks: Chunks,
        options: SourceOptions,
        order: np.ndarray | None = None,
        modes: Mapping[str, str] | None = None,
    ) -> None:
        """`order` maps our row numbers to the table's. `modes` has each image column's default."""
        self._chunks, self._options, self._order = chunks, options, order
        self._offsets = offsets_of(chunks.sizes)
        self._was_cold = False
        self._window_rows = _WINDOW_ROWS
        """How many rows have their chunks looked up together."""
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
        if isinstance(names := self._features.get("label", {}).get("names"), list):
            self.classes = names

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        if self.makes_rows:
            return (read_by_rows(self, batch) for batch in indices)
        return map(stack_ragged, self.read_ragged(indices), map(self.row_names, indices))

    def read_ragged(self, indices: np.ndarray) -> Iterator[Arrays]:
        size = indices.shape[1]
        while len(indices):
            window, indices = np.split(indices, [max(self._window_rows // max(size, 1), 1)])
            located = self._located(window.ravel())
            if all(chunk.is_mapped for chunk in located.chunks):  # Then a window costs no memory.
                self._window_rows = max(_WINDOW_ROWS, _ROWS_FOR_A_CHUNK * len(located.chunks))
            if not located.is_mapped:
                yield from self._batches(located, window)
                continue
            step = max(_rows_at_once(located) // size, 1)
            for start in range(0, len(window), step):
                rows = located.part(start * size, (start + step) * size)
                yield from self._group(rows, window[start : start + step])

    def _batches(self, located: Located, batches: np.ndarray) -> Iterator[Arrays]:
        size = batches.shape[1]
        flat = {key: found for key in self._columns if (found := located.flat_batches(key, size))}
        for number, batch in enumerate(batches):
            arrays = {key: next(each) for key, each in flat.items()}
            if len(flat) < len(self._columns):
                arrays = self._arrays(
                    located.part(number * size, (number + 1) * size), batch, arrays
                )
            yield arrays

    def _group(self, located: Located, batches: np.ndarray) -> Iterator[Arrays]:
        """Reads several batches, and checks that the files are unchanged before yielding any."""
        done: list[Arrays] = []
        try:
            with self._reading(located, batches.ravel()):
                done.extend(self._batches(located, batches))
        except MissingValue:  # The batches before it are good.
            yield from done
            raise
        yield from done

    @contextlib.contextmanager
    def _reading(self, located: Located, indices: np.ndarray) -> Iterator[None]:
        """Asks the disk for mapped rows, and raises if their files have been written in place."""
        if not located.is_mapped:
            yield
            return
        with self._chunks.watching(located.numbers[at] for at in set(located.places.tolist())):
            if not is_scan(indices if self._order is None else self._order[indices]):
                self._request(located)
            yield

    def _request(self, located: Located) -> None:
        step = -(-len(located.rows) // _PROBED_ROWS)
        if self._was_cold or arrow_paging.is_on_disk(located.items(self._columns, step)):
            self._was_cold = arrow_paging.request(located.items(self._columns))

    def fetch(self, request: Request) -> list[Pending]:
        def read(indices: np.ndarray) -> list[Arrays]:
            located = self._located(indices)
            with self._reading(located, indices):
                columns = {key: self._values(located, key, request) for key in self._columns}
            return unstack(columns, len(indices))

        pending = pending_rows(read, request.indices)
        return [then(row, self._decoded) for row in pending] if self._decoders else pending

    def _located(self, indices: np.ndarray) -> Located:
        rows = indices if self._order is None else self._order[indices]
        return locate_rows(self._chunks, self._offsets, rows, self._columns)

    def _arrays(self, located: Located, indices: np.ndarray, known: Arrays) -> Arrays:
        try:
            return {
                key: known[key] if key in known else located.as_numpy(key) for key in self._columns
            }
        except MissingValue as error:
            if len(indices) > 1:  # This raises for the row at fault.
                for number in range(len(indices)):
                    row = located.part(number, number + 1)
                    self._arrays(row, indices[number : number + 1], known)
            raise MissingValue(f"In {self.row_name(int(indices[0]))}: {error}") from None

    def _values(self, located: Located, key: str, request: Request) -> Any:
        """A column as something that `unstack` can divide into rows."""
        if key in self._decoders or request.use == "collate":
            return located.as_arrow(key).to_pylist()
        try:
            return located.as_numpy(key)
        except MissingValue as error:
            if request.use == "stack":
                raise DataError(str(error)) from None
        column = located.as_arrow(key)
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
        values = filter(None, chunk.column(key).slice(0, 16).to_pylist())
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
        if (content := self._chunks.identity()) is None:
            sample = self._located(indices := spread(len(self), 64))
            with self._reading(sample, indices):
                content = [sample.as_arrow(key).to_pylist() for key in self._columns]
        return "table", len(self), self._columns, content, *self._options.identity()


def _rows_at_once(located: Located) -> int:
    batch = located.chunks[0].batch
    return _GROUP_BYTES * len(batch) // max(batch.get_total_buffer_size(), 1)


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
