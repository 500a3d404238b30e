"""Which token files a path, a folder, a glob or a list stands for."""

import os
import re

from jaxdata.errors import DataError, warn
from jaxdata.storage.files import File, find_file
from jaxdata.storage.paths import Paths, as_paths, is_folder, is_glob, list_folder, match_glob
from jaxdata.tokens._formats import SUFFIXES, data_path_of
from jaxdata.tokens._manifest import MANIFEST_NAME, listed_files

_TRAINING_WORDS = {"train", "training"}
_HELD_OUT_WORDS = {"val", "valid", "validation", "dev", "eval", "test"}
_NUMBERED_PART = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.bin")


def find_token_files(paths: Paths) -> list[File]:
    listed = as_paths(paths)
    # A shell expands `data/*` to the sidecars too; they must not count as the file again.
    if len(listed) > 1:
        listed = [path for path in listed if not MANIFEST_NAME.fullmatch(os.path.basename(path))]
    named = set(listed)
    files = [file for path in listed if data_path_of(path) not in named for file in _expand(path)]
    others = [file for file in files if not file.name.endswith(SUFFIXES)]
    if others and len(others) < len(files):
        raise DataError(
            f"{others[0].path} is listed among token files, but is not named like one. Leave it "
            "out, or give the folder or a quoted glob, in which other files are ignored."
        )
    return files


def _expand(path: str) -> list[File]:
    if file := find_file(path):
        data_path = data_path_of(path)
        return [_data_file(data_path, path)] if data_path else [file]
    if file := find_file(path + ".bin"):
        return [file]
    if is_folder(path):
        return _in_folder(path)
    if is_glob(path):
        return _matching(path)
    raise DataError(f"{path} does not exist. Give a token file, a folder of them or a glob.")


def _in_folder(folder: str) -> list[File]:
    if (listed := listed_files(folder)) is not None:
        return listed
    files = _token_files(list_folder(folder))
    if not files:
        raise DataError(
            f"{folder} holds no token files ({', '.join(SUFFIXES)}). Check the folder; to search "
            f"its subfolders, use the glob {os.path.join(folder, '**', '*')}."
        )
    if mixed := _train_and_held_out(files):
        raise DataError(
            f"{folder} holds both training and held-out files, such as {mixed}. Choose with a "
            f"glob, such as {os.path.join(folder, '*train*')}."
        )
    _warn_of_gaps(folder, files, expect_all=True)
    return files


def _matching(pattern: str) -> list[File]:
    matches = match_glob(pattern)
    files = _token_files(matches)
    if not files:
        found = f"{len(matches)} files, but no token file" if matches else "no file"
        raise DataError(
            f"{pattern} matches {found} ({', '.join(SUFFIXES)}). Check the pattern and the "
            "working directory."
        )
    if mixed := _train_and_held_out(files):
        warn(f"{pattern} matches both training and held-out files, such as {mixed}.")
    _warn_of_gaps(pattern, files, expect_all=False)
    return files


def _token_files(paths: list[str]) -> list[File]:
    """Each token file once, whether it or a sidecar was listed. Other files are left out."""
    # Pythia's `document.idx` describes the join of `document-00000-of-00020.bin` and the rest.
    joined = {match[1] + ".bin" for path in paths if (match := _NUMBERED_PART.fullmatch(path))}
    named_by: dict[str, str] = {}
    for path in paths:
        if path.endswith(SUFFIXES):
            named_by.setdefault(path, path)
        elif (data_path := data_path_of(path)) and data_path not in joined:
            named_by.setdefault(data_path, path)
    return [_data_file(path, listed) for path, listed in named_by.items()]


def _data_file(path: str, listed: str) -> File:
    file = find_file(path)
    if file is None:
        beside = f", though {listed} is there" if listed != path else ""
        raise DataError(f"{path} is missing{beside}. Copy it again.")
    return file


def _train_and_held_out(files: list[File]) -> str | None:
    """Names one file of each kind, if there are both."""
    training = held_out = None
    common = os.path.commonpath([os.path.dirname(file.path) for file in files])
    for file in files:
        name = file.path[len(common) :].lstrip("/")
        words = set(re.findall("[a-z]+", name.lower()))
        if words & _TRAINING_WORDS:
            training = training or name
        elif words & _HELD_OUT_WORDS:
            held_out = held_out or name
    return f"{training} and {held_out}" if training and held_out else None


def _warn_of_gaps(where: str, files: list[File], *, expect_all: bool) -> None:
    """For names such as `data-00003-of-00020.bin`, which some count from 0 and some from 1."""
    sets: dict[tuple[str, int], list[int]] = {}
    for file in files:
        if match := _NUMBERED_PART.fullmatch(file.path):
            sets.setdefault((match[1], int(match[3])), []).append(int(match[2]))
    for (stem, total), numbers in sets.items():
        if len(numbers) < max(max(numbers) - min(numbers) + 1, total * expect_all):
            warn(
                f"{where} has only {len(numbers)} of the parts of {os.path.basename(stem)}-*-of-"
                f"{total}. Where rows straddle files, those after a missing part are shifted."
            )
