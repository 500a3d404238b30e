"""Which fields of a record are used, and which of their text is trained on."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from jaxdata.errors import DataError
from jaxdata.storage.records import Record
from jaxdata.tokens._shard import Kind
from jaxdata.tokens._tokenize.messages import Message, as_messages


class Completion(NamedTuple):
    text: str
    start: int
    """The first character that is trained on."""


class Conversation(NamedTuple):
    messages: list[Message]
    turns: list[int]
    """The messages that are trained on."""
    tools: Any


Item: TypeAlias = str | Completion | Conversation

# In the order in which they are looked for: preference sets often have `messages` too.
_LAYOUTS: dict[tuple[str, ...], Kind] = {
    ("prompt", "chosen", "rejected"): "pairs",
    ("chosen", "rejected"): "pairs",
    ("messages",): "examples",
    ("prompt", "completion"): "examples",
    ("text",): "documents",
}
_CHOICES = "text; messages; prompt and completion; or chosen and rejected, with or without prompt"
BLANK, UNANSWERED = "blank or null", "without an assistant's turn"


class Skipped(Exception):
    """The record has nothing to train on. The argument says why."""


def choose_fields(field: str | Mapping[str, str] | None, first: Record) -> dict[str, str]:
    """The name of the field for each role, as given or as found in the first record."""
    if field is not None and not isinstance(field, str | Mapping):
        raise DataError(f"field must be a name, or a dict from role to name, not {field!r}.")
    given = {"text": field} if isinstance(field, str) else dict(field or {})
    names = {} if first.key("messages") else {"messages": "conversations"}
    names |= given
    possible = [roles for roles in _LAYOUTS if given.keys() <= set(roles)]
    if not possible:
        raise DataError(f"field names the roles {list(given)}. They must be: {_CHOICES}.")
    for name in given.values():
        first.get(name)
    for roles in possible:
        if all(first.key(names.get(role, role)) is not None for role in roles):
            return {role: names.get(role, role) for role in roles}
    raise first.error(
        f"the record lacks the usual fields ({_CHOICES}). {first.listing()} Name the text with "
        "--field NAME, or each role as in --field prompt=NAME --field completion=NAME."
    )


class Layout:
    def __init__(self, fields: dict[str, str], chat: bool) -> None:
        self.kind = _LAYOUTS[tuple(fields)]
        self._fields = fields
        self._chat = chat
        if chat and self.kind == "documents":
            raise DataError("chat needs prompts and answers, and these records are plain text.")

    def items(self, record: Record) -> tuple[Item, ...]:
        """The record's one document, or the two of a pair."""
        if self.kind == "documents":
            text = record.text(self._fields["text"])
            if not text or text.isspace():
                raise Skipped(BLANK)
            return (text,)
        values = {role: self._value(record, role) for role in self._fields}
        if self.kind == "pairs" and "prompt" not in values and record.key("prompt"):
            values["prompt"] = self._value(record, "prompt")  # The first record had none.
        prompt = values.pop("prompt", None)
        answers = list(values.values())
        if not all(answer.strip() if isinstance(answer, str) else answer for answer in answers):
            raise Skipped(BLANK)
        if prompt is None and "completion" in values:
            raise Skipped(BLANK)
        if not self._chat and not any(isinstance(each, list) for each in (prompt, *answers)):
            return _completions(prompt, answers)
        if self._chat and not prompt and isinstance(answers[0], str):
            raise record.error("a chat needs a prompt for the user's turn. Name its field.")
        tools = _parsed((record.fields or {}).get("tools")) or None
        return _conversations(prompt, answers, tools)

    def _value(self, record: Record, role: str) -> str | list[Message] | None:
        name = self._fields.get(role, role)
        value = _parsed(record.get(name)) if role == "messages" else record.get(name)
        if value is None or (isinstance(value, str) and role != "messages"):
            return value
        if isinstance(value, str) and not value.strip():
            return None
        return as_messages(value, name, record)


def _parsed(value: Any) -> Any:
    """Tables hold lists as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _completions(prompt: Any, answers: list[Any]) -> tuple[Item, ...]:
    if prompt:
        return tuple(Completion(prompt + answer, len(prompt)) for answer in answers)
    shared = os.path.commonprefix(answers) if len(answers) > 1 else ""  # noqa: RUF071
    # The prompt ends before the word in which the two part, and before that word's space.
    start = len(shared) - re.match(r"\S*\s?", shared[::-1]).end()  # type: ignore[union-attr]
    return tuple(Completion(answer, start) for answer in answers)


def _conversations(prompt: Any, answers: list[Any], tools: Any) -> tuple[Item, ...]:
    answers = [
        [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        for answer in answers
    ]
    if isinstance(prompt, str):
        # Some sets repeat, as text, a prompt that the answers' messages already hold.
        repeated = answers[0][0]["role"] != "assistant" or not prompt
        prompt = [] if repeated else [{"role": "user", "content": prompt}]
    prompt = prompt or []
    wholes = [each if each[: len(prompt)] == prompt else prompt + each for each in answers]
    first = len(prompt)
    if len(wholes) > 1 and not prompt:
        shortest = min(map(len, wholes)) - 1
        first = next((i for i in range(shortest) if wholes[0][i] != wholes[1][i]), shortest)
    return tuple(Conversation(whole, _turns(whole, first), tools) for whole in wholes)


def _turns(messages: list[Message], first: int) -> list[int]:
    turns = [
        number
        for number, message in enumerate(messages)
        if number >= first and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not turns:
        raise Skipped(UNANSWERED)
    return turns
