"""Orbax's folder of one zarr array for each leaf.

Orbax itself saves only arrays that are in memory, and only to a disk or GCS. So the folder is
written here, chunk by chunk and uncompressed, in the plainest layout that Orbax saves: zarr 2
without OCDBT. The tests restore it with stock Orbax.
"""

import functools
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage import limits
from jaxdata.storage.access import Access, is_url
from jaxdata.storage.destinations import Folder
from jaxdata.storage.files import File, find_file
from jaxdata.storage.pickles import parsing
from jaxdata.storage.tensors import (
    Box,
    InFile,
    Lazy,
    Pieced,
    box_shape,
    in_c_order,
    raw_bytes,
    tiles,
)
from jaxdata.storage.threads import map_ahead, map_waiting
from jaxdata.storage.torch_files import DTYPES

VERSION = 1
MARK = "_METADATA"
_KIND = "an Orbax checkpoint"
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_RESERVED = {MARK, "_CHECKPOINT_METADATA", "_UNFINISHED", "commit_success.txt", "manifest.ocdbt"}
_DICT_KEY = 2
_THREADS = 6
_UNQUESTIONED_CHUNKS = 256


def check_names(names: Mapping[str, object]) -> None:
    """Each name becomes a folder, and a path in one tree."""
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


def write_arrays(tensors: Mapping[str, Lazy], folder: Folder, done: Callable[[int], None]) -> None:
    def write_chunk(job: tuple[str, Box, tuple[int, ...]]) -> int:
        name, box, chunk = job
        tensor, values = tensors[name], tensors[name].read_box(box)
        if not any(each.start for each in box):
            folder.write(f"{name}/.zarray", _zarray(tensor, chunk))
        stored = values
        if values.shape != chunk:  # A last chunk is stored whole.
            stored = np.zeros(chunk, tensor.dtype)
            stored[tuple(map(slice, values.shape))] = in_c_order(values)
        folder.write(f"{name}/{_chunk_name(box, chunk)}", raw_bytes(stored))
        return values.nbytes

    chunks = {name: box_shape(tensor) for name, tensor in tensors.items()}
    jobs = (
        (n, box, chunk) for n, chunk in chunks.items() for box in tiles(tensors[n].shape, chunk)
    )
    for size in map_ahead(write_chunk, jobs, ahead=2 * _THREADS, threads=_THREADS, wait=True):
        done(size)


