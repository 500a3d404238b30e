"""Chat messages as data sets store them, and the templates that turn them into text."""

import contextlib
import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxdata._text.records.record import Record
from jaxdata._text.tokenizers import name_of
from jaxdata.errors import DataError, require

Message: TypeAlias = dict[str, Any]
Span: TypeAlias = tuple[int, int]

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime.datetime(2025, 1, 1)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_FORM = 'Write each message as {"role": ..., "content": ...}.'


class ChatTemplate:
    """Raises `DataError`s that lack only the record's place."""

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        # A template that prints today's date would give other tokens tomorrow.
        self.source = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), source)
        self._variables = variables
        require("jinja2", "hf", "A chat template")
        self._utilities = require("transformers.utils.chat_template_utils", "hf", "A chat template")

    @classmethod
    def of(cls, tokenizer: Any, given: str | None, with_tools: bool) -> "ChatTemplate":
        """The given one, or the tokenizer's. Some have another for chats with tools."""
        stored = given or getattr(tokenizer, "chat_template", None)
        named = stored if isinstance(stored, dict) else {"default": stored}
        if not (default := named.get("default")):
            raise DataError(
                f"this is a chat, and the tokenizer {name_of(tokenizer) or 'given'} has no default "
                "chat template. Use the model's instruction-tuned tokenizer, or give a "
                "chat_template."
            )
        source = (with_tools and named.get("tool_use")) or default
        return cls(source, dict(getattr(tokenizer, "special_tokens_map", {})))

    def text(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        return self.render(messages, tools, prompt=prompt)[0]

    def render(
        self, messages: list[Message], tools: Any, *, prompt: bool = False, marks: bool = False
    ) -> tuple[str, list[Span]]:
        """The text, and with `marks` the spans between the template's generation markers."""
        try:
            texts, spans = self._utilities.render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self.source,
                return_assistant_tokens_mask=marks,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # A template is a program, sandboxed, that can fail in any way.
            raise DataError(
                f"the chat template fails ({type(error).__name__}: {error}). Fix the messages, "
                "or give another chat_template."
            ) from error
        return texts[0], spans[0] if marks else []


def parsed(value: Any) -> Any:
    """Tables hold lists as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def tools_of(record: Record) -> Any:
    return parsed((record.fields or {}).get("tools")) or None


def as_messages(value: Any, field: str, record: Record) -> list[Message] | None:
    """None if a message is null, or has null for its content and no tool call instead."""
    value = [value] if isinstance(value, Mapping) else value
    if not isinstance(value, list | tuple):
        raise record.error(
            f"the field {field!r} holds {type(value).__name__}, not a list of messages. {_FORM}"
        )
    messages = []
    for number, stored in enumerate(value, 1):
        if stored is None:
            return None
        place = f"message {number} of {field!r}"
        if not isinstance(stored, Mapping):
            raise record.error(f"{place} is {type(stored).__name__}, not an object. {_FORM}")
        # Parquet gives every message the keys of all others, as nulls.
        message = {key: each for key, each in stored.items() if each is not None}
        role = message.pop("role", None) or message.pop("from", None)
        if not isinstance(role, str) or not stored.keys() & {"content", "value", "tool_calls"}:
            raise record.error(f"{place} has the keys {list(stored)}. {_FORM}")
        content = message.pop("content", message.pop("value", None))
        if content is None and not message.get("tool_calls"):
            return None
        if (text := _text_of("" if content is None else content)) is None:
            raise record.error(f"the content of {place} is not text. Only text can be tokenized.")
        role = role.strip().lower()
        messages.append({"role": _ROLES.get(role, role), "content": text, **message})
    return messages


def _text_of(content: Any) -> str | None:
    """Text itself, or OpenAI's list of text parts joined."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    parts: list[Any] = [part.get("text") if isinstance(part, Mapping) else None for part in content]
    return "".join(parts) if all(isinstance(part, str) for part in parts) else None
