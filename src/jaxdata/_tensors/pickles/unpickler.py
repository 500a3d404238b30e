"""Reads pickles without running anything in them.

Unpickling never imports or calls what a file names. A pickle can only call what `find_class`
returns, and ours returns only placeholders from an allow-list.
"""

import pickle
import struct
import traceback
from collections.abc import Callable
from typing import Any, ClassVar

from jaxdata._tensors.pickles.placeholders import AllowList, Placeholder, checked_keys
from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, OverLimit, Truncated, Unsupported, expect
from jaxdata.errors import DataError

_STOCK_ERRORS = (
    *(pickle.UnpicklingError, struct.error, EOFError, OverflowError),
    *(AttributeError, LookupError, TypeError, ValueError),
)
"""The stock instructions check nothing, so a damaged pickle makes them raise any of these."""


def _is_ours(error: Exception) -> bool:
    """Whether our code raised the error, and not `pickle`. If so, it is a bug and not damage."""
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    return [name for name in modules if name == "pickle" or name.startswith("jaxdata.")][
        -1
    ] != "pickle"


def _unknown(_: object) -> None:
    raise Damaged("it has an unknown instruction")


def _hashing(code: bytes, keys: slice) -> Callable[[Any], None]:
    """Wraps one of `pickle`'s instructions with a check of the keys that it will hash."""
    stock = pickle._Unpickler.dispatch[code[0]]

    def instruction(unpickler: Any) -> None:
        checked_keys(unpickler.stack[keys])
        stock(unpickler)

    return instruction


class Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, because single instructions of it can be replaced."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(
        self, stream: Any, path: str, allowed: AllowList, *, tolerant: bool = False
    ) -> None:
        """A name that is not allowed is an error; or, if `tolerant`, a `Placeholder`."""
        super().__init__(stream)
        self._stream = stream
        self._path = path
        self._allowed = allowed
        self._tolerant = tolerant

    def load(self) -> Any:
        """The stock loop without framing, which is only a hint and takes a third of the time."""
        read = self.read = self._stream.read
        self.readline, dispatch = self._stream.readline, self.dispatch
        self.stack, self.metastack, self.proto = [], [], 0
        self.append = self.stack.append
        try:
            while (code := read(1)) != pickle.STOP:
                if not code:
                    raise Truncated
                dispatch.get(code[0], _unknown)(self)
        except _STOCK_ERRORS as error:
            if _is_ours(error):
                raise
            raise Damaged(f"its pickle is not valid ({type(error).__name__}: {error})") from error
        expect(self.stack, "its pickle is empty")
        return self.stack.pop()

    def _decode_string(self, value: bytes) -> str:
        if not value.isascii():
            raise Unsupported("bytes that Python 2 pickled", "Save it again with Python 3.")
        return value.decode()

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        found = self._allowed.get(f"{module}.{name}")
        return self._placeholder_for(f"{module}.{name}") if found is None else found

    def _placeholder_for(self, name: str) -> Any:
        if self._tolerant:
            return type("Placeholder", (Placeholder,), {"name": name})
        raise DataError(
            f"{self._path} holds a {name[:200]}, and loading that could run code. Save it again "
            "with only arrays, numbers, strings, lists and dicts."
        )

    def _build(self) -> None:
        expect(len(self.stack) > 1, "it sets attributes on nothing")
        state = self.stack.pop()
        self.stack[-1] = self.with_state(self.stack[-1], state)

    def with_state(self, target: Any, state: Any) -> Any:
        """Replaces `__setstate__`. A state dict's attributes are of no use, and are dropped."""
        if isinstance(target, Placeholder):
            target.state = state
        elif not isinstance(target, dict | set):
            raise Damaged("it sets attributes on something that has none")
        return target

    def _bytearray(self) -> None:
        # The stock instruction allocates whatever size the file claims.
        self.dispatch[pickle.BINBYTES8[0]](self)

    def _long(self) -> None:
        if (size := int.from_bytes(self.read(4), "little")) > limits.LONGEST_INTEGER:
            raise OverLimit(f"an integer has more than {limits.LONGEST_INTEGER:,} bytes")
        self.append(int.from_bytes(self.read(size), "little", signed=True))

    dispatch[pickle.SETITEM[0]] = _hashing(pickle.SETITEM, slice(-2, -1))
    dispatch[pickle.SETITEMS[0]] = _hashing(pickle.SETITEMS, slice(0, None, 2))
    dispatch[pickle.DICT[0]] = _hashing(pickle.DICT, slice(0, None, 2))
    dispatch[pickle.ADDITEMS[0]] = _hashing(pickle.ADDITEMS, slice(None))
    dispatch[pickle.FROZENSET[0]] = _hashing(pickle.FROZENSET, slice(None))
    dispatch[pickle.LONG4[0]] = _long
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.FRAME[0]] = lambda self: self.read(8)
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
