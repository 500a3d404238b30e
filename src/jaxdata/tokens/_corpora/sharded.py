"""The corpus that is made of shards."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata._files.columns import Part, join
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.ranges import offsets_of
from jaxdata._util.tokenizer_identity import (
    TokenizerNote,
    tokenizer_difference,
    warn_of_other_tokenizers,
)
from jaxdata.errors import DataError
from jaxdata.tokens._corpora.corpus import Corpus, mark_last_tokens
from jaxdata.tokens._formats.shard import Kind, Shard

_WHERE_NOT_STORED: dict[str, np.generic] = {
    "loss_mask": np.uint8(1),
    "target_weights": np.float32(1),
    "segment_starts": np.uint8(0),
}


class ShardedCorpus(Corpus):
    """A corpus of shards, one for each file, joined in order."""

    def __init__(self, shards: Sequence[Shard], eos_id: int | None) -> None:
        _check_alike(shards)
        keys = dict.fromkeys(key for shard in shards for key in shard.columns)
        columns = {key: join([_part(shard, key) for shard in shards]) for key in keys}
        others = f" and {len(shards) - 1:,} more" if len(shards) > 1 else ""
        kind: Kind = next(
            (shard.kind for shard in shards if shard.kind != "documents"), "documents"
        )
        values = {key: np.concatenate([s.values[key] for s in shards]) for key in shards[0].values}
        super().__init__(shards[0].name + others, columns, eos_id, kind, values)
        self.shards = shards
        self.tokenizer = _common_tokenizer(shards)
        self._offsets = offsets_of([len(shard.tokens) for shard in shards])
        self._indexed = all(shard.index for shard in shards)
        self._scanned_alike = not any(
            shard.index or shard.eos_leads != shards[0].eos_leads for shard in shards
        )

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        return fingerprint([shard.stream_fingerprint for shard in self.shards])

    @functools.cached_property
    def fingerprint(self) -> str:
        boundaries = [
            ("index", shard.index.count, shard.index.identity())
            if shard.index
            else ("scan", self.eos_id, shard.eos_leads)
            for shard in self.shards
        ]
        return fingerprint(self.stream_fingerprint, boundaries)

    @functools.cached_property
    def stamp(self) -> str | None:
        if not all(shard.files for shard in self.shards):
            return None
        return fingerprint([file.stamp for shard in self.shards for file in shard.files])

    def _find_ends(self) -> Iterator[np.ndarray]:
        for shard, offset in zip(self.shards, self._offsets[:-1], strict=True):
            for ends in shard.document_ends(self.eos_id):
                yield ends + offset

    def sequence_ends(self) -> np.ndarray:
        if not self._indexed:
            return self.ends
        starts = zip(self.shards, self._offsets[:-1], strict=True)
        ends = (x + at for shard, at in starts if shard.index for x in shard.index.sequence_ends())
        return np.concatenate([np.empty(0, np.int64), *ends])

    def last_tokens(self, starts: np.ndarray, windows: np.ndarray) -> np.ndarray:
        if not self._scanned_alike:
            return super().last_tokens(starts, windows)
        # The end-of-text ids are in the windows themselves, so the corpus need not be scanned.
        marks = mark_last_tokens(self._offsets, starts, windows.shape[1] - 1)
        if self.eos_id is not None:
            marks |= (
                windows[:, 1:] if self.shards[0].eos_leads else windows[:, :-1]
            ) == self.eos_id
        return marks

    def __len__(self) -> int:
        return self._indexed_count if self._indexed else super().__len__()

    @functools.cached_property
    def _indexed_count(self) -> int:
        return sum(shard.index.count for shard in self.shards if shard.index) // self.sides


def _part(shard: Shard, key: str) -> Part:
    if key in shard.columns:
        return shard.columns[key]
    return np.broadcast_to(_WHERE_NOT_STORED[key], len(shard.tokens))


def _common_tokenizer(shards: Sequence[Shard]) -> TokenizerNote | None:
    """The tokenizer that the shards name. Warns if they differ in it or in the end-of-text id."""
    warn_of_other_tokenizers(
        {shard.name: {**(shard.tokenizer or {}), "eos_id": shard.eos_id} for shard in shards}
    )
    notes = list({repr(s.tokenizer): s.tokenizer for s in shards if s.tokenizer}.values())
    if any(itertools.starmap(tokenizer_difference, itertools.combinations(notes, 2))):
        return None
    return max(notes, key=len, default=None)


def _check_alike(shards: Sequence[Shard]) -> None:
    def content(shard: Shard) -> str:
        what = "pairs" if shard.kind == "pairs" else "documents"
        what += " with target_ids" * ("target_ids" in shard.columns)
        return what + " and reference log-probabilities" * bool(shard.values)

    for shard in shards:
        if content(shard) != content(shards[0]):
            raise DataError(
                f"{shard.name} holds {content(shard)}, but {shards[0].name} holds "
                f"{content(shards[0])}. Load them separately; jaxdata.mix can join their rows."
            )
