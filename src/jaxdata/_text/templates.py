"""Joins a record's fields into one text by a template, which only names fields.

Unlike `str.format`, it has no format specs or conversions, and never looks up an attribute.
"""

import numbers
import re
import string
from collections.abc import Collection, Sequence

from jaxdata._text.records.record import Record
from jaxdata.errors import DataError, warn

_USAGE = "Write {name} for a field, and {{ for a brace."


def checked_fields(fields: Sequence[str] | None) -> Sequence[str]:
    """Checks that `fields` is a sequence. A set is refused, as its order differs by process."""
    if isinstance(fields, str) or not isinstance(fields, Sequence | None):
        raise DataError(f"fields must be a list of names, such as ['q'], not {fields!r}.")
    return fields or ()


class FieldTemplate:
    def __init__(self, template: str | None, fields: Sequence[str] = ()) -> None:
        """Without a template, `fields` are joined by spaces."""
        numbered = {f"field{number}": name for number, name in enumerate(fields, 1)}
        if template is None:
            template = " ".join(f"{{{name}}}" for name in numbered)
        try:
            pieces = list(string.Formatter().parse(template))
        except (TypeError, ValueError) as error:
            raise DataError(f"The template {template!r} is not valid: {error}. {_USAGE}") from None
        names = [name for _, name, _, _ in pieces if name is not None]
        if not names or "" in names or any(spec or conversion for *_, spec, conversion in pieces):
            raise DataError(f"The template {template!r} must name fields, and only that. {_USAGE}")
        for name in names:
            if numbered and name not in numbered and re.fullmatch(r"field[0-9]+", name):
                raise DataError(
                    f"The template has {{{name}}}, and fields lists {len(numbered)}. Add one to it."
                )
        self._pieces = [(literal, numbered.get(name or "", name)) for literal, name, *_ in pieces]
        self.names = [name for _, name in self._pieces if name is not None]
        self._seen_null: set[str] = set()

    @property
    def by_name(self) -> str:
        """The same template, with each `{field1}` replaced by the name that it stands for."""
        if odd := [name for name in self.names if re.search(r"[{}:!]", name)]:
            raise DataError(f"A template cannot name the field {odd[0]!r}. Rename that field.")
        return "".join(
            literal.replace("{", "{{").replace("}", "}}") + (f"{{{name}}}" if name else "")
            for literal, name in self._pieces
        )

    def fill(
        self, record: Record, *, always: bool = False, optional: Collection[str] = ()
    ) -> str | None:
        """Fills the template with a record's fields.

        Unless `always` is set, gives None if every field is null, and "" if each is null or blank.
        A record may lack the `optional` fields and Alpaca's `input`, which then count as null.
        """

        def is_absent(name: str) -> bool:
            may_be = name in optional or (name == "input" and record.has("instruction"))
            return may_be and not record.has(name)

        values = {name: None if is_absent(name) else record.get(name) for name in self.names}
        for name, value in values.items():
            if not isinstance(value, str | numbers.Number | None):
                raise record.error(
                    f"the field {name!r} holds {type(value).__name__}, which a template cannot "
                    f"print. Name a part of it, as in {name}.0 or {name}.text."
                )
        texts = {name: "" if value is None else str(value) for name, value in values.items()}
        if not always and not any(map(str.strip, texts.values())):
            return None if all(value is None for value in values.values()) else ""
        for name, value in values.items():
            if value is None and name not in self._seen_null:
                self._seen_null.add(name)
                problem = f"the field {name!r} is null. Here and elsewhere, it is left empty."
                warn(str(record.error(problem)))
        return "".join(literal + (texts[name] if name else "") for literal, name in self._pieces)
