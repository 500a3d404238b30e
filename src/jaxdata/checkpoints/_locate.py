"""Finds the file at which a checkpoint starts, from a path, a folder or a hub id."""

import os
import re

from jaxdata._files.access import Access
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.hub.models import download_model
from jaxdata._files.paths import is_folder, list_folder, match_glob
from jaxdata._tensors.formats import FILE_SUFFIXES, FORMATS, INDEX_SUFFIX, MARKERS
from jaxdata._tensors.orbax import reader as orbax_reader
from jaxdata.errors import DataError

_USUAL_NAMES = [each.usual_name for each in FORMATS if each.usual_name]
_FIRST_FILES = [
    *MARKERS,
    *(name + suffix for name in _USUAL_NAMES for suffix in (INDEX_SUFFIX, "")),
]
_ORBAX = orbax_reader.MARKER
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


class SeveralCheckpoints(DataError):
    def __init__(self, folder: str, names: list[str]) -> None:
        super().__init__(f"{folder} holds several checkpoints: {', '.join(names)}. Name one.")
        self.names = names


def locate(path: str, access: Access) -> File:
    path = _download(path, access) if is_hub_id(path) else path
    if file := find_file(path, access):
        return file
    if not is_folder(path, access):
        raise DataError(f"{path} does not exist. Give a checkpoint, or a hub id as owner/name.")
    path = path.rstrip("/")
    if file := _first_file(path, access):
        return file
    weights = [each for each in list_folder(path, access) if each.endswith(FILE_SUFFIXES)]
    pattern = re.sub(r"([*?[])", r"[\1]", path)
    inner = match_glob(f"{pattern}/*/{_ORBAX}", access)  # The items of one of Orbax's steps.
    inner = inner or match_glob(f"{pattern}/*/*/{_ORBAX}", access)
    if len(found := weights or inner) == 1 and (file := find_file(found[0], access)):
        return file
    if found:
        names = [each[len(path) + 1 :].removesuffix(f"/{_ORBAX}") for each in found[:20]]
        raise SeveralCheckpoints(path, names)
    names = [os.path.basename(each) for each in list_folder(path, access)]
    raise DataError(
        f"{path} holds no checkpoint in a format that jaxdata reads "
        f"({', '.join(each.name for each in FORMATS)}), or an unfinished one. Its files are: "
        f"{', '.join(names[:10]) or 'none'}. A local folder goes before a hub id of its name."
    )


def _first_file(folder: str, access: Access) -> File | None:
    for name in _FIRST_FILES:
        if file := find_file(f"{folder}/{name}", access, optional=True):
            return file
    indexes = [each for each in list_folder(folder, access) if each.endswith(INDEX_SUFFIX)]
    return find_file(indexes[0], access) if len(indexes) == 1 else None


def _download(hub_id: str, access: Access) -> str:
    """Fetches the small files, and the weights in the best of the formats that are there."""
    usual = [["*".join(os.path.splitext(name))] for name in _USUAL_NAMES]  # With their shards.
    for weights in *usual, *(each.hub_globs for each in FORMATS if each.hub_globs):
        folder = download_model(hub_id, [*_SMALL_FILES, *weights], access)
        if any(each.endswith(FILE_SUFFIXES) for each in os.listdir(folder)):
            break
    return folder
