"""Derives a model's symmetry from its jaxpr."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints import Conventions
from jaxdata.errors import DataError, warn
from jaxdata.weights._symmetry.structure import SymmetryData, TensorPlan
from jaxdata.weights._symmetry.symmetry import Symmetry

if TYPE_CHECKING:
    from jaxdata.checkpoints._shared import Match, Program, Target


def symmetry(
    model: Any,
    *inputs: Any,
    rules: Any = None,
    like: Any = None,
    layouts: Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> Symmetry:
    """Finds the permutations of a model's hidden units that do not change what it computes.

    Args:
        model: An NNX module; a Linen module, alone or as `(module, variables)`; or a callable tree
            such as an Equinox model. It may be abstract. NNX models are called in eval mode.
        *inputs: The inputs to call the model with. Small ones are enough, but the call must use
            every layer, and a sequence needs at least two steps.
        rules: The rules that restore torch checkpoints into this model. With them, or with `{}` if
            the names agree, the symmetry also works on tensors with torch's names and layouts.
        like: One such torch checkpoint or state dict. It is needed if it holds something that the
            rules do not show: tied weights, ignored tensors, or a prefix such as `module.`.
        layouts: The layouts of unusual layers, as for `checkpoints.restore`.
        ignore: Glob patterns of torch tensors that the model does not use.
        storage_options: Options for fsspec, if `like` is a URL.

    Returns:
        A `Symmetry`, which can permute and align models of this architecture.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> mlp = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    >>> symmetry(mlp, np.ones((1, 4))).sizes
    (8,)
    """
    # Flax takes a while to import, and a zoo of files never needs it.
    from jaxdata.checkpoints import _shared
    from jaxdata.weights._symmetry import grouping, linking, proving

    if hasattr(model, "state_dict"):
        raise DataError("The model is a torch module. Give its Flax twin, and rules for its files.")
    if inspect.isfunction(model) and _needs_arguments(model):  # Otherwise it makes the model.
        raise DataError("The model is a function. Give jax.tree_util.Partial(function, params).")
    model, variables = _shared.without_variables(model, None)
    if not inputs and not isinstance(model, tuple):
        raise DataError("The model must be called to find its symmetry. Give inputs after it.")
    inputs = jax.tree.map(_concrete, inputs)
    target, program = _shared.traced_model(model, None, inputs, in_eval_mode=True)
    constants = target.leaves.keys() - _shared.learned_leaves(target)
    _warn_of_unused(target, program, constants)
    tensors, others = linking.follow(program, constants)
    _warn_of_one_step(program, linking.has_idle_axes(tensors))
    for name, tensor in tensors.items():
        tensor.is_trained = not target.leaves[name].is_buffer

    matched, in_torch = None, {}
    if rules is not None or like is not None:
        original = (
            None if like is None else _shared.weights_of(like, storage_options=storage_options)
        )
        matched = _shared.torch_match(target, Conventions(None, layouts, ignore, rules), original)
        in_torch = linking.follow_recipes(tensors, _plain_recipes(matched), matched.offer.tensors)

    arrays = {name: leaf.value for name, leaf in target.leaves.items()}
    proof = proving.Proof(program, _shared.arrays_of(target, variables) if variables else arrays)
    others |= {axes for tensor in in_torch.values() for axes in tensor.layers}
    while True:
        groups = grouping.groups_of(tensors, others)
        plans = grouping.plans_of(tensors, groups)
        if not (failures := proof.failures(list(groups.values()), plans)):
            break
        for number in failures:
            list(groups)[number].frozen = "changed the results when it was permuted"
    torch_plans = _with_the_rest(grouping.plans_of(in_torch, groups), matched) if matched else None
    _warn_of_channels_last(torch_plans or {})
    return Symmetry(SymmetryData(tuple(groups.values()), plans, torch_plans, tuple(target.extras)))


def _concrete(value: Any) -> Any:
    return np.zeros(value.shape, value.dtype) if isinstance(value, jax.ShapeDtypeStruct) else value


def _warn_of_unused(target: "Target", program: "Program", constants: set[str]) -> None:
    unused = [
        name
        for value, name in program.leaves.items()
        if not program.is_live(value) and name not in constants and target.leaves[name].shape
    ]
    if unused:
        warn(
            f"This call does not use {len(unused):,} of the model's tensors, such as {unused[0]}. "
            "They will not be permuted with the rest, so whatever does use them will break. Give "
            "inputs that use every layer, and call a Linen model with its running statistics."
        )


def _warn_of_one_step(program: "Program", has_idle_axes: bool) -> None:
    """In one step, a recurrent layer's state never meets the weights that it meets in the next."""
    for each in (program.types[value] for value in program.inputs):
        is_sequence = each.ndim == (3 if jax.numpy.issubdtype(each.dtype, np.inexact) else 2)
        if (is_sequence and each.shape[1] == 1) or (has_idle_axes and 1 in each.shape):
            warn(
                f"An input has the shape {each.shape}. If that is a sequence of one step, the "
                "groups may break the model on longer ones. Give at least two steps."
            )
            return


def _warn_of_channels_last(torch_plans: Mapping[str, TensorPlan]) -> None:
    """The proof runs the Flax model, so it cannot tell that a rule is missing."""
    from jaxdata.weights._symmetry.operations import POSITION

    for name, plan in torch_plans.items():
        digits = (digit for region in plan.regions for digit in region.digits)
        if any(
            x.group is not None and x.step == 1 and (x.axis, POSITION) in plan.frozen
            for x in digits
        ):
            warn(
                f"By these rules, {name} follows a flatten with the channels last, and torch "
                "usually has them first. If so, its permuted models will be broken: give that "
                "layer the rule checkpoints.flattened, and prove it with checkpoints.compare."
            )


def _plain_recipes(matched: "Match") -> dict[str, Any]:
    for recipe in matched.recipes.values():
        for name in matched.offer.derived.keys() & set(recipe.names):
            raise DataError(
                f"{name} is not stored as a plain weight ({matched.offer.derived[name].how}), so "
                "it cannot be permuted in torch's form. Restore the models, and permute those."
            )
    return matched.recipes


def _with_the_rest(plans: dict[str, TensorPlan], matched: "Match") -> dict[str, TensorPlan]:
    """A tied tensor moves with its twin, and an ignored one stays."""
    tensors = matched.offer.tensors
    moving = {tensors[name].identity: name for name in plans}
    twins = {name: moving.get(tensor.identity, "") for name, tensor in tensors.items()}
    twins |= matched.twins
    rest = {name: plans.get(twins[name], TensorPlan(x.shape)) for name, x in tensors.items()}
    ignored = [n for n in rest if n not in plans and twins[n] not in plans and rest[n].shape]
    if ignored := [name for name in ignored if is_float(tensors[name].dtype)]:
        warn(
            f"{len(ignored):,} ignored tensors, such as {ignored[0]}, will not be permuted with "
            "the rest, so any layer of torch's model that uses them will break."
        )
    return rest | plans


def _needs_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
