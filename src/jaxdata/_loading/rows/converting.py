"""From what a data set or a user's function returns to a dict of NumPy values."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._tensors.given import from_torch, is_tensor
from jaxdata.errors import DataError

SCALARS = frozenset({bool, int, float})
"""These stay as they are in a row, since stacking them is quicker than stacking arrays."""

_DEFAULT_NAMES = {1: ("input",), 2: ("input", "target")}


def item_names(count: int, columns: Sequence[Any] | None = None) -> Sequence[Any]:
    """The keys for the items of a tuple."""
    names = _DEFAULT_NAMES.get(count, ()) if columns is None else columns
    if len(names) != count:
        example = [f"item{number}" for number in range(count)]
        given = f", and columns has {len(names)} names" if columns is not None else ""
        raise DataError(
            f"A tuple has {count} items{given}. Name each, as in "
            f"jaxdata.as_source(data, columns={example}), or use a dict."
        )
    return names


def as_dict(row: Any) -> Any:
    """Turns a mapping, a tuple or a dataclass into a dict. Anything else is returned as it is."""
    if type(row) is dict:
        return row
    if isinstance(row, Mapping):
        return dict(row)
    if isinstance(row, tuple):
        return dict(zip(getattr(row, "_fields", None) or item_names(len(row)), row, strict=True))
    if dataclasses.is_dataclass(row):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    return row


def as_arrays(row: Any, what: str = "The row") -> dict[Any, Any]:
    """A dict, perhaps nested, whose leaves are arrays or Python's numbers."""
    if type(row := as_dict(row)) is not dict:
        raise DataError(
            f"{what} is a {type(row).__name__}, not a dict. Make each row a dict or a tuple, or "
            "name the value with as_source(data, columns=[name]). To filter rows, use select."
        )
    arrays = {}
    for key, value in row.items():
        if (type(value) is np.ndarray and value.dtype.kind not in "SU") or type(value) in SCALARS:
            arrays[key] = value
        elif isinstance(value, Mapping):
            arrays[key] = as_arrays(value)
        else:
            try:
                arrays[key] = as_array(value)
            except ValueError as error:
                raise DataError(
                    f"{key!r} is ragged within one row ({error}). Pad it in a transform, or "
                    "leave it out with as_source(data, columns=...)."
                ) from None
    return arrays


def as_array(value: Any) -> np.ndarray:
    """Keeps text as objects, since NumPy's own string types drop trailing NULs."""
    if is_tensor(value):
        return from_torch(value)
    if type(value) is list and value and is_tensor(value[0]):
        value = list(map(as_array, value))
    array = np.asarray(value)
    return np.asarray(value, object) if array.dtype.kind in "SU" else array


def copied(value: Any) -> Any:
    """Copies a row, so that a function that works in place cannot change the data set."""
    if isinstance(value, dict):
        return {key: copied(each) for key, each in value.items()}
    if type(value) is tuple or (type(value) is list and value and type(value[0]) not in SCALARS):
        return type(value)(map(copied, value))
    images = sys.modules.get("PIL.Image")
    if type(value) is list or isinstance(
        value, (np.ndarray, images.Image) if images else np.ndarray
    ):
        return value.copy()
    return value.clone() if is_tensor(value) else value
