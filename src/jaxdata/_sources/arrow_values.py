"""From Arrow's arrays to NumPy's, in the stored dtype."""

import functools
from typing import Any

import numpy as np

from jaxdata._loading.rows.ragged import Ragged
from jaxdata.errors import DataError, require


@functools.cache
def arrow() -> Any:
    return require("pyarrow", "hf", "Reading tables")


class MissingValue(DataError):
    """A null where the dtype has no way to say so."""


def to_numpy(array: Any, name: str) -> Any:
    """Lists give a `Ragged`, and structs a dict. A null float is NaN, and null text is None."""
    pa, kind = arrow(), array.type
    if isinstance(kind, pa.FixedShapeTensorType) and len(array) and not array.null_count:
        return np.array(array.to_numpy_ndarray())
    if isinstance(kind, pa.BaseExtensionType):
        return to_numpy(array.storage, name)
    if pa.types.is_dictionary(kind):
        return to_numpy(array.dictionary_decode(), name)
    if pa.types.is_struct(kind):
        fields = zip(kind.names, array.flatten(), strict=True)
        return {key: to_numpy(each, f"{name}.{key}") for key, each in fields}
    is_list = is_list_type(kind)
    if array.null_count and (is_list or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        raise MissingValue(
            f"{name!r} is null, which {kind} cannot hold as an array. Fill in missing values with "
            "a transform, leave the column out with columns=, or give on_error='skip'."
        )
    if is_list:
        return _lists(array, name)
    if pa.types.is_primitive(kind) or kind in (pa.string(), pa.large_string()):
        return array.to_numpy(zero_copy_only=False, writable=True)
    return objects(array.to_pylist())


def is_list_type(kind: Any) -> bool:
    types = arrow().types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _lists(array: Any, name: str) -> Any:
    pa, items = arrow(), array.flatten()
    values = objects(items.to_pylist()) if pa.types.is_struct(items.type) else to_numpy(items, name)
    if type(values) is Ragged:
        even = values.stacked()
        values = objects(list(values)) if even is None else even
    if pa.types.is_fixed_size_list(array.type):
        return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    offsets = array.offsets.to_numpy().astype(np.int64)
    return Ragged(values, offsets - offsets[0])
