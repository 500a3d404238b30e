"""Turns a path, a folder, a glob or a list of them into a list of token files."""

import os
import re

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_http, is_url
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.paths import (
    Paths,
    as_paths,
    is_folder,
    is_glob,
    list_folder,
    match_glob,
    train_and_held_out,
)
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn
from jaxdata.tokens._formats import litdata
from jaxdata.tokens._formats.companions import without_companions
from jaxdata.tokens._formats.manifest import MANIFEST_NAME, SHARD_NAME, listed_files
from jaxdata.tokens._formats.table import SUFFIXES, data_path_of

_NUMBERED_PART = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.bin")


def find_token_files(paths: Paths, access: Access = DEFAULT_ACCESS) -> list[File]:
    listed = as_paths(paths)
    # A shell expands `data/*` to sidecars too, such as `.idx` files. Each token file counts once.
    if len(listed) > 1:
        listed = [path for path in listed if not MANIFEST_NAME.fullmatch(os.path.basename(path))]
    named = set(listed)
    folders = {os.path.dirname(path) for path in listed if path.endswith(SUFFIXES)}
    indexes = {os.path.join(folder, litdata.INDEX_NAME) for folder in folders}
    listed = [path for path in listed if data_path_of(path) not in named and path not in indexes]
    found = map_waiting(lambda path: _expand(path, access), listed, remote=any(map(is_url, listed)))
    files = _without_companions([file for each in found for file in each])
    others = [file for file in files if not file.name.endswith(SUFFIXES)]
    if others and len(others) < len(files):
        raise DataError(
            f"{others[0].path} is listed among token files, but is not named like one. Leave it "
            "out, or give the folder or a quoted glob, in which other files are ignored."
        )
    return files


def _expand(path: str, access: Access) -> list[File]:
    if is_url(path) and is_glob(path):
        return _matching(path, access)
    if file := find_file(path, access):
        if file.name == litdata.INDEX_NAME and (
            chunks := _chunks(list_folder(os.path.dirname(file.path), access), access)
        ):
            return chunks
        data_path = data_path_of(path)
        return [_data_file(data_path, path, access)] if data_path else [file]
    if not path.endswith("/") and (file := find_file(path + ".bin", access, optional=True)):
        return [file]
    if is_folder(path, access):
        return _in_folder(path, access)
    if is_glob(path):
        return _matching(path, access)
    if is_http(path) and not path.endswith(SUFFIXES):
        raise DataError(
            f"{path} does not exist, or is a folder for which the server has no index page. Check "
            "the address, turn on the server's index pages, or give a list of the files' URLs."
        )
    raise DataError(f"{path} does not exist. Give a token file, a folder of them or a glob.")


def _in_folder(folder: str, access: Access) -> list[File]:
    if (listed := listed_files(folder, access)) is not None:
        return listed
    paths = list_folder(folder, access)
    files = _chunks(paths, access) or _token_files(paths, access)
    if not files:
        deeper = f"; to search its subfolders, use the glob {os.path.join(folder, '**', '*')}"
        raise DataError(
            f"{folder} holds no token files ({', '.join(SUFFIXES)}). Check the folder"
            f"{'' if is_http(folder) else deeper}."
        )
    if mixed := train_and_held_out(files):
        raise DataError(
            f"{folder} holds both training and held-out files, such as {mixed}. Choose with a "
            f"glob, such as {os.path.join(folder, '*train*')}."
        )
    if lost := _lost_shard(files, access):
        raise DataError(
            f"{lost} is missing, as the numbers of the other shards show, and so is the manifest. "
            "Copy the whole folder again, or choose the shards that are left with a glob."
        )
    _warn_of_gaps(folder, files, expect_all=True)
    return files


