"""Writes exported tensors with what belongs around them: a model's folder, or Lightning's file."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from jaxdata._files.access import Access
from jaxdata._files.decoding import read_json
from jaxdata._files.destinations import new_file, new_folder
from jaxdata._files.file import File
from jaxdata._files.find import find_sidecar
from jaxdata._files.paths import list_folder, subfolders
from jaxdata._tensors import safetensors
from jaxdata._tensors.checksums import checking, checks_of
from jaxdata._tensors.file_names import is_index
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.state_dict import state_dict_in
from jaxdata._tensors.torch.reader import load_torch
from jaxdata._tensors.torch.rewriter import is_lightning, replace_tensors
from jaxdata._util.parsing import parsing
from jaxdata.checkpoints._read import Checkpoint
from jaxdata.checkpoints._write import write_file
from jaxdata.errors import DataError

_COPIED = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".py", ".yaml", ".spm")
_DIFFUSERS = "diffusion_pytorch_model"
_TEMPLATE = "chat_template.jinja"


def write_weights_file(
    tensors: Mapping[str, Lazy],
    path: str,
    original: Checkpoint | None,
    overwrite: bool,
    access: Access,
) -> None:
    is_torch = original is not None and original.format == "torch" and not original.shards
    if not (original and is_torch and path.endswith(".ckpt") and is_lightning(original.file)):
        write_file(tensors, path, overwrite, access)
        return
    key, _, inner = original.key.partition(".")
    if key != "state_dict":
        raise DataError(f"Lightning loads the state_dict of {original.path}. Read that as like.")
    if inner:  # The model is one part of the LightningModule, whose other parts stay.
        others = state_dict_in(load_torch(original.file, tolerant=True), original.path, key)
        tensors = others | {f"{inner}.{name}": tensor for name, tensor in tensors.items()}
    with (
        new_file(path, overwrite=overwrite, access=access) as stream,
        checking(checks_of(tensors.values())),
    ):
        replace_tensors(original.file, key, tensors, stream)


def write_model_folder(
    tensors: Mapping[str, Lazy],
    path: str,
    original: Checkpoint | None,
    config: dict[str, Any] | None,
    chat_template: str | None,
    overwrite: bool,
    access: Access,
) -> None:
    """`config` and `chat_template` replace the original's."""
    texts = {"config.json": config and json.dumps(config, indent=2), _TEMPLATE: chat_template}
    written = {name: text.encode() for name, text in texts.items() if text}
    replaced = {*written, *["chat_template.json"] * bool(chat_template)}
    copied = {name: file for name, file in _beside(original) if name not in replaced}
    is_diffusers = original is not None and original.file.name.startswith(_DIFFUSERS)
    weights = f"{_DIFFUSERS if is_diffusers else 'model'}.safetensors"
    # An existing folder may be replaced only if we write all of its files again.
    is_result = {weights, *written, *(name.partition("/")[0] for name in copied)}.issuperset
    with new_folder(path, overwrite=overwrite, is_result=is_result, access=access) as folder:
        for name, data in written.items():
            folder.write(name, data)
        for name, source in copied.items():
            with folder.create(name) as stream, source.stream() as content:
                shutil.copyfileobj(content, stream)
        with folder.create(weights) as stream, checking(checks_of(tensors.values())):
            safetensors.write(tensors, stream)


def _beside(original: Checkpoint | None) -> Iterator[tuple[str, File]]:
    """The configuration and tokenizer files of a model's folder, by their paths within it.

    A sub-folder with weights is another copy of the model, unless `modules.json` names it.
    """
    if original is None or original.config is None:
        return
    root, access = os.path.dirname(original.file.path), original.file.access
    paths = [path for path in list_folder(root, access) if _is_copied(path)]
    modules = _sentence_modules(find_sidecar(original.file, f"{root}/modules.json"))
    for name in subfolders(root, access):
        inner = list_folder(f"{root}/{name}", access)
        paths += inner if name in modules or all(map(_is_copied, inner)) else []
    for path in paths:
        if file := find_sidecar(original.file, path):
            yield path[len(root) + 1 :], file


def _is_copied(path: str) -> bool:
    # An adapter beside the weights has been merged, and transformers would apply it again.
    return (
        path.endswith(_COPIED) and not is_index(path) and not path.endswith("/adapter_config.json")
    )


def _sentence_modules(file: File | None) -> set[str]:
    if file is None:
        return set()
    with parsing(file.path, "a list of modules"):
        listed = read_json(file, Any)
    return (
        {str(each.get("path")) for each in listed if isinstance(each, dict)}
        if isinstance(listed, list)
        else set()
    )
