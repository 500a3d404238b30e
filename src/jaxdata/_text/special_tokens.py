"""Makes sure that text which spells a special token, such as `<|im_end|>`, stays ordinary text.

For plain text, the tokenizer has a setting for that. In a chat, the special tokens that the
template writes must still be recognized. So `escape` puts a marker character into those in the
messages, and the tokenizer removes it after it has found the template's.
"""

import functools
import json
import re
from typing import Any

from jaxdata._text import tokenizers

_BREAK = "\U0010ffff"  # A noncharacter: Unicode keeps those for a program's own use.


class Backends:
    """Private copies of a tokenizer's backend, which add no special tokens by themselves.

    Attributes:
        config: The backend as JSON, which determines the ids.
        for_text: The copy for plain text, as opposed to chats.
    """

    def __init__(self, source: Any, parse_special_tokens: bool) -> None:
        self._parses = parse_special_tokens
        copy = tokenizers.plain_copy(source)
        copy.post_processor = None  # It also trims spaces off the offsets that masks come from.
        self.config = copy.to_str()
        self._added = copy.get_added_tokens_decoder()
        copy.encode_special_tokens = not parse_special_tokens
        self.for_text = copy if parse_special_tokens else self._without_special_pieces(copy)

    def _without_special_pieces(self, backend: Any) -> Any:
        """Hides the special tokens from a Unigram model, which has them among its own pieces."""
        if tokenizers.is_unigram(backend):
            model = json.loads(self.config)["model"]
            special = {number for number, token in self._added.items() if token.special}
            pieces = [
                (_BREAK + piece if number in special else piece, score)
                for number, (piece, score) in enumerate(model["vocab"])
            ]
            backend.model = tokenizers.unigram_of(model | {"vocab": pieces})
        return backend

    @functools.cached_property
    def added_tokens(self) -> re.Pattern[str]:
        return _any_of([token.content for token in self._added.values() if token.content.strip()])

    @functools.cached_property
    def for_chats(self) -> Any:
        return tokenizers.from_json(self.config)

    @functools.cached_property
    def for_escaped_chats(self) -> Any:
        """Finds special tokens first, and only then takes out the breaks that `escape` made."""
        if self._parses:
            return self.for_chats
        config = json.loads(self.config)
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        steps += [config["normalizer"]] if config["normalizer"] else []
        config["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in config["added_tokens"]:
            token["normalized"] &= not token["special"]
        return self._without_special_pieces(tokenizers.from_json(json.dumps(config)))

    def escape(self, value: Any) -> Any:
        """Breaks up special tokens in users' text, so that only a template can write them."""
        if self._parses or (self._survive_repr and not self._special_tokens.search(repr(value))):
            return value  # One search is much quicker than a walk.
        if isinstance(value, str):
            while match := self._special_tokens.search(value):
                value = value.replace(match[0], match[0][0] + _BREAK + match[0][1:])
        elif isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        elif isinstance(value, list):
            return [self.escape(each) for each in value]
        return value

    @functools.cached_property
    def _survive_repr(self) -> bool:
        texts = (token.content for token in self._added.values() if token.special)
        return all(text.isprintable() and not {"'", "\\"} & set(text) for text in texts)

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return _any_of([t.content for t in self._added.values() if t.special and t.content[1:]])


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
