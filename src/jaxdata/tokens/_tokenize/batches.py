"""Gathers records into batches for the tokenizer, and counts those that are skipped."""

import dataclasses
import os
from collections.abc import Iterable, Iterator

from jaxdata._text.records.record import Record
from jaxdata.tokens._tokenize.items import Completion, Item, ItemMaker, Skipped

CHARACTERS = (1 << 18) * max(os.cpu_count() or 1, 2)
"""In a batch: enough to keep every core busy. The output does not depend on it."""
_RECORD_COST = 64  # So that a batch of tiny records is bounded too.


@dataclasses.dataclass
class Batch:
    """The lists run alike: a pair has two entries in each."""

    items: list[Item] = dataclasses.field(default_factory=list)
    records: list[Record] = dataclasses.field(default_factory=list)
    skipped: list[dict[str, int]] = dataclasses.field(default_factory=list)
    """The counts as they stood at each record, for a shard that ends there."""


class Batcher:
    def __init__(self, maker: ItemMaker, skipped: dict[str, int]) -> None:
        self._maker = maker
        self.skipped = skipped
        self.first_skipped: Record | None = None
        self.last: Record | None = None

    def batches(self, records: Iterable[Record]) -> Iterator[Batch]:
        batch, size = Batch(), 0
        for record in records:
            self.last = record
            try:
                items = self._maker.items(record)
            except Skipped as skip:
                self.first_skipped = self.first_skipped or record
                self.skipped = self.skipped | {str(skip): self.skipped.get(str(skip), 0) + 1}
                continue
            place = Record(None, *record[1:])  # Unused fields may be far larger than the text.
            for item in items:
                batch.items.append(item)
                batch.records.append(place)
                batch.skipped.append(self.skipped)
                size += _characters(item) + _RECORD_COST
            if size >= CHARACTERS:
                yield batch
                batch, size = Batch(), 0
        if batch.items:
            yield batch


def _characters(item: Item) -> int:
    if isinstance(item, str):
        return len(item)
    if isinstance(item, Completion):
        return len(item.text)
    return sum(len(message["content"]) + _RECORD_COST for message in item.messages)
