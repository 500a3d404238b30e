"""The ways to turn documents into rows. Saved recipes depend on them, so none may change."""

import bisect
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._util.ranges import offsets_of
from jaxdata.calibration._documents import Document
from jaxdata.calibration._encoder import DocumentEncoder, Supply
from jaxdata.calibration._sampling import Sampler
from jaxdata.errors import warn

_CHARACTERS_A_TOKEN = 6  # A generous guess, for how much to read at first.
_LEAD = 512  # Characters tokenized before a window, so that it starts on a token of the whole text.


class Row(NamedTuple):
    ids: np.ndarray
    documents: list[Document]
    """The documents that no earlier row has used. For a window, all those that it touches."""
    is_cut: bool = False
    continued: Document | None = None
    """The document that began in an earlier row, if this row starts with the rest of it."""


class TooLittle(Exception):
    """Its argument says what was found and what is needed."""


@dataclasses.dataclass
class Job:
    sampler: Sampler
    encoder: DocumentEncoder
    rows: int
    length: int
    min_length: int
    limit: int | None
    name: str

    def __post_init__(self) -> None:
        self.supply = Supply(self.encoder, self.min_length)

    def documents(self, tokens: int) -> Generator[Document]:
        with contextlib.closing(self.sampler.documents(tokens * _CHARACTERS_A_TOKEN)) as documents:
            yield from itertools.islice(documents, self.limit and min(self.limit, sys.maxsize))


def concat(job: Job) -> Iterator[Row]:
    needed, found = job.rows * job.length, 0
    waiting: list[np.ndarray] = []
    used: list[Document] = []
    continued = None
    with contextlib.closing(job.documents(needed)) as documents:
        for document, ids in job.supply.take(documents, needed, needed):
            before, found = found // job.length, min(found + len(ids), needed)
            waiting.append(ids)
            used.append(document)
            if full := found // job.length - before:
                joined = np.concatenate(waiting)
                for row in joined[: full * job.length].reshape(full, -1):
                    yield Row(row, used, continued=continued)
                    used, continued = [], document
                waiting = [joined[full * job.length :]]
                continued = document if len(waiting[0]) else None
    if found < needed:
        raise TooLittle(f"{found:,} tokens, and {job.rows:,} x {job.length:,} need {needed:,}")


def documents(job: Job) -> Iterator[Row]:
    suffix = job.encoder.suffix
    for document, ids in _a_document_a_row(job, job.length):
        ids = job.encoder.after_row_start(ids) if document.is_chat else ids
        row = ids[: job.length].copy()
        if len(ids) > job.length > len(suffix) > 0 and not document.is_chat:
            row[-len(suffix) :] = suffix  # As the tokenizer's own truncation does.
        yield Row(row, [document], len(ids) > job.length)


def _a_document_a_row(job: Job, most: int) -> Iterator[tuple[Document, np.ndarray]]:
    count = tokens = 0
    with contextlib.closing(job.documents(job.rows * job.length)) as drawn:
        for document, ids in job.supply.take(drawn, job.rows, most, by_document=True):
            count, tokens = count + 1, tokens + min(len(ids), job.length)
            yield document, ids
    if count < job.rows:
        raise TooLittle(
            f"{count:,} documents that give {tokens:,} tokens, and {job.rows:,} rows need "
            f"{job.rows:,} documents"
        )


def windows(job: Job) -> Iterator[Row]:
    return _within_documents(job) if job.min_length >= job.length else _of_joined_text(job)


def _within_documents(job: Job) -> Iterator[Row]:
    keys = job.sampler.keys("offsets", range(job.rows)).tolist()
    for number, (document, ids) in enumerate(_a_document_a_row(job, 1 << 40)):
        start = keys[number] % (len(ids) - job.length + 1)
        yield Row(ids[start : start + job.length], [document])


def _of_joined_text(job: Job) -> Iterator[Row]:
    """A few huge documents make runs of the others too short, so longer runs are tried."""
    for runs in job.sampler.runs(max(job.rows, 64), 32 * job.length, job.limit):
        job.supply.too_short = 0
        try:
            yield from _of_runs(job, runs)  # If one window fits, all do.
            return
        except TooLittle as error:
            failure = error
    raise failure


def _of_runs(job: Job, runs: list[list[Document]]) -> Iterator[Row]:
    """A start is drawn evenly from all characters, and again if too few tokens follow it."""
    offsets = [offsets_of([len(document.text) for document in run]).tolist() for run in runs]
    starts = [each[-1] for each in offsets]  # How many characters of each run may start a window.
    made = longest = 0
    for attempt in itertools.count():
        if not any(starts):
            raise TooLittle(f"{longest:,} tokens in a row, and a window needs {job.length:,}")
        bounds = offsets_of(starts).tolist()
        run, start = _locate(bounds, int(job.sampler.keys("starts", [attempt])[0]) % bounds[-1])
        row = _window(job, runs[run], *_locate(offsets[run], start))
        if len(row.ids) < job.length:
            starts[run], longest = start, max(longest, len(row.ids))
            continue
        yield row
        if (made := made + 1) == job.rows:
            break
    _warn_if_repetitive(job, max(runs, key=len), sum(each[-1] for each in offsets))


def _warn_if_repetitive(job: Job, run: list[Document], characters: int) -> None:
    sample = [document._replace(text=document.text[:1024]) for document in run[:16]]
    rate = sum(map(len, job.encoder.encode(sample, 1024))) / sum(len(each.text) for each in sample)
    if rate * characters < job.rows * job.length / 2:
        warn(
            f"{job.name} has about {rate * characters:,.0f} tokens, so {job.rows:,} windows of "
            f"{job.length:,} mostly repeat each other. Give more text, or ask for fewer."
        )


def _locate(offsets: list[int], place: int) -> tuple[int, int]:
    number = bisect.bisect_right(offsets, place) - 1
    return number, place - offsets[number]


def _window(job: Job, run: list[Document], number: int, character: int) -> Row:
    """Takes the window that starts at the token which holds that character of that document."""
    first, encoder = run[number], job.encoder
    rest = first._replace(text=first.text[max(character - _LEAD, 0) :])
    lead = first._replace(text=rest.text[: min(character, _LEAD) + 1])
    ids, before = encoder.encode([rest, lead], job.length + 4 * _LEAD)
    skipped = len(before) - 1 - (0 if first.is_chat else len(encoder.suffix)) if character else 0
    parts, used = [ids[max(skipped, 0) :]], [first]
    if job.min_length > 1 and len(encoder.encode([first], job.min_length)[0]) < job.min_length:
        parts, used = [ids[:0]], []
    following = (run[i] for i in range(number + 1, len(run)))
    for document, ids in job.supply.take(following, job.length - len(parts[0]), job.length):
        parts.append(ids)
        used.append(document)
    return Row(np.concatenate(parts)[: job.length], used)


STRATEGIES: dict[str, Callable[[Job], Iterator[Row]]] = {
    "concat": concat,
    "windows": windows,
    "documents": documents,
}
