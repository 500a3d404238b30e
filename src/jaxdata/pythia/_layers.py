"""The layers in one pickle."""

import fnmatch
from collections.abc import Sequence

from jaxdata.errors import DataError
from jaxdata.pythia._run import listed
from jaxdata.storage.files import File
from jaxdata.storage.tensor_pickles import as_tensor, load_pickle
from jaxdata.storage.tensors import Lazy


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


def matching(names: list[str], globs: str | Sequence[str] | None, path: str) -> list[str]:
    if globs is None:
        return names
    chosen: set[str] = set()
    for glob in [globs] if isinstance(globs, str) or not globs else globs:
        found = [n for n in names if n == glob or fnmatch.fnmatchcase(n, str(glob))]
        if not found:
            raise DataError(
                f"{path} has no layer that matches {glob!r}. It has: {listed(names, 6)}. Give a "
                "glob of whole names, such as '*.layers.0.*'."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]
