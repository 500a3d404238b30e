"""Writes a model's weights as a torch file, a folder for transformers, or an adapter for PEFT."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from jaxdata._files.access import access_with
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors.dtypes import float_dtype
from jaxdata._tensors.formats import format_named_by
from jaxdata.checkpoints._exporting.destinations import write_model_folder, write_weights_file
from jaxdata.checkpoints._layers.layouts import LayerRule
from jaxdata.checkpoints._published.lora import read_adapter
from jaxdata.checkpoints._read import Checkpoint
from jaxdata.checkpoints._rules.conventions import Conventions, conventions_of
from jaxdata.checkpoints._rules.names import Rename
from jaxdata.checkpoints._rules.table import GivenRules
from jaxdata.checkpoints._weights import WeightsLike, weights_of
from jaxdata.checkpoints._write import refuse_to_overwrite_source
from jaxdata.errors import DataError, warn


def export(
    model: Any,
    destination: PathLike,
    *,
    like: WeightsLike | None = None,
    rules: GivenRules | None = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | LayerRule] | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    adapter: PathLike | bool = False,
    dtype: DTypeLike | None = None,
    variables: Any = None,
    vocab_size: int | None = None,
    config: Mapping[str, Any] | None = None,
    chat_template: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model's weights for `load_state_dict(strict=True)`, transformers or PEFT.

    On several hosts, call it on all of them. The weights are gathered, and the first host writes.

    Args:
        model: An NNX module, `(linen_module, *example_inputs)`, or any pytree of arrays.
        destination: A `.safetensors`, `.pt`, `.pth` or `.ckpt` file, or a folder. A `.ckpt` is a
            Lightning checkpoint if `like` is one. A folder also gets the configuration and
            tokenizer files that are beside `like`.
        like: The original torch checkpoint or state dict. It supplies the names, the dtypes, which
            weights are tied, and the tensors in `ignore`.
        rules: The same rules as for restoring the model.
        rename: The same as for restoring the model. It needs `like`.
        layouts: The same as for restoring the model.
        ignore: Glob patterns of tensors that the model does not use. They are copied from `like`.
        keep: Glob patterns of new layers, as for restoring the model. They are written in their own
            shapes, and replace the original's. Constants that the original lacks are not written.
        adapter: True writes the model's LoRA layers as a PEFT adapter. The folder of an existing
            adapter does the same with that adapter's settings. By default, LoRA layers are merged
            into the weights.
        dtype: The dtype for the model's floats. The default is the original's, with a warning if
            that rounds a weight, as when a bfloat16 model was trained in float32.
        variables: The values, if `model` does not hold them: Linen's variables, Equinox's `State`,
            or a saved checkpoint of the model, which is then streamed.
        vocab_size: The number of rows to write for the embeddings and the head. The default is the
            original's, unless the model has more rows and they are not just padding.
        config: Entries to set in the folder's `config.json`.
        chat_template: The text of a chat template to put in the folder.
        overwrite: Whether to replace an earlier export.
        storage_options: Options for fsspec, if a path is a URL.
    """
    import jax

    from jaxdata.checkpoints._exporting import adapters, tensors, values
    from jaxdata.checkpoints._matching.models import target_of

    model, variables = values.with_state(model, variables)
    target, path, access = target_of(model), as_path(destination), access_with(storage_options)
    is_folder = format_named_by(path) is None
    if (adapter and not is_folder) or ((config or chat_template) and (adapter or not is_folder)):
        raise DataError(
            "adapter writes a PEFT folder, and config and chat_template go into a model's "
            f"folder, so they cannot be used as given for {path}. Give a folder as the "
            "destination, and either adapter or the other two."
        )
    conventions = Conventions(rename, layouts, ignore, rules, keep)
    original = None if like is None else weights_of(like, storage_options=storage_options)
    checkpoint = original.checkpoint if original else None
    refuse_to_overwrite_source(checkpoint, path)
    if isinstance(variables, str | os.PathLike | Checkpoint):
        variables = weights_of(variables, storage_options=storage_options)
        refuse_to_overwrite_source(variables.checkpoint, path)
    arrays = values.values_of(target, variables, conventions)
    result = tensors.in_torch_form(target, arrays, conventions, original, vocab_size)
    floats, rounded = None if dtype is None else float_dtype(dtype), set[str]()
    if jax.process_index() != 0:
        return
    if adapter:
        settings = None if adapter is True else read_adapter(adapter, storage_options)
        name = as_path(like) if isinstance(like, str | os.PathLike) else None
        adapters.write(result, path, settings, name, floats, overwrite, access)
        return
    final = result.stored(adapters.merged(result), floats, rounded)
    if is_folder:
        own = conventions_of(target.model).config
        written = result.config(final, own, floats, config or {})
        write_model_folder(final, path, checkpoint, written, chat_template, overwrite, access)
    else:
        write_weights_file(final, path, checkpoint, overwrite, access)
    if rounded:
        warn(
            f"{path}: {len(rounded):,} tensors, such as {min(rounded)!r}, were rounded to the "
            f"original's {final[min(rounded)].dtype}, which undoes small updates. To keep them, "
            "give dtype='float32' (--dtype float32)."
        )
