"""What a strategy is given, and the rows that it makes."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from jaxdata.calibration._documents import Document
from jaxdata.calibration._encoder import DocumentEncoder, Supply
from jaxdata.calibration._sampling import Sampler

_CHARACTERS_A_TOKEN = 6  # A generous guess, for how much to read at first.


class Row(NamedTuple):
    ids: np.ndarray
    documents: list[Document]
    """The documents that no earlier row has used. For a window, all those that it touches."""
    is_cut: bool = False
    continued: Document | None = None
    """The document that began in an earlier row, if this row starts with the rest of it."""


class TooLittle(Exception):
    """Its argument says what was found and what is needed."""


@dataclasses.dataclass
class Job:
    sampler: Sampler
    encoder: DocumentEncoder
    rows: int
    length: int
    min_length: int
    limit: int | None
    name: str

    def __post_init__(self) -> None:
        self.supply = Supply(self.encoder, self.min_length)

    def documents(self, tokens: int) -> Generator[Document]:
        with contextlib.closing(self.sampler.documents(tokens * _CHARACTERS_A_TOKEN)) as documents:
            yield from itertools.islice(documents, self.limit and min(self.limit, sys.maxsize))
