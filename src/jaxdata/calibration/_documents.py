"""Turns a record into a cleaned document, using a field, a function or a template."""

import collections
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxdata._text.chats.messages import Message, as_messages, spells_messages
from jaxdata._text.chats.tools import tools_of
from jaxdata._text.chats.values import listed, parsed
from jaxdata._text.records.record import Record
from jaxdata._text.templates import FieldTemplate
from jaxdata.calibration._data import Data
from jaxdata.errors import DataError

_USUAL_FIELDS = ("text", "messages", "conversations")
_LIST_START = re.compile(r"\s*\[\s*[]{]")


class Document(NamedTuple):
    text: str
    is_chat: bool
    """If so, its chat template has already written the special tokens."""
    record: Record


class Cleaner:
    """Makes documents, and counts the records that give none."""

    def __init__(
        self, data: Data, separator: str, render: Callable[[list[Message], Any], str]
    ) -> None:
        self._separator = separator
        self._render = render
        self._template = functools.cache(FieldTemplate)
        self._field = data.field
        self.dropped: collections.Counter[str] = collections.Counter()
        self._value: Callable[[Record], tuple[str, Any]] = self._of_field
        named = _USUAL_FIELDS if data.field is None else (data.field,)
        self.columns: tuple[str, ...] | None = (*named, "tools")
        """The only columns that need to be read, provided that the records have the first."""
        if data.text is not None:
            self._value, self.columns = functools.partial(_of_function, data.text), None
        elif data.template is not None or data.fields is not None:
            template = FieldTemplate(data.template, data.fields or ())
            self._value = lambda record: ("each field of the template", template.fill(record))
            self.columns = None
        is_plain = self.columns is not None and named[0].lower() not in _USUAL_FIELDS[1:]
        self._plain = named[0] if is_plain else None
        """The field whose text, if it has any, is the document."""

    def __call__(self, record: Record) -> Document | None:
        # A fast path for plain text in one field, which takes a third of the time.
        text = record.fields.get(self._plain) if self._plain and record.fields else None
        if type(text) is str and (text := text.rstrip()):
            return Document(text + self._separator, False, Record(None, *record[1:]))
        origin, value = self._value(record) if record.fields is not None else ("the record", None)
        is_chat = isinstance(value, list | tuple) and (not value or _holds_messages(value))
        if is_chat:
            value = self._rendered(value, record)
        elif not isinstance(value, str | None):
            raise record.error(
                f"{origin} gives {type(value).__name__}, not text or a list of messages. "
                f"{record.listing()} Name one that holds text, or convert this one."
            )
        if not value or value.isspace():
            self.dropped[f"{origin} is {'null' if value is None else 'blank'}"] += 1
            return None
        text = value if is_chat else value.rstrip() + self._separator
        return Document(text, is_chat, Record(None, *record[1:]))

    def _of_field(self, record: Record) -> tuple[str, Any]:
        name = _usual_field(record) if self._field is None else self._field
        if "{" in name and not record.has(name):
            return "each field of the template", self._template(name).fill(record)
        value = record.get(name)
        is_list = isinstance(value, str) and _LIST_START.match(value)
        if (
            is_list
            and name.lower() in _USUAL_FIELDS[1:]
            and isinstance(value := parsed(value), str)
        ):
            raise record.error(
                f"the field {name!r} starts like a list of messages, but is not valid JSON. "
                "Write it with json.dumps, not as Python prints it; or fix the record."
            )
        if name.lower() in _USUAL_FIELDS[1:] and (
            not isinstance(value, str) or spells_messages(value)
        ):
            value = listed(value)
        return f"the field {name!r}", value

    def _rendered(self, value: Any, record: Record) -> str | None:
        if not (messages := as_messages(value, self._field or "messages", record)):
            return None
        try:
            return self._render(messages, tools_of(record))
        except DataError as error:
            raise record.error(str(error)) from error


def _usual_field(record: Record) -> str:
    """Finds the first usual field with a value. In a table, the other fields are there as nulls."""
    if isinstance(text := (record.fields or {}).get("text"), str) and text:
        return "text"
    present = list(filter(record.key, _USUAL_FIELDS)) or ["text"]
    return next((name for name in present if _is_filled(record.get(name))), present[0])


def _is_filled(value: Any) -> bool:
    return bool(value) if isinstance(value, str) else value is not None


def _holds_messages(values: list | tuple) -> bool:
    return any(isinstance(each, Mapping) for each in values)


def _of_function(function: Callable[[Any], Any], record: Record) -> tuple[str, Any]:
    try:
        return "the function's result", function(record.fields)
    except Exception as error:
        raise record.error(
            f"the function fails ({type(error).__name__}: {error}). {record.listing()}"
        ) from error
