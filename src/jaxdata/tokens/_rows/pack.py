"""Rows of whole documents: packed, padded, or in preference pairs."""

import dataclasses
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from jaxdata._loading.source import Arrays, BaseSource, checked_index
from jaxdata.errors import DataError, checked_pad_id, warn, whole_number
from jaxdata.tokens._corpora.corpus import Corpus, as_corpus
from jaxdata.tokens._rows.fill import fill_batches
from jaxdata.tokens._rows.keys import blank_row, in_groups, side_by_side
from jaxdata.tokens._rows.pieces import Stats, overlong_policy, pair_counts
from jaxdata.tokens._rows.plan import GROUP_SIZE, PackingOptions, Plan


def pack(
    corpus: Corpus,
    length: int,
    *,
    overlong: str | None = None,
    pad_id: int = 0,
    group_size: int = GROUP_SIZE,
) -> "Planned":
    """Packs whole documents into rows, several to a row, with little padding.

    The method is best-fit decreasing (Ding et al., 2024).

    Args:
        corpus: A corpus of documents or examples. One of n tokens takes n - 1 places in a row,
            one for each target.
        length: The number of inputs in a row.
        overlong: What to do with a document that does not fit in a row: `"split"`, `"truncate"`,
            `"drop"` or `"error"`. By default, plain documents are split, and an example with
            labels or a mask is an error.
        pad_id: The input id that pads a row. It may be a real token.
        group_size: How many consecutive documents are packed together. Planning needs memory for
            only one group.

    Returns:
        A source of rows with `input_ids`, `target_ids`, `target_weights`, `segment_ids` and
            `positions`. The targets are already shifted. Its `stats` count the padding, and all
            that was cut or dropped.

    >>> from jaxdata import tokens
    >>> rows = pack(tokens.from_arrays([[1, 2, 3], [4, 5, 6, 7]]), 6)
    >>> rows[0]["target_ids"].tolist(), rows[0]["segment_ids"].tolist()
    ([5, 6, 7, 2, 3, -100], [1, 1, 1, 2, 2, 0])
    """
    options = _checked_options(corpus, length, overlong, whole_number("group_size", group_size))
    return _warned_of_losses(Planned(corpus, options, checked_pad_id(pad_id)), corpus)


def pad(corpus: Corpus, length: int, *, overlong: str | None = None, pad_id: int = 0) -> "Planned":
    """Puts each document in a row of its own, in order, and pads the row to `length`.

    Args:
        corpus: A corpus of documents or examples.
        length: The number of inputs in a row.
        overlong: What to do with a document that does not fit in a row, as in `pack`.
        pad_id: The input id that pads a row. It may be a real token.

    Returns:
        A source with the same keys and `stats` as `pack` gives.

    >>> from jaxdata import tokens
    >>> pad(tokens.from_arrays([[1, 2, 3], [4, 5]]), 3).read([0, 1])["target_ids"].tolist()
    [[2, 3, -100], [5, -100, -100]]
    """
    options = _checked_options(corpus, length, overlong, None)
    return _warned_of_losses(Planned(corpus, options, checked_pad_id(pad_id)), corpus)


def pairs(corpus: Corpus, length: int, *, overlong: str | None = None, pad_id: int = 0) -> "Pairs":
    """Puts each preference pair in a row of its own, for DPO, and pads both sides to `length`.

    Args:
        corpus: A corpus of pairs.
        length: The number of inputs on each side of a row.
        overlong: What to do if a side does not fit: `"truncate"` it, `"drop"` the whole pair, or
            raise an `"error"`, which is the default.
        pad_id: The input id that pads a row. It may be a real token.

    Returns:
        A source with each key of `pack` twice, prefixed with `chosen_` and with `rejected_`. Rows
            also have `reference_chosen_logps` and `reference_rejected_logps` if the corpus stores
            them.

    >>> from jaxdata import tokens
    >>> pair = {"prompt_input_ids": [5, 6], "chosen_input_ids": [7], "rejected_input_ids": [9]}
    >>> row = pairs(tokens.from_arrays([pair]), 2)[0]
    >>> row["chosen_target_ids"].tolist(), row["rejected_target_ids"].tolist()
    ([-100, 7], [-100, 9])
    """
    options = _checked_options(corpus, length, overlong, None, of_pairs=True)
    return _warned_of_losses(Pairs(corpus, options, checked_pad_id(pad_id)), corpus)


