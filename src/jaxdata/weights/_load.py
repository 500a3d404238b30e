"""Opens a saved tokenizer, or the `structure.cache` of RPG."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import numpy as np

from jaxdata._files.access import access_with
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.plain_pickle import load_pickle
from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, check_version, damage_on, expect, parsing, validated
from jaxdata.errors import DataError
from jaxdata.weights._fit import tensor_stats
from jaxdata.weights._grid import TensorStats
from jaxdata.weights._models import TensorFilter
from jaxdata.weights._tokenizer import FORMAT, VERSION, Tokenizer, checked_options
from jaxdata.weights._trees import check_structure


def is_tokenizer(path: PathLike) -> bool:
    """Returns whether the file at `path` is one that `Tokenizer.save` wrote."""
    file = find_file(as_path(path))
    return file is not None and FORMAT.encode() in file.head(64)


def load_tokenizer(
    path: PathLike,
    *,
    token_size: int | None = None,
    granularity: str | int | None = None,
    fill_value: float | None = None,
    variance_floor: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Opens a saved tokenizer, or the `structure.cache` of Recurrent Parameter Generation (RPG).

    An option that you give replaces the saved value. That needs no new `fit`, since the statistics
    do not depend on these options.

    Args:
        path: The file to open.
        token_size: The number of values in a token. RPG's file does not store it, so it needs this.
        granularity: How values are cut into tokens, as for `fit`. RPG's file needs this too.
        fill_value: The value with which tokens are padded.
        variance_floor: The smallest value that a BatchNorm variance decodes to, as for `fit`.
        storage_options: Options for fsspec, such as credentials, if the path is a URL.

    Returns:
        A `Tokenizer`.
    """
    if (file := find_file(as_path(path), access_with(storage_options))) is None:
        raise DataError(f"{path} does not exist. Give the file that Tokenizer.save wrote.")
    is_pickle = file.head(1) == b"\x80"
    if is_pickle and (token_size is None or granularity is None):
        raise DataError(
            f"{file.path} is RPG's structure.cache, which does not say how weights are cut into "
            "tokens. Give token_size and granularity (--token-size, --granularity); RPG mostly "
            "uses 8192 and 'layer'."
        )
    with parsing(file.path, "a weight tokenizer"):
        tokenizer = _from_rpg(file) if is_pickle else _from_json(file)
        _check(tokenizer)
    options = {
        "token_size": token_size,
        "granularity": granularity,
        "fill_value": fill_value,
        "variance_floor": variance_floor,
    }
    given = {name: value for name, value in options.items() if value is not None}
    tokenizer = dataclasses.replace(tokenizer, **checked_options(**given))
    try:
        _ = tokenizer.grid
    except DataError as error:
        raise DataError(f"{file.path}: {error}") from None
    return tokenizer


def _check(tokenizer: Tokenizer) -> None:
    """Checks the values. The checksum shows that a file is unchanged, not that it was valid."""
    for entry in tokenizer.entries:
        scale = 1 if entry.variance_scale is None else entry.variance_scale
        is_finite = all(map(math.isfinite, (entry.mean, entry.std, scale)))
        is_filled = all(limits.checked_shape(entry.shape))
        if not (is_finite and entry.std > 0 and is_filled and entry.dtype in DTYPES):
            raise Damaged(f"the statistics or the shape of {entry.name!r} are not valid")
    expect(tokenizer.entries, "it has no tensors")
    held = [*(entry.name for entry in tokenizer.entries), *tokenizer.constants]
    expect(sorted(tokenizer.names) == sorted(held), "its names do not match its tensors")
    check_structure(tokenizer.structure)


class _SavedTokenizer(TypedDict):
    token_size: Annotated[int, msgspec.Meta(ge=1)]
    granularity: Literal["flat", "layer", "row"]
    fill_value: str
    variance_floor: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
    selection: TensorFilter
    names: tuple[str, ...]
    structure: Any
    entries: tuple[TensorStats, ...]
    constants: dict[str, tuple[str, list[int], bytes]]
    fingerprint: str


def _from_json(file: File) -> Tokenizer:
    content = read_json(file, dict[str, Any])
    expect(content.get("format") == FORMAT, f"its format is {content.get('format')!r}")
    check_version(file.path, content.get("version"), VERSION)
    saved = validated(content, _SavedTokenizer)
    with damage_on(ValueError):
        fill_value = float(saved["fill_value"])
    tokenizer = Tokenizer(
        saved["entries"],
        {name: _constant(*each) for name, each in saved["constants"].items()},
        saved["names"],
        saved["structure"],
        saved["selection"],
        saved["token_size"],
        saved["granularity"],
        fill_value,
        saved["variance_floor"],
    )
    expect(tokenizer.fingerprint == saved["fingerprint"], "it does not match its checksum")
    return tokenizer


def _constant(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    expect(dtype in DTYPES, f"a constant has the dtype {dtype!r}")
    size = math.prod(limits.checked_shape(shape)) * DTYPES[dtype].itemsize
    expect(len(data) == size, "a constant's bytes do not fit its shape")
    return np.frombuffer(data, DTYPES[dtype]).reshape(shape)


class _RpgCache(TypedDict):
    structure: dict[str, list[Any]]
    """A constant's value and None; or a tensor's shape, perhaps a scale, its mean and its std."""


def _from_rpg(file: File) -> Tokenizer:
    structure = validated(load_pickle(file), _RpgCache)["structure"]
    entries, constants = [], {}
    for name, facts in structure.items():
        expect(len(facts) in (3, 4), f"{name!r} is not described")
        shape, *values = facts
        if values[-1] is None:
            expect(isinstance(values[0], Lazy), f"{name!r} has no value")
            constants[name] = np.array(values[0].read())
            continue
        *scale, mean, std = map(_number, values)
        expect(math.isfinite(std), f"the statistics of {name!r} are not valid")
        shape = limits.checked_shape(shape)
        entries.append(tensor_stats(name, shape, "float32", mean, std, scale[0] if scale else None))
    return Tokenizer(
        tuple(entries), constants, tuple(structure), None, TensorFilter(), 1, "layer", 0.0, 0.0
    )


def _number(value: object) -> float:
    if isinstance(value, Lazy) and math.prod(value.shape) == 1 and value.dtype.kind != "c":
        return float(value.read().item())
    return validated(value, float)
