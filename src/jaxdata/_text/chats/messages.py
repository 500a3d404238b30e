"""Converts every stored form of a chat to one *normal form*, before any template sees it.

In that form, a message has a `role` and a `content` that is text. It may have `reasoning_content`
and `tool_calls`, which are never empty. Its other keys are kept for templates that read them.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxdata._text.chats.tools import as_calls
from jaxdata._text.chats.values import as_json, listed, parsed, plain
from jaxdata._text.records.record import Record

Message: TypeAlias = dict[str, Any]

REASONING = "reasoning_content"
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_ROLE_KEYS = ("role", "from")
_CALL_KEYS = ("tool_calls", "function_call")
_SAYING_KEYS = frozenset(("content", "value", *_CALL_KEYS))
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_USUAL_ROLES = ("system", "user", "assistant")
_FORM = 'Write each message as {"role": ..., "content": ...}.'
_OPENING = re.compile(r"""\s*(\[\s*["']?)?\{\s*\\?["']""")
_SPEAKER = re.compile(
    r"""["'](role|from)\\?["']\s*:\s*\\?["'](system|user|human|assistant|gpt)\b"""
)


def as_messages(value: Any, field: str, record: Record) -> list[Message] | None:
    """Converts a field to messages in the normal form.

    Gives None if a message is null, or has a null content and no tool call.
    """
    rows = listed(_by_message(value))
    if not isinstance(rows, list):
        if isinstance(rows, str) and _OPENING.match(rows):
            raise record.error(
                f"the field {field!r} starts like a list of messages, and is not valid JSON. "
                "Write it with json.dumps, not as Python prints it; or fix the record."
            )
        raise record.error(
            f"the field {field!r} holds {type(rows).__name__}, not a list of messages. {_FORM}"
        )
    messages: list[Message] = []
    calling = False
    for number, stored in enumerate(_with_parsed_contents(rows), 1):
        if _is_normal(stored):
            messages.append(stored)
            calling = False
            continue
        if stored is None:
            return None
        if (message := _message(stored, f"message {number} of {field!r}", record)) is None:
            return None
        follows_calls, calling = calling, _role(stored) in _CALLING_ROLES
        if calling and follows_calls:  # Calls made at once, stored as a turn each.
            messages[-1]["tool_calls"] += message["tool_calls"]
        else:
            messages.append(message)
    return messages


def spells_messages(text: str) -> bool:
    """Whether a string is really a list of messages as JSON, as in a cell of a CSV file."""
    if not (_OPENING.match(text) and _SPEAKER.search(text)):
        return False
    rows = listed(text)
    if not isinstance(rows, list):
        # It is invalid JSON. If it looks like a whole list, `as_messages` should refuse it.
        return text.lstrip().startswith("[") and text.rstrip().endswith("]")
    return all(isinstance(row, dict) and _role(row) and row.keys() & _SAYING_KEYS for row in rows)


def _is_normal(stored: Any) -> bool:
    return (
        type(stored) is dict
        and len(stored) == 2
        and type(stored.get("content")) is type(stored.get("role")) is str
        and stored["role"] in _USUAL_ROLES
    )


def _role(stored: Mapping[str, Any]) -> str:
    role = plain(stored.get("role")) or plain(stored.get("from"))
    return role.strip().lower() if isinstance(role, str) else ""


def _message(stored: Any, place: str, record: Record) -> Message | None:
    if not isinstance(stored, Mapping):
        raise record.error(f"{place} is {type(stored).__name__}, not an object. {_FORM}")
    if not (role := _role(stored)) or not stored.keys() & _SAYING_KEYS:
        raise record.error(f"{place} has the keys {list(stored)}. {_FORM}")
    is_result = _ROLES.get(role, role) == "tool"
    rest = {
        key: each
        for key, each in plain(stored).items()
        if key not in _ROLE_KEYS and (each != [] or (is_result and key in ("content", "value")))
    }
    content = rest.pop("content", rest.pop("value", None))
    calls = [each for key in _CALL_KEYS if (each := parsed(rest.pop(key, None)))]
    if role in _CALLING_ROLES and not calls and content is not None:
        calls, content = [content], None
    if content is None and not calls:
        return None
    role = _ROLES.get(role, role)
    thought, text = _texts("" if content is None else content)
    if is_result and (text is None or _is_data(content)) and not _has_media(content):
        text = as_json(content)
    if text is None:
        raise record.error(f"the content of {place} is not text. Only text can be tokenized.")
    thoughts = [rest.pop(key) for key in _REASONING_KEYS if isinstance(rest.get(key), str)]
    message = {"role": role, "content": text, **rest}
    if thought := next(filter(None, thoughts), thought):
        message[REASONING] = thought
    if calls:
        message["tool_calls"] = as_calls(calls[0], place, record)
    return message


def _texts(content: Any) -> tuple[str, str | None]:
    """The reasoning and the text of a content, which may be a list of parts."""
    if not isinstance(content, list):
        return "", content if isinstance(content, str) else None
    thought = text = ""
    for part in map(parsed, content):
        if isinstance(part, dict) and isinstance(part.get("thinking"), str):
            thought += part["thinking"]
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            if part.get("type") in ("thinking", "reasoning"):
                thought += part["text"]
            else:
                text += part["text"]
        else:
            return "", None
    return thought, text


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a list of data, such as search hits, and not of text parts."""
    if not isinstance(content, list):
        return False
    parts = list(map(parsed, content))
    return not parts or not all(isinstance(x, dict) and x.get("type") == "text" for x in parts)


def _has_media(content: Any) -> bool:
    kinds = (
        [str(part.get("type")) for part in content if isinstance(part, dict)]
        if isinstance(content, list)
        else []
    )
    return any(word in kind for kind in kinds for word in ("image", "audio", "video"))


def _by_message(value: Any) -> Any:
    """Turns an object of lists, which is how `datasets` stores a `Sequence`, into messages."""
    if isinstance(value, Mapping):
        columns = plain(value)
        if isinstance(roles := columns.get("role", columns.get("from")), list) and all(
            isinstance(each, list) and len(each) == len(roles) for each in columns.values()
        ):
            rows = zip(*columns.values(), strict=True)
            return [dict(zip(columns, row, strict=True)) for row in rows]
    return value


def _with_parsed_contents(rows: list[Any]) -> list[Any]:
    """Parses the messages' contents if they were stored as JSON text.

    An answer may well be JSON itself. So this is done only if every content is JSON, and at least
    one is a list of parts.
    """
    contents = []
    for row in rows:
        content = row.get("content") if isinstance(row, dict) else None
        if not isinstance(content, str) or not content.startswith(('"', "[")):
            return rows
        if (value := parsed(content)) is content or _texts(value)[1] is None:
            return rows
        contents.append(value)
    if not any(each and isinstance(each, list) for each in contents):
        return rows
    return [row | {"content": each} for row, each in zip(rows, contents, strict=True)]