def _matching(pattern: str, access: Access) -> list[File]:
    matches = match_glob(pattern, access)
    files = _token_files(matches, access)
    if not files:
        found = f"{len(matches)} files, but no token file" if matches else "no file"
        where = "address" if is_url(pattern) else "working directory"
        raise DataError(
            f"{pattern} matches {found} ({', '.join(SUFFIXES)}). Check the pattern and the {where}."
        )
    if mixed := train_and_held_out(files):
        warn(f"{pattern} matches both training and held-out files, such as {mixed}.")
    if lost := _lost_shard(files, access):
        warn(f"{lost} is missing, as the numbers of the other shards show. Copy it again.")
    _warn_of_gaps(pattern, files, expect_all=False)
    return files


def _token_files(paths: list[str], access: Access) -> list[File]:
    """The token files among `paths`, each once, whether it or its sidecar was listed."""
    # Pythia's `document.idx` describes `document-00000-of-00020.bin` and the rest as one file.
    joined = {match[1] + ".bin" for path in paths if (match := _NUMBERED_PART.fullmatch(path))}
    named_by: dict[str, str] = {}
    for path in paths:
        if path.endswith(SUFFIXES):
            named_by.setdefault(path, path)
        elif (data_path := data_path_of(path)) and data_path not in joined:
            named_by.setdefault(data_path, path)
    remote = any(map(is_url, paths))
    kept = without_companions([*named_by])
    return map_waiting(lambda path: _data_file(path, named_by[path], access), kept, remote=remote)


def _without_companions(files: list[File]) -> list[File]:
    kept = set(without_companions([file.path for file in files]))
    return [file for file in files if file.path in kept]


def _chunks(paths: list[str], access: Access) -> list[File]:
    """The chunks that litData's index lists, or none if litData did not write this folder."""
    if not (chunks := litdata.listed_chunks(paths, access)):
        return []
    if others := sorted({path for path in paths if path.endswith(SUFFIXES)}.difference(chunks)):
        warn(
            f"{others[0]} is left out, since the {litdata.INDEX_NAME} beside it does not list it "
            f"({len(others):,} such files in all). If it is from an earlier run, remove it."
        )
    return map_waiting(
        lambda path: _data_file(path, litdata.INDEX_NAME, access), chunks, remote=is_url(chunks[0])
    )


def _data_file(path: str, listed: str, access: Access) -> File:
    file = find_file(path, access)
    if file is None:
        beside = f", though {listed} is there" if listed != path else ""
        raise DataError(f"{path} is missing{beside}. Copy it again.")
    return file


def _lost_shard(files: list[File], access: Access) -> str | None:
    """A file that is missing from the numbering, for shards named like those of `tokenize`."""
    sets: dict[str, set[int]] = {}
    for file in files:
        if SHARD_NAME.fullmatch(file.name):
            stem, _, digits = file.path.removesuffix(".bin").rpartition("-")
            sets.setdefault(stem, set()).add(int(digits))
    for stem, numbers in sets.items():
        first = min(numbers)
        # Ours have an index and count from 0; other tools may count from 1.
        if first and find_file(f"{stem}-{first:05}.idx", access, optional=True):
            first = 0
        for number in range(first, max(numbers)):
            path = f"{stem}-{number:05}.bin"
            if number not in numbers and not find_file(path, access, optional=True):
                # A manifest makes its own, stricter check.
                return None if find_file(f"{stem}.manifest.json", access, optional=True) else path
    return None


def _warn_of_gaps(where: str, files: list[File], *, expect_all: bool) -> None:
    """Warns if parts such as `data-00003-of-00020.bin` are missing. They may count from 0 or 1."""
    sets: dict[tuple[str, int], list[int]] = {}
    for file in files:
        if match := _NUMBERED_PART.fullmatch(file.path):
            sets.setdefault((match[1], int(match[3])), []).append(int(match[2]))
    for (stem, total), numbers in sets.items():
        if len(numbers) < max(max(numbers) - min(numbers) + 1, total * expect_all):
            warn(
                f"{where} has only {len(numbers)} of the parts of {os.path.basename(stem)}-*-of-"
                f"{total}. If rows span files, all rows after a missing part are shifted. Copy the "
                "missing parts, unless you meant to leave them out."
            )
