"""How a reader refuses a file.

Deep inside a reader the file's name is not at hand. So the code there raises one of these
exceptions with the cause alone, and `parsing` adds the name and the fix. Any other exception is a
bug in the reader, and is not blamed on the file.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from jaxdata.errors import DataError


class Damaged(Exception):
    """The file breaks the rules of its format. The argument says how: "it has no header"."""


class Truncated(Damaged):
    def __init__(self) -> None:
        super().__init__("it ends too soon")


class OverLimit(Damaged):
    """The file claims more than `limits` allows. That is usually damage, but need not be."""


class Unsupported(Exception):
    """The file is sound, and uses a feature that jaxdata does not read."""

    def __init__(self, feature: str, fix: str) -> None:
        super().__init__(feature, fix)
        self.feature, self.fix = feature, fix


@contextlib.contextmanager
def parsing(path: str, kind: str) -> Iterator[None]:
    """Turns a reader's refusal into a `DataError`. `kind` is what the file should be."""
    try:
        yield
    except Unsupported as error:
        raise DataError(
            f"{path} holds {error.feature}, which jaxdata does not support. {error.fix}"
        ) from None
    except OverLimit as error:
        raise DataError(
            f"{path} is damaged, or is beyond jaxdata's limits: {error}. If it is damaged, copy or "
            "write it again."
        ) from error
    except Damaged as error:
        raise DataError(
            f"{path} is cut, damaged or not {kind}: {str(error)[:300].rstrip('.')}. Copy or write "
            "it again."
        ) from error


@contextlib.contextmanager
def damage_on(*errors: type[Exception]) -> Iterator[None]:
    """Goes around one call into a library, and lists what that raises for a damaged file."""
    try:
        yield
    except DataError:  # From our own stream, which the library was reading.
        raise
    except errors as error:
        raise Damaged(str(error).strip() or type(error).__name__) from error


def expect(condition: object, cause: str) -> None:
    if not condition:
        raise Damaged(cause)


def validated(value: object, schema: Any) -> Any:
    """Checks parsed values against a type, such as a `TypedDict`, and converts them to it.

    >>> validated({"shape": [2, 3]}, dict[str, tuple[int, ...]])
    {'shape': (2, 3)}
    """
    with damage_on(msgspec.ValidationError, UnicodeEncodeError):
        return msgspec.convert(value, schema)


def check_version(path: str, stored: object, known: object) -> None:
    """For the formats that jaxdata itself writes."""
    if stored != known:
        raise DataError(
            f"{path} has format version {stored!r:.40}, and this jaxdata reads {known}. "
            "Upgrade jaxdata."
        )
