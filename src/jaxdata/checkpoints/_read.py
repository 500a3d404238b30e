"""`read`, which opens a checkpoint of any format as one mapping."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from jaxdata._files.access import Access, access_with
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_file, find_sidecar
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.paths import PathLike, as_path, is_glob
from jaxdata._tensors.file_names import FLAX_NAMES, is_index
from jaxdata._tensors.formats import (
    FILE_SUFFIXES,
    FORMATS,
    MARKERS,
    SHARED_SUFFIXES,
    format_of,
    format_of_parts,
)
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.shard_index import read_shards
from jaxdata._tensors.state_dict import find_state_dict
from jaxdata._tensors.torch.reader import load_torch
from jaxdata._util.parsing import parsing
from jaxdata.checkpoints._locate import SeveralCheckpoints, UnusableCheckpoint, locate
from jaxdata.errors import DataError, check_choice

_TOKEN_SUFFIXES = (".bin", ".pt")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, np.ndarray]):
    """A read-only mapping from dotted names to NumPy arrays, as `read` returns it.

    Each array is read from the files when you ask for it.

    Attributes:
        tensors: The same tensors, not yet read. Each has `shape`, `dtype`, and a method
            `read(slices)` that reads only a part of it.
        format: One of `torch`, `safetensors`, `torch.distributed`, `orbax`, `npz` and `msgpack`.
        layout: `torch` or `flax`, for whose names and axes the tensors have. It is None if the
            format does not say.
        key: The part of the file that was read, such as `state_dict`, or `""` for all of it.
    """

    tensors: dict[str, Lazy]
    format: str
    layout: str | None
    file: File
    stored_config: dict[str, Any] | None = None
    shards: tuple[str, ...] = ()
    key: str = ""

    @property
    def path(self) -> str:
        """The checkpoint's file, or its folder for Orbax and `torch.distributed.checkpoint`."""
        return os.path.dirname(self.file.path) if _stands_for_folder(self.file) else self.file.path

    @property
    def config(self) -> dict[str, Any] | None:
        """The `config.json` beside the weights or stored by `convert`, as a dict, or None."""
        file = find_sidecar(self.file, f"{os.path.dirname(self.file.path)}/config.json")
        if self.stored_config or file is None:
            return self.stored_config
        with parsing(file.path, "a JSON object"):
            return read_json(file, dict[str, Any])

    def __getitem__(self, name: str) -> np.ndarray:
        return np.require(self.tensors[name].read(), requirements=["C", "W"])

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path}, {len(self):,} tensors)"


def read(
    path: PathLike,
    *,
    key: str | None = None,
    layout: Literal["torch", "flax"] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Opens a checkpoint without reading any tensor yet. No code in the files is ever run.

    Args:
        path: A torch, safetensors, `.npz` or Flax `.msgpack` file, an index of shards, a model's
            folder, a hub id (`owner/name@revision`), or a `torch.distributed.checkpoint` or Orbax
            folder.
        key: The part to read, such as `"ema"` or `"model.encoder"`, or `""` for everything. The
            default is the file's only state dict.
        layout: `"torch"` or `"flax"`, for whose names and axes the tensors have. By default this
            follows from the format, or else from the names of the matrices.
        storage_options: Options for fsspec if `path` is a URL, or `{"token": ...}` for the hub.

    Returns:
        A mapping from dotted names to NumPy arrays.
    """
    if layout is not None:
        check_choice("layout", layout, ("torch", "flax"))
    file = locate(as_path(path), access_with(storage_options))
    if file.name.endswith(".json"):
        format, saved = read_shards(file)
    else:
        format = format_of(file)
        saved = format.read(file)
    key, tensors = find_state_dict(saved.tree, file.path, saved.default_key if key is None else key)
    whose = layout or saved.layout
    return Checkpoint(tensors, format.name, whose, file, saved.config, saved.parts, key)


def is_checkpoint(path: PathLike) -> bool:
    """Returns whether `path` holds model weights, and not tokens or a data set.

    The suffix alone does not tell, because token files may also end in `.pt` or `.bin`.

    Args:
        path: A file, a folder, a URL or a hub id.
    """
    path = as_path(path)
    if is_hub_id(path):
        return not find_file(f"{path}.bin")  # Megatron's files go by their prefix.
    if _is_named_like_weights(path) and not path.endswith(_TOKEN_SUFFIXES):
        return True
    try:
        file = None if is_glob(path) and not find_file(path) else locate(path, Access())
    except SeveralCheckpoints as error:
        return not all(name.endswith(_TOKEN_SUFFIXES + SHARED_SUFFIXES) for name in error.names)
    except UnusableCheckpoint:
        return True
    except DataError:
        return False
    if file is None:
        return False
    if file.name.endswith(".bin"):
        return any(each.recognizes(file) for each in FORMATS if not each.is_shared)
    if file.name.endswith(".pt"):
        return not isinstance(load_torch(file, tolerant=True), list | tuple | Lazy)
    if file.name.endswith(SHARED_SUFFIXES):
        return file.name in FLAX_NAMES or (path.endswith(file.name) and _holds_a_layer(file))
    return _stands_for_folder(file) or _is_named_like_weights(file.name)


def _is_named_like_weights(path: str) -> bool:
    return path.endswith(FILE_SUFFIXES) or is_index(path)


def _stands_for_folder(file: File) -> bool:
    return file.name in MARKERS or format_of_parts(file.name) is not None


def _holds_a_layer(file: File) -> bool:
    """Whether an `.npz` or msgpack file holds weights, and not a data set's columns."""
    try:
        tree = format_of(file).read(file).tree
    except DataError:
        return False
    return isinstance(tree, dict) and any(
        isinstance(tensor, Lazy) and len(tensor.shape) > 1 and name.endswith((".kernel", ".weight"))
        for name, tensor in tree.items()
    )


def layout_by_names(tensors: Mapping[str, Lazy]) -> str:
    """Returns "flax" if more matrices have Flax's names than torch's, and else "torch"."""
    last = [name.rpartition(".")[2] for name, each in tensors.items() if len(each.shape) > 1]
    of_flax = sum(name in ("kernel", "embedding") for name in last)
    return "flax" if of_flax > sum("weight" in name.split("_") for name in last) else "torch"


def was_converted_for_a_model(checkpoint: Checkpoint | None) -> bool:
    """Whether `convert` wrote it with a `like`, so that rules have been applied to it already."""
    if checkpoint is None or checkpoint.format != "orbax":
        return False
    with parsing(checkpoint.file.path, "Orbax's metadata"):
        custom = read_json(checkpoint.file, dict[str, Any]).get("custom_metadata") or {}
    return custom.get("jaxdata", {}).get("for_model") is True


def model_config(checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    """The checkpoint's `config.json`, or None. An unreadable one is not an error here."""
    with contextlib.suppress(DataError):
        return checkpoint.config if checkpoint else None
    return None
