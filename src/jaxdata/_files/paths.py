"""From what users type (a path, a folder, a glob or a list) to paths, in natural order."""

import glob
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterable
from typing import TypeAlias

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_http, is_url
from jaxdata._files.file import File, unreadable
from jaxdata._files.remote import listing
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

_TRAINING_WORDS = {"train", "training"}
_HELD_OUT_WORDS = {"val", "valid", "validation", "dev", "eval", "test"}


def as_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"Expected a path, not {type(path).__name__}. Pass a string or a Path.")
    path = os.fspath(path)
    if is_http(path):
        parts = urllib.parse.urlsplit(path)
        if parts.query or parts.password:  # Messages would show the secret, too.
            raise DataError(
                f"The URL of {parts.hostname}{parts.path} has a query or a password. Use the "
                "bucket's own address, or pass headers in storage_options."
            )
        return path if parts.path else f"{path}/"
    return os.path.expanduser(path.removeprefix("file://"))


def as_paths(paths: Paths) -> list[str]:
    if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
        return [as_path(paths)]
    listed = [as_path(path) for path in paths]
    if not listed:
        raise DataError("The list of paths is empty. Pass at least one file, folder or glob.")
    return listed


def natural_order(paths: Iterable[str]) -> list[str]:
    """Sorts with numbers compared as numbers.

    >>> natural_order(["shard10.bin", "shard2.bin"])
    ['shard2.bin', 'shard10.bin']
    """

    def key(path: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", path)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], path

    return sorted(paths, key=key)


def is_folder(path: str, access: Access = DEFAULT_ACCESS) -> bool:
    return listing.is_folder(path, access) if is_url(path) else os.path.isdir(path)


def is_glob(path: str) -> bool:
    return any(character in path for character in "*?[")


def list_folder(folder: str, access: Access = DEFAULT_ACCESS) -> list[str]:
    """The files directly in a folder, except hidden ones such as the `._*` files of macOS."""
    if is_url(folder):
        return natural_order(listing.list_folder(folder, access))
    try:
        with os.scandir(folder) as entries:
            return natural_order(
                entry.path
                for entry in entries
                if not entry.name.startswith(".") and not entry.is_dir()
            )
    except OSError as error:
        raise unreadable(folder, error) from error


def subfolders(folder: str, access: Access = DEFAULT_ACCESS) -> list[str]:
    """The names of the folders directly in a folder, except hidden ones."""
    return [name for name, is_dir in _entries(folder, access) if is_dir and name[0] != "."]


def match_glob(pattern: str, access: Access = DEFAULT_ACCESS) -> list[str]:
    """The files that match a glob, in which `**` crosses folders."""
    if is_url(pattern):
        return natural_order(listing.match_glob(pattern, access))
    matches = set(glob.iglob(pattern, recursive=True))
    return natural_order(path for path in matches if not os.path.isdir(path))


def train_and_held_out(files: list[File]) -> str | None:
    """If there are both training and held-out files, names one of each."""
    training = held_out = None
    paths = [file.path.split("/") for file in files]
    shared = sum(
        1 for _ in itertools.takewhile(lambda at: len(set(at)) == 1, zip(*paths, strict=False))
    )
    for parts in paths:
        name = "/".join(parts[shared:])
        words = set(re.findall("[a-z]+", name.lower()))
        if words & _TRAINING_WORDS:
            training = training or name
        elif words & _HELD_OUT_WORDS:
            held_out = held_out or name
    return f"{training} and {held_out}" if training and held_out else None


def names_a_split(name: str) -> bool:
    return name.lower() in _TRAINING_WORDS | _HELD_OUT_WORDS


def walk(folder: str, access: Access = DEFAULT_ACCESS) -> tuple[list[str], list[str]]:
    """The files and empty folders below a folder, as relative paths, except hidden ones."""
    files: list[str] = []
    empty: list[str] = []
    level = [""]
    while level:
        listings = map_waiting(
            lambda below: _entries(f"{folder}/{below}", access), level, remote=is_url(folder)
        )
        folders = []
        for below, entries in zip(level, listings, strict=True):
            entries = [each for each in entries if not each[0].startswith((".", "__MACOSX"))]
            files += [below + name for name, is_dir in entries if not is_dir]
            folders += [f"{below}{name}/" for name, is_dir in entries if is_dir]
            empty += [] if entries else [below.rstrip("/")]
        # A link may lead back to a folder around it.
        level = [each for each in folders if is_url(folder) or not _is_loop(folder, each)]
    return files, empty


def _is_loop(folder: str, below: str) -> bool:
    path = f"{folder}/{below}".rstrip("/")
    return os.path.islink(path) and f"{os.path.realpath(os.path.dirname(path))}/".startswith(
        f"{os.path.realpath(path)}/"
    )


def _entries(folder: str, access: Access) -> list[tuple[str, bool]]:
    """The name of each entry, and whether it is a folder."""
    if is_url(folder):
        return listing.list_entries(folder.rstrip("/"), access)
    try:
        with os.scandir(folder) as entries:
            return [(entry.name, entry.is_dir()) for entry in entries]
    except OSError as error:
        raise unreadable(folder, error) from error
