"""A `torch.distributed.checkpoint` folder: `.metadata`, and shards that are each a torch file."""

import functools
import io
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage.files import File
from jaxdata.storage.limits import checked_shape
from jaxdata.storage.pickles import Unpickler, checked_keys, parsing
from jaxdata.storage.tensors import Box, Lazy, Pieced, shape_of
from jaxdata.storage.torch_files import TORCH, Tensor, load_torch

_KIND = "a torch.distributed.checkpoint"


def read(metadata: File) -> dict[Any, Any]:
    """The saved tree, with its tensors only."""
    metadata.head(0)
    with parsing(metadata.path, _KIND):
        stream = io.BytesIO(metadata.read())
        saved = Unpickler(stream, metadata.path, TORCH, tolerant=True).load().state
        shard = functools.cache(functools.partial(_shard, metadata))
        places = {
            tuple(checked_keys([index.state["fqn"], index.state.get("offset")])): info.state
            for index, info in saved["storage_data"].items()
        }
        tree: dict[Any, Any] = {}
        for name, entry in saved["state_dict_metadata"].items():
            if not entry.name.endswith(".TensorStorageMetadata"):
                continue
            shape, properties = checked_shape(entry.state["size"]), entry.state["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            pieces: list[tuple[Box, Callable[[], Lazy]]] = []
            for chunk in (each.state for each in entry.state["chunks"]):
                both = zip(
                    checked_shape(chunk["offsets"]), checked_shape(chunk["sizes"]), strict=True
                )
                box = tuple(slice(start, start + size) for start, size in both)
                if all(chunk["sizes"]):
                    place = places[name, chunk["offsets"]]
                    file = shard(os.path.basename(place["relative_path"]))
                    arguments = file, place, shape_of(box), dtype
                    pieces.append((box, functools.cache(functools.partial(_piece, *arguments))))
            _check_cover(name, shape, [box for box, _ in pieces])
            *parents, leaf = checked_keys((saved.get("planner_data") or {}).get(name, [name]))
            node = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
            node[leaf] = Pieced(shape, np.dtype(dtype.name), pieces)
    return tree


def _check_cover(name: str, shape: tuple[int, ...], boxes: list[Box]) -> None:
    inside = all(
        0 <= s.start < s.stop <= n for box in boxes for s, n in zip(box, shape, strict=True)
    )
    corners = {tuple(each.start for each in box) for box in boxes}
    volume = sum(math.prod(shape_of(box)) for box in boxes)
    if not inside or len(corners) < len(boxes) or volume != math.prod(shape):
        raise ValueError(f"the shards of {name!r} do not cover it")


def _shard(metadata: File, name: str) -> File:
    path = os.path.join(os.path.dirname(metadata.path), name)
    if (file := metadata.sidecar(path)) is None:
        raise DataError(f"{path} is missing, though .metadata lists it. Copy every rank's files.")
    return file


def _piece(file: File, place: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype) -> Lazy:
    with parsing(file.path, _KIND):
        if place.get("transform_descriptors"):
            raise DataError(f"{file.path} is compressed or encrypted. Save it without extensions.")
        tensor = load_torch(file.part(place["offset"], place["length"]))
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (shape, dtype):
            raise ValueError("a shard is not what .metadata says")
    return tensor
