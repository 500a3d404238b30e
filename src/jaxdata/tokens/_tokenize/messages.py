"""Chat messages as data sets store them, brought to the one form that templates expect."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxdata.storage.records import Record

Message: TypeAlias = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_FORM = 'Write each message as {"role": ..., "content": ...}.'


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
