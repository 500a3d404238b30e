"""NumPy's `.npy`: a header, and the values of one array."""

import io
import math
import tokenize
import warnings
from typing import NamedTuple

import numpy as np

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, Unsupported, expect, parsing


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    start: int
    """The offset of the first value."""


def npy_header(file: File) -> NpyHeader:
    """Reads the header. Call it inside `parsing`."""
    stream, npy = io.BytesIO(file.read(0, limits.LARGEST_NPY_HEADER)), np.lib.format
    # The header is Python source, whose parser raises even a MemoryError for deep nesting.
    source_errors = SyntaxError, tokenize.TokenError, RecursionError, MemoryError
    try:
        with warnings.catch_warnings(action="ignore"):
            is_old = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, fortran_order, dtype = read(stream)
    except (ValueError, TypeError, LookupError, *source_errors):
        raise Damaged("its NumPy header cannot be read") from None
    return NpyHeader(limits.checked_shape(shape), fortran_order, dtype, stream.tell())


def read_npy(file: File) -> np.ndarray:
    """Reads a whole `.npy` file of numbers."""
    refuse_lfs_pointer(file)
    with parsing(file.path, "a NumPy file"):
        shape, fortran_order, dtype, start = npy_header(file)
        if dtype.kind not in "fiub":
            raise Unsupported(f"an array of {dtype}", "Save it as floats.")
        size = start + math.prod(shape) * dtype.itemsize
        expect(size == file.size, f"it should have {size:,} bytes, not {file.size:,}")
    values = np.frombuffer(file.read(start), dtype)
    return values.reshape(shape, order="F" if fortran_order else "C")
