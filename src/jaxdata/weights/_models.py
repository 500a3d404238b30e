"""The members of a zoo: finding them, and reading stretches of their tensors."""

import contextlib
import dataclasses
import fnmatch
import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata import checkpoints
from jaxdata.errors import DataError
from jaxdata.storage.access import is_url
from jaxdata.storage.files import File, find_file
from jaxdata.storage.mapping import map_files
from jaxdata.storage.paths import (
    as_path,
    is_folder,
    is_glob,
    list_folder,
    match_glob,
    natural_order,
)
from jaxdata.storage.tensors import InMemory, Lazy, in_c_order
from jaxdata.weights._trees import Structure, flatten

CHUNK = 1 << 17
"""Values that are worked on at a time, so that they stay in the processor's cache."""

Fill: TypeAlias = Callable[[int, int, np.ndarray], None]
"""Writes the values of a tensor (by number), from a place in C order, into a float32 buffer."""


@dataclasses.dataclass(frozen=True)
class Selection:
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    key: str | None = None

    def takes(self, name: str) -> bool:
        if any(fnmatch.fnmatchcase(name, each) for each in self.exclude):
            return False
        return self.include == ("*",) or any(fnmatch.fnmatchcase(name, g) for g in self.include)


def find_members(zoo: Any) -> list[Any]:
    """Paths in natural order, or the paths or trees of a list as they are given."""
    if isinstance(zoo, str | os.PathLike):
        return _paths(as_path(zoo))
    if not isinstance(zoo, list | tuple) or not zoo:
        raise DataError(
            "Give a folder, a glob, or a list of checkpoints' paths or parameter trees."
        )
    return [
        _absolute(as_path(each)) if isinstance(each, str | os.PathLike) else each for each in zoo
    ]


def _absolute(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else path


def _paths(path: str) -> list[str]:
    if not is_folder(path) and (not is_glob(path) or find_file(path)):
        return [_absolute(path)]
    if is_url(path):
        listed = list_folder(path) if is_folder(path) else match_glob(path)
    elif os.path.exists(os.path.join(path, "_METADATA")):
        return [_absolute(path)]
    else:
        listed = glob.glob(
            os.path.join(glob.escape(path), "*") if is_folder(path) else path, recursive=True
        )
    # A folder whose own files are listed is not a member as well.
    parents = {os.path.dirname(each) for each in listed}
    found = [
        _absolute(each)
        for each in natural_order(listed)
        if each.endswith(checkpoints.FILE_SUFFIXES)
        or (
            os.path.isdir(each)
            and each.rstrip("/") not in parents
            and checkpoints.is_checkpoint(each)
        )
    ]
    if not found:
        raise DataError(f"{path} holds no checkpoints. Check the folder or the glob.")
    return found


def name_of(member: Any, number: int) -> str:
    return member if isinstance(member, str) else f"Tree {number}"


def open_member(member: Any, selection: Selection) -> tuple[dict[str, Lazy], Structure]:
    if isinstance(member, str | os.PathLike):
        member = checkpoints.read(member, key=selection.key)
    if isinstance(member, checkpoints.Checkpoint):
        tensors, structure = member.tensors, None
    else:
        leaves, structure = flatten(member)
        tensors = {name: InMemory(np.asarray(leaf)) for name, leaf in leaves.items()}
    return {name: each for name, each in tensors.items() if selection.takes(name)}, structure


def check_alike(
    where: str,
    found: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    outer: tuple[int, ...] = (),
) -> None:
    for name in (*shapes, *found):
        if name not in found or name not in shapes:
            cause = "is missing" if name in shapes else "is not in the tokenizer"
        elif tuple(found[name].shape) not in ((*outer, *shapes[name]), shapes[name]):
            cause = f"has the shape {tuple(found[name].shape)}, not {(*outer, *shapes[name])}"
        else:
            continue
        raise DataError(
            f"{where}: {name!r} {cause}. All models must have the same tensors; include and "
            "exclude choose among them."
        )


class Reader:
    """The index of one model. Where its tensors lie plainly in one file, that is just offsets."""

    def __init__(self, where: str, tensors: Sequence[Lazy]) -> None:
        self.where = where
        extents = [extent for tensor in tensors if (extent := tensor.extent())]
        self._file: File | None = None
        self._tensors: Sequence[Lazy] = tensors
        if len(extents) == len(tensors) and len({extent.file.path for extent in extents}) == 1:
            self._file, self._tensors = extents[0].file, ()
            self._offsets = np.array([extent.offset for extent in extents])
            self._dtypes = [extent.dtype for extent in extents]

    @contextlib.contextmanager
    def opened(self) -> Iterator[Fill]:
        if self._file is None:
            yield self._fill_from_tensors()
            return
        with self._file.reading() as read_into:

            def fill(tensor: int, first: int, out: np.ndarray) -> None:
                dtype = self._dtypes[tensor]
                stored = out if dtype == out.dtype else np.empty(len(out), dtype)
                offset = int(self._offsets[tensor]) + first * dtype.itemsize
                read_into(offset, stored.view(np.uint8).data)
                if stored is not out:
                    out[:] = stored

            yield fill

    def mapped(self) -> dict[int, np.ndarray]:
        """For each float32 tensor that can be used where it lies: the file's values from it on."""
        mapping = self._file and map_files([self._file])
        if not mapping:
            return {}
        memory = mapping[0]
        values = memory[: len(memory) // 4 * 4].view(np.float32)
        places = enumerate(zip(self._offsets.tolist(), self._dtypes, strict=True))
        return {n: values[at // 4 :] for n, (at, dtype) in places if dtype == "f4" and at % 4 == 0}

    def _fill_from_tensors(self) -> Fill:
        held: list[Any] = [None, 0, np.empty(0)]  # A tensor, a place in it, the values from there.

        def fill(number: int, first: int, out: np.ndarray) -> None:
            if held[0] != number or not held[1] <= first <= held[1] + len(held[2]) - len(out):
                tensor = self._tensors[number]
                row = int(np.prod(tensor.shape[1:]))
                rows = slice(first // row, -(-(first + max(len(out), 16 * CHUNK)) // row))
                index = [rows, *[slice(None)] * (len(tensor.shape) - 1)] if tensor.shape else None
                held[:] = number, rows.start * row, in_c_order(tensor.read(index)).reshape(-1)
            out[:] = held[2][first - held[1] :][: len(out)]

        return fill
