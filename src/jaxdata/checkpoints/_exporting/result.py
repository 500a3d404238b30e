"""The exported tensors, and how they are combined with the original's for writing."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.views import cast
from jaxdata.checkpoints._exporting import configs
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._weights import Weights


@dataclasses.dataclass(frozen=True)
class TorchForm:
    original: Weights
    match: Match
    tensors: dict[str, Lazy]
    """The model's values, as plain weights under torch's names."""
    dropped: set[str] = dataclasses.field(default_factory=set)
    """The original's tensors of layers that the model has replaced."""

    @property
    def is_dequantized(self) -> bool:
        derived = self.match.offer.derived
        return any(each.store is None and name in self.tensors for name, each in derived.items())

    def stored(
        self, plain: Mapping[str, Lazy], floats: np.dtype | None, rounded: set[str]
    ) -> dict[str, Lazy]:
        """All tensors to write, with the original's order, stored forms and dtypes.

        As the tensors are read, the names of those that the cast rounds are added to `rounded`.
        """
        tensors, new = dict(self.original.tensors), dict(plain)
        dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        is_dequantized = self.is_dequantized
        for name, each in self.match.offer.derived.items():
            if each.store and name in new:
                new |= each.store(new.pop(name))
            elif each.store is None and is_dequantized:  # Even those that the model ignores.
                new.setdefault(name, each.tensor)
                for part in each.stored:
                    tensors.pop(part, None)
                    dtypes.pop(part, None)
        for name, tensor in new.items():
            usual = dtypes.get(name, tensor.dtype)
            if floats is not None and is_float(usual):
                tensors[name] = cast(tensor, floats, name)
            else:
                tensors[name] = cast(tensor, usual, name, rounded)
        return {name: tensor for name, tensor in tensors.items() if name not in self.dropped}

    def config(
        self,
        tensors: Mapping[str, Lazy],
        own: Callable[[dict[str, Any] | None], dict[str, Any]] | None,
        floats: np.dtype | None,
        given: Mapping[str, Any],
    ) -> dict[str, Any] | None:
        """The `config.json` to write, or None if the original's will do as it is."""
        checkpoint = self.original.checkpoint
        before, old = (checkpoint.config, checkpoint.tensors) if checkpoint else (None, {})
        config = configs.with_sizes((own(before) if own else before) or {}, old, tensors)
        config |= configs.labels(config, old, tensors, given)
        config.pop("transformers_weights", None)  # It names the original's file.
        if self.is_dequantized:
            config.pop("quantization_config", None)
        if floats is not None:  # transformers loads in this dtype.
            for part in configs.parts(config):
                part |= {key: floats.name for key in ("dtype", "torch_dtype") if key in part}
        config |= given
        return None if config == (before or {}) else config
