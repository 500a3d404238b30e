"""A `torch.distributed.checkpoint` folder: metadata, and each rank's shards of the tensors."""

import dataclasses
import functools
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np

from jaxdata._files.decoding import parse_json
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import find_sidecar
from jaxdata._files.paths import list_folder
from jaxdata._tensors import safetensors
from jaxdata._tensors.lazy import Box, Lazy, Pieced, shape_of
from jaxdata._tensors.pickles.placeholders import Placeholder
from jaxdata._tensors.pickles.unpickler import Unpickler
from jaxdata._tensors.state_dict import Saved
from jaxdata._tensors.torch.reader import TORCH, checked_dtype, load_torch
from jaxdata._util.limits import checked_shape
from jaxdata._util.parsing import Damaged, Unsupported, expect, parsing, validated
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError

PARTS = re.compile(r"__\d+\.metadata|shard-\d+-model-\d+-of-\d+\.safetensors")
"""The names of the files that describe one rank's shards, in a folder with no `.metadata`."""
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


class _Offsets(TypedDict):
    saved_offsets: tuple[int, ...]


_Values: TypeAlias = dict[tuple[str | int, ...], tuple[File, _Place]]
"""Where each value that is not a tensor is stored, by its path in the tree."""


def _state_of(pickled: object, schema: Any) -> Any:
    if not isinstance(pickled, Placeholder):
        raise Damaged("it lacks an object that torch writes")
    return validated(pickled.state, schema)


@dataclasses.dataclass
class _Sharded:
    """A tensor's shards found so far, by their offsets. Replicated shards are kept once."""

    shape: tuple[int, ...]
    dtype: np.dtype
    path: list[str | int]
    shards: dict[tuple[int, ...], tuple[Box, Callable[[], Lazy]]] = dataclasses.field(
        default_factory=dict
    )

    def add(
        self, starts: tuple[int, ...], sizes: tuple[int, ...], open: Callable[[], Lazy]
    ) -> None:
        expect(len(starts) == len(sizes) == len(self.shape), "a shard has the wrong rank")
        if all(sizes):
            box = tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))
            first, _ = self.shards.setdefault(starts, (box, functools.cache(open)))
            expect(first == box, "two shards overlap")


def read(start: File, *, with_values: bool = False) -> Saved:
    """Reads the saved tree. Non-tensor values cost a read each, so they need `with_values`."""
    refuse_lfs_pointer(start)
    tensors: dict[str, _Sharded] = {}
    values: _Values = {}
    has_metadata = start.name.endswith(".metadata")
    files = list(_metadata_files(start) if has_metadata else _safetensors_files(start))
    for file in files:
        with parsing(file.path, _KIND):
            if has_metadata:
                _add_metadata(file, tensors, values if with_values else None)
            else:
                _add_safetensors(file, tensors)
    tree: dict[Any, Any] = {}
    with parsing(start.path, _KIND):
        for name, tensor in tensors.items():
            pieces = list(tensor.shards.values())
            _check_cover(name, tensor.shape, [box for box, _ in pieces])
            _insert(tree, tensor.path, Pieced(tensor.shape, tensor.dtype, pieces))
        loaded = map_waiting(_value, list(values.values()), remote=start.is_remote)
        for path, value in zip(values, loaded, strict=True):
            _insert(tree, path, value)
    return Saved(tree, parts=tuple(file.path for file in files))


def _metadata_files(start: File) -> Iterator[File]:
    """Yields `.metadata`, or each rank's own file after `use_collectives=False`."""
    if start.name == ".metadata":
        yield start
        return
    folder = os.path.dirname(start.path)
    for rank in itertools.count():
        if (file := find_sidecar(start, path := f"{folder}/__{rank}.metadata")) is None:
            break
        yield file
    later = (f"{folder}/{name}" for name in (f"__{rank}_0.distcp", f"__{rank + 1}.metadata"))
    if rank == 0 or any(find_sidecar(start, each) for each in later):
        raise DataError(f"{path} is missing. Copy every rank's files, once all have finished.")


def _safetensors_files(start: File) -> Iterator[File]:
    """What `HuggingFaceStorageWriter(save_distributed=True)` wrote."""
    for path in list_folder(os.path.dirname(start.path), start.access):
        if PARTS.fullmatch(name := os.path.basename(path)) and name.endswith(".safetensors"):
            yield _shard(start, name)


