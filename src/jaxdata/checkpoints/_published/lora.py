"""Reads and writes the folders in which PEFT keeps LoRA adapters."""

import collections
import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxdata._files.access import Access, access_with
from jaxdata._files.destinations import new_folder
from jaxdata._files.file import File
from jaxdata._files.find import find_file, find_sidecar
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.hub.models import download_model
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors import safetensors
from jaxdata._tensors.checksums import checking, checks_of
from jaxdata._tensors.formats import FILE_SUFFIXES, format_of
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.state_dict import state_dict_in
from jaxdata._util.parsing import Unsupported, expect, parsing
from jaxdata.checkpoints._published import adapter_config
from jaxdata.checkpoints._published.adapter_config import MERGE_IN_PEFT
from jaxdata.checkpoints._published.low_rank import LowRank
from jaxdata.errors import DataError

__all__ = ["Adapter", "LowRank", "adapter_beside", "read_adapter", "write_adapter"]

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_FACTORS = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
_MAGNITUDE = "lora_magnitude_vector"
_OF_LAYER = re.compile(rf"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|{_MAGNITUDE})(?:\.weight)?")
_OF_PEFT = re.compile(r"(^|\.)(lora_|trainable_tokens_|token_adapter\.)")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)(?=\.)")


@dataclasses.dataclass(frozen=True)
class Adapter:
    path: str
    """Its folder."""
    config: dict[str, Any]
    layers: dict[str, LowRank]
    """By the path of the base model's module."""
    replaced: dict[str, Lazy]
    """Whole modules, biases and embeddings that were saved, by the base model's tensor name."""


def read_adapter(where: PathLike, storage_options: Mapping[str, Any] | None = None) -> Adapter:
    """Indexes the adapter at a folder, a file in it, a URL or a hub id."""
    settings, weights = _locate(as_path(where), access_with(storage_options))
    config = adapter_config.read_config(settings)
    tensors = state_dict_in(format_of(weights).read(weights).tree, weights.path, "")
    parts: dict[str, dict[str, Lazy]] = collections.defaultdict(dict)
    others: dict[str, Lazy] = {}
    with parsing(weights.path, f"the adapter that {_CONFIG} describes"):
        for full_name, tensor in tensors.items():
            name = full_name.removeprefix(_PREFIX)
            found = _OF_LAYER.fullmatch(name)
            if name == full_name or (not found and _OF_PEFT.search(name)):
                raise _unplaced(full_name)
            if found:
                parts[found[1]][found[2]] = tensor
            else:
                others[name] = tensor
        expect(parts, "it has no LoRA layer")
        layers = {each: _layer(each, parts[each], config, weights.path) for each in parts}
        return Adapter(os.path.dirname(weights.path), config, layers, _replaced(others, layers))


def _locate(path: str, access: Access) -> tuple[File, File]:
    folder, names = path.rstrip("/"), list(_WEIGHTS)
    if is_hub_id(path):
        for name in names:
            folder = download_model(path, [_CONFIG, name], access)
            if find_file(f"{folder}/{name}"):
                break
    elif path.endswith((*FILE_SUFFIXES, _CONFIG)) and (file := find_file(path, access)):
        folder, names = os.path.dirname(file.path), names if file.name == _CONFIG else [file.name]
    if not (settings := find_file(f"{folder}/{_CONFIG}", access, optional=True)):
        raise DataError(
            f"{path} is no PEFT adapter: there is no {folder}/{_CONFIG}. Give the folder that "
            "PEFT's save_pretrained wrote, or its hub id as owner/name."
        )
    for name in names:
        if weights := find_sidecar(settings, f"{folder}/{name}"):
            return settings, weights
    raise DataError(
        f"{folder} has {_CONFIG}, but no {_WEIGHTS[0]}. Copy it there, or give its hub id."
    )


