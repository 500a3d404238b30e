"""Where shards end. That depends on the records alone, never on how they were batched."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxdata._text.records.record import Record
from jaxdata._util.ranges import offsets_of
from jaxdata.tokens._tokenize.batches import Batch
from jaxdata.tokens._tokenize.encoder import Encoded


class Stretch(NamedTuple):
    """Whole records that go into one shard."""

    encoded: Encoded
    last: Record
    skipped: dict[str, int]
    fills_shard: bool


def cut_at_shards(
    results: Iterable[tuple[Batch, Encoded]], shard_tokens: int, step: int
) -> Iterator[Stretch]:
    """`step` is the count of documents in a record, which stay together."""
    room = shard_tokens
    for batch, (ids, lengths, mask) in results:
        offsets = offsets_of(lengths)[::step]
        start, count = 0, len(offsets) - 1
        while start < count:
            stop = min(int(offsets.searchsorted(offsets[start] + room)), count)
            own = slice(offsets[start], offsets[stop])
            room -= int(own.stop - own.start)
            encoded = Encoded(
                ids[own], lengths[start * step : stop * step], None if mask is None else mask[own]
            )
            last = stop * step - 1
            yield Stretch(encoded, batch.records[last], batch.skipped[last], room <= 0)
            start, room = stop, room if room > 0 else shard_tokens
