"""What `jaxdata inspect` says of a data set."""

from typing import Any

from jaxdata.cli.output import printable, table


def is_data_set(paths: list[str]) -> bool:
    """A folder with token files is not one, even if a picture or a table lies beside them."""
    from jaxdata._files.paths import is_folder, list_folder
    from jaxdata._sources.paths import holds_data_set

    if is_folder(paths[0]) and any(
        each.endswith((".bin", ".ds", ".alm")) for each in list_folder(paths[0])
    ):
        return False
    return holds_data_set(paths[0])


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
