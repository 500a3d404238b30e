"""The table of record formats. A new format is one module, and one line here for each suffix."""

import os

from jaxdata._files.decoding import COMPRESSIONS
from jaxdata._files.file import File
from jaxdata._text.records.file_piece import FilePiece
from jaxdata._text.records.formats.csv_file import CsvFile
from jaxdata._text.records.formats.json_file import JsonFile
from jaxdata._text.records.formats.parquet_file import ParquetFile
from jaxdata._text.records.formats.text_file import TextFile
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


def format_of(path: str) -> type[FilePiece] | None:
    stem, suffix = os.path.splitext(path.lower())
    if suffix in COMPRESSIONS and not stem.endswith(".parquet"):  # That has its own compression.
        suffix = os.path.splitext(stem)[1]
    return FORMATS.get(suffix)


def open_piece(file: File, encoding: str | None, quoting: bool | None) -> FilePiece:
    if (format := format_of(file.path)) is None:
        raise DataError(
            f"{file.path} has no known format. Its name must end in {', '.join(FORMATS)}, "
            f"and that of a text file may go on with {', '.join(COMPRESSIONS)}. Unpack or convert "
            "it, or rename it if it is one of those."
            + " Of a Dataset that save_to_disk wrote, give the folder."
            * file.name.endswith(".arrow")
        )
    return format(file, encoding, quoting)