def write_metadata(tensors: Mapping[str, Lazy], folder: Folder, notes: dict[str, Any]) -> None:
    custom = {"jaxdata": {"version": VERSION, **notes}}
    leaves = {
        str(tuple(name.split("."))): {
            "key_metadata": [{"key": key, "key_type": _DICT_KEY} for key in name.split(".")],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in tensors
    }
    now = time.time_ns()
    files = {
        "_CHECKPOINT_METADATA": {
            "item_handlers": _HANDLER,
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
            "custom_metadata": custom,
        },
        MARK: {
            "tree_metadata": leaves,
            "use_ocdbt": False,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": custom,
        },
    }
    for name, content in files.items():
        folder.write(name, json.dumps(content).encode())
    folder.write("commit_success.txt", b"")


def _zarray(tensor: Lazy, chunk: tuple[int, ...]) -> bytes:
    dtype = tensor.dtype
    layout = {"shape": tensor.shape, "chunks": chunk, "order": "C", "dimension_separator": "."}
    plain = {"compressor": None, "filters": None, "fill_value": None, "zarr_format": 2}
    code = dtype.name if dtype.name.startswith(("bfloat", "float8")) else dtype.str
    return json.dumps({"dtype": code, **layout, **plain}).encode()


def _chunk_name(box: Box, chunk: tuple[int, ...]) -> str:
    return ".".join(str(each.start // size) for each, size in zip(box, chunk, strict=True)) or "0"


def read(metadata: File) -> tuple[dict[str, Lazy], dict[str, Any]]:
    """The arrays by dotted name, and our notes if we wrote it."""
    with parsing(metadata.path, _KIND):
        content = limits.read_json(metadata)
        notes = (content.get("custom_metadata") or {}).get("jaxdata", {})
        if notes.get("version", VERSION) != VERSION:
            raise DataError(
                f"{metadata.path} has format version {notes['version']}. Upgrade jaxdata."
            )
        if not isinstance(notes.get("config"), dict | None):
            raise ValueError("its config is no JSON object")
        if notes.get("layout") not in ("torch", "flax", None):
            raise ValueError("its layout is unknown")
        names = [
            ".".join(str(key["key"]) for key in leaf["key_metadata"])
            for leaf in content["tree_metadata"].values()
            if leaf["value_metadata"]["value_type"] in ("np.ndarray", "jax.Array", "scalar")
        ]
        if len(set(names)) < len(names) or any(".." in name.split("/") for name in names):
            raise ValueError("two leaves have one name, or one lies outside the folder")
        if notes:
            open_array: Callable[[str], Lazy] = functools.partial(
                plain_array, os.path.dirname(metadata.path), metadata.access
            )
        else:
            open_array = functools.partial(_Stored, metadata, bool(content.get("use_zarr3")))
        arrays = map_waiting(open_array, names, remote=metadata.is_remote)
    if names and all(name.endswith(".value") for name in names):  # A saved `nnx.State`.
        names = [name.removesuffix(".value") for name in names]
    return dict(zip(names, arrays, strict=True)), notes


def plain_array(folder: str, access: Access, name: str) -> Lazy:
    """An array that `write_arrays` wrote."""

    def find(part: str) -> File:
        path = f"{folder}/{name}/{part}"
        if (file := find_file(path, access)) is None:
            raise DataError(f"{path} is missing. Copy the checkpoint again, hidden files too.")
        return file

    def piece(box: Box) -> Lazy:
        file = find(_chunk_name(box, chunk))
        if (stored := InFile(file, 0, dtype, chunk)).nbytes != file.size:
            raise DataError(f"{file.path} is cut or damaged. Copy the checkpoint again.")
        return stored

    with parsing((file := find(".zarray")).path, _KIND):
        layout = limits.read_json(file)
        code = layout["dtype"]
        dtype = DTYPES[code if code in DTYPES else np.dtype(code).name]
        if layout["order"] != "C" or layout["compressor"] or code not in (dtype.name, dtype.str):
            raise ValueError("its values are not stored plainly")
        shape, chunk = limits.checked_shape(layout["shape"]), limits.checked_shape(layout["chunks"])
        count = math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))
        if count > limits.MOST_CHUNKS:
            raise ValueError(f"it claims more than {limits.MOST_CHUNKS:,} chunks")
    if count > _UNQUESTIONED_CHUNKS:  # Look for the last before listing them all.
        piece(tuple(slice(size - 1, size) for size in shape))
    boxes = tiles(shape, chunk) if count else ()
    return Pieced(shape, dtype, [(b, functools.cache(functools.partial(piece, b))) for b in boxes])


class _Stored(Lazy):
    """An array that Orbax wrote: compressed, and perhaps in an OCDBT database."""

    def __init__(self, metadata: File, is_zarr3: bool, name: str) -> None:
        import tensorstore

        self._folder = folder = os.path.dirname(metadata.path)
        base: Any = f"{folder}/" if is_url(folder) else {"driver": "file", "path": f"{folder}/"}
        in_database = metadata.sidecar(f"{folder}/manifest.ocdbt")
        store = {"driver": "ocdbt", "base": base} if in_database else base
        spec = {"driver": "zarr3" if is_zarr3 else "zarr", "kvstore": store, "path": name}
        # Or a chunk that is missing would read as zeros.
        self._array = tensorstore.open(
            spec | {"fill_missing_data_reads": False}, read=True
        ).result()
        self.shape = limits.checked_shape(self._array.shape)
        self.dtype = self._array.dtype.numpy_dtype

    def read_box(self, box: Box) -> np.ndarray:
        with parsing(self._folder, _KIND):
            return self._array[box].read().result()
