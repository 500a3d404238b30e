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
    """Rows filled with whole documents by best-fit decreasing (Ding et al., 2024).

    Args:
        corpus: A document of n tokens takes n - 1 places, one for each target.
        length: Inputs in a row.
        overlong: For a document that does not fit in a row: `"split"`, `"truncate"`, `"drop"`
            or `"error"`. By default plain documents split, and examples with targets are an error.
        pad_id: Fills the inputs where there is no document. It may be a real token.
        group_size: Consecutive documents that are packed among themselves.

    >>> from jaxdata import tokens
    >>> rows = pack(tokens.from_arrays([[1, 2, 3], [4, 5, 6, 7]]), 6)
    >>> rows[0]["target_ids"].tolist(), rows[0]["segment_ids"].tolist()
    ([5, 6, 7, 2, 3, -100], [1, 1, 1, 2, 2, 0])
    """
    recipe = _recipe(corpus, length, overlong, whole_number("group_size", group_size))
    return _reported(Planned(corpus, recipe, checked_pad_id(pad_id)), corpus)


def pad(corpus: Corpus, length: int, *, overlong: str | None = None, pad_id: int = 0) -> "Planned":
    """One document a row, in order, with the keys and options of `pack`."""
    recipe = _recipe(corpus, length, overlong, None)
    return _reported(Planned(corpus, recipe, checked_pad_id(pad_id)), corpus)


def pairs(corpus: Corpus, length: int, *, overlong: str | None = None, pad_id: int = 0) -> "Pairs":
    """One preference pair a row, for DPO: `pad`'s keys, prefixed `chosen_` and `rejected_`.

    Adds `reference_chosen_logps` and `reference_rejected_logps` if the corpus stores them.
    `overlong="drop"` drops both sides of a pair.
    """
    recipe = _recipe(corpus, length, overlong, None, of_pairs=True)
    return _reported(Pairs(corpus, recipe, checked_pad_id(pad_id)), corpus)


def _recipe(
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


def _reported(source: Any, corpus: Corpus) -> Any:
    source.stats.warn_of_losses(corpus.name)
    if source.stats.truncated and corpus.values:
        warn(f"{corpus.name}: the stored reference log-probabilities are of the uncut examples.")
    return source


class Planned(BaseSource):
    """Rows of documents. `stats` counts the fill, and all that was cut or dropped."""

    def __init__(self, corpus: Corpus, recipe: PackingOptions, pad_id: int) -> None:
        self.tokenizer = corpus.tokenizer_note
        self._corpus = corpus
        self._recipe = recipe
        self._pad_id = pad_id
        self._plan = Plan(corpus, recipe)
        self.stats: Stats = self._plan.stats
        super().__init__(self._plan.rows, blank_row(recipe.length, segments=True, pad_id=pad_id))

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        length = self._recipe.length
        for group in in_groups(indices, length):
            starts, lengths, counts = self._plan.pieces(group.ravel())
            counts = counts.reshape(group.shape)
            yield from fill_batches(self._corpus, starts, lengths, counts, length, self._pad_id)

    def documents(self, index: SupportsIndex) -> np.ndarray:
        """The numbers of the documents in a row, in its order. A pair counts as one."""
        sides = self._corpus.sides
        rows = checked_index(index, len(self)) * sides + np.arange(sides)
        starts, _, _ = self._plan.pieces(rows)
        numbers = self._corpus.ends.searchsorted(starts, "right")
        return numbers if sides == 1 else numbers[:1] // sides

    def _identity(self) -> tuple[object, ...]:
        recipe, stats = self._recipe, self.stats
        # Where every document fits, the choice of `overlong` made no difference.
        if not (stats.split or stats.truncated or stats.dropped):
            recipe = dataclasses.replace(recipe, overlong="error")
        return "planned", self._corpus.fingerprint, vars(recipe), self._pad_id, self._plan.rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._corpus, self._recipe, self._pad_id)


class Pairs(Planned):
    """Row i is the padded documents 2i and 2i + 1, side by side."""

    def __init__(self, corpus: Corpus, recipe: PackingOptions, pad_id: int) -> None:
        super().__init__(corpus, recipe, pad_id)
        assert self.blank is not None
        self._size //= 2
        self._values = corpus.values
        if self._values and self.stats.dropped:
            kept = pair_counts(corpus, 0, len(corpus.ends)).reshape(-1, 2).max(1) <= recipe.length
            self._values = {key: value[kept] for key, value in self._values.items()}
        zeros = {key: np.zeros((), np.float32) for key in self._values}
        self.blank = side_by_side(self.blank, self.blank) | zeros

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        chosen, rejected = super().read_batches(2 * indices), super().read_batches(2 * indices + 1)
        for batch, *sides in zip(indices, chosen, rejected, strict=True):
            yield side_by_side(*sides) | {key: value[batch] for key, value in self._values.items()}
