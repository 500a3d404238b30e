"""Reads Orbax checkpoints: ours chunk by chunk through any file system, others with TensorStore."""

import contextlib
import functools
import glob
import math
import os
from collections.abc import Callable
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from jaxdata._files.access import Access
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_file, find_sidecar
from jaxdata._files.paths import match_glob
from jaxdata._files.remote.clients import AccessDenied
from jaxdata._files.remote.kvstore import kvstore_spec
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.flax.names import dotted_names
from jaxdata._tensors.lazy import (
    Box,
    InFile,
    Lazy,
    Pieced,
    tiles,
)
from jaxdata._tensors.orbax.version import FolderVersion
from jaxdata._tensors.state_dict import Saved
from jaxdata._util import limits
from jaxdata._util.parsing import OverLimit, check_version, damage_on, expect, parsing, validated
from jaxdata._util.threads import POLL_SECONDS, map_waiting, raise_if_abandoned
from jaxdata.errors import DataError

VERSION = 1
MARKER = "_METADATA"
STEP_MARKER = "_CHECKPOINT_METADATA"
UNFINISHED = ".orbax-checkpoint-tmp"
"""Orbax puts this in the folder's name while it saves, and it stays if the save is killed."""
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
    store_array_data_equal_to_fill_value: NotRequired[bool]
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
    """Lists the arrays by dotted name. For a whole step, each item's names start with its own."""
    if metadata.name != STEP_MARKER:
        return _read_item(metadata)
    folder, items = os.path.dirname(metadata.path), {}
    for marker in finished_items(folder, 1, metadata.access):
        if file := find_file(f"{folder}/{marker}", metadata.access):
            items[os.path.dirname(marker)] = _read_item(file)
    layouts = {item.layout for item in items.values()}
    tree = {name: item.tree for name, item in items.items()}
    layout = layouts.pop() if len(layouts) == 1 else None
    return Saved(tree, layout, default_key="", parts=tuple(f"{folder}/{name}" for name in items))


def finished_items(folder: str, depth: int, access: Access) -> list[str]:
    """The markers that are `depth` folders down, as paths from `folder`."""
    found = match_glob(f"{glob.escape(folder)}/{'*/' * depth}{MARKER}", access)
    markers = ("/".join(path.split("/")[-depth - 1 :]) for path in found)
    return [marker for marker in markers if UNFINISHED not in marker]


def _read_item(metadata: File) -> Saved:
    with parsing(metadata.path, _KIND):
        content = read_json(metadata, _OrbaxMetadata)
        ours = validated((content.get("custom_metadata") or {}).get("jaxdata", {}), dict[str, Any])
        check_version(metadata.path, ours.get("version", VERSION), VERSION)
        notes = validated(ours, _Notes)
        leaves = list(content["tree_metadata"].values())
        paths = [tuple(str(key["key"]) for key in leaf["key_metadata"]) for leaf in leaves]
        if any(len(path) > limits.DEEPEST_CHECKPOINT for path in paths):
            raise OverLimit(f"it is nested more than {limits.DEEPEST_CHECKPOINT} levels deep")
        stored = [".".join(path) for path in paths]
        expect(len(set(stored)) == len(stored), "two leaves have one name")
        with damage_on(UnicodeEncodeError):
            "".join(stored).encode()  # A lone surrogate cannot be in a file's name.
        expect(not any(".." in name.split("/") for name in stored), "a leaf is outside the folder")
        places = {
            name: place
            for name, place, leaf in zip(
                stored if ours else dotted_names(paths), stored, leaves, strict=True
            )
            if leaf["value_metadata"]["value_type"] in ("np.ndarray", "jax.Array", "scalar")
        }
        folder, access = os.path.dirname(metadata.path), metadata.access
        # In an OCDBT database only the manifest ever changes, so it is enough to watch that.
        manifest = None if ours else find_sidecar(metadata, f"{folder}/manifest.ocdbt")
        witnesses = [manifest] if manifest else _witnesses(metadata)
        version = FolderVersion(folder, access, witnesses, listed=not manifest)
        if ours:
            open_array: Callable[[str], Lazy] = functools.partial(plain_array, version)
        else:
            open_array = functools.partial(_Stored, version, content, bool(manifest))
        arrays = map_waiting(open_array, list(places.values()), remote=metadata.is_remote)
        version.check_witnesses()
    tensors = dict(zip(places, arrays, strict=True))
    return Saved(tensors, notes.get("layout"), notes.get("config"), default_key="")


