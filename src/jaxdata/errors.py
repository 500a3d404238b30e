"""The package's errors and warning, and the argument checks that raise them."""

import contextlib
import contextvars
import importlib
import inspect
import numbers
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any


class DataError(ValueError):
    """Raised for bad input. It is a `ValueError` that names the file, the cause and the fix."""


class MissingExtraError(DataError, ImportError):
    """An optional dependency is not installed. `name` is the missing module."""


class WriteError(DataError, OSError):
    """A write failed. `errno` and `strerror` are the system's; `filename` is the destination."""

    @classmethod
    def of(cls, path: str, message: str, cause: BaseException) -> "WriteError":
        error = cls(message)
        error.errno, error.filename = getattr(cause, "errno", None), path
        error.strerror = getattr(cause, "strerror", None) or str(cause)
        return error

    def __str__(self) -> str:
        return self.args[0]  # With a filename, OSError would print its own text instead.

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in ("errno", "strerror", "filename")}
        return type(self), self.args, fields


class DataWarning(UserWarning):
    """Warns that part of the input is not used, or that it is probably not what you meant."""


_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Collects `warn`'s messages in a list. Unlike `catch_warnings`, it affects one thread only."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def warn(message: str) -> None:
    """Issues a `DataWarning` that points at the first caller outside this package."""
    if (held := _collected.get()) is not None:
        held.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jaxdata."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Returns the argument `name` as a plain int, if it is one and at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise DataError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def checked_pad_id(pad_id: int) -> int:
    if whole_number("pad_id", pad_id, 0) >= 2**31:
        raise DataError(f"pad_id must fit int32, and {pad_id} does not.")
    return int(pad_id)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DataError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def checked_globs(name: str, given: object) -> tuple[str, ...]:
    """Returns the argument `name` as a tuple of glob patterns. A string counts as one."""
    listed = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) for each in listed):
        raise DataError(f"{name} must be a glob or a list of globs, not {given!r}.")
    return tuple(map(str, listed))


def require(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(extra, purpose, error) from error


def missing_extra(extra: str, purpose: str, cause: ImportError) -> MissingExtraError:
    needed = cause.name or f"a package ({cause})"
    error = MissingExtraError(
        f"{purpose} needs {needed}, which is not installed. Install jaxdata with its "
        f"'{extra}' extra: pip install '.[{extra}]' in its folder."
    )
    error.name = cause.name
    return error
