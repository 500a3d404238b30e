"""What the unpickler uses in place of the classes and functions that a pickle names.

Not even NumPy's classes are used: `np.ndarray` and `np.dtype` can be told to treat any bytes as
pointers to objects. A pickle chooses the arguments of these functions, so each checks its own.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, OverLimit, Unsupported, damage_on, expect, validated

AllowList: TypeAlias = Mapping[str, object]
"""The replacement for each `module.name` that a pickle may use."""

_FLAT_KEYS = frozenset({str, int})
_ONLY_NUMBERS = "Save it with only arrays of numbers."


class Placeholder:
    """Replaces an object. It only keeps the arguments, state and items that it is given."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, /, *arguments: Any, **_: Any) -> "Placeholder":
        expect(isinstance(cls, type), "it uses an object as a class")
        placeholder = super().__new__(cls)
        placeholder.arguments, placeholder.items = arguments, {}
        return placeholder

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self[len(self.items)] = value

    add = append


class LazyArray:
    """An array in a pickle."""

    def array(self) -> np.ndarray:
        raise NotImplementedError


class _PickledDtype(Placeholder):
    pass


class _PickledArray(Placeholder, LazyArray):
    def array(self) -> np.ndarray:
        return from_buffer(*array_state(self.state))


def array_state(state: object) -> tuple[Any, Any, Any, str]:
    """The data, dtype, shape and order, from the state that NumPy pickles for an array."""
    if not isinstance(state, tuple) or len(state) < 4 or not isinstance(state[-2], int):
        raise Damaged("an array has no values")
    shape, dtype, fortran_order, data = state[-4:]
    return data, dtype, shape, "F" if fortran_order else "C"


def numpy_dtype(pickled: object) -> np.dtype:
    if not isinstance(pickled, Placeholder):
        raise Damaged("an array has no dtype")
    code, state = next(iter(pickled.arguments), None), pickled.state
    if not isinstance(pickled, _PickledDtype) or not isinstance(code, str):
        name = getattr(code, "name", None) or pickled.name
        raise Unsupported(f"a NumPy array of dtype {name[:60]!r}", _ONLY_NUMBERS)
    if not re.fullmatch(r"[biufcSU][1-9][0-9]{0,5}", code):
        raise Unsupported(f"a NumPy array of dtype {code[:20]!r}", _ONLY_NUMBERS)
    order = state[1] if isinstance(state, tuple) and len(state) > 1 else None
    expect(isinstance(order, str) and order in tuple("<>|="), "a dtype has no byte order")
    with damage_on(TypeError):
        return np.dtype(f"{order}{code}")


def from_buffer(data: Any, dtype: object, shape: object, order: Any) -> np.ndarray:
    resolved, sizes = numpy_dtype(dtype), limits.checked_shape(shape)
    with damage_on(TypeError, ValueError):
        return np.frombuffer(data, resolved).reshape(sizes, order=order)


def _scalar(dtype: object, data: Any = b"") -> object:
    try:
        value = from_buffer(data, dtype, (), "C")
    except Unsupported:  # Such as a date.
        return Placeholder()
    if value.dtype.kind != "U":
        return value.item()
    with damage_on(UnicodeError):  # NumPy does not check its characters.
        codec = "utf-32-be" if value.dtype.str[0] == ">" else "utf-32-le"
        return value.tobytes().decode(codec, "surrogatepass").rstrip("\0")


def latin1_bytes(text: Any = "", _encoding: object = None) -> bytes:
    """Protocols before 3 store bytes as text."""
    expect(isinstance(text, str), "it has bytes that are stored as neither bytes nor text")
    with damage_on(UnicodeEncodeError):
        return text.encode("latin1")


def checked_keys(keys: Any) -> Sequence[Any]:
    """Hashing a tuple visits everything in it, which can overflow the C stack or never end."""
    if not _FLAT_KEYS.issuperset(map(type, keys)):
        for key in keys:
            parts = [key]
            for part in parts:
                expect(isinstance(part, Hashable), f"a {type(part).__name__} is used as a key")
                if isinstance(part, tuple | frozenset):
                    parts += part
                if len(parts) > limits.MOST_KEY_PARTS:
                    raise OverLimit(f"a key has more than {limits.MOST_KEY_PARTS} parts")
    return keys


def call_pickled(function: Any, arguments: Any) -> Any:
    """Calls a placeholder with arguments that a pickle chose, and that may not fit it."""
    try:
        return function(*arguments)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # Raised within the function.
            raise
        raise Damaged(f"it calls a function wrongly ({error})") from error


def _ordered_dict(items: Any = None) -> dict[Any, Any]:
    if items is None:
        return {}
    if not isinstance(items, dict):
        items = validated(items, list[tuple[Any, Any]])
        checked_keys([key for key, _ in items])
    return dict(items)


NUMPY: AllowList = {
    "collections.OrderedDict": _ordered_dict,
    "_codecs.encode": latin1_bytes,
    "builtins.bytes": latin1_bytes,
    "builtins.set": lambda items=(): set(checked_keys(validated(items, list[Any]))),
    "numpy.ndarray": Placeholder,
    "numpy.dtype": _PickledDtype,
    "numpy._core.multiarray._reconstruct": _PickledArray,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": from_buffer,
}
