"""The layers in one pickle."""

import fnmatch
from collections.abc import Iterable
from typing import Any

from jaxdata._files.file import File
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.plain_pickle import as_tensor, load_pickle
from jaxdata.errors import DataError
from jaxdata.pythia._run import as_list, listed


def tensors_in(file: File) -> dict[str, Lazy]:
    saved, tensors = load_pickle(file), {}
    for name, value in saved.items() if isinstance(saved, dict) else ():
        if not isinstance(name, str) or (tensor := as_tensor(value)) is None:
            raise DataError(
                f"{file.path}: {name if isinstance(name, str) else 'a key'!r} is no named tensor. "
                "Write a dict from each layer's name to its tensor or array."
            )
        tensors[name] = tensor
    if not tensors:
        raise DataError(f"{file.path} holds no dict of tensors by name. Copy or write it again.")
    return tensors


def as_globs(layers: Any) -> list[str]:
    globs = ["*"] if layers is None else as_list(layers)
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise DataError(
            f"layers must be a glob of names or several, such as '*.layers.0.*', not {layers!r}."
        )
    return globs


def matching(names: Iterable[str], globs: list[str]) -> list[str]:
    return [n for n in names if any(n == glob or fnmatch.fnmatchcase(n, glob) for glob in globs)]


def check_globs(names: list[str], globs: list[str], path: str) -> None:
    for glob in globs:
        if not matching(names, [glob]):
            raise DataError(
                f"{path} has no layer that matches {glob!r}. It has: {listed(names, 6)}. Give a "
                "glob of whole names, such as '*.layers.0.*'."
            )
