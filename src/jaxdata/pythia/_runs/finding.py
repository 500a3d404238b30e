"""Finds the checkpoint of each step of a run."""

import collections
import contextlib
import glob
import itertools
import os
import re
from collections.abc import Iterator

from jaxdata._files.access import Access, is_url
from jaxdata._files.find import find_file
from jaxdata._files.paths import Paths, as_path, is_folder, is_glob, match_glob
from jaxdata._tensors.collection import find_checkpoints
from jaxdata._tensors.formats import FORMATS, SHARED_SUFFIXES
from jaxdata._tensors.orbax.reader import UNFINISHED
from jaxdata._util.path_numbers import has_step_word
from jaxdata.errors import DataError, warn
from jaxdata.pythia._runs.choosing import listed
from jaxdata.pythia._runs.steps import NAME_THE_STEPS, steps_of

_TRAINING_STATE = re.compile(r"(opt|optim|optimizer|scheduler|rngs?)(?![a-z])")
_DEEPEST = 3  # As in `checkpoints/step_100/params.npz`.


def checkpoints_by_step(where: Paths, access: Access) -> dict[int, str]:
    """The path of each step's checkpoint, in the order of the steps."""
    paths = find_checkpoints(where, access, required=False)
    # What lies inside a checkpoint's folder, such as pico-train's tensors, is not another step.
    folders = {path.rstrip("/") for path in paths}
    paths = [path for path in paths if folders.isdisjoint(_parents(path))]
    steps = steps_of(paths) if paths else []
    levels = ([p for p in level if p not in folders] for level in _other_files(where, access))
    if set(steps) - {None}:
        _warn_of_other_steps(next(levels, []), steps)
    elif others := next(filter(None, levels), None):
        paths += others
        steps = steps_of(paths)
    if not paths:
        raise DataError(f"{where} holds no checkpoints. Check the folder or the glob.")
    return _one_for_each_step(paths, steps)


def _other_files(where: Paths, access: Access) -> Iterator[list[str]]:
    """Checkpoints whose suffix does not show what they are, for each depth of folders in turn.

    Samples and data sets are saved as `.npz` too, so these count only in a run with no others.
    """
    if not isinstance(where, str | os.PathLike):
        return
    if is_folder(pattern := as_path(where).rstrip("/"), access):
        pattern = f"{glob.escape(pattern)}/*"
    elif not is_glob(pattern):
        return
    for depth in range(_DEEPEST):
        found = match_glob(pattern + "/*" * depth, access)
        yield [p if is_url(p) else os.path.abspath(p) for p in found if _may_be_weights(p, access)]


def _may_be_weights(path: str, access: Access) -> bool:
    if _TRAINING_STATE.match(name := os.path.basename(path)) or UNFINISHED in path:
        return False
    if name.endswith(SHARED_SUFFIXES):
        return True
    # torch's `.pth.tar` is not an archive, and Flax's `checkpoint_100` has no suffix.
    is_candidate = name.endswith(".tar") or ("." not in name and has_step_word(name))
    file = find_file(path, access) if is_candidate else None
    return file is not None and any(each.recognizes(file) for each in FORMATS)


def _warn_of_other_steps(others: list[str], steps: list[int | None]) -> None:
    with contextlib.suppress(DataError):  # Then they are not a series of checkpoints.
        others = [path for path in others if has_step_word(os.path.basename(path))]
        numbers = zip(others, steps_of(others) if others else [], strict=True)
        if left := [path for path, step in numbers if step is not None and step not in steps]:
            warn(
                f"The run leaves out files of another format: {listed(left, 4)}. If they are "
                "checkpoints of it too, give a list of all its paths."
            )


def _one_for_each_step(paths: list[str], steps: list[int | None]) -> dict[int, str]:
    found: dict[int, list[str]] = collections.defaultdict(list)
    for path, step in zip(paths, steps, strict=True):
        if step is not None:
            found[step].append(path)
    if not found:
        raise DataError(f"The name of {paths[0]} has no step, such as step_100. {NAME_THE_STEPS}")
    for step, alike in found.items():
        if len(set(map(_target, alike))) > 1:
            raise DataError(f"{alike[0]} and {alike[-1]} are both at step {step}. {NAME_THE_STEPS}")
    taken = {_target(alike[0]) for alike in found.values()}
    if left := [path for path in paths if _target(path) not in taken]:
        warn(
            "The run leaves out each checkpoint that is not numbered like the others, and so has "
            f"no step in its name: {listed(left, 4)}. {NAME_THE_STEPS}"
        )
    return {step: found[step][0] for step in sorted(found)}


def _target(path: str) -> str:
    """A link such as `latest` is the same checkpoint as the one that it points to."""
    return path if is_url(path) else os.path.realpath(path)


def _parents(path: str) -> Iterator[str]:
    return itertools.accumulate(path.rstrip("/").split("/")[:-1], "{}/{}".format)
