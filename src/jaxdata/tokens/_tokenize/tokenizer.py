"""A private copy of the user's tokenizer, which never cuts, pads or adds anything by itself."""

import functools
import json
import re
from typing import Any

from jaxdata.errors import DataError, require, whole_number
from jaxdata.storage.fingerprint import fingerprint
from jaxdata.text import tokenizers

_BREAK = "\U0010ffff"  # A noncharacter: Unicode keeps those for a program's own use.


class Tokenizer:
    """Holds one backend for text, and makes those for chats when they are needed.

    Attributes:
        prefix, suffix: The ids around a text: the tokenizer's own, and then the end-of-text id.
    """

    def __init__(self, given: Any, eos_id: int | None, parse_special_tokens: bool) -> None:
        self._library = require("tokenizers", "hf", "Tokenizing")
        self._parses = parse_special_tokens
        self.original = tokenizers.load(given)
        self.name = tokenizers.name_of(self.original) or type(self.original).__name__
        source = tokenizers.backend_of(self.original)
        copy = tokenizers.plain_copy(source)
        copy.post_processor = None  # It also trims spaces off the offsets that masks come from.
        self._config = copy.to_str()
        self._added = copy.get_added_tokens_decoder()
        largest = max(copy.get_vocab().values())
        copy.encode_special_tokens = not parse_special_tokens
        self.for_text = copy if parse_special_tokens else self._without_special_pieces(copy)

        self.dtype = "uint16" if largest < 1 << 16 else "int32"
        self.eos_id = self._end_of_text(eos_id, largest)
        self.prefix, self.suffix = tokenizers.frame(source)
        if self.suffix[-1:] != [self.eos_id]:
            self.suffix.append(self.eos_id)
        self.fingerprint = fingerprint(self._config, self.prefix, self.suffix)

    def _end_of_text(self, given: int | None, largest: int) -> int:
        stored = (getattr(self.original, name, None) for name in ("eos_token_id", "sep_token_id"))
        eos_id = next((each for each in (given, *stored) if each is not None), None)
        if eos_id is None:
            raise DataError(
                f"The tokenizer {self.name} names no end-of-text token. Give eos_id (--eos-id)."
            )
        if whole_number("eos_id", eos_id, 0) > largest:
            raise DataError(f"eos_id is {eos_id}, and the tokenizer's ids end at {largest}.")
        return int(eos_id)

    def _without_special_pieces(self, backend: Any) -> Any:
        """A Unigram model has the special tokens among its pieces, and would find them itself."""
        if isinstance(backend.model, self._library.models.Unigram):
            model = json.loads(self._config)["model"]
            special = {number for number, token in self._added.items() if token.special}
            pieces = [
                (_BREAK + piece if number in special else piece, score)
                for number, (piece, score) in enumerate(model["vocab"])
            ]
            backend.model = type(backend.model)(pieces, model["unk_id"], model["byte_fallback"])
        return backend

    @functools.cached_property
    def added_tokens(self) -> re.Pattern[str]:
        return _any_of([token.content for token in self._added.values() if token.content.strip()])

    @functools.cached_property
    def for_chats(self) -> Any:
        return self._library.Tokenizer.from_str(self._config)

    @functools.cached_property
    def for_escaped_chats(self) -> Any:
        """Finds special tokens first, and only then takes out the breaks that `escape` made."""
        config = json.loads(self._config)
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        steps += [config["normalizer"]] if config["normalizer"] else []
        config["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in config["added_tokens"]:
            token["normalized"] &= not token["special"]
        return self._without_special_pieces(self._library.Tokenizer.from_str(json.dumps(config)))

    def escape(self, value: Any) -> Any:
        """Breaks up special tokens in users' text, so that only a template can write them."""
        if isinstance(value, str) and not self._parses:
            while match := self._special_tokens.search(value):
                value = value.replace(match[0], match[0][0] + _BREAK + match[0][1:])
        elif isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        elif isinstance(value, list):
            return [self.escape(each) for each in value]
        return value

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return _any_of([t.content for t in self._added.values() if t.special and t.content[1:]])


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