def _layer(module: str, parts: dict[str, Lazy], config: dict[str, Any], path: str) -> LowRank:
    if ".base_layer." in f".{module}.":
        raise Unsupported(f"LoRA on torch's MultiheadAttention ({module!r})", MERGE_IN_PEFT)
    is_embedding = _EMBEDDING_FACTORS[0] in parts
    names = [*(_EMBEDDING_FACTORS if is_embedding else _FACTORS)]
    names += [_MAGNITUDE] if config.get("use_dora") else []
    expect(parts.keys() == set(names), f"{module!r} has {sorted(parts)}, not {names}")
    a, b, magnitude = parts[names[0]], parts[names[1]], parts.get(_MAGNITUDE)
    if len(a.shape) == len(b.shape) > 2 and b.shape[1] < a.shape[0]:
        raise Unsupported(f"LoRA on a grouped convolution ({module!r})", MERGE_IN_PEFT)
    expect(
        len(a.shape) >= 2
        and b.shape[1:] == (a.shape[0], *[1] * (len(a.shape) - 2))
        and (magnitude is None or math.prod(magnitude.shape) == b.shape[0]),
        f"the tensors of {module!r} have shapes that do not fit each other",
    )
    is_linear = len(a.shape) == 2 and not is_embedding
    return LowRank(
        a,
        b,
        adapter_config.scale_of(config, module, a.shape[0]),
        fan_in_fan_out=is_linear and adapter_config.is_fan_in_fan_out(config, module),
        is_embedding=is_embedding,
        magnitude=magnitude,
        label=f"{module!r} in {path}",
    )


def _replaced(tensors: Mapping[str, Lazy], layers: Mapping[str, LowRank]) -> dict[str, Lazy]:
    replaced = {}
    for name, tensor in tensors.items():
        if name.rpartition(".")[0] in layers:  # PEFT looks for it under base_layer, and skips this.
            raise _unplaced(_PREFIX + name)
        plain = _WRAPPER.sub("", name)
        # PEFT saves some tensors of modules_to_save twice, and the frozen module's beside them.
        if ".original_module." not in name and (plain == name or plain not in tensors):
            replaced[plain] = tensor
    return replaced


def _unplaced(name: str) -> Unsupported:
    fix = "Save the adapter with PEFT's save_pretrained. If that is how it was saved: "
    return Unsupported(f"{name!r}, a tensor with no place in plain LoRA", fix + MERGE_IN_PEFT)


def adapter_beside(file: File) -> str | None:
    """The folder, if transformers would load these weights and apply an adapter that is there."""
    folder, is_model = os.path.dirname(file.path), re.match(r"(pytorch_)?model[.-]", file.name)
    return folder if is_model and find_sidecar(file, f"{folder}/{_CONFIG}") else None


def write_adapter(
    layers: Mapping[str, LowRank],
    replaced: Mapping[str, Lazy],
    path: str,
    *,
    like: Adapter | None,
    base_name: str | None,
    overwrite: bool,
    access: Access,
) -> None:
    """Writes a folder for `PeftModel.from_pretrained`.

    Where `replaced` has a module's weight, it must have all the tensors of that module.
    """
    if like and os.path.realpath(like.path) == os.path.realpath(path):
        raise DataError(f"{path} holds the adapter being read. Write elsewhere.")
    config = adapter_config.config_for(layers, replaced, like.config if like else {}, path)
    config["base_model_name_or_path"] = base_name or config.get("base_model_name_or_path")
    tensors: dict[str, Lazy] = {}
    for module, layer in layers.items():
        a, b = _EMBEDDING_FACTORS if layer.is_embedding else _FACTORS
        parts = {a: layer.a, b: layer.b, _MAGNITUDE: layer.magnitude}
        tensors |= {f"{_PREFIX}{module}.{key}": x for key, x in parts.items() if x is not None}
    for name, tensor in replaced.items():
        module, _, leaf = name.rpartition(".")
        tensors[_PREFIX + (f"{module}.base_layer.{leaf}" if module in layers else name)] = tensor
    is_result = {_CONFIG, _WEIGHTS[0]}.issuperset
    with new_folder(path, overwrite=overwrite, is_result=is_result, access=access) as folder:
        with folder.create(_WEIGHTS[0]) as stream, checking(checks_of(tensors.values())):
            safetensors.write(tensors, stream)
        folder.write(_CONFIG, json.dumps(config, indent=2, sort_keys=True).encode())
