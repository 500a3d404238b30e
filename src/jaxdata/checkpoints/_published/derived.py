"""The plain weights behind a checkpoint's quantized and reparametrized tensors."""

import itertools
from collections.abc import Mapping
from typing import Any

from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._published.computed import DerivedWeight
from jaxdata.checkpoints._published.quantized import dequantized_weights
from jaxdata.checkpoints._published.refusals import (
    refuse_codes,
    refuse_other_schemes,
    refuse_unread,
)
from jaxdata.checkpoints._published.reparametrized import folded_weights
from jaxdata.checkpoints._published.schemes import quantization_in

__all__ = [
    "DerivedWeight",
    "dequantized",
    "derived_weights",
    "refuse_codes",
    "refuse_other_schemes",
]


def derived_weights(
    tensors: Mapping[str, Lazy], config: Mapping[str, Any] | None, path: str
) -> dict[str, DerivedWeight]:
    """Finds the derived weights by plain name. It reads no values, and skips unknown schemes."""
    found = itertools.chain(
        dequantized_weights(tensors, quantization_in(config), path), folded_weights(tensors, path)
    )
    # A tensor that is stored under the plain name stays what it is, unless it is the codes.
    return {name: each for name, each in found if name in each.stored or name not in tensors}


def dequantized(
    tensors: Mapping[str, Lazy], config: Mapping[str, Any] | None, path: str
) -> dict[str, Lazy]:
    """Plain weights in place of codes and scales, for a cast. Other schemes are refused."""
    refuse_unread(tensors, quantization_in(config), path)
    found = dict(dequantized_weights(tensors, quantization_in(config), path))
    parts = {part for each in found.values() for part in each.stored}
    plain = {name: tensor for name, tensor in tensors.items() if name not in parts}
    for name, tensor in plain.items():
        if tensor.dtype.name.startswith(("float8", "float4")):
            refuse_codes(name, tensors, config, path)
    return plain | {name: each.tensor for name, each in found.items()}
