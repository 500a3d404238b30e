"""PyTorch's `.pt` and allamo's `.alm`: one tensor of tokens, or a list of examples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._files.columns import Part
from jaxdata._files.file import File
from jaxdata._tensors.pickles.joblib import load_joblib
from jaxdata._tensors.pickles.placeholders import LazyArray
from jaxdata._tensors.torch.reader import Tensor, load_torch
from jaxdata._util import limits
from jaxdata._util.parsing import parsing
from jaxdata.errors import DataError
from jaxdata.tokens._formats.examples import Examples, is_field, parse_examples
from jaxdata.tokens._formats.shard import IGNORE, RowsIndex, Shard

SUFFIXES = (".pt", ".alm")
_NUMBERS = frozenset({int, float, bool})


def open_file(file: File, _head: bytes, _dtype: np.dtype | None) -> Shard | None:
    if not file.name.endswith(SUFFIXES):
        return None
    content = read_file(file)
    if isinstance(content, Examples):
        content = content.flatten(_format(file))
    return dataclasses.replace(content, origin=file)


def read_file(file: File, ignore_index: int = IGNORE) -> Shard | Examples:
    saved = load_joblib(file) if _format(file) == "alm" else load_torch(file, preload=True)
    with parsing(file.path, "a file of tokens"):
        if isinstance(saved, list | tuple):
            _check_size(file, saved)
            return parse_examples(file.path, saved, ignore_index)
        if isinstance(saved, LazyArray | np.ndarray):
            _check_size(file, [saved])
            return _one_array(file, saved)
    keys = f" with the keys {list(saved)[:5]!s:.200}" if isinstance(saved, dict) else ""
    raise DataError(
        f"{file.path} holds a {type(saved).__name__}{keys}, not tokens. Save a tensor of tokens, "
        "a list of them, or a list of dicts with input_ids."
    )


def _check_size(file: File, records: Sequence[Any]) -> None:
    """Refuses a pickle that refers to its values so often that copying them would fill memory."""
    left = limits.most_bytes_from(file.size)
    for number, record in enumerate(records):
        for key, value in record.items() if type(record) is dict else [("input_ids", record)]:
            left -= 1
            if not is_field(key):
                continue
            if isinstance(value, list | tuple):
                left -= 4 * len(value)
                if not _NUMBERS.issuperset(map(type, value)):
                    if not all(isinstance(each, LazyArray | int | float) for each in value):
                        raise DataError(
                            f"{file.path}, example {number}: {key} is not a list of numbers. "
                            "Fix or remove it."
                        )
                    left -= sum(map(_bytes_of, value))
            else:
                left -= _bytes_of(value)
            if left < 0:
                break
        if left < 0:
            raise DataError(
                f"{file.path} repeats its values to more than {limits.MOST_GROWTH:,} times its "
                "size. Save each example once, and repeat them with epochs or a mixture."
            )


def _bytes_of(value: object) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes
    return value.array().nbytes if isinstance(value, LazyArray) else 0


def _format(file: File) -> str:
    return "alm" if file.name.endswith(".alm") else "pt"


def _one_array(file: File, saved: LazyArray | np.ndarray) -> Shard:
    array = saved if isinstance(saved, Tensor | np.ndarray) else saved.array()
    if array.dtype.kind not in "iu" or len(array.shape) not in (1, 2):
        raise DataError(
            f"{file.path} holds {array.dtype} of shape {array.shape}, which are not tokens. "
            "Save a 1-D or 2-D tensor of integers."
        )
    tokens: Part | None = array.extent() if isinstance(array, Tensor) else None
    if tokens is None:
        tokens = (array.array() if isinstance(array, Tensor) else array).ravel()
    index = RowsIndex(*array.shape) if len(array.shape) == 2 and len(tokens) else None
    return Shard(file.path, _format(file), {"input_ids": tokens}, index)
