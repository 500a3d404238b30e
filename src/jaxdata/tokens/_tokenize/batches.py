"""Gathers records into batches for the tokenizer, and counts those that are skipped."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

from jaxdata._text.records.record import Record
from jaxdata.tokens._tokenize.items import Item, ItemMaker, Skipped

CHARACTERS = (1 << 18) * max(os.cpu_count() or 1, 2)
"""The characters in a batch: enough to keep every core busy. The output does not depend on it."""
_RECORD_COST = 64  # So that a batch of tiny records is bounded too.

Counts: TypeAlias = dict[str, int]


@dataclasses.dataclass
class Batch:
    """Items to tokenize. The lists have one entry for each item, and so two for a pair.

    `records` are kept only for their place in the input, without their fields.
    """

    items: list[Item] = dataclasses.field(default_factory=list)
    records: list[Record] = dataclasses.field(default_factory=list)
    skipped_before: list[Counts] = dataclasses.field(default_factory=list)
    """The counts of skipped records as they stood at each item, in case a shard ends there."""
    skipped: Counts = dataclasses.field(default_factory=dict)
    first_skipped: Record | None = None
    last: Record | None = None
    """The last record that was read, even if it was skipped. None if the input had ended."""


def next_batch(maker: ItemMaker, records: Iterator[Record], size: float = float("inf")) -> Batch:
    """Takes records until they have about `size` characters."""
    batch = Batch()
    for record in records:
        # Unused fields may be far larger than the text.
        batch.last = place = Record(None, *record[1:])
        try:
            items = maker.items(record)
        except Skipped as skip:
            batch.first_skipped = batch.first_skipped or place
            batch.skipped = sum_counts(batch.skipped, {str(skip): 1})
            continue
        for item in items:
            batch.items.append(item)
            batch.records.append(place)
            batch.skipped_before.append(batch.skipped)
            size -= _characters(item) + _RECORD_COST
        if size <= 0:
            break
    return batch


def sum_counts(counts: Counts, more: Counts) -> Counts:
    return counts | {reason: counts.get(reason, 0) + count for reason, count in more.items()}


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_characters, value.values())) + _RECORD_COST
    return sum(map(_characters, value)) if isinstance(value, list | tuple) else 0
