"""What a worker does. A task writes nothing and leaves no state, so it is safe to repeat."""

import copy
import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxdata._text.records.line_index import NotLines
from jaxdata._text.records.slices import LineSlice, OutOfReach, Slice
from jaxdata.errors import DataError, collected_warnings
from jaxdata.tokens._tokenize.batches import Batch, next_batch
from jaxdata.tokens._tokenize.encoder import BatchEncoder, Encoded
from jaxdata.tokens._tokenize.items import ItemMaker
from jaxdata.tokens._tokenize.texts import encode_texts
from jaxdata.tokens._tokenize.tokenizer import TextTokenizer


@dataclasses.dataclass(frozen=True)
class TokenTask:
    source: Slice | Batch
    """A slice for the worker to read, or what the driver has read."""
    piece: int
    done: int
    """How much of the piece has been read once this task is done, for the progress bar."""
    warnings: tuple[str, ...] = ()
    """The warnings that the driver met while it read the batch."""
    encodes: bool = True
    """False if the task only counts records, to find the place where a stopped run continues."""


class TaskOutcome(NamedTuple):
    """What a task returns. Records come as rows of arrays, since the driver needs only a few."""

    encoded: Encoded
    batch: Batch
    """The batch, without its items and records."""
    positions: np.ndarray
    """The `Position` of each document's record, as a row."""
    cursors: np.ndarray | None
    """For a slice, the `Cursor` after each record. Positions then count from the slice's start."""
    warnings: list[str]


class Declined(NamedTuple):
    """A worker's answer if it cannot read its slice, or finds an error in it.

    The driver must then read the file itself from this slice on. It meets any error again there,
    and can give the line's number in the whole file.
    """

    out_of_reach: bool


@dataclasses.dataclass(frozen=True)
class TokenRecipe:
    """Everything that is needed to turn records into tokens. Each worker is sent it once."""

    maker: ItemMaker
    tokenizer: TextTokenizer
    chat_template: str | None

    def encode(self, batch: Batch) -> Encoded:
        if self.maker.kind == "documents" or not batch.items:
            return encode_texts(self.tokenizer, batch.items, batch.records)
        return self._encoder.examples(batch.items, batch.records)

    @functools.cached_property
    def _encoder(self) -> BatchEncoder:
        """One encoder for all batches, since it caches what it learns of the chat template."""
        return BatchEncoder(self.tokenizer, self.chat_template)

    def __call__(self, task: TokenTask) -> TaskOutcome | Declined:
        try:
            with collected_warnings() as warnings:
                batch, cursors = self._read(task)
                encoded = self.encode(batch)
        except (NotLines, OutOfReach) as reason:
            return Declined(isinstance(reason, OutOfReach))
        except DataError:
            if isinstance(task.source, LineSlice):  # A slice does not know its lines' numbers.
                return Declined(False)
            raise
        positions = np.array([record.position for record in batch.records], np.int64)
        bare = dataclasses.replace(batch, items=[], records=[])
        return TaskOutcome(encoded, bare, positions, cursors, [*task.warnings, *warnings])

    def _read(self, task: TokenTask) -> tuple[Batch, np.ndarray | None]:
        if isinstance(task.source, Batch):
            return task.source, None
        records, cursors = task.source.read()
        maker = copy.deepcopy(self.maker)  # A copy, since it remembers its warnings.
        return next_batch(maker, iter(records if task.encodes else ())), cursors