def _witnesses(metadata: File) -> list[File]:
    """The files whose change shows that the checkpoint was saved again.

    Two saves may have the same `_METADATA`, so this adds the step's marker, which has timestamps.
    """
    folder = os.path.dirname(metadata.path)
    step = find_sidecar(metadata, f"{folder}/{STEP_MARKER}")
    if step is None and metadata.is_remote and (above := os.path.dirname(folder)).count("/") > 1:
        with contextlib.suppress(AccessDenied):  # Permissions may end at the folder.
            step = find_sidecar(metadata, f"{above}/{STEP_MARKER}")
    return [metadata, step] if step else [metadata]


def plain_array(version: FolderVersion, name: str) -> Lazy:
    """An array that our writer stored, uncompressed."""

    def piece(box: Box) -> Lazy:
        file = version.file(f"{name}/{chunk_name(box, chunk)}")
        if (stored := InFile(file, 0, dtype, chunk)).nbytes != file.size:
            raise DataError(f"{file.path} is cut or damaged. Copy the checkpoint again.")
        return stored

    with parsing((file := version.file(f"{name}/.zarray")).path, _KIND):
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

    def __init__(
        self, version: FolderVersion, content: _OrbaxMetadata, in_database: bool, name: str
    ) -> None:
        self._version, self._in_database, self._name = version, in_database, name
        is_zarr3 = bool(content.get("use_zarr3"))
        # Before Orbax had this setting, it left out chunks of zeros, though only in zarr 3.
        has_every_chunk = content.get("store_array_data_equal_to_fill_value", not is_zarr3)
        self._spec: dict[str, Any] = {
            "driver": "zarr3" if is_zarr3 else "zarr",
            "path": name,
            "fill_missing_data_reads": not has_every_chunk,
        }
        self._opened: tuple[Any, Any] = None, None  # How the folder was reached, and the array.
        array = self._array()
        self.shape = limits.checked_shape(array.shape)
        self.dtype = array.dtype.numpy_dtype

    def read_box(self, box: Box) -> np.ndarray:
        try:
            values = self._wait_for(lambda: self._array()[box].read())
        except DataError:
            self._version.check_array(self._name)  # If it was rewritten, report that instead.
            raise
        self._version.check_array(self._name)
        return values

    def _array(self) -> Any:
        import tensorstore

        base = kvstore_spec(self._version.folder, self._version.access)
        if base != self._opened[0]:  # At first, and when a token has been renewed.
            store = {"driver": "ocdbt", "base": base} if self._in_database else base
            spec = self._spec | {"kvstore": store}
            self._opened = base, self._wait_for(lambda: tensorstore.open(spec, read=True))
        return self._opened[1]

    def _wait_for(self, begin: Callable[[], Any]) -> Any:
        try:
            future = begin()
            while True:
                with contextlib.suppress(TimeoutError):
                    return future.result(timeout=POLL_SECONDS)
                raise_if_abandoned()
        except DataError:
            raise
        except ValueError as error:  # TensorStore raises this for damage and for no access alike.
            cause = str(error).partition(" [")[0]  # The rest is its spec, which may hold secrets.
            raise DataError(
                f"{self._version.folder} cannot be read: {cause:.400}. Check that it can be "
                "reached, and that it was copied whole, hidden files too."
            ) from None
