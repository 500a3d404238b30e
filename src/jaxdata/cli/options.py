"""Options that several commands share."""

from typing import Annotated

import typer

Dtype = Annotated[
    str | None, typer.Option(help="The dtype of files that do not record one; uint16 by default.")
]
Key = Annotated[
    str | None, typer.Option(help="The part of a checkpoint to read, where it has several.")
]
EosId = Annotated[
    int | None, typer.Option(help="The end-of-text id, to find documents in files with no index.")
]
