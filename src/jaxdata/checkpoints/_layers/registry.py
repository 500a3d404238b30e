"""The rule for each type of layer: Flax's, Equinox's, and those that users register."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from jaxdata.checkpoints._layers.layouts import LayerRule, Shapes
from jaxdata.errors import DataError

_registered: dict[type, LayerRule] = {}


def register(layer_type: type, rule: LayerRule) -> None:
    """Declares how a layer class of your own, and its subclasses, map to torch's tensors.

    It works for NNX, Linen and Equinox, and applies to both restoring and exporting.

    >>> import numpy as np
    >>> from flax import nnx
    >>> from jaxdata import checkpoints
    >>> class Matmul(nnx.Module):
    ...     def __init__(self):
    ...         self.matrix = nnx.Param(np.zeros((3, 2), "float32"))
    >>> register(Matmul, {"matrix": checkpoints.Layout("weight", axes=(1, 0))})
    >>> checkpoints.restore({"weight": np.ones((2, 3))}, Matmul()).matrix.shape
    (3, 2)

    Args:
        layer_type: The module's class.
        rule: A dict from the dotted name of each parameter within the layer to its `Layout`. It may
            also be a function that returns such a dict, given the layer and a dict of its
            parameters' shapes. A parameter that is left out follows the rule of its own sublayer,
            or else keeps its name and layout.
    """
    if not isinstance(layer_type, type):
        raise DataError(f"register takes a class, not {layer_type!r}.")
    _registered[layer_type] = rule


def rule_for(layer: object) -> Any:
    return _by_type(layer, _registered, _stock("equinox" in sys.modules)[0])


def is_registered(layer: object) -> bool:
    return any(rule is rule_for(layer) for rule in _registered.values())


def is_embedding(layer: object) -> bool:
    """Whether the layer is Flax's `Embed` or Equinox's `Embedding`."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(layer).__mro__}
    return not kinds.isdisjoint({("flax", "Embed"), ("equinox", "Embedding")})


def stacked_axes(layer: object, shapes: Shapes) -> int | None:
    """How many leading axes of the parameters come from stacking, or None if unknown."""
    ranks = _by_type(layer, _stock("equinox" in sys.modules)[1])
    known = ranks(layer).items() if ranks else ()
    return next((max(len(shapes[name]) - rank, 0) for name, rank in known if name in shapes), None)


def _by_type(layer: object, *tables: Mapping[type, Any]) -> Any:
    kinds = type(layer).__mro__
    return next((table[kind] for kind in kinds for table in tables if kind in table), None)


@functools.cache
def _stock(with_equinox: bool) -> tuple[dict[type, Any], dict[type, Any]]:
    # These import Flax, which converting without a model never needs.
    from jaxdata.checkpoints._layers.flax_layers import RANKS, RULES

    if not with_equinox:
        return RULES, RANKS
    from jaxdata.checkpoints._layers import equinox_layers

    return RULES | equinox_layers.RULES, RANKS | equinox_layers.RANKS
