"""Divides the input into tasks, and joins their outcomes as if one process had read it all."""

import contextlib
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._text.records.cursor import START, Cursor
from jaxdata._text.records.record import Only, Position
from jaxdata._text.records.records import Records
from jaxdata._text.records.slices import can_be_sliced, slices
from jaxdata._util.progress import Progress
from jaxdata.errors import collected_warnings, warn
from jaxdata.tokens._tokenize.batches import Counts, next_batch, sum_counts
from jaxdata.tokens._tokenize.items import ItemMaker
from jaxdata.tokens._tokenize.tasks import Declined, TaskOutcome, TokenTask
from jaxdata.tokens._tokenize.workers import LocalThreads, Workers

_PLACE = re.compile(r"(.*?, (?:line|row|record) )([0-9]+)(: .*)", re.DOTALL)


class Bookmark(NamedTuple):
    """What a manifest needs to continue after a record."""

    position: Position | None
    skipped: Counts


class PlacedOutcome(NamedTuple):
    """A task's outcome, with the cursor and the counts of skipped records from before the task."""

    outcome: TaskOutcome
    start: Cursor
    skipped: Counts

    def after(self, document: int) -> Bookmark:
        position = Position(*self.outcome.positions[document].tolist())
        return self._bookmark(position, self.outcome.batch.skipped_before[document])

    def at_end(self) -> Bookmark | None:
        batch = self.outcome.batch
        return self._bookmark(batch.last.position, batch.skipped) if batch.last else None

    def _bookmark(self, position: Position, skipped: Counts) -> Bookmark:
        if self.outcome.cursors is not None:
            cursor = _advanced(self.start, self.outcome.cursors, position.ordinal)
            position = Position(position.piece, cursor.records - 1, cursor.crc)
        return Bookmark(position, sum_counts(self.skipped, skipped))


class Driver:
    """Hands out tasks and yields their outcomes in order.

    For a file that can be sliced, it does no work for each record, so it keeps up with many
    workers.

    Attributes:
        bookmark: Where to continue after the outcomes that were yielded so far.
        first_skipped: The place of the first record that this run skipped.
    """

    def __init__(
        self,
        records: Records,
        only: Only,
        maker: ItemMaker,
        workers: LocalThreads | Workers,
        bookmark: Bookmark,
    ) -> None:
        self._records, self._only, self._maker, self._workers = records, only, maker, workers
        self.bookmark = bookmark
        self.first_skipped: str | None = None
        self._declined: set[int] = set()
        self._warned: set[str] = set()

    def outcomes(self, progress: Progress | None) -> Generator[PlacedOutcome]:
        for task, outcome, start in self._in_order():
            yield (placed := PlacedOutcome(outcome, start, self.bookmark.skipped))
            self.bookmark = placed.at_end() or self.bookmark
            if progress:
                progress(*self._records.progress(task.piece, task.done))

    def _in_order(self) -> Iterator[tuple[TokenTask, TaskOutcome, Cursor]]:
        after = self.bookmark.position
        piece, (cursor, is_exact) = after.piece if after else 0, self._seek(after)
        tasks = self._tasks(piece, cursor, None if is_exact else after)
        with contextlib.closing(self._workers.map(tasks)) as outcomes:
            for task, outcome in outcomes:
                if task.piece != piece:
                    piece, cursor = task.piece, START
                if piece in self._declined:
                    continue
                if isinstance(outcome, Declined):
                    yield from self._read_here(piece, cursor, outcome)
                elif outcome.cursors is None:
                    yield self._report_warnings(task, outcome, START)
                else:
                    yield self._report_warnings(task, outcome, cursor)
                    cursor = _advanced(cursor, outcome.cursors, -1)

    def _seek(self, after: Position | None) -> tuple[Cursor, bool]:
        """Finds the cursor just after a position, or else an earlier one, and says which it is.

        The workers do the parsing that this takes.
        """
        cursor = START
        if after and self._has_slices(after.piece):
            tasks = self._slices(after.piece, START, encodes=False)
            with contextlib.closing(self._workers.map(tasks)) as outcomes:
                for _, outcome in outcomes:
                    if isinstance(outcome, Declined):
                        break
                    if (row := after.ordinal - cursor.records) < len(outcome.cursors) - 1:
                        found = _advanced(cursor, outcome.cursors, row)
                        return (found, True) if found.crc == after.crc else (cursor, False)
                    cursor = _advanced(cursor, outcome.cursors, -1)
        return cursor, after is None

    def _tasks(self, first: int, start: Cursor, after: Position | None) -> Iterator[TokenTask]:
        for piece in range(first, len(self._records.pieces)):
            if self._has_slices(piece) and not after:
                yield from self._slices(piece, start)
            else:
                yield from self._batches(piece, start, after)
            start, after = START, None

    def _has_slices(self, piece: int) -> bool:
        # To keep one record in every few, a reader must know how many came before.
        return self._records.interleave[1] == 1 and can_be_sliced(self._records.pieces[piece])

    def _slices(self, piece: int, start: Cursor, encodes: bool = True) -> Iterator[TokenTask]:
        whole, is_local = self._records.pieces[piece], isinstance(self._workers, LocalThreads)
        for each in slices(whole, piece, start, self._only, self._workers.task_size, is_local):
            if piece in self._declined:
                return
            yield TokenTask(each, piece, each.done, encodes=encodes)

    def _batches(self, piece: int, start: Cursor, after: Position | None) -> Iterator[TokenTask]:
        with contextlib.closing(self._records.read_piece(piece, after, self._only, start)) as rest:
            while True:
                with collected_warnings() as warnings:
                    batch = next_batch(self._maker, rest, self._workers.task_size())
                if not batch.last:
                    return
                yield TokenTask(batch, piece, self._records.pieces[piece].done, tuple(warnings))

    def _read_here(
        self, piece: int, start: Cursor, reason: Declined
    ) -> Iterator[tuple[TokenTask, TaskOutcome, Cursor]]:
        """Reads the rest of a piece in this process, after a worker has declined a slice of it."""
        self._declined.add(piece)
        if reason.out_of_reach:
            name = self._records.pieces[piece].name
            self._warn_once(
                "out of reach",
                f"A worker does not have {name}, or has another file by that name. This process "
                "reads such files for the workers, which is slower. Put the input on a shared "
                "file system or in a bucket.",
            )
        with contextlib.closing(self._workers.map(self._batches(piece, start, None))) as outcomes:
            yield from (self._report_warnings(task, outcome, START) for task, outcome in outcomes)

    def _report_warnings(
        self, task: TokenTask, outcome: TaskOutcome, start: Cursor
    ) -> tuple[TokenTask, TaskOutcome, Cursor]:
        """Passes on a task's warnings. Tasks repeat them, so only the first of a kind is shown."""
        for message in outcome.warnings:
            if found := _PLACE.fullmatch(message):
                origin, number, problem = found.groups()
                kind = re.sub(r"(?<= )[0-9]+\b", "", problem)
                self._warn_once(kind, f"{origin}{start.lines + int(number)}{problem}")
            else:
                self._warn_once(message, message)
        if not self.first_skipped and (record := outcome.batch.first_skipped):
            self.first_skipped = f"{record.origin} {start.lines + record.number}"
        return task, outcome, start

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)


def _advanced(start: Cursor, cursors: np.ndarray, row: int) -> Cursor:
    return start.then(Cursor(*cursors[row].tolist()))
