"""A private copy of the user's tokenizer, which never cuts, pads or adds anything by itself."""

import types
from typing import Any

from jaxdata._text import tokenizers
from jaxdata._text.safe_cuts import SafeCuts
from jaxdata._text.special_tokens import Backends
from jaxdata._text.vocabulary import vocabulary_fingerprint
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError, whole_number

_SETTINGS = "name_or_path", "chat_template", "special_tokens_map"


class TextTokenizer(Backends):
    """The user's tokenizer, with the dtype and the end-of-text id of the corpus that it makes.

    Attributes:
        prefix, suffix: The ids around a text: the tokenizer's own, and then the end-of-text id.
        vocabulary: A fingerprint of only the map from tokens to ids.
        original: The user's object. In a worker it has only the attributes in `_SETTINGS`.
    """

    def __init__(self, given: Any, eos_id: int | None, parse_special_tokens: bool) -> None:
        self.original = tokenizers.load(given)
        self.name = tokenizers.name_of(self.original) or type(self.original).__name__
        source = tokenizers.backend_of(self.original)
        super().__init__(source, parse_special_tokens)
        self.cuts = SafeCuts(self.for_text)
        self.vocabulary = vocabulary_fingerprint(source)
        largest = max(source.get_vocab().values())
        self.dtype = "uint16" if largest < 1 << 16 else "int32"
        self.eos_id = self._end_of_text(eos_id, largest)
        self.prefix, self.suffix = tokenizers.frame(source)
        if self.suffix[-1:] != [self.eos_id]:
            self.suffix.append(self.eos_id)
        config = self.config
        if tokenizers.is_unigram(source):  # Manifests hold the scores as `tokenizers` parses them.
            config = type(source).from_str(config).to_str()
        self.fingerprint = fingerprint(config, self.prefix, self.suffix)

    def __getstate__(self) -> tuple[Any, ...]:
        """Only plain values, so that a worker needs no `transformers` to unpickle them."""
        own = "name", "vocabulary", "dtype", "eos_id", "prefix", "suffix", "fingerprint"
        stored = (name for name in _SETTINGS if hasattr(self.original, name))
        settings = {name: getattr(self.original, name) for name in stored}
        return self.config, self._parses, settings, {name: getattr(self, name) for name in own}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        config, parses, settings, own = state
        super().__init__(tokenizers.from_json(config), parses)
        self.original, self.cuts = types.SimpleNamespace(**settings), SafeCuts(self.for_text)
        vars(self).update(own)

    def _end_of_text(self, given: int | None, largest: int) -> int:
        stored = (getattr(self.original, name, None) for name in ("eos_token_id", "sep_token_id"))
        eos_id = next((each for each in (given, *stored) if each is not None), None)
        if eos_id is None:
            raise DataError(
                f"The tokenizer {self.name} names no end-of-text token. Give eos_id (--eos-id)."
            )
        if whole_number("eos_id", eos_id, 0) > largest:
            raise DataError(
                f"eos_id is {eos_id}, and the tokenizer's ids end at {largest}. Check the id, or "
                "leave it out to use the tokenizer's own."
            )
        return int(eos_id)