def _add_metadata(metadata: File, tensors: dict[str, _Sharded], values: _Values | None) -> None:
    stream = io.BytesIO(metadata.read())
    saved = _state_of(Unpickler(stream, metadata.path, TORCH, tolerant=True).load(), _Metadata)
    shard, opened = (
        functools.cache(functools.partial(_shard, metadata)),
        functools.cache(_safetensors_at),
    )
    places: dict[tuple[str, Any], _Place] = {}
    for pickled, place in saved["storage_data"].items():
        key = _state_of(pickled, _ChunkKey)
        places[key["fqn"], key.get("offset")] = _state_of(place, _Place)
    paths = saved.get("planner_data")
    paths = paths if isinstance(paths, dict) else {}
    for name, entry in saved["state_dict_metadata"].items():
        expect(isinstance(entry, Placeholder), f"{name!r} has no description")
        path = validated(paths.get(name, [name]), list[str | int])
        if not entry.name.endswith(".TensorStorageMetadata"):
            if values is not None:
                expect((name, None) in places, f"{name!r} is in no file")
                place = places[name, None]
                values[tuple(path)] = shard(os.path.basename(place["relative_path"])), place
            continue
        about = _state_of(entry, _TensorMetadata)
        shape, dtype = checked_shape(about["size"]), _dtype(about["properties"])
        tensor = tensors.setdefault(name, _Sharded(shape, dtype, path))
        expect((tensor.shape, tensor.dtype) == (shape, dtype), f"its ranks disagree on {name!r}")
        for chunk in (_state_of(each, _StoredChunk) for each in about["chunks"]):
            starts, sizes = checked_shape(chunk["offsets"]), checked_shape(chunk["sizes"])
            if all(sizes):
                expect((name, starts) in places, f"a shard of {name!r} is in no file")
                place = places[name, starts]
                file = shard(os.path.basename(place["relative_path"]))
                piece = functools.partial(_piece, opened, file, place, name, sizes, dtype)
                tensor.add(starts, sizes, piece)


def _dtype(pickled: object) -> np.dtype:
    properties = _state_of(pickled, dict | tuple)
    is_dict = isinstance(properties, dict)
    return checked_dtype(properties.get("dtype") if is_dict else next(iter(properties), None))


def _add_safetensors(file: File, tensors: dict[str, _Sharded]) -> None:
    """Adds one rank's shards. As in torch, a tensor ends where its last shard ends."""
    shards, notes = safetensors.read_with_notes(file, _KIND)
    places = parse_json(validated(notes.get("DCP_SHARDING_INFO"), str), dict[str, _Offsets])
    for name, shard in shards.items():
        expect(name in places, f"a shard of {name!r} has no place")
        starts = checked_shape(places[name]["saved_offsets"])
        tensor = tensors.setdefault(name, _Sharded(shard.shape, shard.dtype, [name]))
        expect(tensor.dtype == shard.dtype, f"its ranks disagree on {name!r}")
        tensor.add(starts, shard.shape, functools.partial(shards.__getitem__, name))
        ends = zip(tensor.shape, starts, shard.shape, strict=True)
        tensor.shape = checked_shape([max(end, at + size) for end, at, size in ends])


def _insert(tree: dict[Any, Any], path: Sequence[str | int], value: object) -> None:
    expect(path, "a tensor has no name")
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
        expect(isinstance(tree, dict), f"{key!r} is a tensor, and also holds others")
    tree[path[-1]] = value


def _check_cover(name: str, shape: tuple[int, ...], boxes: list[Box]) -> None:
    inside = all(
        0 <= s.start < s.stop <= n for box in boxes for s, n in zip(box, shape, strict=True)
    )
    volume = sum(math.prod(shape_of(box)) for box in boxes)
    if not inside or volume != math.prod(shape):
        raise Damaged(f"the shards of {name!r} do not cover it, as if a rank's files were missing")


def _shard(metadata: File, name: str) -> File:
    path = os.path.join(os.path.dirname(metadata.path), name)
    if (file := find_sidecar(metadata, path)) is None:
        raise DataError(f"{path} is missing, though .metadata lists it. Copy every rank's files.")
    return file


def _piece(
    opened: Callable[[File, int], dict[str, Lazy]],
    file: File,
    place: _Place,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> Lazy:
    """Opens one shard: a torch file embedded in `file`, or a tensor of a safetensors file."""
    with parsing(file.path, _KIND):
        _refuse_extensions(place)
        if place["length"] == math.prod(shape) * dtype.itemsize:  # A torch file would be longer.
            tensor: object = opened(file, place["offset"]).get(name)
        else:
            tensor = load_torch(file.part(place["offset"], place["length"]))
        if not isinstance(tensor, Lazy) or (tensor.shape, tensor.dtype) != (shape, dtype):
            raise Damaged("a shard is not what .metadata says")
    return tensor


def _value(stored: tuple[File, _Place]) -> object:
    """Reads a value that is not a tensor. Each is stored as a small torch file."""
    file, place = stored
    with parsing(file.path, _KIND):
        _refuse_extensions(place)
        return load_torch(file.part(place["offset"], place["length"]), tolerant=True)


def _refuse_extensions(place: _Place) -> None:
    if place.get("transform_descriptors"):
        raise Unsupported("compressed or encrypted shards", "Save it without extensions.")


def _safetensors_at(file: File, offset: int) -> dict[str, Lazy]:
    return safetensors.read_with_notes(file.part(offset, file.size - offset), _KIND)[0]
