"""The ways to turn documents into rows. Saved recipes depend on them, so none may change."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxdata.calibration._documents import Document
from jaxdata.calibration._job import Job, Row, TooLittle
from jaxdata.calibration._windows import windows_of_joined_text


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
    return _within_documents(job) if job.min_length >= job.length else windows_of_joined_text(job)


def _within_documents(job: Job) -> Iterator[Row]:
    keys = job.sampler.keys("offsets", range(job.rows)).tolist()
    for number, (document, ids) in enumerate(_a_document_a_row(job, 1 << 40)):
        start = keys[number] % (len(ids) - job.length + 1)
        yield Row(ids[start : start + job.length], [document])


STRATEGIES: dict[str, Callable[[Job], Iterator[Row]]] = {
    "concat": concat,
    "windows": windows,
    "documents": documents,
}
