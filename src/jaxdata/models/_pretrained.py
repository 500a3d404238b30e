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
    """The decoder that a checkpoint's `config.json` describes, with shapes but no weights."""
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
    """A GPT-2, GPT-NeoX, Llama, Mistral or Qwen from a folder, a hub id, or what `convert` wrote.

    `dtype` is that of its parameters and activations, whatever the checkpoint holds.
    With a `mesh`, each matrix is split over all its devices along its longest axis that they
    divide, as in FSDP. For another layout, give `checkpoints.restore` a sharded `abstract(name)`.
    `adapter` and `storage_options` are as for `checkpoints.restore`.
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
