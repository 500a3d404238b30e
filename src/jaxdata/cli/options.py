"""Options that several commands share."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer

from jaxdata.errors import DataError

Dtype = Annotated[
    str | None,
    typer.Option(help="The dtype of token files that do not record one. The default is uint16."),
]
Key = Annotated[
    str | None,
    typer.Option(help="The part of a checkpoint to read if it has several, such as model or ema."),
]
EosId = Annotated[
    int | None,
    typer.Option(
        help="The id that ends each document. It finds the documents in files with no index."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for scripts.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the output if it already exists.")
]

Tokenizer = Annotated[
    str,
    typer.Option(
        help="The tokenizer: a name on the Hugging Face Hub, a folder or a tokenizer.json."
    ),
]
ChatTemplate = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="A Jinja file with a chat template to use instead of the tokenizer's own.",
    ),
]
Template = Annotated[
    str | None,
    typer.Option(
        help="Build each text from a record's fields, as in '{title}: {text}'. This is the same "
        "as giving that template to --field."
    ),
]
Config = Annotated[
    str | None, typer.Option(help="The configuration (subset) of a data set on the hub.")
]
Split = Annotated[
    str | None,
    typer.Option(
        help="The split of a hub data set or of a saved DatasetDict. The default is train."
    ),
]
Revision = Annotated[
    str | None, typer.Option(help="The branch, tag or commit of a data set on the hub.")
]
Encoding = Annotated[
    str | None, typer.Option(help="The encoding of text files. The default is UTF-8.")
]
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
    """Reads the escapes in a `--field` if it is a template. A plain name is left as it is."""
    return unescaped(text) if "{" in text else text


def unescaped(text: str) -> str:
    """Reads `\\n` and `\\t`, since a line break is awkward to type in a shell."""
    parts = (part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))
    return "\\".join(parts)
