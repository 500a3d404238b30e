"""A `torch.distributed.checkpoint` folder: `.metadata`, and shards that are each a torch file."""

import functools
import io
import math
import os
from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

import numpy as np

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import find_sidecar
from jaxdata._tensors.lazy import Box, Lazy, Pieced, shape_of
from jaxdata._tensors.pickles.placeholders import Placeholder
from jaxdata._tensors.pickles.unpickler import Unpickler
from jaxdata._tensors.state_dict import Saved
from jaxdata._tensors.torch.reader import TORCH, Tensor, checked_dtype, load_torch
from jaxdata._util.limits import checked_shape
from jaxdata._util.parsing import Damaged, Unsupported, expect, parsing, validated
from jaxdata.errors import DataError

_KIND = "a torch.distributed.checkpoint"


class _Metadata(TypedDict):
    state_dict_metadata: dict[str, Any]
    storage_data: dict[Any, Any]
    planner_data: NotRequired[Any]


class _TensorMetadata(TypedDict):
    size: Any
    properties: Any
    chunks: list[Any]


class _StoredChunk(TypedDict):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class _ChunkKey(TypedDict):
    fqn: str
    offset: NotRequired[tuple[int, ...] | None]


class _Place(TypedDict):
    relative_path: str
    offset: int
    length: int
    transform_descriptors: NotRequired[list[str] | None]


def _state_of(pickled: object, schema: Any) -> Any:
    if not isinstance(pickled, Placeholder):
        raise Damaged("it lacks an object that torch writes")
    return validated(pickled.state, schema)


def read(metadata: File) -> Saved:
    """The saved tree, with its tensors only."""
    refuse_lfs_pointer(metadata)
    with parsing(metadata.path, _KIND):
        stream = io.BytesIO(metadata.read())
        saved = _state_of(Unpickler(stream, metadata.path, TORCH, tolerant=True).load(), _Metadata)
        shard = functools.cache(functools.partial(_shard, metadata))
        places: dict[str, dict[Any, _Place]] = {}
        for pickled, place in saved["storage_data"].items():
            key = _state_of(pickled, _ChunkKey)
            places.setdefault(key["fqn"], {})[key.get("offset")] = _state_of(place, _Place)
        paths = saved.get("planner_data")
        paths = paths if isinstance(paths, dict) else {}
        tree: dict[Any, Any] = {}
        for name, entry in saved["state_dict_metadata"].items():
            expect(isinstance(entry, Placeholder), f"{name!r} has no description")
            if entry.name.endswith(".TensorStorageMetadata"):
                tensor = _tensor(
                    name, _state_of(entry, _TensorMetadata), places.get(name, {}), shard
                )
                _insert(tree, validated(paths.get(name, [name]), list[str | int]), tensor)
    return Saved(tree)


def _tensor(
    name: str, about: _TensorMetadata, places: dict[Any, _Place], shard: Callable[[str], File]
) -> Lazy:
    shape, properties = checked_shape(about["size"]), _state_of(about["properties"], dict | tuple)
    stored = (
        properties.get("dtype") if isinstance(properties, dict) else next(iter(properties), None)
    )
    dtype = checked_dtype(stored)
    pieces: list[tuple[Box, Callable[[], Lazy]]] = []
    for chunk in (_state_of(each, _StoredChunk) for each in about["chunks"]):
        starts, sizes = checked_shape(chunk["offsets"]), checked_shape(chunk["sizes"])
        expect(len(starts) == len(sizes) == len(shape), f"a shard of {name!r} has the wrong rank")
        if all(sizes):
            expect(starts in places, f"a shard of {name!r} is in no file")
            file = shard(os.path.basename(places[starts]["relative_path"]))
            box = tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))
            piece = functools.partial(_piece, file, places[starts], sizes, dtype)
            pieces.append((box, functools.cache(piece)))
    _check_cover(name, shape, [box for box, _ in pieces])
    return Pieced(shape, dtype, pieces)


def _insert(tree: dict[Any, Any], path: list[str | int], tensor: Lazy) -> None:
    expect(path, "a tensor has no name")
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
        expect(isinstance(tree, dict), f"{key!r} is a tensor, and also holds others")
    tree[path[-1]] = tensor


def _check_cover(name: str, shape: tuple[int, ...], boxes: list[Box]) -> None:
    inside = all(
        0 <= s.start < s.stop <= n for box in boxes for s, n in zip(box, shape, strict=True)
    )
    corners = {tuple(each.start for each in box) for box in boxes}
    volume = sum(math.prod(shape_of(box)) for box in boxes)
    if not inside or len(corners) < len(boxes) or volume != math.prod(shape):
        raise Damaged(f"the shards of {name!r} do not cover it")


def _shard(metadata: File, name: str) -> File:
    path = os.path.join(os.path.dirname(metadata.path), name)
    if (file := find_sidecar(metadata, path)) is None:
        raise DataError(f"{path} is missing, though .metadata lists it. Copy every rank's files.")
    return file


def _piece(file: File, place: _Place, shape: tuple[int, ...], dtype: np.dtype) -> Lazy:
    with parsing(file.path, _KIND):
        if place.get("transform_descriptors"):
            raise Unsupported("compressed or encrypted shards", "Save it without extensions.")
        tensor = load_torch(file.part(place["offset"], place["length"]))
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (shape, dtype):
            raise Damaged("a shard is not what .metadata says")
    return tensor
