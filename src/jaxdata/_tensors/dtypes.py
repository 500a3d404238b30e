"""The dtypes that checkpoints can hold."""

import contextlib
from typing import Any

import ml_dtypes
import numpy as np

from jaxdata.errors import DataError

STORAGE_DTYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_NEWER_DTYPES = (
    *("uint16", "uint32", "uint64", "complex32"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (*STORAGE_DTYPES.values(), *_NEWER_DTYPES)
}
"""The NumPy dtype for each of torch's dtype names."""


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def float_dtype(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError, KeyError):
        if is_float(found := DTYPES[np.dtype(dtype).name]):
            return found
    floats = ", ".join(name for name in DTYPES if "float" in name)
    raise DataError(f"dtype must be one of {floats}, not {dtype!r}.")
