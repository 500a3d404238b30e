"""One record, with its origin for error messages and its position for resuming."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from jaxdata.errors import DataError

Only: TypeAlias = str | tuple[str, ...] | None
"""The fields to read: a required one, or a tuple of it followed by optional ones."""

_MOST_LISTED = 30
_MISSING = object()


class Position(NamedTuple):
    piece: int
    ordinal: int
    """The count of records before this one in its piece."""
    crc: int
    """A running CRC of the piece's records, up to and including this one."""


class Record(NamedTuple):
    fields: Mapping[str, Any] | None
    """None where the whole record is null."""
    origin: str
    """What stands before `number` in a message, such as `a.jsonl, line`."""
    number: int
    position: Position

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.origin} {self.number}: {problem}")

    def key(self, name: str) -> str | None:
        """The field of that name, or else the only one that differs from it just by case."""
        if name in (self.fields or ()):
            return name
        alike = [key for key in self.fields or () if str(key).lower() == str(name).lower()]
        return alike[0] if len(alike) == 1 else None

    def has(self, name: str) -> bool:
        return self._find(name) is not _MISSING

    def get(self, name: str) -> Any:
        """A field that must exist. Null, and the NaN that pandas writes for it, give None."""
        if self.fields is None:
            return None
        if (value := self._find(name)) is _MISSING:
            raise self.error(
                f"there is no field {name!r}. {self.listing()} Name one of those, or a part of "
                "one, as in answers.0.text."
            )
        return None if isinstance(value, float) and value != value else value

    def _find(self, name: str) -> Any:
        """A name with dots is a field of that name if there is one, and else a path into one."""
        if self.fields and name in self.fields:
            return self.fields[name]
        if self.fields and (key := self.key(name)) is not None:
            return self.fields[key]
        first, *parts = str(name).split(".")
        value: Any = self.fields or {}
        for part in (self.key(first) or first, *parts):
            if isinstance(value, Mapping) and part in value:
                value = value[part]
            elif isinstance(value, list | tuple) and part.isdecimal() and len(part) < 10:
                value = value[int(part)] if int(part) < len(value) else None
            elif value is not None:
                return _MISSING
        return value

    def text(self, name: str) -> str | None:
        """A field that must be text or null."""
        value = self.get(name)
        if value is None or isinstance(value, str):
            return value
        raise self.error(
            f"the field {name!r} holds {type(value).__name__}, not text. {self.listing()} "
            "Name one that holds text, or convert this one."
        )

    def listing(self) -> str:
        """A sentence for error messages that lists the record's fields."""
        names = [repr(name)[:60] for name in self.fields or ()]
        more = ", ..." if len(names) > _MOST_LISTED else ""
        return f"Its fields are: {', '.join(names[:_MOST_LISTED]) or 'none'}{more}."
