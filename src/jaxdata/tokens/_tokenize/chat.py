"""Renders a conversation, and finds the characters that the assistant wrote."""

import bisect
import functools
import itertools
import operator
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxdata._text.chat import ChatTemplate, Span
from jaxdata._text.chats.edges import TurnEdges
from jaxdata._text.chats.marks import ARGUMENTS, CALLS, THOUGHTS, MessagePart
from jaxdata._text.chats.places import PartFinder, PlacedPart
from jaxdata._text.chats.tools import function_of
from jaxdata.errors import DataError
from jaxdata.tokens._tokenize.items import Conversation

_MARKERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_WRAPPED_TWICE = re.compile(r"<tool_response>\s*<tool_response>")
_ADVICE = {
    THOUGHTS: ", or make each answer the last one of a record",
    "system prompt": ", or write it into the first user's message",
}


class RenderedChat(NamedTuple):
    text: str
    spans: list[Span]
    problems: dict[str, str]
    """What the user should be warned of, by its kind."""


class _TurnSpan(NamedTuple):
    """Where one assistant's turn lies in the text. A tool's result may interrupt a turn."""

    message: int
    header_end: int
    start: int
    stop: int
    stopped: bool
    """Whether a token ends it, or another turn of the assistant's follows directly."""


class Template:
    """Renders chats and finds the spans that get loss. Callers add the record's place to errors."""

    def __init__(self, template: ChatTemplate, added: re.Pattern[str]) -> None:
        self._template = template
        self._added = added
        self._finder = PartFinder(template)
        self._marked = bool(_MARKERS.search(template.source))

    @functools.cached_property
    def _edges(self) -> TurnEdges:
        return TurnEdges(self._template, self._added)

    def render(self, conversation: Conversation) -> RenderedChat:
        messages, turns, tools = conversation
        text, marked = self._template.render(messages, tools, marks=self._marked)
        found, missing = self._finder.find(messages, tools, text)
        _refuse_lost_turns(turns, found, missing)
        problems = _omissions(conversation, text, found, missing)
        if "<tool_response>" in text and _WRAPPED_TWICE.search(text):
            problems["wrapped"] = (
                "a tool's result is already in <tool_response> tags, and the chat template adds "
                "them again. Remove the tags from the data, and any list of tools from its system "
                "prompt; or give a chat_template that prints turns as they are."
            )
        last = found[-1]
        if last.message == turns[-1] == len(messages) - 1:
            calls = "tool_calls" in messages[-1]
            if self._edges.stop(text[last.stop :], calls) is None:
                text += self._edges.lacking(calls)
        turn_spans = list(self._turn_spans(conversation, text, found))
        trained = [each for each in turn_spans if each.message in turns]
        spans = _generation_spans(text, marked, turn_spans, turns) if marked else []
        if not spans and (open_ended := [each for each in trained if not each.stopped]):
            problems["stop"] = (
                f"the chat template ends message {open_ended[0].message + 1} with no token, so "
                "the model may not learn to stop. Give a chat_template that ends each answer "
                "with {{ eos_token }}."
            )
        return RenderedChat(text, spans or [(each.start, each.stop) for each in trained], problems)

    def _turn_spans(
        self, conversation: Conversation, text: str, found: list[PlacedPart]
    ) -> Iterator[_TurnSpan]:
        messages, edges = conversation.messages, self._edges
        groups = [list(own) for _, own in itertools.groupby(found, operator.attrgetter("message"))]
        at, previous = 0, -1
        for group, following in itertools.zip_longest(groups, groups[1:]):
            first, last, number = group[0], group[-1], group[0].message
            if messages[number]["role"] == "assistant":
                after_tool = previous >= 0 and messages[previous]["role"] == "tool"
                skips = any(each["role"] == "assistant" for each in messages[previous + 1 : number])
                opening = edges.start(text[at : first.start], after_tool, skips)
                if opening:
                    header_end, start = at + opening[0], at + opening[1]
                elif previous >= 0 and messages[previous]["role"] == "assistant":
                    header_end = start = at
                elif first.kind == CALLS and number in conversation.turns and not self._marked:
                    raise DataError(
                        f"the chat template does not show where message {number + 1} begins, so "
                        "the loss mask cannot be decided. Give a chat_template that has "
                        "{% generation %} and {% endgeneration %} around the assistant's text."
                    )
                else:
                    header_end, start = at, first.start
                gap = text[last.stop : following[0].start if following else None]
                calls = "tool_calls" in messages[number]
                stop = edges.stop(gap, calls)
                goes_on = bool(following) and messages[following[0].message]["role"] == "assistant"
                at = last.stop + (edges.plain_stop(gap, calls) if stop is None else stop)
                yield _TurnSpan(number, header_end, start, at, stop is not None or goes_on)
            else:
                at = last.stop
            previous = number


def _generation_spans(
    text: str, marked: list[Span], turn_spans: list[_TurnSpan], turns: list[int]
) -> list[Span]:
    """The spans of the generation markers in trained turns, without headers, with stop tokens."""
    starts, stops = [each.start for each in turn_spans], [each.stop for each in turn_spans]
    spans, ends = [], dict[_TurnSpan, int]()
    for start, stop in marked:
        first, end = bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop)
        owners = turn_spans[first:end]
        if not owners and first and not text[stops[first - 1] : start].strip():
            owners = [turn_spans[first - 1]]  # Such as the end-of-text token after the last turn.
        for owner in owners:
            if start < stop and owner.message in turns:
                ends[owner] = stop if owner is owners[-1] else owner.stop
                spans.append((owner.start if start < owner.header_end else start, ends[owner]))
    return spans + [(end, own.stop) for own, end in ends.items() if own.stopped and end < own.stop]


def _refuse_lost_turns(
    turns: list[int], found: list[PlacedPart], missing: list[MessagePart]
) -> None:
    for part in missing:
        if part.kind == CALLS and part.message in turns:
            raise DataError(
                f"the chat template leaves out the tool_calls of message {part.message + 1}. Give "
                "a chat_template that prints them, or write them into the message's content."
            )
    if lost := set(turns).difference(each.message for each in found):
        raise DataError(
            f"the chat template leaves out message {min(lost) + 1}, so the loss mask cannot be "
            "decided. Give a chat_template that prints every turn."
        )


def _omissions(
    conversation: Conversation, text: str, found: list[PlacedPart], missing: list[MessagePart]
) -> dict[str, str]:
    messages, _, tools = conversation
    lost = [(part.kind, part.message) for part in missing]
    # `PartFinder` cannot trace a number, so arguments are also looked for by their names.
    for each in found:
        if each.kind == CALLS:
            calls = messages[each.message]["tool_calls"]
            stored = (function_of(call)["arguments"] for call in calls)
            if any(key not in text for own in stored if isinstance(own, dict) for key in own):
                lost.append((ARGUMENTS, each.message))
    problems: dict[str, str] = {}
    for kind, number in lost:
        role = messages[number]["role"]
        what = f"the {kind} of message {number + 1} ({role})"
        problems.setdefault(f"{kind} {role}", _left_out(what, _ADVICE.get(kind, "")))
    names = (function_of(tool).get("name") for tool in tools or () if isinstance(tool, dict))
    if any(isinstance(name, str) and name not in text for name in names):
        problems["tools"] = _left_out("the record's tools", "")
    return problems


def _left_out(what: str, advice: str) -> str:
    return (
        f"the chat template leaves out all or some of {what}. Other records may lose theirs too. "
        f"To keep it, give a chat_template that prints it{advice}."
    )
