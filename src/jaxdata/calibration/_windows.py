"""Windows that start anywhere in the joined text. Saved recipes depend on where they fall."""

import bisect
import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._util.ranges import offsets_of
from jaxdata.calibration._documents import Document
from jaxdata.calibration._encoder import MARGIN, MOST_CHARACTERS
from jaxdata.calibration._job import Job, Row, TooLittle
from jaxdata.calibration._sampling import Run
from jaxdata.errors import warn

_LEAD = 512  # Characters tokenized before a window, so that it starts on a token of the whole text.
_DOUBT = 0.06  # How far a window's characters usually stray from the estimate, as a share of it.


class _Start(NamedTuple):
    run: int
    character: int


def windows_of_joined_text(job: Job) -> Iterator[Row]:
    """A few huge documents make runs of the others too short, so longer runs are tried."""
    for runs in job.sampler.runs(max(job.rows, 64), 32 * job.length, job.limit):
        job.supply.too_short = 0
        try:
            yield from _JoinedText(job, runs).windows()  # If one window fits, all do.
            return
        except TooLittle as error:
            failure = error
    raise failure


class _JoinedText:
    def __init__(self, job: Job, runs: list[Run]) -> None:
        self._job, self._runs = job, runs
        self._offsets = [offsets_of([len(each.text) for each in run]).tolist() for run in runs]
        self._most = job.length + 4 * _LEAD
        self._reach = 8 * self._most  # The characters that nearly always give that many tokens.

    def windows(self) -> Iterator[Row]:
        """A start is drawn evenly from all characters, and again if too few tokens follow it."""
        job = self._job
        room = np.array([each[-1] for each in self._offsets], np.int64)
        characters = int(room.sum())
        foreseen: collections.deque[_Start] = collections.deque()
        made = longest = right_guesses = 0
        for attempt in itertools.count():
            if not room.any():
                raise TooLittle(f"{longest:,} tokens in a row, and a window needs {job.length:,}")
            start = _drawn(room, int(job.sampler.keys("starts", [attempt])[0]))
            if foreseen and foreseen[0] != start:
                foreseen.clear()
                right_guesses = 0
            if not foreseen:
                count = min(8 * right_guesses + 1, job.rows - made)
                foreseen.extend(self._tokenize_ahead(room.copy(), range(attempt, attempt + count)))
            foreseen.popleft()
            right_guesses += 1
            row = self._window(start)
            if len(row.ids) < job.length:
                room[start.run], longest = start.character, max(longest, len(row.ids))
                continue
            yield row
            if (made := made + 1) == job.rows:
                break
        _warn_if_repetitive(job, max(self._runs, key=len), characters)

    def _tokenize_ahead(self, room: np.ndarray, attempts: range) -> list[_Start]:
        """Guesses the next starts, and tokenizes their text in one batch, which uses every core.

        Each start depends on whether the windows before it fit. A wrong guess only costs time.
        """
        needed = self._job.length * self._job.encoder.characters_a_token
        starts: list[_Start] = []
        documents: list[Document] = []
        held = 0.0
        for key in self._job.sampler.keys("starts", attempts).tolist():
            starts.append(start := _drawn(room, key))
            offsets = self._offsets[start.run]
            number, character = _locate(offsets, start.character)
            stop = bisect.bisect_left(offsets, start.character + needed * (1 + _DOUBT / 2))
            rest, lead = _rest_and_lead(self._runs[start.run][number], character, self._reach)
            documents += [rest, lead, *self._runs[start.run][number + 1 : stop]]
            held += needed + len(rest.text)
            if (left := offsets[-1] - start.character) < needed:
                room[start.run] = start.character
            is_doubtful = abs(left - needed) < _DOUBT * needed
            if is_doubtful or not room.any() or held > MOST_CHARACTERS:
                break
        self._job.encoder.prepare(documents, self._most)
        return starts

    def _window(self, start: _Start) -> Row:
        """Takes the window that starts at the token which holds that character."""
        job, encoder, run = self._job, self._job.encoder, self._runs[start.run]
        number, character = _locate(self._offsets[start.run], start.character)
        first = run[number]
        parts, used = [self._ids_from(first, character)], [first]
        if job.min_length > 1 and len(encoder.encode([first], job.min_length)[0]) < job.min_length:
            parts, used = [parts[0][:0]], []
        following = (run[i] for i in range(number + 1, len(run)))
        for document, ids in job.supply.take(following, job.length - len(parts[0]), job.length):
            parts.append(ids)
            used.append(document)
        return Row(np.concatenate(parts)[: job.length], used)

    def _ids_from(self, document: Document, character: int) -> np.ndarray:
        """The ids to the document's end, or at least enough for a window."""
        encoder, reach = self._job.encoder, self._reach
        while True:
            rest, lead = _rest_and_lead(document, character, reach)
            ids, before = encoder.encode([rest, lead], self._most)
            if len(rest.text) < reach or len(ids) > self._most + MARGIN:
                break
            reach *= 4
        suffix = 0 if document.is_chat else len(encoder.suffix)
        return ids[max(len(before) - 1 - suffix, 0) :] if character else ids


def _drawn(room: np.ndarray, key: int) -> _Start:
    """`room` says how many characters of each run may start a window."""
    bounds = offsets_of(room).tolist()
    return _Start(*_locate(bounds, key % bounds[-1]))


def _locate(offsets: list[int], place: int) -> tuple[int, int]:
    number = bisect.bisect_right(offsets, place) - 1
    return number, place - offsets[number]


def _rest_and_lead(document: Document, character: int, reach: int) -> list[Document]:
    """The text from a little before that character: `reach` characters, and to the character."""
    start = max(character - _LEAD, 0)
    rest = document._replace(text=document.text[start : start + reach])
    return [rest, document._replace(text=rest.text[: min(character, _LEAD) + 1])]


def _warn_if_repetitive(job: Job, run: Run, characters: int) -> None:
    sample = [document._replace(text=document.text[:1024]) for document in run[:16]]
    rate = sum(map(len, job.encoder.encode(sample, 1024))) / sum(len(each.text) for each in sample)
    if rate * characters < job.rows * job.length / 2:
        warn(
            f"{job.name} has about {rate * characters:,.0f} tokens, so {job.rows:,} windows of "
            f"{job.length:,} mostly repeat each other. Give more text, or ask for fewer."
        )
