"""Finds what a recipe names by a relative path, from any working folder."""

import contextlib
import glob
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxdata._files.access import is_url
from jaxdata._files.paths import as_path, is_glob, list_folder, match_glob
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError

_SAMPLED_FILES, _SAMPLED_BYTES = 4, 1 << 16


def located(name: str, folder: str | None) -> str:
    """Returns the path within the recipe's folder if it exists there, and otherwise `name`."""
    if folder is None or folder == os.getcwd():
        return name
    return _within(folder, name) or name


def best_folder(
    recipe: Mapping[str, Any], folders: Sequence[str], sample: str | None = None
) -> str | None:
    """The folder that holds the most of the recipe's relative paths; None if none holds any.

    On a tie it is the first whose files give this `sample`, or else simply the first.
    """
    names = list(_names(recipe))
    counts = [sum(_within(folder, name) is not None for name in names) for folder in folders]
    if not any(counts):
        return None
    most = (f for f, count in zip(folders, counts, strict=True) if count == max(counts))
    best = list(dict.fromkeys(map(os.path.abspath, most)))
    if sample is None or len(best) == 1:
        return best[0]
    return next((each for each in best if sample_of_files(recipe, each) == sample), best[0])


def sample_of_files(recipe: Mapping[str, Any], folder: str) -> str:
    """A hash of the sizes and first bytes of a few files, to tell them from others of that name."""
    found = []
    for path in filter(None, (_within(folder, name) for name in _names(recipe))):
        with contextlib.suppress(OSError, DataError):
            files = [path] if os.path.exists(path) else match_glob(path)
            files = list_folder(path) if os.path.isdir(path) else files
            for each in filter(os.path.isfile, files[:_SAMPLED_FILES]):
                with open(each, "rb") as stream:
                    head = hashlib.sha256(stream.read(_SAMPLED_BYTES)).hexdigest()
                found.append((os.path.getsize(each), head))
    return fingerprint(found)


def _names(recipe: Mapping[str, Any]) -> Iterator[str]:
    """Yields the recipe's paths. Malformed parts are skipped, since `rebuild` will report them."""
    parts = recipe.get("data")
    values = [recipe.get("tokenizer")]
    for part in parts if isinstance(parts, list) else ():
        data = part.get("data") if isinstance(part, Mapping) else None
        values += data if isinstance(data, list) else [data]
    return (each for each in values if isinstance(each, str))


def _within(folder: str, name: str) -> str | None:
    if not name or "\0" in folder + name or is_url(name) or os.path.isabs(as_path(name)):
        return None
    if os.path.exists(path := os.path.join(folder, as_path(name))):
        return path
    pattern = os.path.join(glob.escape(folder), as_path(name))
    return pattern if is_glob(name) and any(glob.iglob(pattern, recursive=True)) else None
