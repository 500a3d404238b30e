"""Limits on the sizes and the nesting that a file may declare. Each is far above real use.

The checks raise the exceptions of `parsing`, which adds the file's name and the fix.
"""

import math
import zipfile
from collections.abc import Iterable
from typing import Any

from jaxdata._util.parsing import Damaged, OverLimit

MOST_AXES = 32
MOST_VALUES = 1 << 40
MOST_CHUNKS = 1 << 18

# Compression and shared references let a small file stand for any amount of data.
FREE_BYTES = 1 << 26
FREE_VIEW_BYTES = 1 << 30
MOST_GROWTH = 1000
MOST_PICKLE_GROWTH = 100
LARGEST_DICTIONARY = 1 << 28

LONGEST_INTEGER = 1 << 10
MOST_KEY_PARTS = 64
DEEPEST_CHECKPOINT = 64
LONGEST_NAME = 1 << 12
FREE_REPEATS = 200_000
MOST_REPEATS = 10

LARGEST_JSON = 1 << 31
DEEPEST_JSON = 200
LARGEST_SAFETENSORS_HEADER = 100_000_000  # The format's own limit.
LARGEST_NPY_HEADER = 10_000  # NumPy's own limit.
LONGEST_RECORD = 1 << 29
MOST_COLUMNS = 1 << 20

MOST_PARTS = 99_999
MOST_LAYERS = 1 << 10
LARGEST_MODEL_SIZE = 1 << 24
LARGEST_WEIGHT_TOKEN = 1 << 28
MOST_PERMUTED_UNITS = 1 << 26
MOST_WEIGHT_TOKENS = 1 << 28
MOST_CALIBRATION_ROWS = 1 << 18
MOST_CALIBRATION_TOKENS = 1 << 29
MOST_LOADER_ROWS = 1 << 62

_NESTING = dict, list


def most_bytes_from(stored: int) -> int:
    """The most memory that `stored` bytes of a file may unpack to."""
    return max(FREE_BYTES, MOST_GROWTH * stored)


def checked_shape(sizes: object) -> tuple[int, ...]:
    """An empty axis counts as 1 towards the limit, since tiling still walks along the others."""
    if not isinstance(sizes, list | tuple):
        raise Damaged("a tensor has no shape")
    if len(sizes) > MOST_AXES:
        raise OverLimit(f"a tensor has more than {MOST_AXES} axes")
    values = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            raise Damaged("a tensor has an impossible shape")
        values *= size or 1
    if values > MOST_VALUES:
        raise OverLimit(f"a tensor claims more than {MOST_VALUES:,} values")
    return tuple(sizes)


def check_view(shape: tuple[int, ...], width: int, stored: int) -> None:
    """With a stride of 0, a few stored bytes can claim any shape."""
    size = math.prod(checked_shape(shape)) * width
    if size > FREE_VIEW_BYTES and size > MOST_GROWTH * stored:
        raise OverLimit(f"a tensor repeats {stored:,} bytes to fill {size:,}")


def check_steps(steps: Iterable[Any]) -> None:
    for step in steps:
        if type(step) is not int or not 0 <= step <= MOST_VALUES:
            raise Damaged("a tensor has impossible strides")


def check_zip_entry(entry: zipfile.ZipInfo) -> None:
    """For an entry that must be unpacked whole before anything else is known of the file."""
    if entry.file_size > max(FREE_BYTES, MOST_PICKLE_GROWTH * entry.compress_size):
        raise OverLimit(f"{entry.filename} unpacks to {entry.file_size:,} bytes")


def check_nesting(value: object) -> None:
    """A value that Python can just parse could still overflow the stack of the next reader."""
    level: list[Any] = [value] if type(value) in _NESTING else []
    for _ in range(DEEPEST_JSON):
        if not level:
            return
        level = [
            item
            for each in level
            for item in (each.values() if type(each) is dict else each)
            if type(item) in _NESTING
        ]
    if level:
        raise too_deep()


def too_deep() -> OverLimit:
    return OverLimit(f"it is nested more than {DEEPEST_JSON} levels deep")
