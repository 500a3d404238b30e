"""Finds and opens the models of a zoo, and checks that all have the same tensors."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata import checkpoints
from jaxdata._files.access import Access
from jaxdata._files.file import File
from jaxdata._tensors.collection import find_checkpoints
from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata.errors import DataError, checked_globs
from jaxdata.weights._table import is_table, read_table
from jaxdata.weights._trees import Structure, as_array, flatten


@dataclasses.dataclass(frozen=True)
class TensorFilter:
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    key: str | None = None

    def takes(self, name: str) -> bool:
        if any(fnmatch.fnmatchcase(name, each) for each in self.exclude):
            return False
        return self.include == ("*",) or any(fnmatch.fnmatchcase(name, g) for g in self.include)


def tensor_filter(
    include: str | Sequence[str], exclude: str | Sequence[str], key: str | None, members: list[Any]
) -> TensorFilter:
    if key and not any(isinstance(member, str) for member in members):
        raise DataError(f"key chooses a part of a file. For trees, pass each one's [{key!r}].")
    return TensorFilter(checked_globs("include", include), checked_globs("exclude", exclude), key)


def find_members(zoo: Any, access: Access, *, runs_together: bool = True) -> list[Any]:
    """Paths in natural order, or the paths or trees of a list or a table as they are given."""
    if is_table(zoo):
        return read_table(zoo, access).paths
    if isinstance(zoo, str | os.PathLike):
        return find_checkpoints(zoo, access, runs_together=runs_together)
    if not isinstance(zoo, list | tuple) or not zoo:
        raise DataError(
            "Give a folder, a glob, a table with a path column, or a list of checkpoints' paths or "
            "parameter trees."
        )
    return [
        find_checkpoints([each])[0] if isinstance(each, str | os.PathLike) else each for each in zoo
    ]


def kept_numbers(members: list[Any], leave_out: Any, only: Any = None) -> list[int]:
    """The indices of the members that remain after `leave_out` and `only`."""
    kept = set(range(len(members))) if only is None else _named("only", only, members)
    if not (kept := kept - _named("leave_out", leave_out, members)):
        raise DataError("No model is left in the zoo. Leave out fewer.")
    return sorted(kept)


def _named(option: str, names: Any, members: list[Any]) -> set[int]:
    """A path names a checkpoint, or all those below it. A number names a tree."""
    places: dict[str | int, list[int]] = {}
    for number, member in enumerate(members):
        if not isinstance(member, str):
            places[number] = [number]
            continue
        for end in re.finditer("/|$", member):
            places.setdefault(member[: end.start()], []).append(number)
    found = set()
    for name in [names] if isinstance(names, str | os.PathLike | int) else names:
        if isinstance(name, str | os.PathLike):
            name = find_checkpoints([name])[0].rstrip("/")
        if not isinstance(name, Hashable) or name not in places:
            raise DataError(
                f"{option} has {name!r:.200}, which is not in the zoo. Give the path of a "
                "checkpoint or of a folder around it, or a tree's position in the list."
            )
        found.update(places[name])
    return found


def name_of(member: Any, number: int) -> str:
    return member if isinstance(member, str) else f"Tree {number}"


class Model(NamedTuple):
    tensors: dict[str, Lazy]
    """Those that the selection takes."""
    all_names: tuple[str, ...]
    structure: Structure
    origin: File | None


def open_member(member: Any, selection: TensorFilter, where: str, access: Access) -> Model:
    if isinstance(member, str | os.PathLike):
        member = checkpoints.read(member, key=selection.key, storage_options=access.storage_options)
    if isinstance(member, checkpoints.Checkpoint):
        tensors = {name: each for name, each in member.tensors.items() if selection.takes(name)}
        return Model(tensors, tuple(member), None, member.file)
    leaves, structure = flatten(member)
    tensors = {
        name: InMemory(np.asarray(as_array(leaf, name, where)))
        for name, leaf in leaves.items()
        if selection.takes(name)
    }
    return Model(tensors, tuple(leaves), structure, None)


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
            "exclude choose among them, and weights.survey sorts a zoo by architecture."
        )
