"""Options that several commands share."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated

import typer

from jaxdata.errors import DataError

Dtype = Annotated[
    str | None, typer.Option(help="The dtype of files that do not record one; uint16 by default.")
]
Key = Annotated[
    str | None, typer.Option(help="The part of a checkpoint to read, where it has several.")
]
EosId = Annotated[
    int | None, typer.Option(help="The end-of-text id, to find documents in files with no index.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]

Tokenizer = Annotated[str, typer.Option(help="A hub name, a folder or a tokenizer.json.")]
ChatTemplate = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="A Jinja file, instead of the tokenizer's."),
]
Config = Annotated[str | None, typer.Option(help="Of a hub data set.")]
Split = Annotated[str | None, typer.Option(help="Of a hub data set; train by default.")]
Revision = Annotated[str | None, typer.Option(help="Of a hub data set.")]
Encoding = Annotated[str | None, typer.Option(help="Of text files; UTF-8 by default.")]
Quoting = Annotated[
    bool | None, typer.Option(help="Whether quotes in CSV and TSV enclose cells, or are just text.")
]


@dataclasses.dataclass(frozen=True)
class _Typed:
    """A path as it was typed. `Path` would take one of the slashes from a URL."""

    text: str

    def __fspath__(self) -> str:
        return self.text


def one_or_paths(inputs: list[str]) -> str | list[os.PathLike[str]]:
    """One input may be a name. Several are paths, and must not be taken for a list of texts."""
    return inputs[0] if len(inputs) == 1 else list(map(_Typed, inputs))


def read_template(path: Path | None) -> str | None:
    if path is None:
        return None
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save the template as UTF-8.") from None


def unescaped(text: str) -> str:
    """A line break is awkward to type in a shell."""
    parts = (part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))
    return "\\".join(parts)
