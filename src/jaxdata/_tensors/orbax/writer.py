"""Writes an Orbax checkpoint without Orbax.

Orbax itself saves only arrays that are in memory, and only to a disk or GCS. So the folder is
written here, chunk by chunk and uncompressed, in the plainest layout that Orbax saves: zarr 2
without OCDBT. The tests restore it with stock Orbax.
"""

import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdata._files.access import Access
from jaxdata._files.destinations import Folder, new_folder
from jaxdata._files.find import find_file
from jaxdata._tensors.checksums import checking, checks_of
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import Box, Lazy, box_shape, raw_bytes, shape_of, tiles, whole
from jaxdata._tensors.orbax.reader import MARKER, STEP_MARKER, VERSION, chunk_name, plain_array
from jaxdata._tensors.orbax.version import FolderVersion
from jaxdata._util.progress import Progress
from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError, warn

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_COMMITTED = "commit_success.txt"
_ITEM = "default"  # What CheckpointManager calls the only item of a step.
_RESERVED = {MARKER, STEP_MARKER, "_UNFINISHED", _COMMITTED, "manifest.ocdbt"}
_DICT_KEY = 2
_THREADS = 6


def _check_names(names: Mapping[str, object]) -> None:
    """Refuses names that cannot be both a folder's name and a path in one tree."""
    for name in names:
        keys = name.split(".")
        plain = all(keys) and name.isprintable() and not {"/", "\\"} & set(name)
        if not plain or name in _RESERVED or len(name.encode()) > 255:
            raise DataError(f"Orbax cannot store a tensor named {name!r}. Change it with rename.")
        for parent in (".".join(keys[:count]) for count in range(1, len(keys))):
            if parent in names:
                raise DataError(
                    f"{parent!r} is a tensor, and also the parent of {name!r}, which no tree can "
                    "hold. Change one with rename."
                )


def _write_arrays(tensors: Mapping[str, Lazy], folder: Folder, done: Callable[[int], None]) -> None:
    def write_chunk(job: tuple[str, Box, tuple[int, ...]]) -> int:
        name, box, chunk = job
        tensor = tensors[name]
        if not any(each.start for each in box):
            folder.write(f"{name}/.zarray", _zarray(tensor, chunk))
        if shape_of(box) == chunk:
            stored = tensor.read_in_order(box)
        else:  # A last chunk is stored whole.
            stored = np.zeros(chunk, tensor.dtype)
            tensor.read_into(box, stored[whole(shape_of(box))])
        folder.write(f"{name}/{chunk_name(box, chunk)}", raw_bytes(stored))
        return math.prod(shape_of(box)) * tensor.dtype.itemsize

    chunks = {name: box_shape(tensor) for name, tensor in tensors.items()}
    jobs = (
        (n, box, chunk) for n, chunk in chunks.items() for box in tiles(tensors[n].shape, chunk)
    )
    for size in map_ahead(write_chunk, jobs, ahead=2 * _THREADS, threads=_THREADS, wait=True):
        done(size)


def _write_metadata(
    tensors: Mapping[str, Lazy], folder: Folder, item: Folder, notes: dict[str, Any]
) -> None:
    """`item` has the arrays. It is `folder` itself, unless that is a step."""
    custom = {"jaxdata": {"version": VERSION, **notes}}
    leaves = {
        str(tuple(name.split("."))): {
            "key_metadata": [{"key": key, "key_type": _DICT_KEY} for key in name.split(".")],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in tensors
    }
    now = time.time_ns()
    about = {
        "item_handlers": _HANDLER if item is folder else {_ITEM: _HANDLER},
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
        "custom_metadata": custom,
    }
    tree = {
        "tree_metadata": leaves,
        "use_ocdbt": False,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": custom,
    }
    folder.write(STEP_MARKER, json.dumps(about).encode())
    item.write(MARKER, json.dumps(tree).encode())
    for each in dict.fromkeys([item, folder]):
        each.write(_COMMITTED, b"")


def _zarray(tensor: Lazy, chunk: tuple[int, ...]) -> bytes:
    dtype = tensor.dtype
    layout = {"shape": tensor.shape, "chunks": chunk, "order": "C", "dimension_separator": "."}
    plain = {"compressor": None, "filters": None, "fill_value": None, "zarr_format": 2}
    code = dtype.name if dtype.name.startswith(("bfloat", "float8")) else dtype.str
    return json.dumps({"dtype": code, **layout, **plain}).encode()


def _storable(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    if empty := [name for name, tensor in tensors.items() if not all(tensor.shape)]:
        warn(f"Orbax cannot store empty arrays, so these are left out: {', '.join(empty)}.")
    kept = {name: tensor for name, tensor in tensors.items() if all(tensor.shape)}
    if not kept:
        raise DataError("There is nothing to write. Give at least one array.")
    _check_names(kept)
    for name, tensor in kept.items():
        if tensor.dtype.name not in DTYPES or tensor.dtype.name == "complex32":
            raise DataError(
                f"Orbax cannot store {name!r} as {tensor.dtype}. Leave it out with ignore."
            )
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
    step: int | None = None,
) -> None:
    """With a `step`, `path` is the folder of a `CheckpointManager`, and gains that step."""
    tensors = _storable(tensors)
    done, total = 0, sum(tensor.nbytes for tensor in tensors.values()) * (1 + verify)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    def is_result(names: set[str]) -> bool:
        """A step with other items, such as an optimizer, is not replaced."""
        return MARKER in names if step is None else names <= {_ITEM, STEP_MARKER, _COMMITTED}

    path = path if step is None else _step_path(path, step, access)
    with new_folder(path, overwrite=overwrite, is_result=is_result, access=access) as folder:
        item = folder if step is None else folder.inner(_ITEM)
        with checking(checks_of(tensors.values())):
            _write_arrays(tensors, item, advance)
        if verify:
            _verify(tensors, item, access, advance)
        _write_metadata(tensors, folder, item, notes)


def _step_path(path: str, step: int, access: Access) -> str:
    if isinstance(step, bool) or not isinstance(step, int | np.integer) or step < 0:
        raise DataError(f"step must be an integer of at least 0, not {step!r}.")
    path = path.rstrip("/")
    if any(find_file(f"{path}/{name}", access) for name in (MARKER, STEP_MARKER)):
        raise DataError(f"{path} is one checkpoint, not a folder of steps. Give another name.")
    return f"{path}/{step}"


def _verify(
    tensors: Mapping[str, Lazy], folder: Folder, access: Access, advance: Callable[[int], None]
) -> None:
    version = FolderVersion(folder.path, access)
    for name, tensor in tensors.items():
        stored = plain_array(version, name)
        for box in tiles(tensor.shape, box_shape(tensor)):
            expected = np.frombuffer(raw_bytes(tensor.read_box(box)), np.uint8)
            if not np.array_equal(expected, raw_bytes(stored.read_box(box))):
                raise DataError(
                    f"{name!r} reads back differently from {folder.path}, so the result is "
                    "discarded. The disk is faulty, or the source changed meanwhile."
                )
            advance(expected.size)
