"""Text records from files, hub data sets, `datasets` objects and lists, read in flat memory."""

from jaxdata.storage.records._files import FilePiece, format_of
from jaxdata.storage.records._open import names_files, open_records
from jaxdata.storage.records._pieces import Piece
from jaxdata.storage.records._record import Position, Record
from jaxdata.storage.records._records import Records

__all__ = [
    "FilePiece",
    "Piece",
    "Position",
    "Record",
    "Records",
    "format_of",
    "names_files",
    "open_records",
]
