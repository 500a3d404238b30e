"""Which field of a record has which role."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxdata._text.chats.values import plain
from jaxdata._text.records.record import Record
from jaxdata._text.templates import FieldTemplate, checked_fields
from jaxdata.errors import DataError, warn
from jaxdata.tokens._formats.shard import Kind

# In the order in which they are looked for: preference sets often have `messages` too.
KINDS: dict[tuple[str, ...], Kind] = {
    ("prompt", "chosen", "rejected"): "pairs",
    ("chosen", "rejected"): "pairs",
    ("messages",): "examples",
    ("prompt", "completion"): "examples",
    ("text",): "documents",
    ("instruction", "output"): "examples",
}
_CHOICES = (
    "text; messages; prompt and completion; instruction and output; or chosen and rejected, with "
    "or without prompt"
)


class TemplateFields:
    """Fills in each template in `field`, and adds the result to a record as one more field.

    The new field's name is the template's own text, so later steps need not know about templates.
    """

    def __init__(self, field: object, first: Record) -> None:
        roles = field if isinstance(field, Mapping) else {"text": field}
        wanted = (name for name in roles.values() if isinstance(name, str) and "{" in name)
        self._templates = {name: FieldTemplate(name) for name in wanted if not first.has(name)}
        # A blank text or answer is skipped and counted, but a prompt keeps its fixed words.
        self._prompt = roles.get("prompt")
        self.names = [name for each in self._templates.values() for name in each.names]
        # In JSONL, later records may omit a null field. A name that the first lacks is a typo.
        self._optional = {name for name in self.names if first.has(name)}

    def __call__(self, record: Record) -> Record:
        if not self._templates or record.fields is None:
            return record
        texts = {
            name: each.fill(record, always=name == self._prompt, optional=self._optional)
            for name, each in self._templates.items()
        }
        return record._replace(fields={**record.fields, **texts})


def choose_fields(field: str | Mapping[str, str] | None, first: Record) -> dict[str, str]:
    """The name of the field for each role, as given or as found in the first record."""
    if field is not None and not isinstance(field, str | Mapping):
        raise DataError(f"field must be a name, or a dict from role to name, not {field!r}.")
    given = {"text": field} if isinstance(field, str) else dict(field or {})
    names: dict[str, str] = {}
    if first.key("conversations") and not has_content(first, "messages"):
        names["messages"] = "conversations"
    names |= given
    possible = [roles for roles in KINDS if given.keys() <= set(roles)]
    if not possible:
        raise DataError(f"field names the roles {list(given)}. They must be: {_CHOICES}.")
    for name in given.values():
        first.get(name)
    found = [{role: names.get(role, role) for role in roles} for roles in possible]
    found = [each for each in found if all(map(first.has, each.values()))]
    # In a table, a record also has the other records' columns, as nulls. Prefer filled fields.
    for each in found:
        if any(has_content(first, name) for role, name in each.items() if role != "prompt"):
            is_alpaca_too = not given and has_content(first, "instruction") and first.has("output")
            if is_alpaca_too and "text" in each:
                warn(
                    "The records have text, and also instruction and output. They are read as "
                    "plain text, with loss on every token. For loss only on the output, give "
                    "--field instruction=instruction. To confirm the text, give --field text."
                )
            return each
    if found:
        return found[0]
    raise first.error(
        f"the record lacks the usual fields ({_CHOICES}). {first.listing()} Name the text with "
        "--field NAME, or each role as in --field prompt=NAME --field completion=NAME."
    )


def has_content(record: Record, name: str) -> bool:
    return record.has(name) and plain(record.get(name)) not in (None, "", [])


def field_or_template(field: Any, template: str | None, fields: Sequence[str] | None) -> Any:
    """Returns `field`, or the template that `template` and `fields` spell if they are given."""
    if template is None and fields is None:
        return field
    if field:
        raise DataError("field and template or fields each say where the text is. Give only one.")
    return FieldTemplate(template, checked_fields(fields)).by_name
