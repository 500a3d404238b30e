"""Finds where a template has put each part of each message, and which parts it has left out.

Searching the text would confuse an answer such as "user" with the template's own words. So the chat
is rendered again with numbered marks around each part, and the result must equal the true text once
the marks are taken out. Chats without tools share that second rendering with all of their shape.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jaxdata._text.chat import ChatTemplate, Span
from jaxdata._text.chats.messages import REASONING, Message
from jaxdata._text.chats.tools import function_of, with_function
from jaxdata.errors import DataError

THOUGHTS, CALLS, ARGUMENTS = "reasoning", "tool_calls", "arguments of a call"
_CONTENTS = {"system": "system prompt", "tool": "tool result"}
_MARKUP = re.compile(r"(</?(?:think|tool_response)>)")  # Templates look for these in contents.
_TAG = "@7391~"  # No filter changes it: it has no case, and JSON and Python print it as it is.

_Shape: TypeAlias = tuple[str, ...]
"""What stands before, between and after the parts of a text."""


class MessagePart(NamedTuple):
    message: int
    kind: str
    text: str


class PlacedPart(NamedTuple):
    start: int
    stop: int
    message: int
    kind: str


class PartFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._outline = functools.lru_cache(1024)(self._render_outline)

    def find(
        self, messages: list[Message], tools: Any, text: str
    ) -> tuple[list[PlacedPart], list[MessagePart]]:
        """The parts in `text` in its order, and those that it lacks, in whole or in part."""
        parts: list[MessagePart] = []
        spans = None
        if not tools and not any("tool_calls" in message for message in messages):
            spans = self._by_outline(messages, parts, text)
        if spans is None:
            parts.clear()
            spans = self._by_marks(messages, tools, parts, text)
        found, missing = [], []
        for number, part in enumerate(parts):
            if span := spans.get(number):
                found.append(PlacedPart(*span, part.message, part.kind))
            if not span or span[1] - span[0] < len(part.text):
                missing.append(part)
        return sorted(found), missing

    def _by_outline(
        self, messages: list[Message], parts: list[MessagePart], text: str
    ) -> dict[int, Span] | None:
        shapes = tuple(
            (message["role"], *_shapes(number, message, parts))
            for number, message in enumerate(messages)
        )
        first, rest = self._outline(shapes)
        if not text.startswith(first):
            return None
        at, spans = len(first), dict[int, Span]()
        for number, after in rest:
            own = parts[number].text
            stop = at + len(own)
            if not (text.startswith(own, at) and text.startswith(after, stop)):
                return None
            spans.setdefault(number, (at, stop))
            at = stop + len(after)
        return spans if at == len(text) else None

    def _render_outline(
        self, shapes: tuple[tuple[str, _Shape, _Shape], ...]
    ) -> tuple[str, list[tuple[int, str]]]:
        """The text before the first part, and each part's number with the text after it."""
        numbers = iter(range(1 << 30))
        messages = []
        for role, *own in shapes:
            thought, content = (
                _filled(each, lambda: f"{_TAG}{next(numbers)}{_TAG}") for each in own
            )
            messages.append(
                {"role": role, "content": content} | ({REASONING: thought} if thought else {})
            )
        with contextlib.suppress(DataError, ValueError):
            first, *rest = self._template.text(messages).split(_TAG)
            return first, list(zip(map(int, rest[::2]), rest[1::2], strict=True))
        return "", []

    def _by_marks(
        self, messages: list[Message], tools: Any, parts: list[MessagePart], text: str
    ) -> dict[int, Span]:
        tag = _TAG
        while tag in text:
            tag = tag.replace("~", "0~")

        def attempt(only: int | None, parts: list[MessagePart]) -> dict[int, Span] | None:
            marked = _Marker(tag, only, parts).marked(messages)
            with contextlib.suppress(DataError, ValueError):
                return _between_marks(self._template.text(marked, tools).split(tag), text)
            return None

        if (spans := attempt(None, parts)) is not None:
            return spans
        # The template acts on what some part says. Only such a part has to be searched for.
        spans, at = {}, 0
        for number, part in enumerate(parts):
            if (own := attempt(number, [])) is not None:
                spans |= own
            elif (start := text.find(part.text, at)) >= 0:
                spans[number] = start, start + len(part.text)
            at = spans.get(number, (at, at))[1]
        return spans


class _Marker:
    """Puts 2n before part n and 2n + 1 after it, for all parts or `only` one, and lists them."""

    def __init__(self, tag: str, only: int | None, parts: list[MessagePart]) -> None:
        self._tag, self._only, self._parts = tag, only, parts
        self._next = 0

    def marked(self, messages: list[Message]) -> list[Message]:
        marked = []
        for number, message in enumerate(messages):
            shapes = _shapes(number, message, self._parts)
            thought, content = (_filled(each, self._mark) for each in shapes)
            message = message | {"content": content} | ({REASONING: thought} if thought else {})
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [self._call(number, call) for call in calls]
            marked.append(message)
        return marked

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        name = self._value(number, CALLS, function["name"])
        arguments = self._value(number, ARGUMENTS, function["arguments"])
        return with_function(call, name=name, arguments=arguments)

    def _value(self, number: int, kind: str, value: Any) -> Any:
        if isinstance(value, str):
            return _filled(_shape(number, kind, value, self._parts), self._mark)
        if isinstance(value, dict):
            return {key: self._value(number, kind, each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._value(number, kind, each) for each in value]
        return value

    def _mark(self) -> str:
        number, tag = self._next, self._tag
        self._next += 1
        text = self._parts[number].text
        if self._only not in (None, number):
            return text
        return f"{tag}{2 * number}{tag}{text}{tag}{2 * number + 1}{tag}"


def _shapes(number: int, message: Message, parts: list[MessagePart]) -> tuple[_Shape, _Shape]:
    """Of the reasoning and of the content. Their parts are added to `parts`."""
    thought = _shape(number, THOUGHTS, message[REASONING], parts) if REASONING in message else ("",)
    kind = _CONTENTS.get(message["role"], "content")
    return thought, _shape(number, kind, message["content"], parts)


def _shape(number: int, kind: str, text: str, parts: list[MessagePart]) -> _Shape:
    """Outer spaces and markup stay outside the parts, where a template can trim or find them."""
    pieces = _MARKUP.split(text)
    if len(pieces) > 1 and not "".join(pieces[::2]).strip():
        pieces = [text]
    shape = [""]
    for index, piece in enumerate(pieces):
        if index % 2 or not (inner := piece.strip()):
            shape[-1] += piece
            continue
        before, _, after = ("", "", "") if len(inner) == len(piece) else piece.partition(inner)
        shape[-1] += before
        shape.append(after)
        thinks = kind == "content" and pieces[index + 1 : index + 2] == ["</think>"]
        parts.append(MessagePart(number, THOUGHTS if thinks else kind, inner))
    return tuple(shape)


def _filled(shape: _Shape, next_part: Callable[[], str]) -> str:
    return shape[0] + "".join(next_part() + after for after in shape[1:])


def _between_marks(pieces: list[str], text: str) -> dict[int, Span] | None:
    """A part that has lost one of its marks has been cut. It gets an empty span at the other."""
    if "".join(pieces[::2]) != text:
        return None
    at, marks = 0, dict[int, int]()
    for before, mark in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(before)
        marks.setdefault(int(mark), at)  # A call's name may be printed again, above its result.
    return {
        mark // 2: (marks.get(mark & ~1, at), marks.get(mark | 1, at)) for mark, at in marks.items()
    }
