"""Data sets that go by a short name."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.paths import is_glob
from jaxdata._text.records.formats.table import format_of, is_source
from jaxdata.calibration._data import ROW_OPTIONS, Data
from jaxdata.errors import DataError

_NAME = re.compile(r"\w[\w-]*")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A data set that has a short name, as `registered` lists it.

    Attributes:
        title: A description for people to read.
        url: A web page on which to look at the data, or None.
        data: The data set, with the options for reading it.
    """

    title: str
    url: str | None
    data: Data


_entries: dict[str, Entry] = {}


def register(
    name: str,
    data: Any,
    *,
    title: str | None = None,
    url: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Gives a data set a short name, which `build` then accepts in this process.

    Args:
        name: The name, made of letters, digits, `_` and `-`.
        data: The data set, in any form that `build` takes for a single one.
        title: A description for people to read. The default is the name.
        url: A web page on which to look at the data. For a hub data set, the default is its viewer.
        overwrite: Whether to replace a name that is already registered.
        options: Options of `Data` that say how the data is read, such as `field` or `config`.
            `strategy`, `separator` and `min_length` are not allowed, since they say how rows are
            made.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DataError(f"{name!r} could be taken for a path. Use letters, digits, _ and -.")
    if name in _entries and not overwrite:
        raise DataError(f"{name!r} is registered already. Give another name, or overwrite=True.")
    data = resolved(Data(data, **options))
    if given := [each for each in ROW_OPTIONS if each in data.options]:
        # The name's option would silently override one that the user gives to `build`.
        raise DataError(
            f"A name stands for data, and {given[0]} says how rows are made. Give it to build, or "
            f"as Data({name!r}, {given[0]}=...)."
        )
    if url is None and isinstance(data.data, str) and is_hub_id(data.data):
        url = f"https://huggingface.co/datasets/{data.data}/viewer/{data.config or 'default'}"
    _entries[name] = Entry(title or name, url, data)


def registered() -> dict[str, Entry]:
    """Returns a dict from each registered name to its `Entry`.

    >>> registered()["c4"].url
    'https://huggingface.co/datasets/allenai/c4/viewer/en'
    """
    return dict(_entries)


def resolved(data: Data) -> Data:
    """Replaces a registered name by what it stands for, and names of folders by paths."""
    name = data.data
    if _lists_folders(name):
        return Data([each if "://" in str(each) else Path(each) for each in name], **data.options)
    if isinstance(name, Data):
        return resolved(Data(name.data, **data.options).overridden(name.options))
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        return data
    if name in _entries:
        return _entries[name].data.overridden(data.options)
    if not os.path.lexists(name):
        raise DataError(
            f"{name!r} is not a registered data set ({', '.join(_entries)}) or an existing path. "
            "Give one of those names, files, or a hub id as owner/name."
        )
    return data


def _lists_folders(data: Any) -> bool:
    """Whether a list has a folder in it, and nothing that could only be a document's text."""

    def is_path(each: Any) -> bool:
        if not isinstance(each, str):
            return isinstance(each, os.PathLike)
        is_named_so = format_of(each) or is_source(each) or (is_glob(each) and " " not in each)
        return "\n" not in each and bool(is_named_so or os.path.exists(each))

    is_list = isinstance(data, list | tuple)
    return is_list and all(map(is_path, data)) and any(map(os.path.isdir, data))


register("wikitext", "Salesforce/wikitext", config="wikitext-103-raw-v1", title="WikiText-103")
register("c4", "allenai/c4", config="en", title="C4, English web text")
register("code", "bigcode/the-stack", field="content", title="The Stack, source code (gated)")
