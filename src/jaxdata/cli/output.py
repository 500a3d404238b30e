"""How commands print. Nothing is read as markup, so users' text stays text."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from rich.console import Console
from rich.text import Text

from jaxdata._util import progress


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escapes control characters, with which a file's name could drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, one line a row however long, so that `grep` works on them."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def complain(level: str, message: str) -> None:
    style = "bold red" if level == "error" else "bold yellow"
    console(stderr=True).print(Text.assemble((f"{level}: ", style), printable(message)))


def progress_bar(
    description: str, output: Console | None = None, *, in_bytes: bool = False
) -> AbstractContextManager[progress.Progress]:
    return progress.progress_bar(printable(description), output, in_bytes=in_bytes)
