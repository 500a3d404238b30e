"""Writes tensors in any of the formats, atomically, while their checksums are verified."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata.checkpoints._formats import orbax, torch_writer
from jaxdata.checkpoints._locate import WEIGHT_SUFFIXES
from jaxdata.checkpoints._read import Checkpoint, layout_by_names
from jaxdata.checkpoints._views import cast, float_dtype, is_float
from jaxdata.errors import DataError, warn
from jaxdata.storage import safetensors
from jaxdata.storage.access import Access, access_with, is_url
from jaxdata.storage.destinations import Folder, new_file, new_folder
from jaxdata.storage.paths import PathLike, as_path
from jaxdata.storage.progress import Progress
from jaxdata.storage.tensors import InMemory, Lazy, box_shape, raw_bytes, tiles
from jaxdata.storage.torch_files import DTYPES


def write(
    tensors: Mapping[str, Any],
    path: PathLike,
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes arrays by name, with nested dicts joined by dots. `dtype` casts only floats.

    The format follows the name: `.safetensors`; `.pt`, `.pth`, `.bin` or `.ckpt` for
    `torch.load`; and otherwise an Orbax folder, whose bytes `progress` is told of.
    """
    source = tensors if isinstance(tensors, Checkpoint) else None
    lazy = source.tensors if source else as_lazy(tensors)
    if dtype is not None:
        floats = float_dtype(dtype)
        lazy = {
            n: cast(each, floats, n) if is_float(each.dtype) else each for n, each in lazy.items()
        }
    destination, access = as_path(path), access_with(storage_options)
    spare(source, destination)
    if destination.endswith(WEIGHT_SUFFIXES):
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
        return value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name!r} is no array that NumPy can take: {error}. Convert it."
        ) from error


def spare(source: Checkpoint | None, destination: str) -> None:
    """Refuses a destination that is, or holds, the checkpoint being read."""
    if source is not None:
        parent, name = os.path.split(source.file.path)
        resolve = (lambda url: url.rstrip("/")) if is_url(parent) else os.path.realpath
        paths = resolve(source.file.path), f"{resolve(parent)}/{name}", *map(resolve, source.shards)
        if any(f"{path}/".startswith(f"{resolve(destination)}/") for path in paths):
            raise DataError(f"{destination} holds the checkpoint being read. Write elsewhere.")


@contextlib.contextmanager
def checking(checks: Iterable[Callable[[], None]]) -> Iterator[None]:
    """Runs the checks in a thread, and ends only when all have passed."""
    stop = threading.Event()

    def run() -> None:
        for check in dict.fromkeys(checks):
            if not stop.is_set():
                check()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run)
        try:
            yield
            result.result()
        finally:
            stop.set()


def checks_of(tensors: Iterable[Lazy]) -> Iterator[Callable[[], None]]:
    return (check for tensor in tensors for check in tensor.checks())


def write_file(tensors: Mapping[str, Lazy], path: str, overwrite: bool, access: Access) -> None:
    writer = safetensors if path.endswith(".safetensors") else torch_writer
    with (
        new_file(path, overwrite=overwrite, access=access) as stream,
        checking(checks_of(tensors.values())),
    ):
        writer.write(tensors, stream)


def storable(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    if empty := [name for name, tensor in tensors.items() if not all(tensor.shape)]:
        warn(f"Orbax cannot store empty arrays, so these are left out: {', '.join(empty)}.")
    kept = {name: tensor for name, tensor in tensors.items() if all(tensor.shape)}
    if not kept:
        raise DataError("There is nothing to write. Give at least one array.")
    orbax.check_names(kept)
    return kept


def write_orbax(
    tensors: Mapping[str, Lazy],
    path: str,
    notes: dict[str, Any],
    overwrite: bool,
    access: Access,
    *,
    verify: bool = False,
    progress: Progress | None = None,
) -> None:
    tensors = storable(tensors)
    done, total = 0, sum(tensor.nbytes for tensor in tensors.values()) * (1 + verify)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    with new_folder(
        path, overwrite=overwrite, is_result=lambda names: orbax.MARK in names, access=access
    ) as folder:
        with checking(checks_of(tensors.values())):
            orbax.write_arrays(tensors, folder, advance)
        if verify:
            _verify(tensors, folder, access, advance)
        orbax.write_metadata(tensors, folder, notes)


def _verify(
    tensors: Mapping[str, Lazy], folder: Folder, access: Access, advance: Callable[[int], None]
) -> None:
    for name, tensor in tensors.items():
        stored = orbax.plain_array(folder.path, access, name)
        for box in tiles(tensor.shape, box_shape(tensor)):
            expected = np.frombuffer(raw_bytes(tensor.read_box(box)), np.uint8)
            if not np.array_equal(expected, raw_bytes(stored.read_box(box))):
                raise DataError(
                    f"{name!r} reads back differently from {folder.path}, so the result is "
                    "discarded. The disk is faulty, or the source changed meanwhile."
                )
            advance(expected.size)