def _checked_options(
    corpus: Corpus,
    length: int,
    overlong: str | None,
    group_size: int | None,
    of_pairs: bool = False,
) -> PackingOptions:
    if (as_corpus(corpus).kind == "pairs") != of_pairs:
        holds, use = ("no", "pad or tokens.pack") if of_pairs else ("only", "pairs")
        raise DataError(f"{corpus.name} holds {holds} chosen and rejected pairs. Use tokens.{use}.")
    length, overlong = whole_number("length", length), overlong_policy(corpus, overlong)
    return PackingOptions(length, overlong, group_size is not None, group_size or GROUP_SIZE)


def _warned_of_losses(source: Any, corpus: Corpus) -> Any:
    source.stats.warn_of_losses(corpus.name)
    if source.stats.truncated and corpus.values:
        warn(
            f"{corpus.name}: the stored reference log-probabilities are of the uncut examples, so "
            "they do not match the truncated ones. Use longer rows, or overlong='drop'."
        )
    return source


class Planned(BaseSource):
    """A source of rows of whole documents, as `pack`, `pad` and `pairs` return it.

    Its `documents(i)` gives the numbers of the documents in row i.
    """

    def __init__(self, corpus: Corpus, options: PackingOptions, pad_id: int) -> None:
        self.tokenizer = corpus.tokenizer_note
        self._corpus = corpus
        self._options = options
        self._pad_id = pad_id
        self._plan = Plan(corpus, options)
        self.stats: Stats = self._plan.stats
        """The counts of how full the rows are, and of all that was cut or dropped."""
        super().__init__(self._plan.rows, blank_row(options.length, segments=True, pad_id=pad_id))

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        length = self._options.length
        for group in in_groups(indices, length):
            starts, lengths, counts = self._plan.pieces(group.ravel())
            counts = counts.reshape(group.shape)
            yield from fill_batches(self._corpus, starts, lengths, counts, length, self._pad_id)

    def documents(self, index: SupportsIndex) -> np.ndarray:
        """Returns the numbers of the documents in row `index`, in order. A pair counts as one."""
        sides = self._corpus.sides
        rows = checked_index(index, len(self)) * sides + np.arange(sides)
        starts, _, _ = self._plan.pieces(rows)
        numbers = self._corpus.ends.searchsorted(starts, "right")
        return numbers if sides == 1 else numbers[:1] // sides

    def _identity(self) -> tuple[object, ...]:
        options, stats = self._options, self.stats
        # Where every document fits, the choice of `overlong` made no difference.
        if not (stats.split or stats.truncated or stats.dropped):
            options = dataclasses.replace(options, overlong="error")
        return "planned", self._corpus.fingerprint, vars(options), self._pad_id, self._plan.rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._corpus, self._options, self._pad_id)


class Pairs(Planned):
    """Row i is the padded documents 2i and 2i + 1, side by side."""

    def __init__(self, corpus: Corpus, options: PackingOptions, pad_id: int) -> None:
        super().__init__(corpus, options, pad_id)
        assert self.blank is not None
        self._size //= 2
        self._values = corpus.values
        if self._values and self.stats.dropped:
            kept = pair_counts(corpus, 0, len(corpus.ends)).reshape(-1, 2).max(1) <= options.length
            self._values = {key: value[kept] for key, value in self._values.items()}
        zeros = {key: np.zeros((), np.float32) for key in self._values}
        self.blank = side_by_side(self.blank, self.blank) | zeros

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        chosen, rejected = super().read_batches(2 * indices), super().read_batches(2 * indices + 1)
        for batch, *sides in zip(indices, chosen, rejected, strict=True):
            yield side_by_side(*sides) | {key: value[batch] for key, value in self._values.items()}
