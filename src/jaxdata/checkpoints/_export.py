"""The way back: a Flax model's weights under torch's names and layouts."""

import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._files.access import Access, access_with
from jaxdata._files.destinations import new_folder
from jaxdata._files.find import find_sidecar
from jaxdata._files.paths import PathLike, as_path, list_folder
from jaxdata._tensors import safetensors
from jaxdata._tensors.checksums import checking, checks_of
from jaxdata._tensors.dtypes import float_dtype, is_float
from jaxdata._tensors.formats import FILE_SUFFIXES, INDEX_SUFFIX
from jaxdata._tensors.lazy import Box, InMemory, Lazy, Pieced
from jaxdata._tensors.views import cast
from jaxdata.checkpoints._layouts import Rule
from jaxdata.checkpoints._match import Conventions, Link, is_in_flax_layout, match, unmatched_links
from jaxdata.checkpoints._names import Rename, join
from jaxdata.checkpoints._read import Checkpoint, opened
from jaxdata.checkpoints._write import refuse_to_overwrite_source, write_file
from jaxdata.errors import DataError, warn

if TYPE_CHECKING:
    from jaxdata.checkpoints._target import Target

_WEIGHTS = "model.safetensors"
_COPIED = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".py", ".yaml")


def export(
    model: Any,
    destination: PathLike,
    *,
    like: PathLike | Checkpoint | None = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | Rule] | None = None,
    ignore: Sequence[str] = (),
    dtype: DTypeLike | None = None,
    variables: Any = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model's weights for `load_state_dict(strict=True)`, or for transformers.

    Args:
        model: An NNX module, or `(Linen module, *example inputs)`.
        destination: A `.safetensors`, `.pt` or `.pth` file; or a folder, which gets
            `model.safetensors` and the configuration and tokenizer files beside `like`.
        like: The original checkpoint. It supplies names, dtypes, ties and ignored buffers.
        rename, layouts, ignore: The same as on the way in. `rename` needs `like`.
        dtype: Of the model's floats, instead of the original's. Rounding to those warns if it
            changes a weight, as when a bfloat16 model has been trained in float32.
        variables: Linen's variables; or a checkpoint of the model, which is then streamed.
        overwrite: Replaces an earlier export.
        storage_options: For fsspec, where a path is a URL.

    On many hosts, call it on all: the weights are gathered, and the first host writes.
    """
    import jax

    from jaxdata.checkpoints._target import target_of

    target, path = target_of(model), as_path(destination)
    conventions = Conventions(rename, layouts, ignore)
    original = None if like is None else opened(like, storage_options=storage_options)
    refuse_to_overwrite_source(original, path)
    if isinstance(variables, str | os.PathLike | Checkpoint):
        refuse_to_overwrite_source(
            stored := opened(variables, storage_options=storage_options), path
        )
        links = match(stored, target, conventions).links
        values = {
            n: links[n].tensor(stored, tuple(x.value.shape)) for n, x in target.leaves.items()
        }
    else:
        values = _values(target, variables)
    if original is None:
        tensors = _by_own_names(target, values, conventions)
    else:
        tensors = _by_original(target, values, conventions, original)
    floats, rounded = None if dtype is None else float_dtype(dtype), set[str]()
    for name, tensor in tensors.items():
        usual = original.tensors[name].dtype if original else tensor.dtype
        is_buffer = original is not None and tensor is original.tensors[name]
        if floats is not None and is_float(usual) and not is_buffer:
            tensors[name] = cast(tensor, floats, name)
        else:
            tensors[name] = cast(tensor, usual, name, rounded)
    if jax.process_index() == 0:
        _write(tensors, path, original, floats, overwrite, access_with(storage_options))
    if rounded:
        warn(
            f"{path}: {len(rounded):,} tensors, such as {min(rounded)!r}, were rounded to the "
            f"original's {tensors[min(rounded)].dtype}, which undoes small updates. To keep them, "
            "give dtype='float32' (--dtype float32)."
        )


def _values(target: "Target", variables: Any) -> dict[str, Lazy]:
    import jax
    from flax import linen, traverse_util
    from jax.experimental.multihost_utils import process_allgather

    given = {name: leaf.value for name, leaf in target.leaves.items()}
    if variables is not None:
        given = traverse_util.flatten_dict(linen.meta.unbox(variables), sep=".")
    values: dict[str, Lazy] = {}
    for name, leaf in target.leaves.items():
        array = given.get(name)
        if not isinstance(array, jax.Array | np.ndarray) or array.shape != leaf.value.shape:
            raise DataError(
                f"{name} has no values of shape {leaf.value.shape}. Give a real NNX model, or "
                "its variables or checkpoint as variables."
            )
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            array = process_allgather(array, tiled=True)
        values[name] = InMemory(array)
    return values


def _by_own_names(target: "Target", values: dict[str, Lazy], given: Conventions) -> dict[str, Lazy]:
    if given.rename is not None or getattr(target.model, "torch_conventions", given).rename:
        raise DataError(
            "The model's names differ from torch's. Give the original checkpoint as like (--like)."
        )
    if target.has_shared_weights:
        raise DataError("The model shares weights among layers. For all their names, give like.")
    links = unmatched_links(target, given.over(target.model).layouts or {}, {})
    counters: dict[str, Lazy] = {}
    for name, link in links.items():
        path, layout = target.torch_path(link.layer), link.layout
        plus = layout.plus and join(path, layout.plus)
        links[name] = dataclasses.replace(link, source=join(path, layout.source), plus=plus)
        if layout.source == "running_var":
            counters[join(path, "num_batches_tracked")] = InMemory(np.zeros((), np.int64))
    return _assemble(links, values) | counters


def _by_original(
    target: "Target", values: dict[str, Lazy], given: Conventions, original: Checkpoint
) -> dict[str, Lazy]:
    if is_in_flax_layout(original, target):
        raise DataError(f"{original.path} is in Flax's layout. like is the torch checkpoint.")
    matched = match(original, target, given)
    new = _assemble(matched.links, values)
    return {
        name: new.get(matched.twins.get(name, name), tensor)
        for name, tensor in original.tensors.items()
    }


def _assemble(links: dict[str, Link], values: dict[str, Lazy]) -> dict[str, Lazy]:
    """Joins the parts of each torch tensor. What was added to another becomes zeros."""
    parts: dict[str, dict[tuple[int, int], Lazy]] = {}
    for name, link in links.items():
        tensor = link.layout.to_torch(values[name])
        parts.setdefault(link.source, {})[link.layout.part] = tensor
        if link.plus:
            zeros = InMemory(np.zeros(tensor.shape, tensor.dtype))
            parts.setdefault(link.plus, {})[link.layout.part] = zeros
    return {name: _joined(name, each) for name, each in parts.items()}


def _joined(name: str, parts: dict[tuple[int, int], Lazy]) -> Lazy:
    (_, count), first = next(iter(parts.items()))
    if parts.keys() != {(number, count) for number in range(count)}:
        raise DataError(f"The model holds only some parts of {name}. Fix the layer's rule.")
    if count == 1:
        return first
    rows, *rest = first.shape
    pieces: list[tuple[Box, Callable[[], Lazy]]] = [
        (
            (slice(number * rows, (number + 1) * rows), *(slice(0, size) for size in rest)),
            functools.partial(cast, tensor, first.dtype, name),
        )
        for (number, _), tensor in parts.items()
    ]
    return Pieced((count * rows, *rest), first.dtype, pieces)


def _write(
    tensors: dict[str, Lazy],
    path: str,
    original: Checkpoint | None,
    floats: np.dtype | None,
    overwrite: bool,
    access: Access,
) -> None:
    if path.endswith(FILE_SUFFIXES):
        write_file(tensors, path, overwrite, access)
        return
    beside = dict(_beside(original))
    if floats is not None and original and "config.json" in beside:  # transformers loads in these.
        config = original.config or {}
        config |= {key: floats.name for key in ("dtype", "torch_dtype") if key in config}
        beside["config.json"] = original.file.holding(json.dumps(config, indent=2).encode())
    is_result = {_WEIGHTS, *beside}.issuperset  # Nothing is lost that is not written again.
    with new_folder(path, overwrite=overwrite, is_result=is_result, access=access) as folder:
        for name, source in beside.items():
            with folder.create(name) as stream, source.stream() as content:
                shutil.copyfileobj(content, stream)
        with folder.create(_WEIGHTS) as stream, checking(checks_of(tensors.values())):
            safetensors.write(tensors, stream)


def _beside(original: Checkpoint | None) -> list[tuple[str, Any]]:
    """The configuration and tokenizer files of a model's folder."""
    if original is None or original.config is None:
        return []
    paths = list_folder(os.path.dirname(original.file.path), original.file.access)
    wanted = [p for p in paths if p.endswith(_COPIED) and not p.endswith(INDEX_SUFFIX)]
    return [(os.path.basename(path), find_sidecar(original.file, path)) for path in wanted]
