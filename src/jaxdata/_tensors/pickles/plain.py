"""Turns what the unpickler returns into dicts, lists, numbers and text, around the tensors."""

import posixpath
from typing import Any

import numpy as np

from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata._tensors.pickles.placeholders import LazyArray, Placeholder
from jaxdata._util import limits
from jaxdata._util.parsing import OverLimit, Unsupported

_SIMPLE = type(None), bool, int, float, str, bytes


def plain_tree(saved: object) -> Any:
    """A finite tree, whose arrays are `Lazy`. For use inside `parsing`.

    An object becomes the dict of its attributes, an enum its value, and a path text. Whatever has
    no such form becomes the name of its class, and a reference to one of its own parents None.
    """
    seen: dict[int, object] = {}
    repeats_left = limits.FREE_REPEATS

    def convert(value: Any, above: tuple[int, ...]) -> Any:
        nonlocal repeats_left
        if isinstance(value, (*_SIMPLE, Lazy)):
            return value
        if isinstance(value, LazyArray | np.ndarray):
            return _array(value)
        if id(value) in above:
            return None
        if len(above) > limits.DEEPEST_CHECKPOINT:
            raise OverLimit("it is nested too deeply")
        content = _content(value) if isinstance(value, Placeholder) else value
        # A small pickle that shares containers can have endless paths.
        size = len(content) if isinstance(content, dict | list | tuple | set | frozenset) else 1
        repeats_left += -size if id(value) in seen else size * limits.MOST_REPEATS
        if repeats_left < 0:
            raise OverLimit("it refers to the same parts too often")
        seen[id(value)], above = value, (*above, id(value))
        if isinstance(content, dict):
            return {_key(key): convert(each, above) for key, each in content.items()}
        if isinstance(content, list | tuple | set | frozenset):
            items = [convert(each, above) for each in content]
            return tuple(items) if isinstance(content, tuple) else items
        return content if isinstance(content, _SIMPLE) else getattr(content, "name", None)

    return convert(saved, ())


def _content(pickled: Placeholder) -> Any:
    arguments, state = pickled.arguments, pickled.state
    if pickled.name.startswith("pathlib.") and all(isinstance(each, str) for each in arguments):
        return posixpath.join("", *arguments)
    if pickled.items:
        return pickled.items
    if isinstance(state, dict):
        return state
    return arguments[0] if len(arguments) == 1 else pickled.name


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    content = _content(key) if isinstance(key, Placeholder) else key
    return content if isinstance(content, _SIMPLE) else repr(key)


def _array(value: LazyArray | np.ndarray) -> Lazy | None:
    try:
        array = value.array() if isinstance(value, LazyArray) else value
    except Unsupported:  # An array of objects.
        return None
    return InMemory(array) if array.dtype.kind in "biufc" else None
