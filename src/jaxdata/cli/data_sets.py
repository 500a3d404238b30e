"""What `jaxdata inspect` says of a data set."""

from typing import Any

from jaxdata.cli.output import printable, table

_SAMPLED_ROWS = 32


def is_data_set(paths: list[str]) -> bool:
    """A folder with token files is not one, even if a picture or a table lies beside them."""
    from jaxdata._files.paths import is_folder, list_folder
    from jaxdata._sources.paths import holds_data_set

    if is_folder(paths[0]) and any(
        each.endswith((".bin", ".ds", ".alm")) for each in list_folder(paths[0])
    ):
        return False
    return holds_data_set(paths[0])


def list_columns(paths: Any) -> dict[str, Any]:
    """Shapes come from a sample of the rows. An axis whose length varies is None."""
    import numpy as np

    from jaxdata import as_source
    from jaxdata._loading.rows.converting import as_arrays
    from jaxdata._loading.rows.trees import dotted, leaves_of
    from jaxdata._loading.source import Request
    from jaxdata._util.fingerprint import spread
    from jaxdata.errors import DataError, warn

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


def describe_columns(listing: dict[str, Any]) -> str:
    rows = [
        (each["name"], each["dtype"], str(each["shape"]).replace("None", "varies"))
        for each in listing["columns"]
    ]
    lines = [table([("column", "dtype", "shape"), *rows]), "", f"{listing['rows']:,} rows"]
    if classes := listing["classes"]:
        names = ", ".join(map(str, classes[:20])) + ", ..." * (len(classes) > 20)
        lines.append(printable(f"{len(classes):,} classes: {names}"))
    return "\n".join(lines)
