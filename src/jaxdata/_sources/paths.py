"""Which data set a path, a folder, a glob or a list of them stands for."""

import collections
import os
import re
from typing import Any

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_url
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.paths import (
    as_path,
    as_paths,
    is_folder,
    is_glob,
    match_glob,
    natural_order,
    train_and_held_out,
    walk,
)
from jaxdata._loading.source import BaseSource
from jaxdata._sources.formats.arrow_files import open_saved_dataset
from jaxdata._sources.formats.image_folder import open_images
from jaxdata._sources.formats.table import FORMATS, IMAGES, SourceFormat, source_format_of
from jaxdata._sources.images import UNREAD_SUFFIXES
from jaxdata._sources.options import SourceOptions
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn

_NUMBERS = re.compile(r"(.*)\{([0-9]{1,6})\.\.([0-9]{1,6})\}(.*)")
_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".txt")


def names_data_files(data: Any) -> bool:
    """A list of strings is taken for paths if most are named like files of a known format."""
    if isinstance(data, list | tuple):
        if not all(isinstance(each, str | os.PathLike) for each in data):
            return False
        known = sum(not isinstance(each, str) or bool(source_format_of(each)) for each in data)
        return 2 * known > len(data)
    return isinstance(data, str | os.PathLike)


def holds_data_set(path: str) -> bool:
    return any(map(source_format_of, _expanded(as_path(path), DEFAULT_ACCESS)[0]))


def open_paths(data: Any, options: SourceOptions) -> BaseSource:
    access = options.access
    named = [each for pattern in as_paths(data) for each in _numbered(pattern)]
    given = [each.rstrip("/") if is_url(each) else os.path.abspath(each) for each in named]
    name = given[0] + (f" and {len(given) - 1:,} more" if len(given) > 1 else "")
    paths: list[str] = []
    empty: list[str] = []
    for path in given:
        found, empty = (
            _expanded(path, access)
            if len(given) == 1 or not source_format_of(path) or is_glob(path)
            else ([path], [])
        )
        if not found:
            raise _nothing_at(path, [])
        paths += found
    if len(given) == 1 and (saved := _saved_dataset(name, set(paths), options)) is not None:
        return saved
    format, kept = _of_one_format(paths, name)
    _warn_of_unread(set(paths).difference(kept), set(given), format, name)
    paths = kept
    in_folder = len(given) == 1 and paths != given and paths[0].startswith(f"{name}/")
    if format.open is None:
        shared = os.path.commonprefix(paths)  # noqa: RUF071
        root = name if in_folder else os.path.dirname(shared)
        empty = [each for each in empty if each and "/" not in each]
        return open_images(root, [path[len(root) + 1 :] for path in paths], empty, options)
    if options.classes:
        raise DataError(f"classes is for folders of images, and {name} is {format.name}.")
    files = map_waiting(lambda path: _file(path, access), paths, remote=is_url(name))
    if len(given) == 1 and (mixed := train_and_held_out(files)):
        problem = f"both training and held-out files, such as {mixed}. Choose with a"
        if in_folder:
            raise DataError(f"{name} holds {problem} glob, such as {name}/**/*train*.")
        warn(f"{name} matches {problem} narrower glob, or list the files.")
    return format.open(files, name, options)


def _numbered(pattern: str) -> list[str]:
    """WebDataset names its shards as `train-{000..127}.tar`."""
    if not (match := _NUMBERS.fullmatch(pattern)):
        return [pattern]
    before, first, last, after = match.groups()
    numbers = range(int(first), int(last) + 1)
    return [f"{before}{number:0{len(first)}}{after}" for number in numbers] or [pattern]


def _warn_of_unread(unread: set[str], given: set[str], format: SourceFormat, name: str) -> None:
    """Stray files are passed over, but not those that were asked for, or that are pictures too."""
    suffixes = UNREAD_SUFFIXES if format is IMAGES else ()
    if lost := [each for each in unread if each in given or each.lower().endswith(suffixes)]:
        warn(
            f"{len(lost):,} files of {name} are left out, such as {min(lost)}, since they cannot "
            f"be read as {format.name}. Convert them, or leave them out yourself."
        )


def _expanded(path: str, access: Access) -> tuple[list[str], list[str]]:
    """The files in natural order, and for a folder its empty folders."""
    if not (is_url(path) and is_glob(path)):
        if find_file(path, access):
            return [path], []
        if is_folder(path, access):
            files, empty = walk(path := path.rstrip("/"), access)
            if {"_delta_log", "_temporary"} & {each.partition("/")[0] for each in files}:
                raise DataError(
                    f"{path} is a Delta table or is still being written, so not all its files are "
                    "current. Give a list of those that are."
                )
            return natural_order(f"{path}/{each}" for each in files), empty
    return match_glob(path, access) if is_glob(path) else [], []


def _saved_dataset(folder: str, paths: set[str], options: SourceOptions) -> BaseSource | None:
    if f"{folder}/dataset_dict.json" in paths:
        splits = sorted(os.path.dirname(each) for each in paths if each.endswith("/state.json"))
        raise DataError(f"{folder} is a DatasetDict. Give one of its splits: {', '.join(splits)}.")
    if {f"{folder}/state.json", f"{folder}/dataset_info.json"} <= paths:
        return open_saved_dataset(_file(f"{folder}/state.json", options.access), options)
    return None


def _of_one_format(paths: list[str], name: str) -> tuple[SourceFormat, list[str]]:
    by_format = collections.defaultdict(list)
    for path in paths:
        if format := source_format_of(path):
            by_format[format].append(path)
    if not by_format:
        raise _nothing_at(name, paths)
    # A few pictures may lie beside tables, and an archive or a table of labels beside many images.
    pictures = by_format.pop(IMAGES, [])
    if len(pictures) > sum(map(len, by_format.values())):
        return IMAGES, pictures
    if len(by_format) > 1:
        kinds = " and ".join(each.name for each in by_format)
        raise DataError(f"{name} has files of {kinds}. Choose one format with a glob.")
    return by_format.popitem()


def _file(path: str, access: Access) -> File:
    if (file := find_file(path, access)) is None:
        raise _nothing_at(path, [])
    return file


def _nothing_at(name: str, others: list[str]) -> DataError:
    formats = ", ".join(each.name for each in FORMATS)
    problem = "has no files of a known format" if others else "does not exist or is empty"
    fix = "For token files, give rows such as tokens.blocks(tokens.load(path), length)."
    if others and others[0].lower().endswith(_TEXT):
        kind = {"tsv": "csv", "jsonl": "json", "txt": "text"}.get(
            suffix := others[0].lower().rpartition(".")[2], suffix
        )
        tabs = ", delimiter='\\t'" * (suffix == "tsv")
        call = f"datasets.load_dataset({kind!r}, data_files=path, split='train'{tabs})"
        fix = f"Rows of text have no index, so open them with {call}."
        fix += " If a title stands above the header, add skiprows." * (kind == "csv")
    return DataError(f"{name} is not a source: it {problem} ({formats}). {fix}")
