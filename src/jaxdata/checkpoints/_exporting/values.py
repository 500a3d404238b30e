"""The values of a model's parameters: from itself, its variables, its state or its checkpoint."""

import dataclasses
import sys
from typing import Any

import jax
from flax import nnx
from jax.experimental.multihost_utils import process_allgather

from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata.checkpoints._matching.match import checked, is_in_flax_layout, try_to_match
from jaxdata.checkpoints._matching.models import arrays_of
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.names import matches
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError, warn


def values_of(target: Target, variables: Any, given: Conventions) -> dict[str, Lazy]:
    if isinstance(variables, Weights):
        return _stored_values(target, variables, given)
    values: dict[str, Lazy] = {}
    for name, array in arrays_of(target, variables).items():
        is_spread = isinstance(array, jax.Array) and not array.is_fully_addressable
        values[name] = InMemory(process_allgather(array, tiled=True) if is_spread else array)
    return values


def _stored_values(target: Target, stored: Weights, given: Conventions) -> dict[str, Lazy]:
    """Reads a saved checkpoint. The rules apply only if it has torch's layout."""
    if stored.layout != "torch":
        ignore = [g for g in given.ignore if not any(matches(n, [g]) for n in target.leaves)]
        own = dataclasses.replace(stored, layout="flax")
        matched = try_to_match(own, target, Conventions(ignore=ignore), keeps=False)
        if not matched.mismatch or is_in_flax_layout(stored, target):
            return checked(matched, own, target).tensors()
    return checked(try_to_match(stored, target, given, keeps=False), stored, target).tensors()


def with_state(model: Any, variables: Any) -> tuple[Any, Any]:
    """Puts an Equinox model's `State` back into it. Other models and variables stay as they are."""
    if (eqx := sys.modules.get("equinox")) is None or isinstance(model, nnx.Module):
        return model, variables

    def is_index(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    def is_norm(node: Any) -> bool:
        return isinstance(node, eqx.nn.BatchNorm) and node.batch_counter is not None

    def filled(index: Any) -> Any:
        try:
            return eqx.tree_at(lambda each: each.init, index, variables.get(index))
        except KeyError:
            raise DataError("variables is the state of another model. Give this one's.") from None

    def debiased(norm: Any) -> Any:
        """Applies the bias correction that Equinox does at run time, and torch does not."""
        steps = norm.batch_counter.init
        scale = jax.numpy.where(steps == 0, 1, 1 - norm.momentum**steps)[..., None]
        return eqx.tree_at(
            lambda each: each.batch_state_index.init,
            norm,
            tuple(each / scale for each in norm.batch_state_index.init),
        )

    if isinstance(variables, eqx.nn.State):
        model = jax.tree.map(lambda x: filled(x) if is_index(x) else x, model, is_leaf=is_index)
        model = jax.tree.map(lambda x: debiased(x) if is_norm(x) else x, model, is_leaf=is_norm)
        return model, None
    if indices := list(filter(is_index, jax.tree.leaves(model, is_leaf=is_index))):
        fix = "Give the real model, and its eqx.nn.State as variables."
        if not any(hasattr(each, "shape") for each in jax.tree.leaves(indices)):
            raise DataError(f"The model does not hold its state, such as BatchNorm's. {fix}")
        warn(f"The model's state, such as BatchNorm's, is exported as it was at the start. {fix}")
    return model, variables
