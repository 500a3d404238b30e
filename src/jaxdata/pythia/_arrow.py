"""Builds a `datasets.Dataset` of tensors, without making a Python object for each value."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata._files.destinations import new_file
from jaxdata.errors import DataError, require
from jaxdata.pythia._runs.choosing import Key


def as_dataset(
    places: Sequence[tuple[Key, str]],
    arrays: Iterable[np.ndarray],
    fingerprint: str,
    path: str | None,
    overwrite: bool,
) -> Any:
    datasets, arrow = (require(name, "hf", "to_dataset") for name in ("datasets", "pyarrow"))

    def batches() -> Iterable[Any]:
        schema = None
        for (key, layer), array in zip(places, arrays, strict=True):
            if array.dtype.kind == "c":
                raise DataError(f"{layer!r} is {array.dtype}, which Arrow cannot hold. Omit it.")
            columns: dict[str, Any] = {"checkpoint_step": [key.step], "layer_name": [layer]}
            if key.gradient_step is not None:
                columns["gradient_step"] = [key.gradient_step]
            batch = arrow.record_batch(columns | {"data": _nested(arrow, array)})
            if batch.schema != (schema := schema or batch.schema):
                raise DataError(
                    f"{layer!r} at step {key.step} differs from the first record in rank or "
                    "dtype, but a column must have one type. Choose matching layers with layers=."
                )
            yield batch

    if path is None:
        table = datasets.table.InMemoryTable(arrow.Table.from_batches(list(batches())))
        return datasets.Dataset(table, fingerprint=fingerprint)
    with new_file(path, overwrite=overwrite) as stream:
        writer = None
        for batch in batches():
            writer = writer or arrow.ipc.new_stream(stream, batch.schema)
            writer.write(batch)
        if writer:
            writer.close()
    return datasets.Dataset.from_file(path)


def _nested(arrow: Any, array: np.ndarray) -> Any:
    """Converts an array to a single Arrow row of nested lists."""
    if array.dtype.kind == "V" or array.dtype == np.float16:  # bfloat16 and the like.
        array = array.astype(np.float32)
    values = arrow.array(array.reshape(-1))
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        values = arrow.ListArray.from_arrays(offsets.astype(np.int32), values)
    return values
