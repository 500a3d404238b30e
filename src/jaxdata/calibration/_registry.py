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
    """A registered data set."""

    title: str
    url: str | None
    """Where to look at the data."""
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
    """Lets `build` take `name` for a data set. `options` are those of `Data` for reading it."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DataError(f"{name!r} could be taken for a path. Use letters, digits, _ and -.")
    if name in _entries and not overwrite:
        raise DataError(f"{name!r} is registered already. Give another name, or overwrite=True.")
    data = resolved(Data(data, **options))
    if given := [each for each in ROW_OPTIONS if each in data.options]:
        # `build` could not tell its own default from a choice, and would pass over the choice.
        raise DataError(
            f"A name stands for data, and {given[0]} says how rows are made. Give it to build, or "
            f"as Data({name!r}, {given[0]}=...)."
        )
    if url is None and isinstance(data.data, str) and is_hub_id(data.data):
        url = f"https://huggingface.co/datasets/{data.data}/viewer/{data.config or 'default'}"
    _entries[name] = Entry(title or name, url, data)


def registered() -> dict[str, Entry]:
    """The named data sets.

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
            f"{name!r} is no registered data set ({', '.join(_entries)}) and no path here. Give "
            "one of those, files, or a hub id as owner/name."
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
