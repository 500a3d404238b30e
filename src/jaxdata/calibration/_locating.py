"""Finds what a recipe names by a relative path, from any working folder."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxdata._files.access import is_url
from jaxdata._files.paths import as_path, is_glob


def located(name: str, folder: str | None) -> str:
    """The name as seen from the recipe's folder, if it is there, and otherwise as it is."""
    if folder is None or folder == os.getcwd():
        return name
    return _within(folder, name) or name


def best_folder(recipe: Mapping[str, Any], folders: Sequence[str]) -> str | None:
    """The first of those that hold the most of the recipe's relative paths, if any holds one."""
    names = list(_names(recipe))
    counts = [sum(_within(folder, name) is not None for name in names) for folder in folders]
    return os.path.abspath(folders[counts.index(max(counts))]) if any(counts) else None


def _names(recipe: Mapping[str, Any]) -> Iterator[str]:
    """A recipe in JSON may hold anything. `rebuild` will say what is wrong with it."""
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
