"""Undoes what storage does to nested values: JSON text, NumPy arrays and Arrow's filler nulls."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

_LISTS, _OBJECTS = (list, tuple), (dict, Mapping)  # Asking for a `dict` first is quicker.
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def parsed(value: Any) -> Any:
    """Parses a string that is valid JSON. Any other value is returned as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def plain(value: Any) -> Any:
    """Converts a value to JSON's types, and drops the keys whose value is null.

    Arrow gives each object in a column the keys of all the others, as nulls.
    """
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, _LISTS):
        return [plain(each) for each in value]
    if isinstance(value, _OBJECTS):
        return {
            key: own
            for key, each in value.items()
            if (own := each if type(each) is str else plain(each)) is not None
        }
    if isinstance(value, np.ndarray | np.generic):
        own = value.tolist()
        return own if isinstance(own, np.generic) else plain(own)
    return None if isinstance(value, float) and value != value else value


def listed(value: Any) -> Any:
    """Makes a list of a value, parsing it and its items if they are JSON. A dict is one item."""
    value = parsed(value)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, _LISTS):
        return [parsed(each) for each in value]
    return [value] if isinstance(value, _OBJECTS) else value


def as_json(value: Any) -> str:
    """Writes a value as JSON in the same way as a template's `tojson` does."""
    return _ENCODER.encode(value)
