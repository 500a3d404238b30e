"""The user's tokenizer, and the `tokenizers` backend behind it."""

import json
import os
from collections.abc import Sequence
from typing import Any

from jaxdata._files.access import is_url
from jaxdata._files.find import find_file
from jaxdata._files.paths import as_path
from jaxdata._text.records.record import Record
from jaxdata.errors import DataError, require


def library() -> Any:
    return require("tokenizers", "hf", "Tokenizing")


def load(given: Any) -> Any:
    """Loads a tokenizer from a hub name, a folder or a tokenizer.json. An object passes through."""
    if not isinstance(given, str | os.PathLike):
        return given
    if is_url(name := as_path(given)):
        raise DataError(f"A tokenizer cannot be read from a URL. Copy {name} to a local folder.")
    place = "a local path" if os.path.exists(name) else "no local path, so sought on the hub"
    transformers = require("transformers", "hf", "Loading a tokenizer")
    try:
        if find_file(name):
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name, name_or_path=name)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise DataError(
            f"The tokenizer {name} ({place}) cannot be loaded: {str(error).strip()}\nGive a hub "
            "name, a folder or a tokenizer.json. For a gated model, run `hf auth login`. Code "
            "that comes with a tokenizer is never run."
        ) from error


def name_of(tokenizer: Any) -> str:
    """The name or path that a tokenizer was loaded from. It is empty for one made in memory."""
    return str(getattr(tokenizer, "name_or_path", ""))


def backend_of(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, library().Tokenizer):
        raise DataError(
            f"tokenizer is a {type(tokenizer).__name__}, which is not backed by the `tokenizers` "
            "library. Give a hub name, a folder, a tokenizer.json, or a fast tokenizer of "
            "`transformers`."
        )
    return backend


def from_json(config: str) -> Any:
    """The backend that gave this JSON.

    `tokenizers` parses some floats one bit off, and a Unigram model would then break ties between
    its pieces differently, as T5's does in a row of dashes.
    """
    backend = library().Tokenizer.from_str(config)
    if is_unigram(backend):
        backend.model = unigram_of(json.loads(config)["model"])
    return backend


def unigram_of(model: dict[str, Any]) -> Any:
    """A Unigram model, from its part of a tokenizer's JSON."""
    pieces = list(map(tuple, model["vocab"]))
    return library().models.Unigram(pieces, model["unk_id"], model["byte_fallback"])


def is_unigram(backend: Any) -> bool:
    return isinstance(backend.model, library().models.Unigram)


def plain_copy(backend: Any) -> Any:
    """A copy with truncation, padding and BPE dropout turned off."""
    model = backend.model
    if isinstance(model, library().models.BPE) and not model.dropout:
        # The model is most of a tokenizer, and nothing changes this one, so it is shared.
        copy = type(backend)(model)
        for step in "normalizer", "pre_tokenizer", "post_processor", "decoder":
            setattr(copy, step, getattr(backend, step))
        copy.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    else:
        copy = from_json(backend.to_str())
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = backend.encode_special_tokens
    if getattr(copy.model, "dropout", None):
        copy.model.dropout = None
    return copy


def plain_backend(tokenizer: Any) -> Any:
    """The tokenizer's backend, or a `plain_copy` if it truncates, pads or has dropout.

    Copying takes a tenth of a second, so it is avoided. The result may be the user's own object,
    and must not be changed.
    """
    backend = backend_of(tokenizer)
    altered = backend.truncation or backend.padding or getattr(backend.model, "dropout", None)
    return plain_copy(backend) if altered else backend


def frame(backend: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those after it."""
    if backend.post_processor is None:
        return [], []
    probe = library().Tokenizer(library().models.WordLevel({"a": 0}, "a")).encode("a")
    framed = backend.post_processor.process(probe)
    at = framed.special_tokens_mask.index(0)
    return framed.ids[:at], framed.ids[at + 1 :]


def encode(method: Any, texts: Sequence[str], records: Sequence[Record]) -> list[Any]:
    """Calls a backend's batch method, with no special tokens. A failure names its record."""
    try:
        return method(texts, add_special_tokens=False)
    except Exception:  # `tokenizers` raises plain Exception, and does not say for which text.
        for text, record in zip(texts, records, strict=True):
            try:
                text.encode()
                method([text], add_special_tokens=False)
            except UnicodeEncodeError as error:
                raise record.error(
                    f"the text holds {text[error.start]!a}, which is half of a character. It was "
                    "probably cut within an emoji. Fix or remove the record."
                ) from None
            except Exception as error:
                raise record.error(f"the tokenizer fails on this text: {error}") from error
        raise
