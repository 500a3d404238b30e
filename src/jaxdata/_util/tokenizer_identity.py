"""Whether corpora were made by one tokenizer, going by what was stored with them."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxdata.errors import warn

TokenizerNote: TypeAlias = Mapping[str, Any]
"""Has a `name`, and perhaps a `vocabulary`, a `fingerprint` and the corpus's `eos_id`."""

# From the best evidence to the worst. Only the first key that both notes have is compared.
_DIFFERENCES = {
    "vocabulary": "their vocabularies differ",
    "fingerprint": "their fingerprints differ, though that may be only the chat template",
    "name": "their names differ, though one tokenizer may have two",
}


def tokenizer_difference(one: TokenizerNote, other: TokenizerNote) -> str | None:
    """How the two tokenizers differ, or None if nothing shows that they do."""
    key = next((key for key in _DIFFERENCES if one.get(key) and other.get(key)), None)
    return _DIFFERENCES[key] if key and one[key] != other[key] else None


def warn_of_other_tokenizers(named: Mapping[str, TokenizerNote | None]) -> None:
    """Warns once if any two of the corpora, which are the keys, differ in their tokenizer."""
    distinct: dict[str, tuple[str, TokenizerNote]] = {}
    for name, note in named.items():
        if note:
            distinct.setdefault(repr(note), (name, note))
    pairs = list(itertools.combinations(distinct.values(), 2))
    for (first, one), (second, other) in pairs:
        if difference := tokenizer_difference(one, other):
            return warn(
                f"{first} and {second} seem to come from different tokenizers, "
                f"{one.get('name')!r} and {other.get('name')!r}: {difference}. An id would then "
                "mean one thing in the first and another in the second. Tokenize both alike."
            )
    for (first, one), (second, other) in pairs:
        ids = one.get("eos_id"), other.get("eos_id")
        if None not in ids and ids[0] != ids[1]:
            return warn(
                f"{first} has the end-of-text id {ids[0]}, and {second} has {ids[1]}. Check that "
                "they come from one tokenizer, and tokenize both with the same eos_id."
            )
    return None
