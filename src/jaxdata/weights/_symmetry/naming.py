"""Takes parameters in any form apart by name, and finds the plan of each."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata import checkpoints
from jaxdata._loading.source import BaseSource
from jaxdata._tensors.given import is_tensor
from jaxdata.errors import DataError
from jaxdata.weights._symmetry.structure import Plans, SymmetryData

Shapes: TypeAlias = Mapping[str, Sequence[int]]


def taken_apart(params: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """The arrays, and a function that puts others in their places."""
    if isinstance(params, str | os.PathLike):
        params = checkpoints.read(params)
    if isinstance(params, checkpoints.Checkpoint):
        return dict(params), dict
    if isinstance(params, dict) and all(
        isinstance(key, str) and (is_tensor(each) or hasattr(each, "__array_namespace__"))
        for key, each in params.items()
    ):
        return dict(params), type(params)  # As a JAX tree, it would come back sorted.
    if isinstance(params, BaseSource):
        raise DataError("This source is made from a zoo. Give the zoo itself, and split it after.")
    if isinstance(params, dict) and (keys := list(filter(_holds_tensors, params.items()))):
        raise DataError(
            f"This dict holds more than a state dict. Give the part with the weights, such as "
            f"[{keys[0][0]!r}], or the file's path."
        )
    if hasattr(params, "state_dict"):
        raise DataError("The parameters are a torch module. Give its state_dict().")
    if hasattr(params, "shape"):
        raise DataError("The parameters are one array. If it holds tokens, give their tokenizer.")
    from jaxdata.checkpoints._shared import target_of

    target = target_of(params)
    return {name: leaf.value for name, leaf in target.leaves.items()}, target.build


def _holds_tensors(item: tuple[Any, Any]) -> bool:
    return isinstance(item[1], dict) and any(map(is_tensor, item[1].values()))


def is_flat(params: Any) -> bool:
    """Whether they have the form of torch's: a file, or a dict of arrays that does not nest."""
    return isinstance(params, str | os.PathLike | checkpoints.Checkpoint) or (
        isinstance(params, dict) and all(hasattr(each, "shape") for each in params.values())
    )


def plans_by_name(data: SymmetryData, shapes: Shapes, flat: bool) -> Plans:
    """Those of the naming that fits best. If torch's and Flax's both do, the form decides."""
    without_collection = {name.removeprefix("params."): plan for name, plan in data.flax.items()}

    def fit(plans: Plans) -> tuple[int, int, bool]:
        shared = plans.keys() & shapes.keys()
        alike = sum(plans[name].shape == tuple(shapes[name]) for name in shared)
        return len(shared), alike, bool(shared) and (plans is data.torch) == flat

    return max([data.flax, without_collection, data.torch or {}], key=fit)


def plans_for(
    data: SymmetryData, shapes: Shapes, flat: bool, where: str, *, trained_only: bool = False
) -> Plans:
    """Those of the tensors that move. To leave one behind would change the model."""
    plans = plans_by_name(data, shapes, flat)
    for name, shape in shapes.items():
        if name not in plans and name not in data.others and np.prod(shape) > 1:
            fix = "rules" if data.torch is None else "one such checkpoint as like"
            raise DataError(
                f"{where}: {name!r} is unknown to this symmetry. Give the parameters of the model "
                f"that it was derived from. For torch's names, derive it with {fix}."
            )
        if name in plans and plans[name].regions and tuple(shape) != plans[name].shape:
            raise DataError(
                f"{where}: {name!r} has the shape {tuple(shape)}, not {plans[name].shape}. "
                "Give one model like that of the symmetry; for a batch, use jax.vmap."
            )
    for name, plan in plans.items():
        if plan.regions and name not in shapes and (plan.is_trained or not trained_only):
            raise DataError(
                f"{where}: {name!r} is missing, and must be permuted with the rest. Include it, or "
                "keep only the groups that do not need it: symmetry.only(parameters or tokenizer). "
                "For an optimizer's moments, give align the model as by."
            )
    return {name: plan for name, plan in plans.items() if plan.regions and name in shapes}
