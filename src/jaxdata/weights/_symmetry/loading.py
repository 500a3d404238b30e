"""Opens a saved symmetry."""

import math
from collections.abc import Mapping
from typing import Any

from jaxdata._files.access import access_with
from jaxdata._files.decoding import read_json
from jaxdata._files.find import find_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._util import limits
from jaxdata._util.parsing import OverLimit, check_version, expect, parsing, validated
from jaxdata.errors import DataError
from jaxdata.weights._symmetry.structure import Region, SymmetryData
from jaxdata.weights._symmetry.symmetry import FORMAT, VERSION, Symmetry


def is_symmetry(path: PathLike) -> bool:
    """Whether `Symmetry.save` wrote this file."""
    file = find_file(as_path(path))
    return file is not None and FORMAT.encode() in file.head(64)


def load_symmetry(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> Symmetry:
    """Reads a saved symmetry. The model is not needed.

    Args:
        path: The JSON file that `Symmetry.save` wrote.
        storage_options: Options for fsspec, if the path is a URL.
    """
    if (file := find_file(as_path(path), access_with(storage_options))) is None:
        raise DataError(f"{path} does not exist. Give the file that Symmetry.save wrote.")
    with parsing(file.path, "a saved symmetry"):
        content = read_json(file, dict[str, Any])
        expect(content.get("format") == FORMAT, f"its format is {content.get('format')!r}")
        check_version(file.path, content.get("version"), VERSION)
        _check(data := validated(content, SymmetryData))
        symmetry = Symmetry(data)
        expect(symmetry.fingerprint == content.get("fingerprint"), "it does not match its checksum")
    return symmetry


def _check(data: SymmetryData) -> None:
    """A checksum shows only that the file is unchanged, and not that its writer was sound."""
    units = 0
    for number, group in enumerate(data.groups):
        expect(all(each < number for each in group.within), "its groups are out of order")
        units += math.prod(data.groups[each].size for each in (number, *group.within))
    if units > limits.MOST_PERMUTED_UNITS:
        raise OverLimit(f"it permutes more than {limits.MOST_PERMUTED_UNITS:,} units")
    for name, plan in (*data.flax.items(), *(data.torch or {}).items()):
        limits.checked_shape(plan.shape)
        fit = (_fits(region, plan.shape, data) for region in plan.regions)
        expect(all(fit), f"its groups do not fit {name!r}")


def _fits(region: Region, shape: tuple[int, ...], data: SymmetryData) -> bool:
    if len(lasts := list(region.starts)) != len(shape) or not region.groups:
        return False
    for digit in region.digits:
        if digit.axis >= len(shape) or (digit.group or 0) >= len(data.groups):
            return False
        lasts[digit.axis] += (digit.size - 1) * digit.step
        group = None if digit.group is None else data.groups[digit.group]
        if group and (group.size != digit.size or not set(group.within) <= set(region.groups)):
            return False
    return all(last < size for last, size in zip(lasts, shape, strict=True))
