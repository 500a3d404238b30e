"""What is in a corpus, in a few numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._files.columns import CHUNK
from jaxdata._util.fingerprint import spread
from jaxdata._util.progress import Progress
from jaxdata.tokens._corpora.corpus import Corpus, as_corpus
from jaxdata.tokens._corpora.sharded import ShardedCorpus

SCANNED_UP_TO = 1 << 30
"""Beyond this many tokens, the id range comes from samples, unless a full scan is asked for."""

_REMOTE_SCANNED_UP_TO = 1 << 25
_SAMPLES, _SAMPLE_LENGTH = 1024, 4096


def summarize(
    corpus: Corpus, *, full: bool = False, progress: Progress | None = None
) -> dict[str, Any]:
    """Describes a corpus in a dict, which is what `jaxdata inspect --json` prints.

    Args:
        corpus: The corpus to describe.
        full: Whether to scan every token for the range of ids, even in a large corpus.
        progress: A function that is called with the number of tokens scanned, and the total.

    Returns:
        A dict with the files' `format` and `dtype`; the counts of `files`, `tokens` and
            `documents`; the corpus's `kind`, `eos_id`, `tokenizer` and `fingerprint`; `boundaries`,
            which says how documents were found; `ids`, as `id_range` gives it; and `lengths`, with
            the documents' `min`, `mean`, `max` and `histogram`.
    """
    corpus = as_corpus(corpus)
    shards = corpus.shards if isinstance(corpus, ShardedCorpus) else []
    return {
        "format": ", ".join(dict.fromkeys(shard.format for shard in shards)),
        "dtype": ", ".join(dict.fromkeys(shard.tokens.dtype.name for shard in shards))
        or corpus.tokens.dtype.name,
        "files": len(shards),
        "tokens": corpus.num_tokens,
        "kind": corpus.kind,
        "documents": len(corpus),
        "boundaries": _boundaries(corpus),
        "eos_id": corpus.eos_id,
        "tokenizer": corpus.tokenizer and corpus.tokenizer["name"],
        "ids": id_range(corpus, full=full, progress=progress),
        "lengths": _lengths(corpus),
        "fingerprint": corpus.fingerprint,
    }


def _boundaries(corpus: Corpus) -> str:
    if not isinstance(corpus, ShardedCorpus) or all(shard.index for shard in corpus.shards):
        return "index"
    return "files" if corpus.eos_id is None else "eos_id"


def id_range(
    corpus: Corpus, *, full: bool = False, progress: Progress | None = None
) -> dict[str, Any]:
    """Finds the smallest and largest id in a corpus, to check it against a model's vocabulary.

    Args:
        corpus: The corpus to scan.
        full: Whether to scan every token. By default, a corpus of more than 2^30 tokens, or 2^25 if
            it is remote, is only sampled.
        progress: A function that is called with the number of tokens scanned, and the total.

    Returns:
        A dict with the `min` and `max` id, and whether the corpus was only `sampled`.

    >>> from jaxdata import tokens
    >>> id_range(tokens.from_arrays([[5, 9], [7, 2]]))
    {'min': 2, 'max': 9, 'sampled': False}
    """
    total = as_corpus(corpus).num_tokens
    sampled = not full and total > (
        _REMOTE_SCANNED_UP_TO if corpus.tokens.is_remote else SCANNED_UP_TO
    )
    extremes, done = [], 0
    if corpus.is_shifted and total:  # An example's last token is only among its targets.
        targets = (ids[ids >= 0] for ids in corpus.columns["target_ids"].chunks())
        extremes += [int(end) for ids in targets if ids.size for end in (ids.min(), ids.max())]
    for ids in _samples(corpus) if sampled else corpus.tokens.chunks():
        extremes += [int(ids.min()), int(ids.max())]
        done += ids.size
        if progress and not sampled:
            progress(done, total)
    return {
        "min": min(extremes, default=None),
        "max": max(extremes, default=None),
        "sampled": sampled,
    }


def _samples(corpus: Corpus) -> Iterator[np.ndarray]:
    starts = spread(corpus.num_tokens - _SAMPLE_LENGTH + 1, _SAMPLES)
    yield corpus.tokens.windows(starts, _SAMPLE_LENGTH)


def _lengths(corpus: Corpus) -> dict[str, Any]:
    """Statistics of the documents' lengths, with a histogram that has a bin for each power of 2."""
    counts = np.zeros(65, np.int64)
    extremes = []
    for start in range(0, len(corpus.ends), CHUNK):
        lengths = corpus.lengths(start, start + CHUNK)
        counts += np.bincount(np.frexp(lengths)[1], minlength=len(counts))
        extremes += [int(lengths.min()), int(lengths.max())]
    used = np.flatnonzero(counts).tolist()
    return {
        "min": min(extremes, default=None),
        "mean": corpus.num_tokens / len(corpus.ends) if used else None,
        "max": max(extremes, default=None),
        "histogram": [
            {"from": 2**bits // 2, "to": 2**bits - 1, "documents": int(counts[bits])}
            for bits in (range(used[0], used[-1] + 1) if used else ())
        ],
    }
