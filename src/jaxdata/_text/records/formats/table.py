"""The table of record formats. A new format is one module, and one line here for each suffix."""

import os

from jaxdata._files.decoding import COMPRESSIONS
from jaxdata._files.file import File
from jaxdata._text.records.file_piece import FilePiece
from jaxdata._text.records.formats.csv_file import CsvFile
from jaxdata._text.records.formats.json_file import JsonFile
from jaxdata._text.records.formats.parquet_file import ParquetFile
from jaxdata._text.records.formats.text_file import ParagraphFile, TextFile, WholeFile
from jaxdata.errors import DataError

FORMATS: dict[str, type[FilePiece]] = {
    ".txt": TextFile,
    ".text": TextFile,
    ".jsonl": JsonFile,
    ".ndjson": JsonFile,
    ".json": JsonFile,
    ".csv": CsvFile,
    ".tsv": CsvFile,
    ".parquet": ParquetFile,
}

DOCUMENTS: dict[str, type[FilePiece]] = {
    "line": TextFile,
    "paragraph": ParagraphFile,
    "file": WholeFile,
}
"""The readers of plain text, by the value of the `document` option."""

_SOURCE_SUFFIXES = """
    md markdown mdx rst adoc org tex html htm xml css scss vue svelte
    py pyi pyx js jsx mjs cjs ts tsx java kt kts scala groovy clj cs fs swift dart go rs zig nim
    c h cc cpp cxx hh hpp hxx cu cuh m mm f f90 asm s v sv vhd sol
    rb php pl pm lua r jl hs ml mli ex exs erl el lisp scm lean
    sh bash zsh ps1 bat sql proto graphql cmake mk tf yaml yml toml
"""
_SOURCE = frozenset(f".{each}" for each in _SOURCE_SUFFIXES.split())
"""The suffixes of source code and markup.

Changing them would change which files of a folder a saved calibration recipe reads.
"""


def format_of(path: str) -> type[FilePiece] | None:
    return FORMATS.get(_suffix(path))


def is_source(path: str) -> bool:
    """Whether it is named like source code or markup, whose lines belong together."""
    return _suffix(path) in _SOURCE


def is_plain_text(path: str) -> bool:
    return is_source(path) or format_of(path) is TextFile


def _suffix(path: str) -> str:
    stem, suffix = os.path.splitext(path.lower())
    if suffix in COMPRESSIONS and not stem.endswith(".parquet"):  # That has its own compression.
        suffix = os.path.splitext(stem)[1]
    return suffix


def open_piece(
    file: File, encoding: str | None, quoting: bool | None, document: str | None = None
) -> FilePiece:
    format = WholeFile if is_source(file.path) else format_of(file.path)
    if document is not None and format in (None, TextFile, WholeFile):
        format = DOCUMENTS[document]
    if format is None:
        raise DataError(
            f"{file.path} has no known format. Its name must end in {', '.join(FORMATS)} or as "
            f"that of source code or Markdown, and may go on with {', '.join(COMPRESSIONS)}. "
            "Unpack or convert it, or rename it if it is one of those. If it is plain text, say "
            "what a document is with document='file', 'paragraph' or 'line' (--document)."
            + " If save_to_disk wrote it, give the folder."
            * file.name.endswith(".arrow")
        )
    return format(file, encoding, quoting)
