"""Finds where a long text can be cut, so that tokenizing its parts gives the ids of the whole.

`tokenizers` needs over 100 bytes for each character of one text, so long texts are given in parts.
A cut lies after a plain letter or digit, and before a *gap* (a space, line end, comma or full stop)
that another letter follows. It is made only if every step of the tokenizer is known to treat the
two sides independently.

Tokenizers may treat the start of a text specially, as by adding a space. So each later part begins
with the letter before its cut, which takes that treatment, and whose ids are then dropped.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

# Letters that Unicode normalization neither gives a combining mark, nor joins to the one before.
_LETTER = (
    "[0-9A-Za-z\u03b1-\u03c9\u0430-\u0438\u043a-\u044f\u05d0-\u05ea\u0627-\u063a\u0641-\u064a"
    "\u0915-\u0928\u0e01-\u0e2e\u3042-\u304b\u3057\u3059\u305f\u3066\u3068\u306a-\u306f"
    "\u307e-\u3093\u4e00-\u9fa5\uac00-\ud7a3]"
)
_GAPS = " \n,.\u3001\u3002\uff0c"
_CANDIDATE = re.compile(f"{_LETTER}[{_GAPS}]{_LETTER}")

_LOCAL_NORMALIZERS = {
    *("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer"),
    *("Precompiled", "Nmt", "Strip", "Prepend"),
}
_LOCAL_REPLACEMENTS = [
    *({"String": text} for text in (" ", "``", "''")),
    *({"Regex": pattern} for pattern in (" {2,}", r"\s+")),
]

# The alternatives that are known to be safe in a pre-tokenizer's split pattern. None of them looks
# behind, or matches a letter or digit together with a gap after it.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _ENDINGS = r"[^\r\n\p{L}\p{N}]?", "'s|'t|'re|'ve|'m|'ll|'d"
_SIGNS = {
    signs + after
    for signs in (r" ?[^\s\p{L}\p{N}]+", r" ?[^\s\p{L}\p{M}\p{N}]+", r" ?[\p{P}\p{S}]+")
    for after in ("", r"[\r\n]*", r"[\r\n/]*")
}
_BRANCHES = {
    *_SIGNS,
    *_ENDINGS.split("|"),
    f"(?i:{_ENDINGS})",
    *(r" ?\p{L}+", _LEAD + r"\p{L}+", _LEAD + r"[\p{L}\p{M}]+"),
    *(
        _LEAD + word + ending
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for ending in ("", f"(?i:{_ENDINGS})?")
    ),
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    *(r" ?\p{N}+", r"\p{N}", r"\p{N}{1,3}", r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+(?!\S)", r"\s+"),
}
_BRANCH = re.compile(r"(?:\\.|\[(?:\\.|[^]\\])*\]|\([^()]*\)|[^|])+", re.DOTALL)
_RUNS = {r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"}


class SafeCuts:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._repeated_ids = functools.lru_cache(1 << 16)(self._ids_before_safe_cut)

    def parts(self, text: str, size: int) -> Iterator[tuple[str, int]]:
        """Parts of at least `size` characters, each with the count of its first ids to drop."""
        start, dropped, at = 0, 0, size
        while self._has_known_normalizers and (found := _CANDIDATE.search(text, at)):
            if (repeated := self._repeated_ids(found[0])) is None:
                at += max(found.end() - at, size // 4)  # Skips ahead, as all may be unsafe.
                continue
            yield text[start : found.start() + 1], dropped
            start, dropped, at = found.start(), repeated, found.start() + size
        yield text[start:], dropped

    @functools.cached_property
    def _has_known_normalizers(self) -> bool:
        return all(
            step["type"] in _LOCAL_NORMALIZERS
            or (step["type"] == "Replace" and step["pattern"] in _LOCAL_REPLACEMENTS)
            for step in _steps(self._backend.normalizer, "normalizers")
        )

    def _ids_before_safe_cut(self, around: str) -> int | None:
        """Tests a cut after the first of three characters.

        Returns how many ids that character has on its own, or None if the cut is not safe.
        """
        before, whole = self._normalized(around[0]), self._normalized(around)
        if not before or not whole.startswith(before) or len(whole) <= len(before):
            return None
        left, right = before[-1], whole[len(before)]
        if {around[0], around[:2], left, left + right} & self._in_added_tokens:
            return None
        if not self._separates(left, right):
            return None
        try:
            return len(self._backend.encode(around[0], add_special_tokens=False))
        except Exception:  # A vocabulary of words may have neither the letter nor an unknown token.
            return None

    def _normalized(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    @functools.cached_property
    def _in_added_tokens(self) -> set[str]:
        """Each pair of adjacent characters in an added token, and each one's last character.

        The tokenizer treats what follows an added token as a new text, so no cut may lie there.
        """
        texts = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        texts += [self._normalized(text) for text in texts]
        return {text[i : i + 2] for text in texts for i in range(len(text))}

    def _separates(self, left: str, right: str) -> bool:
        """Whether two adjacent normalized characters are sure to be tokenized independently."""
        is_word_end = left.isalnum() and right in _GAPS
        for step in self._pre_tokenizers:
            match step:
                case {"type": "Whitespace" | "BertPreTokenizer"}:
                    return is_word_end or left == " "
                case {"type": "ByteLevel"}:
                    return is_word_end and step["use_regex"]
                case {"type": "WhitespaceSplit"} if right.isspace():
                    return True
                case {"type": "Metaspace", "replacement": mark}:
                    left, right = left.replace(" ", mark), right.replace(" ", mark)
                    if right == mark and step["split"]:
                        return True
                case {"type": "Split", "pattern": {"Regex": pattern}} if pattern not in _RUNS:
                    return is_word_end and _ends_words(step)
                case {"type": "Split", "pattern": {"Regex": _}, "behavior": "Isolated"}:
                    pass
                case {"type": "Split", "pattern": {"String": " "}, "invert": False} if (
                    " " not in left + right
                ):
                    pass
                case {"type": "Digits" | "WhitespaceSplit"}:
                    pass
                case {"type": "Punctuation", "behavior": "Isolated" | "Contiguous"}:
                    pass
                case _:
                    return False
        known, joined = self._merges
        return left in known and right in known and left + right not in joined

    @functools.cached_property
    def _pre_tokenizers(self) -> list[dict[str, Any]]:
        return _steps(self._backend.pre_tokenizer, "pretokenizers")

    @functools.cached_property
    def _merges(self) -> tuple[set[str], set[str]]:
        """The tokens of a BPE model that ignores word ends, and the pairs of characters in them.

        For other models both sets are empty, so they allow no cut. Even Unigram's choices depend on
        all the text before them, through rounding.
        """
        model = self._backend.model
        if type(model).__name__ != "BPE" or model.ignore_merges:
            return set(), set()
        if model.continuing_subword_prefix or model.end_of_word_suffix:
            return set(), set()
        known = set(self._backend.get_vocab(with_added_tokens=False))
        return known, {token[i : i + 2] for token in known for i in range(len(token) - 1)}


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    def flat(step: dict[str, Any]) -> list[dict[str, Any]]:
        return [each for inner in step[key] for each in flat(inner)] if key in step else [step]

    return [] if component is None else flat(json.loads(component.__getstate__()))


def _ends_words(split: dict[str, Any]) -> bool:
    """Whether a match of a split pattern begins at each gap that follows a letter or digit."""
    pattern = split["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
    branches = _BRANCH.findall(pattern)
    return (
        (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True))
        and "|".join(branches) == pattern
        and {r"\s+"} <= set(branches) <= _BRANCHES
        and not _SIGNS.isdisjoint(branches)
    )
