"""Turns plain texts into ids. The tokenizer spreads them over all cores."""

import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._text import tokenizers
from jaxdata._text.records.record import Record
from jaxdata._util.ranges import offsets_of
from jaxdata.tokens._tokenize import batches
from jaxdata.tokens._tokenize.encoder import Encoded
from jaxdata.tokens._tokenize.tokenizer import TextTokenizer

PART = 1 << 10
"""A longer text is cut into parts of about this many characters, where that changes no id.

Besides bounding memory, parts this short are tokenized a few percent faster than long ones.
"""


def encode_texts(
    tokenizer: TextTokenizer, texts: Sequence[Any], records: Sequence[Record]
) -> Encoded:
    ids, lengths = array.array("I"), [0] * len(texts)
    for parts in _groups(tokenizer, texts):
        owners, strings, dropped = zip(*parts, strict=True)
        places = [records[owner] for owner in owners]
        encodings = tokenizers.encode(tokenizer.for_text.encode_batch_fast, strings, places)
        for owner, encoding, count in zip(owners, encodings, dropped, strict=True):
            own = encoding.ids[count:] if count else encoding.ids
            ids.fromlist(own)
            lengths[owner] += len(own)
    return _framed(np.asarray(ids).astype(tokenizer.dtype), np.array(lengths, np.int64), tokenizer)


def _groups(tokenizer: TextTokenizer, texts: Sequence[str]) -> Iterator[list[tuple[int, str, int]]]:
    """Yields about a batch of parts at a time, as (its text's number, the part, ids to drop)."""
    group, size = [], 0
    for owner, text in enumerate(texts):
        for part, dropped in tokenizer.cuts.parts(text, PART) if len(text) > PART else [(text, 0)]:
            group.append((owner, part, dropped))
            if (size := size + len(part)) > 2 * batches.CHARACTERS:
                yield group
                group, size = [], 0
    if group:
        yield group


def _framed(ids: np.ndarray, lengths: np.ndarray, tokenizer: TextTokenizer) -> Encoded:
    """Adds BOS and end-of-text ids to each text that lacks them.

    A text may already have them, with `parse_special_tokens`.
    """
    prefix, suffix, bounds = tokenizer.prefix, tokenizer.suffix, offsets_of(lengths)

    def lacks(frame: list[int], starts: np.ndarray) -> np.ndarray:
        has = lengths >= len(frame)
        has[has] = (ids[starts[has, None] + np.arange(len(frame))] == frame).all(axis=1)
        return np.repeat(~has[:, None], len(frame), axis=1)

    added = np.hstack([lacks(prefix, bounds[:-1]), lacks(suffix, bounds[1:] - len(suffix))])
    owners, columns = np.nonzero(added)
    places = bounds[owners + (columns >= len(prefix))]
    framed = np.insert(ids, places, np.array(prefix + suffix)[columns])
    return Encoded(framed, lengths + added.sum(axis=1), None)
