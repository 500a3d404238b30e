"""The rule for each type of layer: those for Flax's own, and those that users register."""

import functools

from jaxdata.checkpoints._layouts import Rule
from jaxdata.errors import DataError

_registered: dict[type, Rule] = {}


def register(layer_type: type, rule: Rule) -> None:
    """Says how an NNX or Linen layer of your own, and its subclasses, map to torch.

    Args:
        layer_type: The module's class.
        rule: A dict from each parameter's dotted name in the layer to its `Layout`; or a function
            of (layer, the parameters' shapes by name) that returns one. Parameters that it leaves
            out follow their own layer's rule, or else keep their name and layout.
    """
    if not isinstance(layer_type, type):
        raise DataError(f"register takes a class, not {layer_type!r}.")
    _registered[layer_type] = rule


def rule_for(layer: object) -> Rule | None:
    rules = _stock_rules() | _registered
    return next((rules[kind] for kind in type(layer).__mro__ if kind in rules), None)


@functools.cache
def _stock_rules() -> dict[type, Rule]:
    # This imports Flax, which converting without a model never needs.
    from jaxdata.checkpoints._rules import RULES

    return RULES
