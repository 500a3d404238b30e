"""Options that several commands share."""

import dataclasses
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
Template = Annotated[str | None, typer.Option(help="Another spelling of a template in --field.")]
Config = Annotated[str | None, typer.Option(help="Of a hub data set.")]
Split = Annotated[
    str | None, typer.Option(help="Of a hub data set or a saved DatasetDict; train by default.")
]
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
    from jaxdata._files.decoding import as_text

    if path is None:
        return None
    try:
        with as_text(path.open("rb")) as text:
            return text.read()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save the template as UTF-8.") from None


def field_name(text: str) -> str:
    """Only in a template does a backslash escape anything."""
    return unescaped(text) if "{" in text else text


def unescaped(text: str) -> str:
    """Reads `\\n` and `\\t`, since a line break is awkward to type in a shell."""
    parts = (part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))
    return "\\".join(parts)
