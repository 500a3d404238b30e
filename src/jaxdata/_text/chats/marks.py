"""Splits messages into parts (reasoning, content, calls, arguments), and replaces each part.

`places` uses this to put a numbered blank or marks where each part was.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxdata._text.chats.messages import REASONING, Message
from jaxdata._text.chats.tools import function_of, with_function

THOUGHTS, CALLS, ARGUMENTS = "reasoning", "tool_calls", "arguments of a call"
_CONTENTS = {"system": "system prompt", "tool": "tool result"}
_MARKUP = re.compile(r"(</?(?:think|tool_response)>)")  # Templates look for these in contents.


class MessagePart(NamedTuple):
    message: int
    kind: str
    text: str
    is_number: bool


class PartReplacer:
    """Calls `replace` with each part's index and value, which is text or an argument's number."""

    def __init__(self, replace: Callable[[int, Any], Any]) -> None:
        self._replace = replace
        self.parts: list[MessagePart] = []

    def message(self, number: int, message: Message) -> Message:
        message = dict(message)
        if REASONING in message:
            message[REASONING] = self._text(number, THOUGHTS, message[REASONING])
        kind = _CONTENTS.get(message["role"], "content")
        if message["role"] == "tool" and not message["content"].strip():
            # An empty result is still a part, or its markup would count as the next answer's.
            message["content"] = self._part(number, kind, "") + message["content"]
        else:
            message["content"] = self._text(number, kind, message["content"])
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(number, call) for call in message["tool_calls"]]
        return message

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        name = self._text(number, CALLS, function["name"])
        return with_function(call, name=name, arguments=self._value(number, function["arguments"]))

    def _value(self, number: int, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(number, ARGUMENTS, value)
        if isinstance(value, dict):
            return {key: self._value(number, each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._value(number, each) for each in value]
        return self._part(number, ARGUMENTS, value) if type(value) in (int, float) else value

    def _text(self, number: int, kind: str, text: str) -> str:
        """Replaces a text, but not its outer spaces or tags, which a template may act on."""
        pieces = _MARKUP.split(text) if "<" in text else [text]
        if len(pieces) > 1 and not "".join(pieces[::2]).strip():
            pieces = [text]
        for index in range(0, len(pieces), 2):
            if inner := pieces[index].strip():
                thinks = kind == "content" and pieces[index + 1 : index + 2] == ["</think>"]
                own = self._part(number, THOUGHTS if thinks else kind, inner)
                whole = len(inner) == len(pieces[index])
                pieces[index] = own if whole else pieces[index].replace(inner, own, 1)
        return "".join(pieces)

    def _part(self, number: int, kind: str, value: Any) -> Any:
        self.parts.append(MessagePart(number, kind, str(value), not isinstance(value, str)))
        return self._replace(len(self.parts) - 1, value)
