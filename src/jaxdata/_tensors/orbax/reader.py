"""Reads Orbax checkpoints: ours chunk by chunk through any file system, others with TensorStore."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from jaxdata._files.access import Access, is_url
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_file, find_sidecar
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import (
    Box,
    InFile,
    Lazy,
    Pieced,
    tiles,
)
from jaxdata._tensors.state_dict import Saved
from jaxdata._util import limits
from jaxdata._util.parsing import OverLimit, check_version, damage_on, expect, parsing, validated
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError

VERSION = 1
MARKER = "_METADATA"
_KIND = "an Orbax checkpoint"
_FEW_CHUNKS = 256
_DTYPES = DTYPES | {dtype.str: dtype for dtype in DTYPES.values() if dtype.isbuiltin == 1}


def chunk_name(box: Box, chunk: tuple[int, ...]) -> str:
    return ".".join(str(each.start // size) for each, size in zip(box, chunk, strict=True)) or "0"


class _LeafKey(TypedDict):
    key: str | int


class _Value(TypedDict):
    value_type: str


class _LeafMetadata(TypedDict):
    key_metadata: list[_LeafKey]
    value_metadata: _Value


class _OrbaxMetadata(TypedDict):
    tree_metadata: dict[str, _LeafMetadata]
    use_zarr3: NotRequired[bool | None]
    custom_metadata: NotRequired[dict[str, Any] | None]


class _Notes(TypedDict, total=False):
    """What we add to the custom metadata."""

    layout: Literal["torch", "flax"] | None
    config: dict[str, Any] | None


class _Zarray(TypedDict):
    dtype: str
    shape: list[int]
    chunks: list[int]
    order: Literal["C"]
    compressor: None


def read(metadata: File) -> Saved:
    """The arrays by dotted name."""
    with parsing(metadata.path, _KIND):
        content = read_json(metadata, _OrbaxMetadata)
        ours = validated((content.get("custom_metadata") or {}).get("jaxdata", {}), dict[str, Any])
        check_version(metadata.path, ours.get("version", VERSION), VERSION)
        notes = validated(ours, _Notes)
        names = [
            ".".join(str(key["key"]) for key in leaf["key_metadata"])
            for leaf in content["tree_metadata"].values()
            if leaf["value_metadata"]["value_type"] in ("np.ndarray", "jax.Array", "scalar")
        ]
        expect(len(set(names)) == len(names), "two leaves have one name")
        with damage_on(UnicodeEncodeError):
            "".join(names).encode()  # Half a character cannot be in a file's name.
        expect(not any(".." in name.split("/") for name in names), "a leaf is outside the folder")
        if ours:
            open_array: Callable[[str], Lazy] = functools.partial(
                plain_array, os.path.dirname(metadata.path), metadata.access
            )
        else:
            open_array = functools.partial(_Stored, metadata, bool(content.get("use_zarr3")))
        arrays = map_waiting(open_array, names, remote=metadata.is_remote)
    if names and all(name.endswith(".value") for name in names):  # A saved `nnx.State`.
        names = [name.removesuffix(".value") for name in names]
    tensors = dict(zip(names, arrays, strict=True))
    return Saved(tensors, notes.get("layout"), notes.get("config"), default_key="")


def plain_array(folder: str, access: Access, name: str) -> Lazy:
    """An array that our writer stored, uncompressed."""

    def find(part: str) -> File:
        path = f"{folder}/{name}/{part}"
        if (file := find_file(path, access)) is None:
            raise DataError(f"{path} is missing. Copy the checkpoint again, hidden files too.")
        return file

    def piece(box: Box) -> Lazy:
        file = find(chunk_name(box, chunk))
        if (stored := InFile(file, 0, dtype, chunk)).nbytes != file.size:
            raise DataError(f"{file.path} is cut or damaged. Copy the checkpoint again.")
        return stored

    with parsing((file := find(".zarray")).path, _KIND):
        about = read_json(file, _Zarray)
        expect(about["dtype"] in _DTYPES, f"its dtype is {about['dtype']!r}")
        dtype = _DTYPES[about["dtype"]]
        shape, chunk = limits.checked_shape(about["shape"]), limits.checked_shape(about["chunks"])
        expect(len(shape) == len(chunk) and all(chunk), "its chunks do not fit its shape")
        count = math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))
        if count > limits.MOST_CHUNKS:
            raise OverLimit(f"it claims more than {limits.MOST_CHUNKS:,} chunks")
    if count > _FEW_CHUNKS:  # A damaged shape is noticed here, before all its chunks are listed.
        piece(tuple(slice(size - 1, size) for size in shape))
    boxes = tiles(shape, chunk) if count else ()
    return Pieced(shape, dtype, [(b, functools.cache(functools.partial(piece, b))) for b in boxes])


class _Stored(Lazy):
    """An array that Orbax wrote: compressed, and perhaps in an OCDBT database."""

    def __init__(self, metadata: File, is_zarr3: bool, name: str) -> None:
        import tensorstore

        self._folder = folder = os.path.dirname(metadata.path)
        base: Any = f"{folder}/" if is_url(folder) else {"driver": "file", "path": f"{folder}/"}
        in_database = find_sidecar(metadata, f"{folder}/manifest.ocdbt")
        store = {"driver": "ocdbt", "base": base} if in_database else base
        spec: dict[str, Any] = {
            "driver": "zarr3" if is_zarr3 else "zarr",
            "kvstore": store,
            "path": name,
        }
        spec["fill_missing_data_reads"] = False  # Or a missing chunk would read as zeros.
        with self._explaining_errors():
            self._array = tensorstore.open(spec, read=True).result()
        self.shape = limits.checked_shape(self._array.shape)
        self.dtype = self._array.dtype.numpy_dtype

    def read_box(self, box: Box) -> np.ndarray:
        with self._explaining_errors():
            return self._array[box].read().result()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore raises this for damage and for no access alike.
            cause = str(error).partition(" [")[0]  # The rest is its source locations.
            raise DataError(
                f"{self._folder} cannot be read: {cause:.400}. Check that it can be reached, and "
                "that it was copied whole, hidden files too."
            ) from error
