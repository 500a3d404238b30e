"""transformers' `.index.json`, which lists the file that holds each tensor."""

import os
from typing import TypedDict

from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_sidecar
from jaxdata._tensors.formats import CheckpointFormat, format_of
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.state_dict import Saved, state_dict_in
from jaxdata._util.parsing import expect, parsing
from jaxdata.errors import DataError


class _ShardIndex(TypedDict):
    weight_map: dict[str, str]


def listed_shards(index: File) -> dict[str, set[str]]:
    """The name of each shard, and those of its tensors."""
    listed: dict[str, set[str]] = {}
    with parsing(index.path, "an index of shards"):
        for key, name in read_json(index, _ShardIndex)["weight_map"].items():
            listed.setdefault(os.path.basename(name), set()).add(key)
        expect(listed, "it lists no tensors")
    return listed


def read_shards(index: File) -> tuple[CheckpointFormat, Saved]:
    """The shards' format, and all their tensors."""
    listed = listed_shards(index)
    tensors: dict[str, Lazy] = {}
    paths = tuple(f"{os.path.dirname(index.path)}/{name}" for name in listed)
    for path, keys in zip(paths, listed.values(), strict=True):
        if (file := find_sidecar(index, path)) is None:
            raise DataError(f"{path} is missing, though {index.name} lists it. Copy it again.")
        format = format_of(file)
        saved = format.read(file)
        found = state_dict_in(saved.tree, path, "")
        if saved.layout == "flax":  # transformers joined Flax's names with slashes.
            keys = {key.replace("/", ".") for key in keys}
        if odd := found.keys() ^ keys:
            raise DataError(
                f"{path} and {index.name} disagree on {min(odd)!r}. They come from different "
                "runs: copy both again."
            )
        tensors |= found
    return format, Saved(tensors, saved.layout, parts=paths)
