"""The table of data set formats. A new format is one module, and one line here."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxdata._files.file import File
from jaxdata._loading.source import BaseSource
from jaxdata._sources import images
from jaxdata._sources.formats.array_record import open_array_records
from jaxdata._sources.formats.arrow_files import open_arrow
from jaxdata._sources.formats.npz import open_npz
from jaxdata._sources.formats.parquet import open_parquet
from jaxdata._sources.formats.webdataset import TarSource
from jaxdata._sources.options import SourceOptions


class SourceFormat(NamedTuple):
    name: str
    ending: str
    """A regular expression for how its files' names end, in any case."""
    open: Callable[[Sequence[File], str, SourceOptions], BaseSource] | None
    """Takes the files, and a name for errors. None for images, which are too many for `File`s."""


IMAGES = SourceFormat("images", "|".join(map(re.escape, images.SUFFIXES)), None)
FORMATS = (
    SourceFormat("Parquet", r"\.(parquet|parq|pq)", open_parquet),
    SourceFormat("Arrow", r"\.(arrows?|feather|ipc)", open_arrow),
    SourceFormat(".npz", r"\.npz", open_npz),
    SourceFormat("ArrayRecord", r"\.array_?record(-[0-9]+-of-[0-9]+)?", open_array_records),
    SourceFormat("WebDataset", r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz)", TarSource),
    IMAGES,
)
_ENDINGS = re.compile(
    "|".join(f"(?P<f{number}>{each.ending})$" for number, each in enumerate(FORMATS)), re.IGNORECASE
)


def source_format_of(path: str) -> SourceFormat | None:
    match = _ENDINGS.search(path, path.rfind("/") + 1)
    return FORMATS[int(str(match.lastgroup)[1:])] if match else None
