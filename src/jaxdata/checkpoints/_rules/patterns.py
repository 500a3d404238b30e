"""Paths with placeholders, or *fields*: numbers as in `{i}` or `{2*i+1}`, words as in `{q,k,v}`."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxdata.errors import DataError

_FIELD = re.compile(r"(?:([1-9][0-9]*) ?\* ?)?([A-Za-z_]\w*)(?: ?([+-]) ?([0-9]+))?")
_NUMBER = re.compile(r"(?<![^._])[0-9]+(?![^._])")
FIELD_NAMES = "ijklmnopqrstuvwxyz"


class _Field(NamedTuple):
    name: str
    """The n-th list of words in a path is named `#n`, and its value is the index of a word."""
    words: tuple[str, ...] = ()
    factor: int = 1
    offset: int = 0

    def text(self, value: int) -> str:
        return self.words[value] if self.words else str(self.factor * value + self.offset)

    def value(self, text: str) -> int:
        return (
            self.words.index(text)
            if self.words
            else max((int(text) - self.offset) // self.factor, 0)
        )


@functools.lru_cache(4096)
def _parsed(path: str) -> tuple[list[str], list[_Field]]:
    """The plain texts, and the fields between them."""
    pieces = re.split(r"\{([^{}]*)\}", path)
    found: list[_Field] = []
    for text in pieces[1::2]:
        if "," in text:
            count = sum(bool(each.words) for each in found)
            found.append(_Field(f"#{count}", tuple(word.strip() for word in text.split(","))))
        elif number := _FIELD.fullmatch(text):
            offset = int(f"{number[3] or '+'}{number[4] or 0}")
            found.append(_Field(number[2], (), int(number[1] or 1), offset))
    if len(found) < len(pieces) // 2 or set("".join(pieces[::2])) & set("{}*"):
        raise DataError(
            f"The rule's path {path!r} cannot be read. A path is names joined by dots, with {{i}} "
            "or {2*i+1} for a number, and {q,k,v} for a list. It is no glob or regular expression."
        )
    return pieces[::2], found


def fields(*paths: str) -> list[str]:
    """The names of the fields, in the order in which they first appear."""
    return list(dict.fromkeys(field.name for path in paths for field in _parsed(path)[1]))


def check_pair(key: str, path: str) -> None:
    ours, theirs = ([len(f.words) for f in _parsed(each)[1] if f.words] for each in (key, path))
    if theirs and ours != theirs:
        raise DataError(
            f"The lists in {key!r} and {path!r} pair word by word, so they must be as many "
            "and as long. A list does not fuse tensors: give concat each path by itself."
        )


def filled(path: str, values: Mapping[str, int]) -> str:
    """Fills in the fields of a path.

    >>> filled("blocks.{2*i+1}.{q,k,v}_proj", {"i": 3, "#0": 1})
    'blocks.7.k_proj'
    """
    texts, found = _parsed(path)
    both = zip(found, texts[1:], strict=True)
    return texts[0] + "".join(field.text(values[field.name]) + text for field, text in both)


def numbers_in(path: str, pattern: str) -> dict[str, int] | None:
    """The values of the fields that turn `pattern` into `path`, or None if there are none."""
    if (found := _expression(pattern).fullmatch(path)) is None:
        return None
    both = zip(_parsed(pattern)[1], found.groups(), strict=True)
    values = {field.name: field.value(text) for field, text in both}
    return values if filled(pattern, values) == path else None


@functools.lru_cache(4096)
def _expression(pattern: str) -> re.Pattern[str]:
    texts, found = _parsed(pattern)
    groups = (f"({'|'.join(map(re.escape, each.words)) or '[0-9]+'})" for each in found)
    both = zip(groups, texts[1:], strict=True)
    return re.compile(
        re.escape(texts[0]) + "".join(group + re.escape(text) for group, text in both)
    )


def opened(path: str) -> tuple[str, tuple[int, ...]]:
    """A path with `{}` for each number that stands apart, and those numbers.

    >>> opened("layer.3.fc1.Dense_0")
    ('layer.{}.fc1.Dense_{}', (3, 0))
    """
    return _NUMBER.sub("{}", path), tuple(map(int, _NUMBER.findall(path)))


def with_fields(path: str, texts: Iterable[object]) -> str:
    """Fills in each `{}` of an opened path."""
    remaining = iter(texts)
    return re.sub(r"\{\}", lambda _: str(next(remaining)), path)
