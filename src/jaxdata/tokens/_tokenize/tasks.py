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
    """How much of the piece is read with this task."""
    warnings: tuple[str, ...] = ()
    """From reading a batch."""
    encodes: bool = True
    """False while the place to continue from is being sought."""


class TaskOutcome(NamedTuple):
    """Arrays stand for the records, since the driver looks at only a few of them."""

    encoded: Encoded
    batch: Batch
    """Without its items and records."""
    positions: np.ndarray
    """A row for each document."""
    cursors: np.ndarray | None
    """Of a slice, from whose start the positions count."""
    warnings: list[str]


class Declined(NamedTuple):
    """The driver must read the file itself from this slice on, and will meet any error there."""

    out_of_reach: bool


@dataclasses.dataclass(frozen=True)
class TokenRecipe:
    """All that turns records into tokens. Each worker is sent it once."""

    maker: ItemMaker
    tokenizer: TextTokenizer
    chat_template: str | None

    def encode(self, batch: Batch) -> Encoded:
        if self.maker.kind == "documents" or not batch.items:
            return encode_texts(self.tokenizer, batch.items, batch.records)
        return self._encoder.examples(batch.items, batch.records)

    @functools.cached_property
    def _encoder(self) -> BatchEncoder:
        """It keeps what it has learned of the template."""
        return BatchEncoder(self.tokenizer, self.chat_template)

    def __call__(self, task: TokenTask) -> TaskOutcome | Declined:
        try:
            with collected_warnings() as warnings:
                batch, cursors = self._read(task)
                encoded = self.encode(batch)
        except (NotLines, OutOfReach) as reason:
            return Declined(isinstance(reason, OutOfReach))
        except DataError:
            if isinstance(task.source, LineSlice):  # It cannot tell the line's number in the file.
                return Declined(False)
            raise
        positions = np.array([record.position for record in batch.records], np.int64)
        bare = dataclasses.replace(batch, items=[], records=[])
        return TaskOutcome(encoded, bare, positions, cursors, [*task.warnings, *warnings])

    def _read(self, task: TokenTask) -> tuple[Batch, np.ndarray | None]:
        if isinstance(task.source, Batch):
            return task.source, None
        records, cursors = task.source.read()
        maker = copy.deepcopy(self.maker)  # It remembers what it has warned of.
        return next_batch(maker, iter(records if task.encodes else ())), cursors
