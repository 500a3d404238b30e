"""Finds the columns of a data set, with their dtypes and shapes."""

from typing import Any

import numpy as np

from jaxdata._loading.rows.converting import as_arrays
from jaxdata._loading.rows.trees import dotted, leaves_of
from jaxdata._loading.source import Request
from jaxdata._sources.opening import as_source
from jaxdata._util.fingerprint import spread
from jaxdata.errors import DataError, warn

_SAMPLED_ROWS = 32


def list_columns(paths: Any) -> dict[str, Any]:
    """Shapes come from a sample of the rows. An axis whose length varies is None."""
    source, values = as_source(paths), dict[str, list[Any]]()
    indices = spread(len(source), _SAMPLED_ROWS)
    for index, pending in zip(
        indices.tolist(), source.fetch(Request.of(indices)._replace(use="transform")), strict=True
    ):
        try:
            row = leaves_of(as_arrays(pending()))
        except DataError as error:
            warn(f"In {source.row_name(index)}: {error}")
            continue
        for path, value in row.items():
            is_null = not np.ndim(value) and np.asarray(value).item() is None
            values.setdefault(dotted(path), []).extend([] if is_null else [value])
    columns = []
    for name, found in values.items():
        arrays = [np.asarray(each) for each in found] or [np.asarray(None)]
        first = max(arrays, key=np.size)
        sizes = zip(*(each.shape for each in arrays if each.ndim == first.ndim), strict=True)
        dtype = (
            type(first.flat[0]).__name__
            if first.dtype.hasobject and first.size
            else first.dtype.name
        )
        columns.append(
            {
                "name": name,
                "dtype": dtype,
                "shape": [each[0] if len(set(each)) == 1 else None for each in sizes],
            }
        )
    return {"rows": len(source), "columns": columns, "classes": getattr(source, "classes", [])}
