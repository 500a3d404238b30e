"""The decoder with the weights of a model from transformers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import DTypeLike

from jaxdata import checkpoints
from jaxdata._files.paths import PathLike
from jaxdata.checkpoints import Checkpoint
from jaxdata.models._decoder import Decoder
from jaxdata.models._families import decoder_config


def abstract(
    name: PathLike | Checkpoint,
    *,
    dtype: DTypeLike = "float32",
    storage_options: Mapping[str, Any] | None = None,
) -> Decoder:
    """Builds the decoder that a checkpoint's `config.json` describes, without its weights.

    Args:
        name: A model's folder or hub id, a folder that `convert` wrote, or a `Checkpoint`.
        dtype: The dtype of the parameters and activations.
        storage_options: Options for fsspec, if a path is a URL.

    Returns:
        A decoder that has only shapes, for use as `like` in `checkpoints.restore`.
    """
    checkpoint = _opened(name, storage_options)
    config = dataclasses.replace(decoder_config(checkpoint.config, checkpoint.path), dtype=dtype)
    return nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))


def from_pretrained(
    name: PathLike | Checkpoint,
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    adapter: PathLike | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Decoder:
    """Loads a GPT-2, GPT-NeoX, Llama, Mistral or Qwen model as a `Decoder`.

    Args:
        name: A model's folder or hub id, a folder that `convert` wrote, or a `Checkpoint`.
        mesh: A mesh to shard the weights over, as in FSDP. Each matrix is split over all devices
            along its longest axis that their number divides. For another layout, shard
            `abstract(name)` yourself and pass it to `checkpoints.restore`.
        dtype: The dtype of the parameters and activations, whatever the checkpoint holds.
        adapter: A PEFT LoRA adapter to merge into the weights, as for `checkpoints.restore`.
        storage_options: Options for fsspec, if a path is a URL.

    Returns:
        The decoder with the checkpoint's weights.
    """
    like = abstract(checkpoint := _opened(name, storage_options), dtype=dtype)
    if mesh is not None:
        graph, state = nnx.split(like)
        like = nnx.merge(graph, jax.tree.map(lambda leaf: _split(leaf, mesh), state))
    return checkpoints.restore(
        checkpoint, like, mesh=mesh, adapter=adapter, storage_options=storage_options
    )


def _opened(name: PathLike | Checkpoint, storage_options: Mapping[str, Any] | None) -> Checkpoint:
    if isinstance(name, Checkpoint):
        return name
    return checkpoints.read(name, storage_options=storage_options)


def _split(leaf: jax.ShapeDtypeStruct, mesh: Mesh) -> jax.ShapeDtypeStruct:
    even = [axis for axis, size in enumerate(leaf.shape) if leaf.ndim > 1 and size % mesh.size == 0]
    chosen = max(even, key=lambda axis: leaf.shape[axis], default=None)
    spec = PartitionSpec(
        *(mesh.axis_names if axis == chosen else None for axis in range(leaf.ndim))
    )
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))
