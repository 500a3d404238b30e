"""Where shards end. That depends on the records alone, never on how they were batched."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxdata._util.ranges import offsets_of
from jaxdata.tokens._tokenize.driver import Bookmark, PlacedOutcome
from jaxdata.tokens._tokenize.encoder import Encoded


class ShardPart(NamedTuple):
    """Consecutive whole records that go into one shard."""

    encoded: Encoded
    shard_end: Bookmark | None
    """Where to continue, if these records fill the shard. Otherwise None."""


def cut_at_shards(
    results: Iterable[PlacedOutcome], shard_tokens: int, step: int
) -> Iterator[ShardPart]:
    """Cuts results where shards end. `step` is the documents in a record, which stay together."""
    room = shard_tokens
    for result in results:
        ids, lengths, mask = result.outcome.encoded
        offsets = offsets_of(lengths)[::step]
        start, count = 0, len(offsets) - 1
        while start < count:
            stop = min(int(offsets.searchsorted(offsets[start] + room)), count)
            own = slice(offsets[start], offsets[stop])
            room -= int(own.stop - own.start)
            encoded = Encoded(
                ids[own], lengths[start * step : stop * step], None if mask is None else mask[own]
            )
            yield ShardPart(encoded, result.after(stop * step - 1) if room <= 0 else None)
            start, room = stop, room if room > 0 else shard_tokens
