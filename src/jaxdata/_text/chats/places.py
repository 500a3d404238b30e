"""Finds where a template has put each part of each message, and which parts it has left out.

Searching the text would confuse an answer such as "user" with the template's own words. So the chat
is also rendered as an *outline*, with a numbered blank in place of each part. All chats of the same
shape share an outline, so it is cached. If filling in the blanks does not give the true text, the
chat is rendered again with numbered marks around its parts.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from jaxdata._text.chat import ChatTemplate, Span
from jaxdata._text.chats.dialect import TOOL_NAME, TOOLS
from jaxdata._text.chats.marks import ARGUMENTS, MessagePart, PartReplacer
from jaxdata._text.chats.messages import Message
from jaxdata._text.chats.values import as_json
from jaxdata.errors import DataError

_TAG = "@7391~"  # No filter changes it: it has no case, and JSON and Python print it as it is.
_FIRST_NUMBER = 739_100_000_000
_BLANK = re.compile(rf"{_TAG}(\d+){_TAG}|739100(\d{{6}})")
_UNIQUE_KEYS = ("id", "tool_call_id")  # With these, no two chats would have the same shape.

_Spans: TypeAlias = dict[int, Span]
"""Spans by the part's index. If a part is printed twice, as a call's name may be, the first."""


class PlacedPart(NamedTuple):
    start: int
    stop: int
    message: int
    kind: str


class _Outline(NamedTuple):
    texts: list[str]
    """The text that the template itself wrote before, between and after the blanks."""
    blanks: list[int]
    tools_at: int | None
    """Which of `texts` lists the tools. Chats with other tools differ there."""


class PartFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._outline = functools.lru_cache(1024)(self._render_outline)

    def find(
        self, messages: list[Message], tools: Any, text: str
    ) -> tuple[list[PlacedPart], list[MessagePart]]:
        """Returns the parts in their order in `text`, and the parts that are missing or cut."""
        replacer = PartReplacer(_blank)
        shape = [_without_ids(replacer.message(*each)) for each in enumerate(messages)]
        outline = self._outline(as_json(shape), bool(tools))
        spans = outline and _filled_in(outline, replacer.parts, text)
        if spans is None:
            spans = self._by_marks(messages, tools, replacer.parts, text)
        found, missing = [], []
        for index, part in enumerate(replacer.parts):
            if span := spans.get(index):
                found.append(PlacedPart(*span, part.message, part.kind))
            # A number cannot be marked, so it may be in the text with no span.
            if span[1] - span[0] < len(part.text) if span else part.text and not part.is_number:
                missing.append(part)
        return sorted(found), missing

    def _render_outline(self, shape: str, with_tools: bool) -> _Outline | None:
        try:
            text = self._template.text(json.loads(shape), TOOLS if with_tools else None)
        except DataError:
            return None
        texts = _BLANK.split(text)[::3]
        blanks = [int(one or other) for one, other in _BLANK.findall(text)]
        listing = (index for index, each in enumerate(texts) if with_tools and TOOL_NAME in each)
        return _Outline(texts, blanks, next(listing, None))

    def _by_marks(
        self, messages: list[Message], tools: Any, parts: list[MessagePart], text: str
    ) -> _Spans:
        tag = _TAG
        while tag in text:
            tag = tag.replace("~", "0~")

        def attempt(only: int | None) -> _Spans | None:
            def mark(index: int, value: Any) -> Any:
                if isinstance(value, str) and only in (None, index):
                    return f"{tag}{2 * index}{tag}{value}{tag}{2 * index + 1}{tag}"
                return value

            replacer = PartReplacer(mark)
            marked = [replacer.message(*each) for each in enumerate(messages)]
            with contextlib.suppress(ValueError):  # The template fails, or garbles a mark.
                return _between_marks(self._template.text(marked, tools).split(tag), text)
            return None

        if (spans := attempt(None)) is None:
            # The template acts on what some part says. Only such a part has to be searched for.
            spans, at = {}, 0
            for index, part in enumerate(parts):
                if (own := attempt(index)) is not None:
                    spans |= own
                elif part.text and (start := text.find(part.text, at)) >= 0:
                    spans[index] = start, start + len(part.text)
                at = spans.get(index, (at, at))[1]
        return spans


def _blank(index: int, value: Any) -> Any:
    return f"{_TAG}{index}{_TAG}" if isinstance(value, str) else _FIRST_NUMBER + index


def _without_ids(message: Message) -> Message:
    if len(message) > 2:
        for each in (message, *message.get("tool_calls", ())):
            for key in _UNIQUE_KEYS:
                each.pop(key, None)
    return message


def _spellings(part: MessagePart) -> Iterator[str]:
    """The ways that a template may print a part, likeliest first: as it is, or escaped as JSON."""
    if part.kind != ARGUMENTS:
        yield part.text
    yield as_json(part.text)[1:-1]
    yield part.text


def _filled_in(outline: _Outline, parts: list[MessagePart], text: str) -> _Spans | None:
    """The parts' spans, if filling in the outline gives `text`, and otherwise None.

    The list of tools differs from chat to chat. So the outline is matched forwards up to that list,
    and backwards from its end.
    """
    texts, blanks, tools_at = outline
    if max(blanks, default=0) >= len(parts):
        return None
    spans: _Spans = {}
    at, end = 0, len(text)
    for before, index in zip(texts, blanks[:tools_at], strict=False):
        own = next((e for e in _spellings(parts[index]) if text.startswith(before + e, at)), None)
        if own is None:
            return None
        at += len(before) + len(own)
        spans.setdefault(index, (at - len(own), at))
    if tools_at is None:
        return spans if text[at:] == texts[-1] else None
    later: _Spans = {}
    for after, index in zip(reversed(texts), reversed(blanks[tools_at:]), strict=False):
        own = next((e for e in _spellings(parts[index]) if text.endswith(e + after, at, end)), None)
        if own is None:
            return None
        end -= len(own) + len(after)
        later[index] = end, end + len(own)
    return later | spans


def _between_marks(pieces: list[str], text: str) -> _Spans | None:
    """The spans between each part's two marks. None if the marks changed the rest of the text.

    A part that has lost one mark was cut by the template, and gets an empty span at the other.
    """
    if "".join(pieces[::2]) != text:
        return None
    at, marks = 0, dict[int, int]()
    for before, mark in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(before)
        marks.setdefault(int(mark), at)
    return {
        mark // 2: (marks.get(mark & ~1, at), marks.get(mark | 1, at)) for mark, at in marks.items()
    }
