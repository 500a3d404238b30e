"""Draws documents with a seed. Saved recipes depend on these choices, so none may change."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from jaxdata._loading.permutation import keys_for, permute
from jaxdata._text.records.record import Record
from jaxdata._text.records.records import Records
from jaxdata._util.ranges import join_ranges
from jaxdata.calibration._documents import Cleaner, Document

Run: TypeAlias = list[Document]
"""Documents that are consecutive in the data."""

POOL_CHARACTERS = 1 << 25
POOL_SHARDS = 16
_RECORD_CHARACTERS = 128  # Added to each record's length, so that tiny records fill a pool too.
_MEASURED_RECORDS = 1024
_HELD_BYTES = 1 << 26


class Sampler:
    def __init__(self, records: Records, clean: Cleaner, seed: int | None, part: int) -> None:
        self._records = records
        self._clean = clean
        self.seed = seed
        self._part = part

    def keys(self, purpose: str, counters: Iterable[int] = (0,)) -> np.ndarray:
        return keys_for(f"calibration {purpose} {self._part}", self.seed or 0, list(counters))

    def documents(self, characters: int) -> Generator[Document]:
        """Yields each document once. `characters` only estimates how much to read at first."""
        if self.seed is None:
            with contextlib.closing(self._records.read(only=self._clean.columns)) as records:
                yield from self._cleaned(records)
        elif self._records.is_stream:
            for number, runs in enumerate(self._pools()):
                pool = list(itertools.chain(*runs))
                yield from (pool[i] for i in self._shuffled(len(pool), f"pool {number}").tolist())
        else:
            yield from self._cleaned(self._drawn(characters))

    def runs(self, count: int, characters: int, limit: int | None) -> Iterator[list[Run]]:
        """Yields a list of `count` runs of about that many characters, then lists of longer runs.

        If the data is small, the first list holds all of it.
        """
        if self._records.is_stream:
            with contextlib.closing(self._pools()) as pools:
                pool = next(pools, [])
            yield self._limited(pool, characters, limit)
            return
        total = self._records.count
        measured = self._picked(self._shuffled(total, "records", 0, _MEASURED_RECORDS))
        found = sum(len(document.text) for document in self._cleaned(measured))
        size = -(-characters * len(measured) // max(found, 1)) or 1
        while True:
            self._clean.dropped.clear()
            starts = np.sort(self._shuffled(-(-total // size), "runs", 0, count)) * size
            ordinals = join_ranges(starts, np.minimum(size, total - starts))
            records = self._records.pick(ordinals, self._clean.columns)
            adjoining = np.split(ordinals, np.flatnonzero(np.diff(ordinals) > 1) + 1)
            runs = [list(self._cleaned(itertools.islice(records, len(run)))) for run in adjoining]
            yield self._limited(runs, characters, limit)
            held = sum(len(document.text) for run in runs for document in run)
            if (
                len(ordinals) == total
                or held + _RECORD_CHARACTERS * len(ordinals) > POOL_CHARACTERS
            ):
                return
            size *= 4

    def _limited(self, runs: list[Run], characters: int, limit: int | None) -> list[Run]:
        """Keeps `limit` documents, in randomly drawn stretches of that many characters."""
        if limit is None or sum(map(len, runs)) <= limit:
            return runs
        stretches = []
        for number, run in enumerate(runs):
            start = size = 0
            for stop, document in enumerate(run, 1):
                if (size := size + len(document.text)) >= characters:
                    stretches.append((number, start, stop))
                    start, size = stop, 0
            if start:  # Alone, the rest might be too short for a window.
                start = stretches.pop()[1]
            stretches.append((number, start, len(run)))
        drawn = (stretches[i] for i in self._shuffled(len(stretches), "limit").tolist())
        places = ((number, i) for number, start, stop in drawn for i in range(start, stop))
        kept = enumerate(sorted(itertools.islice(places, limit)))
        adjoining = itertools.groupby(kept, lambda each: (each[1][0], each[1][1] - each[0]))
        return [[runs[number][i] for _, (number, i) in group] for _, group in adjoining]

    def _cleaned(self, records: Iterable[Record]) -> Iterator[Document]:
        return filter(None, map(self._clean, records))

    def _shuffled(
        self, size: int, purpose: str, start: int = 0, count: int | None = None
    ) -> np.ndarray:
        places = np.arange(start, size if count is None else min(start + count, size))
        return permute(places, size, self.keys(purpose))

    def _drawn(self, characters: int) -> Iterator[Record]:
        """Yields all records in a seeded order, in growing rounds, as each may read all files."""
        total, start = self._records.count, 0
        record_bytes = self._records.stored_bytes // max(total, 1) or 1 << 12  # 0 if in memory.
        count = characters // record_bytes + 64
        while start < total:
            count = min(count, _HELD_BYTES // max(record_bytes, 512) + 16)
            yield from self._picked(self._shuffled(total, "records", start, count))
            start, count = start + count, 4 * count

    def _picked(self, ordinals: np.ndarray) -> list[Record]:
        order = ordinals.argsort()
        records = list(self._records.pick(ordinals[order], self._clean.columns))
        return [records[i] for i in order.argsort().tolist()]

    def _pools(self) -> Generator[list[Run]]:
        """Shards take turns in a seeded order, each adding its next run, until a pool is full."""
        shards = [shard for piece in self._records.pieces for shard in piece.shards()]
        share = POOL_CHARACTERS // min(len(shards), POOL_SHARDS)
        turns = collections.deque(shards[i].read() for i in self._shuffled(len(shards), "shards"))
        try:
            while turns:
                pool, room = [], share * min(len(shards), POOL_SHARDS)
                while turns and room > 0:
                    run, size = self._next_run(turns[0], share)
                    if size >= share:
                        turns.rotate(-1)
                    else:
                        turns.popleft()
                    pool.append(run)
                    room -= size
                yield pool
        finally:
            for records in turns:
                records.close()

    def _next_run(self, records: Iterator[Record], characters: int) -> tuple[Run, int]:
        run, size = [], 0
        for document in map(self._clean, records):
            size += _RECORD_CHARACTERS + (len(document.text) if document else 0)
            run += [document] if document else []
            if size >= characters:
                break
        return run, size
