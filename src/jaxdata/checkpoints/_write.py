"""Writes tensors atomically, in the format that the destination's name asks for."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._files.access import Access, access_with, is_url
from jaxdata._files.destinations import new_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors.checksums import checking, checks_of
from jaxdata._tensors.dtypes import DTYPES, float_dtype, is_float
from jaxdata._tensors.formats import format_named_by
from jaxdata._tensors.given import from_torch, is_tensor
from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata._tensors.orbax.writer import write_orbax
from jaxdata._tensors.views import cast
from jaxdata._util.progress import Progress
from jaxdata.checkpoints._published.derived import dequantized
from jaxdata.checkpoints._read import Checkpoint, layout_by_names, model_config
from jaxdata.errors import DataError


def write(
    tensors: Mapping[str, Any],
    path: PathLike,
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes a mapping of arrays as a checkpoint, in the format that `path` names.

    Args:
        tensors: NumPy arrays, JAX arrays or torch tensors by name, or a `Checkpoint`. The keys of
            nested dicts are joined with dots.
        path: The destination. `.safetensors` and `.npz` give those formats, and `.pt`, `.pth`,
            `.bin` and `.ckpt` give a file for `torch.load`. Any other name gives an Orbax folder.
        dtype: The dtype to cast floats to. Other tensors stay as they are. Quantized weights are
            dequantized first.
        overwrite: Whether to replace an earlier result.
        storage_options: Options for fsspec, if a path is a URL.
        progress: A function that is called with the bytes done so far and the total. It is called
            only for an Orbax folder.
    """
    source = tensors if isinstance(tensors, Checkpoint) else None
    lazy = source.tensors if source else as_lazy(tensors)
    if dtype is not None:
        floats = float_dtype(dtype)
        lazy = dequantized(lazy, model_config(source), source.path if source else "The dict")
        lazy = {
            n: cast(each, floats, n) if is_float(each.dtype) else each for n, each in lazy.items()
        }
    destination, access = as_path(path), access_with(storage_options)
    refuse_to_overwrite_source(source, destination)
    if format_named_by(destination):
        write_file(lazy, destination, overwrite, access)
    else:
        write_orbax(
            lazy,
            destination,
            {"layout": source.layout if source else layout_by_names(lazy)},
            overwrite,
            access,
            progress=progress,
        )


def as_lazy(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Lazy]:
    tensors: dict[str, Lazy] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            found = as_lazy(value, f"{name}.")
        elif isinstance(value, Lazy):
            found = {name: value}
        else:
            array = _as_array(name, value)
            if array.dtype.name not in DTYPES:
                raise DataError(f"{name!r} is {array.dtype}, not numbers. Leave it out.")
            found = {name: InMemory(array)}
        if twice := found.keys() & tensors.keys():
            raise DataError(f"Two arrays are named {min(twice)!r}. Rename one.")
        tensors |= found
    return tensors


def _as_array(name: str, value: Any) -> Any:
    """A JAX array stays on its device until it is written."""
    try:
        value = from_torch(value) if is_tensor(value) else value
        return value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name!r} is no array that NumPy can take: {error}. Convert it."
        ) from error


def refuse_to_overwrite_source(source: Checkpoint | None, destination: str) -> None:
    """Refuses a destination that is, or holds, the checkpoint being read."""
    if source is not None:
        parent, name = os.path.split(source.file.path)
        resolve = (lambda url: url.rstrip("/")) if is_url(parent) else os.path.realpath
        paths = resolve(source.file.path), f"{resolve(parent)}/{name}", *map(resolve, source.shards)
        if any(f"{path}/".startswith(f"{resolve(destination)}/") for path in paths):
            raise DataError(f"{destination} holds the checkpoint being read. Write elsewhere.")


def write_file(tensors: Mapping[str, Lazy], path: str, overwrite: bool, access: Access) -> None:
    """Writes one file, in the format that its suffix names."""
    format = format_named_by(path)
    if format is None or format.write is None:
        raise DataError(
            f"{path} is named like a format that jaxdata does not write. End its name in "
            ".safetensors, .pt or .npz, or give it no suffix for an Orbax folder."
        )
    with (
        new_file(path, overwrite=overwrite, access=access) as stream,
        checking(checks_of(tensors.values())),
    ):
        format.write(tensors, stream)
