"""The tensors that a restore starts from, whether they are in files or in memory."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxdata._files.paths import PathLike
from jaxdata._tensors.given import TorchTensor, lazy_tree
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.state_dict import state_dict_in
from jaxdata.checkpoints._published.lora import Adapter, adapter_beside, read_adapter
from jaxdata.checkpoints._read import Checkpoint, model_config, read
from jaxdata.checkpoints._tracing.trace import Trace, is_trace, load_trace
from jaxdata.errors import DataError

WeightsLike: TypeAlias = PathLike | Mapping[Any, Any] | Trace
"""What `read` takes or returns, a trace, or a mapping of arrays such as a `state_dict()`."""
AdapterLike: TypeAlias = PathLike | bool | None


@dataclasses.dataclass(frozen=True)
class Weights:
    """A source's tensors, with whatever else is known about where they came from."""

    tensors: dict[str, Lazy]
    path: str
    """The source's name, for messages."""
    layout: str | None = None
    config: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None
    adapter: Adapter | None = None
    trace: Trace | None = None

    @property
    def is_orbax(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.format == "orbax"


def _layout_by_types(source: Mapping[Any, Any], tensors: Mapping[str, Lazy]) -> str | None:
    if any(isinstance(each, TorchTensor) for each in tensors.values()):
        return "torch"
    nnx = sys.modules.get("flax.nnx")  # If Flax was never imported, this cannot be an nnx.State.
    return "flax" if nnx and isinstance(source, nnx.State) else None


def weights_of(
    source: WeightsLike,
    *,
    key: str | None = None,
    adapter: AdapterLike = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Weights:
    """Opens any source. `adapter=None` applies an adapter that is in the weights' folder."""
    if isinstance(source, Trace | Checkpoint) and key not in (None, getattr(source, "key", None)):
        raise DataError(
            f"{source.path} is already open, so key={key!r} cannot choose a part of it. Give key "
            "to checkpoints.read, or give the path here."
        )
    if isinstance(source, Trace):
        weights = Weights(source.tensors, source.path, "torch", trace=source)
    elif isinstance(source, Mapping) and not isinstance(source, Checkpoint):
        tensors = state_dict_in(lazy_tree(source), "The state dict", key or "")
        weights = Weights(tensors, "The state dict", _layout_by_types(source, tensors))
    else:
        if hasattr(source, "state_dict"):
            raise DataError("The source is a torch module. Give its state_dict().")
        if not isinstance(source, Checkpoint):
            source = read(source, key=key, storage_options=storage_options)
            if source.format == "safetensors" and not source.shards and is_trace(source.file):
                trace = load_trace(source.file.path, storage_options=storage_options)
                return weights_of(trace, adapter=adapter, storage_options=storage_options)
        weights = Weights(source.tensors, source.path, source.layout, model_config(source), source)
        adapter = adapter_beside(source.file) if adapter is None else adapter
    if adapter is True:
        raise DataError("adapter must be a PEFT folder or hub id, or False for none.")
    if not adapter:
        return weights
    return dataclasses.replace(weights, adapter=read_adapter(adapter, storage_options))
