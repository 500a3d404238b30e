"""Turns a batch of items into ids and loss masks. The tokenizer spreads it over all cores."""

import array
import bisect
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._text import tokenizers
from jaxdata._text.chat import ChatTemplate, Span
from jaxdata._text.records.record import Record
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError, warn
from jaxdata.tokens._tokenize.chat import Template
from jaxdata.tokens._tokenize.items import Completion, Item
from jaxdata.tokens._tokenize.tokenizer import TextTokenizer


class Encoded(NamedTuple):
    ids: np.ndarray
    lengths: np.ndarray
    mask: np.ndarray | None


class _Rendered(NamedTuple):
    backend: Any
    text: str
    spans: list[Span]
    framed: bool
    """Whether BOS and end-of-text ids are added. A chat's template writes its own instead."""


class BatchEncoder:
    def __init__(self, tokenizer: TextTokenizer, chat_template: str | None) -> None:
        self._tokenizer = tokenizer
        self._stored = chat_template or getattr(tokenizer.original, "chat_template", None)
        self._template = functools.cache(self._make_template)
        variables = dict(getattr(tokenizer.original, "special_tokens_map", {}))
        self.fingerprint = fingerprint(tokenizer.fingerprint, self._stored, variables)

    def examples(self, items: Sequence[Item], records: Sequence[Record]) -> Encoded:
        warned: set[str] = set()
        rendered = [self._render(*each, warned) for each in zip(items, records, strict=True)]
        encodings: dict[int, Any] = {}
        for backend in {id(each.backend): each.backend for each in rendered}.values():
            own = [i for i, each in enumerate(rendered) if each.backend is backend]
            texts, places = [rendered[i].text for i in own], [records[i] for i in own]
            encoded = tokenizers.encode(backend.encode_batch, texts, places)
            encodings.update(zip(own, encoded, strict=True))
        ids, mask, lengths = array.array("I"), bytearray(), []
        for number, each in enumerate(rendered):
            own = encodings[number].ids
            prefix, suffix = self._frame(own) if each.framed else ([], [])
            ids.fromlist(prefix + own + suffix)
            flags = bytearray(len(prefix)) + _overlaps(encodings[number], each.spans)
            flags += b"\1" * len(suffix)
            mask += flags
            lengths.append(len(flags))
        flat = np.asarray(ids).astype(self._tokenizer.dtype)
        return Encoded(flat, np.array(lengths), np.frombuffer(mask, np.uint8))

    def _frame(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """The ids to add before and after a text. With `parse_special_tokens` it may have them."""
        prefix, suffix = self._tokenizer.prefix, self._tokenizer.suffix
        return (
            [] if ids[: len(prefix)] == prefix else prefix,
            [] if ids[-len(suffix) :] == suffix else suffix,
        )

    def _render(self, item: Any, record: Record, warned: set[str]) -> _Rendered:
        tokenizer = self._tokenizer
        if isinstance(item, Completion):
            return _Rendered(tokenizer.for_text, item.text, [(item.start, len(item.text))], True)
        messages, tools = tokenizer.escape([item.messages, item.tools])
        escaped = item._replace(messages=messages, tools=tools)
        try:
            text, spans, problems = self._template(bool(tools)).render(escaped)
        except DataError as error:
            raise record.error(str(error)) from error
        for kind, problem in problems.items():
            if kind not in warned:
                warned.add(kind)
                warn(str(record.error(problem)))
        backend = tokenizer.for_chats if escaped == item else tokenizer.for_escaped_chats
        return _Rendered(backend, text, spans, False)

    def _make_template(self, with_tools: bool) -> Template:
        template = ChatTemplate.of(self._tokenizer.original, self._stored, with_tools)
        return Template(template, self._tokenizer.added_tokens)


def _overlaps(encoding: Any, spans: list[Span]) -> bytearray:
    """A byte for each token, which is 1 if any of the token's characters lies in a span."""
    # Listing all offsets would take longer than rendering the chat.
    tokens, bounds = range(len(encoding)), encoding.token_to_chars
    flags = bytearray(len(tokens))
    for start, stop in spans:
        first = bisect.bisect_right(tokens, start, key=lambda token: bounds(token)[1])
        end = bisect.bisect_left(tokens, stop, first, key=lambda token: bounds(token)[0])
        flags[first:end] = b"\1" * (end - first)
    return flags
