"""Chooses the weights among the names of a folder's files, as the libraries that wrote them do."""

import re
from collections.abc import Sequence

from jaxdata._tensors.formats import FILE_SUFFIXES, INDEX_SUFFIX, SHARED_SUFFIXES, format_of_parts
from jaxdata._tensors.orbax.reader import STEP_MARKER
from jaxdata._tensors.torch.deepspeed import ZERO_FILE

TRANSFORMERS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In transformers' order. A single file comes first, as an old index may remain beside it."""
_DIFFUSERS_NAMES = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
_USUAL_NAMES = TRANSFORMERS_NAMES + _DIFFUSERS_NAMES
FLAX_NAMES = ("flax_model.msgpack", "flax_model.msgpack.index.json")

_INDEX = re.compile(r"(\.index|\.(safetensors|bin)\.index\.[^./]+)\.json$")
_SHARD = re.compile(r"-\d+-of-(?!0*1\b)\d+\b")
_BESIDE_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pth?)"
)
"""The torch files of transformers' Trainer that hold no weights."""


def is_index(name: str) -> bool:
    """Whether it is an index of shards, also a variant like `model.safetensors.index.fp16.json`."""
    return bool(_INDEX.search(name))


def is_shard(name: str) -> bool:
    """Whether it is one of several files that an index should list."""
    return bool(_SHARD.search(name)) and not format_of_parts(name)


def is_of_a_run(name: str) -> bool:
    """Whether it holds training state, such as an optimizer, and not the weights."""
    return bool(_BESIDE_WEIGHTS.fullmatch(name) or ZERO_FILE.fullmatch(name))


def weights_among(names: Sequence[str]) -> list[str]:
    """The first file of each checkpoint. Of equivalent files, only the preferred one is kept.

    >>> weights_among(["model.fp16.safetensors", "pytorch_model.fp16.bin", "training_args.bin"])
    ['model.fp16.safetensors']
    """
    if first := [name for name in _USUAL_NAMES if name in names]:
        return first[:1]
    if parts := [name for name in names if format_of_parts(name) and name != STEP_MARKER]:
        return parts[:1]
    indexes = [
        name for name in names if is_index(name) and not re.search(r"\.(msgpack|h5)\.", name)
    ]
    found = [name for name in names if name.endswith(FILE_SUFFIXES) or name in indexes]
    found = [name for name in found if not is_of_a_run(name)] or found
    found = [name for name in found if name in indexes or not (indexes and is_shard(name))]
    variants = _variants(found)
    if len(indexes) == 1 and not variants:  # Its shards may have any names.
        whole = indexes[0].removesuffix(INDEX_SUFFIX)
        return [whole] if whole in found else indexes
    worse = {name for files in variants for name in files[1:]}
    return [name for name in found if name not in worse]


def others_among(names: Sequence[str]) -> list[str]:
    """Files that count only in a folder with no other checkpoint, since data sets use them too."""
    flax = [name for name in FLAX_NAMES if name in names]
    return flax[:1] or [name for name in names if name.endswith(SHARED_SUFFIXES)]


def _variants(names: Sequence[str]) -> list[list[str]]:
    """The files of each variant, such as `fp16`, with the best first."""
    present, splits = set(names), [usual.rpartition(".") for usual in _USUAL_NAMES]
    groups = (
        [name for stem, _, suffix in splits if (name := f"{stem}.{variant}.{suffix}") in present]
        for variant in {name.split(".")[-2] for name in names if not is_shard(name)}
    )
    return [files for files in groups if files]
