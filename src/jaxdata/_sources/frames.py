"""Tables that are already open: `datasets.Dataset`s, Arrow tables and data frames."""

import dataclasses
import sys
from typing import Any

import numpy as np

from jaxdata._files.find import find_file
from jaxdata._loading.source import BaseSource, Pending, Request
from jaxdata._sources.arrays import open_arrays
from jaxdata._sources.arrow_values import arrow
from jaxdata._sources.chunks import LoadedChunks, MappedPart
from jaxdata._sources.objects import ObjectSource
from jaxdata._sources.options import SourceOptions
from jaxdata._sources.tables import TableSource
from jaxdata._util.fingerprint import spread
from jaxdata.errors import DataError

_PLAIN_FEATURES = (
    "Value",
    "ClassLabel",
    "List",
    "LargeList",
    "Array2D",
    "Array3D",
    "Array4D",
    "Array5D",
    "Translation",
)
_UNKNOWN = object()


class DatasetSource(TableSource):
    """A `Dataset`'s own table, read without its formatting."""

    def __init__(self, dataset: Any, options: SourceOptions, order: np.ndarray | None) -> None:
        shown = dataset.format["columns"]
        hidden = shown is not None and not dataset.format["output_all_columns"]
        columns = [name for name in dataset.column_names if not hidden or name in shown]
        chosen = dataclasses.replace(options, columns=options.columns or tuple(columns))
        self._rows = ObjectSource(dataset, SourceOptions(options.columns))
        self._given = options
        self._is_formatted = dataset.format["type"] is not None and not options.identity()
        modes = {
            name: dataset.features[name].mode
            or ("RGB" if options.size else _usual_mode(dataset, name))
            for name in columns
            if _is_image(dataset.features[name])
        }
        chunks = LoadedChunks(dataset.data, "The Dataset", _mapped_parts(dataset.data))
        super().__init__(chunks, chosen, order, modes)

    def fetch(self, request: Request) -> list[Pending]:
        """A collate gets rows as the `Dataset` formats them, since it was written for those."""
        as_formatted = self._is_formatted and request.use == "collate"
        return self._rows.fetch(request) if as_formatted else super().fetch(request)

    def _identity(self) -> tuple[object, ...]:
        """The same as an `ObjectSource` would have, because saved states hold that fingerprint."""
        return *self._rows._identity(), *self._given.identity()


def open_dataset(dataset: Any, options: SourceOptions) -> BaseSource:
    """Reads a `Dataset`'s table directly, unless it transforms rows or decodes more than images."""
    is_plain = dataset.format["type"] != "custom" and not dataset.format["format_kwargs"]
    wanted = options.columns or dataset.column_names
    features = [each for name, each in dataset.features.items() if name in wanted]
    if dataset.format["type"] == "torch" and any(map(_is_image, features)):  # Channels go first.
        is_plain = is_plain and bool(options.size or options.mode)
    # `select`, `shuffle` and `filter` leave the table alone, and note its rows in this attribute.
    mapping: Any = getattr(dataset, "_indices", _UNKNOWN)
    if (
        mapping is _UNKNOWN
        or not is_plain
        or not all(_is_image(each) or _is_plain(each) for each in features)
    ):
        return ObjectSource(dataset, options)
    order = None if mapping is None else mapping.column(0).to_numpy().astype(np.int64)
    return DatasetSource(dataset, options, order)


def _mapped_parts(table: Any) -> list[MappedPart]:
    """A table that was joined from others has them as `blocks`: a line for each run of rows."""
    parts = []
    for line in getattr(table, "blocks", [[table]]):
        found = (find_file(block.path) for block in line if hasattr(block, "path"))
        parts.append(MappedPart(line[0].num_rows, list(filter(None, found))))
    return parts


def _is_image(feature: Any) -> bool:
    return type(feature).__name__ == "Image" and feature.decode


def _is_plain(feature: Any) -> bool:
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    if not getattr(feature, "decode", True):
        return True
    inner = getattr(feature, "feature", {})
    return type(feature).__name__ in _PLAIN_FEATURES and _is_plain(inner)


def _usual_mode(dataset: Any, name: str) -> str:
    """Images of one size and mode, such as MNIST's, keep their values as `datasets` gives them."""
    try:
        sample = dataset.with_format(None, [name])[spread(len(dataset), 8).tolist()][name]
        forms = {(each.size, each.mode) for each in sample}
    except (OSError, ValueError, SyntaxError, AttributeError):  # A bad or null image.
        return "RGB"
    return "stored" if len(forms) == 1 and forms.pop()[1] != "RGB" else "RGB"


def is_frame(data: Any) -> bool:
    """An Arrow table or record batch, or a data frame of pandas, Polars or the like."""
    return (
        hasattr(data, "__arrow_c_stream__")
        and hasattr(data, "columns")
        and hasattr(data, "__len__")
    )


def open_frame(frame: Any, options: SourceOptions) -> BaseSource:
    pandas, name = sys.modules.get("pandas"), f"The {type(frame).__name__}"
    if not (pandas and isinstance(frame, pandas.DataFrame)):
        table = frame.to_arrow() if hasattr(frame, "to_arrow") else arrow().table(frame)
        return TableSource(LoadedChunks(table, name), options)
    if not frame.columns.is_unique:
        raise DataError(f"{name} has two columns of one name. Rename one.")
    frame = frame[options.chosen(list(frame.columns), name)]
    options = dataclasses.replace(options, columns=None)
    try:
        table = arrow().Table.from_pandas(frame, preserve_index=False)
    except (ImportError, ValueError, TypeError, NotImplementedError):  # Such as cells of matrices.
        return open_arrays({key: _values(frame[key]) for key in frame.columns}, options)
    return TableSource(LoadedChunks(table, name), options)


def _values(column: Any) -> np.ndarray:
    """A column as an array. A missing integer or text is None, where pandas would use NaN."""
    if column.hasnans and column.dtype.kind not in "fcMm":
        return column.to_numpy(object, na_value=None)
    return column.to_numpy()
