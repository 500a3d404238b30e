"""Opens a checkpoint of any format as one mapping."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata.checkpoints._formats import distributed, orbax
from jaxdata.checkpoints._locate import WEIGHT_SUFFIXES, SeveralCheckpoints, locate
from jaxdata.checkpoints._state_dict import state_dict_in
from jaxdata.errors import DataError
from jaxdata.storage import limits, safetensors
from jaxdata.storage.access import Access, access_with
from jaxdata.storage.files import File, find_file
from jaxdata.storage.hub import is_hub_id
from jaxdata.storage.paths import PathLike, as_path, is_glob
from jaxdata.storage.pickles import parsing
from jaxdata.storage.tensors import Lazy
from jaxdata.storage.torch_files import LEGACY_START, load_torch

_INDEX_NAMES = (orbax.MARK, ".index.json", "/.metadata")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, np.ndarray]):
    """Dotted names to NumPy arrays, each read when it is asked for.

    Attributes:
        tensors: By name, with `shape`, `dtype`, and `read(slices)` for a part.
        format: `torch`, `safetensors`, `torch.distributed` or `orbax`.
        layout: Whose names and layouts these are: `torch`, `flax`, or None if that is not known.
    """

    tensors: dict[str, Lazy]
    format: str
    layout: str | None
    file: File
    stored_config: dict[str, Any] | None = None
    shards: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        in_folder = self.format in ("orbax", "torch.distributed")
        return os.path.dirname(self.file.path) if in_folder else self.file.path

    @property
    def config(self) -> dict[str, Any] | None:
        """The `config.json` beside the weights, or the one they were converted with."""
        file = self.file.sidecar(f"{os.path.dirname(self.file.path)}/config.json")
        if self.stored_config or file is None:
            return self.stored_config
        with parsing(file.path, "a JSON object"):
            return dict(limits.read_json(file).items())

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
    path: PathLike, *, key: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Indexes a checkpoint, and reads no tensor yet. Nothing in the files is ever run.

    Args:
        path: A torch or safetensors file, an index of shards, a model's folder or hub id
            (`owner/name@revision`), a `torch.distributed.checkpoint` or an Orbax folder.
        key: The part to read, such as `"ema"` or `"model.encoder"`; `""` for everything. By
            default, the one state dict in the file.
        storage_options: For fsspec, if `path` is a URL.
    """
    file = locate(as_path(path), access_with(storage_options))
    if file.name == orbax.MARK:
        tensors, notes = orbax.read(file)
        tensors = state_dict_in(tensors, file.path, key or "")
        return Checkpoint(tensors, "orbax", notes.get("layout"), file, notes.get("config"))
    shards: list[str] = []
    if file.name == ".metadata":
        format, saved = "torch.distributed", distributed.read(file)
    elif file.name.endswith(".json"):
        format, saved = _read_shards(file, shards)
    else:
        format, saved = _read_file(file)
    with parsing(file.path, "a checkpoint"):
        return Checkpoint(
            state_dict_in(saved, file.path, key), format, "torch", file, None, tuple(shards)
        )


def is_checkpoint(path: PathLike) -> bool:
    """Tells weights from token files, which may also end in `.pt` or `.bin`."""
    path = as_path(path)
    if is_hub_id(path) or path.endswith((".safetensors", ".pth", ".ckpt", ".index.json")):
        return True
    try:
        file = None if is_glob(path) and not find_file(path) else locate(path, Access())
    except SeveralCheckpoints as error:
        return not all(name.endswith((".bin", ".pt")) for name in error.names)
    except DataError:
        return False
    if file is None or not file.name.endswith((".bin", ".pt")):
        return file is not None and file.path.endswith((*WEIGHT_SUFFIXES, *_INDEX_NAMES))
    if file.name.endswith(".bin"):
        return file.head(4) in (b"PK\x03\x04", LEGACY_START) or file.head(10)[8:] == b'{"'
    return not isinstance(load_torch(file, tolerant=True), list | tuple | Lazy)


def layout_by_names(names: Iterable[str]) -> str:
    is_flax = any(name.rpartition(".")[2] in ("kernel", "embedding") for name in names)
    return "flax" if is_flax else "torch"


def opened(source: PathLike | Checkpoint, **options: Any) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else read(source, **options)


def _read_file(file: File) -> tuple[str, Any]:
    if safetensors.is_safetensors(file):
        return "safetensors", safetensors.read(file)
    return "torch", load_torch(file, tolerant=True)


def _read_shards(index: File, paths: list[str]) -> tuple[str, dict[str, Lazy]]:
    tensors: dict[str, Lazy] = {}
    with parsing(index.path, "an index of shards"):
        places = limits.read_json(index)["weight_map"]
        listed: dict[str, set[str]] = {}
        for key, name in places.items():
            listed.setdefault(name, set()).add(key)
        if not listed:
            raise ValueError("it lists no tensors")
        for name, keys in listed.items():
            path = f"{os.path.dirname(index.path)}/{os.path.basename(name)}"
            if (file := index.sidecar(path)) is None:
                raise DataError(f"{path} is missing, though {index.name} lists it. Copy it again.")
            paths.append(path)
            format, saved = _read_file(file)
            found = state_dict_in(saved, path, "")
            if odd := found.keys() ^ keys:
                raise DataError(
                    f"{path} and {index.name} disagree on {min(odd)!r}. They come from different "
                    "runs: copy both again."
                )
            tensors |= found
        return format, tensors
