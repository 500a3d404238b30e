"""A data set, with the options that say how its documents are read."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdata._text.templates import checked_fields
from jaxdata.errors import DataError, whole_number

ROW_OPTIONS = ("strategy", "separator", "min_length")
"""The options that say how rows are made. A data set that lacks one uses that of `build`."""
_WAYS_TO_TEXT = ("field", "template", "fields", "text")


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """One data set of a mixture, with options of its own.

    Each option means what it does in `build`, and overrides the value given there. An option that
    is None takes the value of `build`.

    Args:
        data: The data set, in any form that `build` takes for a single one.
        config: The configuration (subset) of a data set on the hub.
        split: The split of a hub data set or a `DatasetDict`.
        revision: The branch, tag or commit of a data set on the hub.
        field: The field that holds the text or the messages, or a template of fields.
        template: A template of fields, such as `{input} {output}`.
        fields: Several fields whose texts are joined, or fill `template`.
        text: A function that gets a record and returns its text.
        limit: The largest number of documents to draw.
        encoding: The encoding of text files.
        quoting: Whether quotes in CSV and TSV files enclose cells.
        document: What one document of plain text is: a `"line"`, a `"paragraph"` or a `"file"`.
        strategy: How documents become rows: `"concat"`, `"windows"` or `"documents"`.
        separator: The text that is added to each document.
        min_length: Documents with fewer tokens than this are skipped.
    """

    data: Any
    _: dataclasses.KW_ONLY
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    field: str | None = None
    template: str | None = None
    fields: Sequence[str] | None = None
    text: Callable[[Mapping[str, Any]], Any] | None = None
    limit: int | None = None
    encoding: str | None = None
    quoting: bool | None = None
    document: str | None = None
    strategy: str | None = None
    separator: str | None = None
    min_length: int | None = None

    def __post_init__(self) -> None:
        ways = {"field": self.field, "template": self.template, "text": self.text}
        ways["template"] = self.template if self.fields is None else "fields"
        if len(given := [name for name, value in ways.items() if value is not None]) > 1:
            raise DataError(f"{' and '.join(given)} each say where the text is. Give only one.")
        if self.text is not None and not callable(self.text):
            raise DataError(f"text must be a function of a record. Give field={self.text!r}.")
        if not isinstance(self.field, str | None):
            raise DataError(f"field must be one name. To join several, give fields={self.field}.")
        checked_fields(self.fields)
        if not isinstance(self.quoting, bool | None):
            raise DataError(f"quoting must be True, False or None, not {self.quoting!r}.")
        if self.limit is not None:
            whole_number("limit", self.limit)
        if self.min_length is not None:
            whole_number("min_length", self.min_length, 0)
        if not isinstance(self.separator, str | None):
            raise DataError(f"separator must be text, such as '\\n\\n', not {self.separator!r}.")

    @property
    def options(self) -> dict[str, Any]:
        """The options that are not None."""
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)[1:]}
        return {name: value for name, value in values.items() if value is not None}

    def overridden(self, options: Mapping[str, Any]) -> "Data":
        """Returns a copy with these options. A new source of the text replaces all the old ones."""
        own = self.options
        if options.keys() & _WAYS_TO_TEXT:
            own = {name: value for name, value in own.items() if name not in _WAYS_TO_TEXT}
        return Data(self.data, **{**own, **options})
