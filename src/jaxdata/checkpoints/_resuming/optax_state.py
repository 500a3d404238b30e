"""An Optax state, seen as moments that each belong to a parameter of the model, and counts."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata.checkpoints import _placing
from jaxdata.checkpoints._matching.models import target_of
from jaxdata.checkpoints._matching.target import Leaf, Place, Target
from jaxdata.checkpoints._resuming.naming import Named
from jaxdata.checkpoints._resuming.torch_optimizer import ADAM, MOMENTUM
from jaxdata.checkpoints._rules.recipes import Constant, Recipe
from jaxdata.errors import DataError

# States go by the names of their classes, of which Optax does not export all.
_KINDS = {"ScaleByAdamState": ADAM, "TraceState": MOMENTUM}
_MOMENTS: dict[str, dict[str, str | None]] = {
    "ScaleByAdamState": {"mu": "exp_avg", "nu": "exp_avg_sq"},
    "TraceState": {"trace": "momentum_buffer"},
    "MultiStepsState": {"acc_grads": None},
}
_SCHEDULES = dict.fromkeys(
    ("ScaleByScheduleState", "WrappedScheduleState", "WeightDecaySchedule"), "count"
) | {"ConditionallyMaskState": "step", "ConditionallyTransformState": "step"}
_COUNTS = {
    "InjectHyperparamsState": "count",
    "InjectStatefulHyperparamsState": "count",
    "MultiStepsState": "gradient_step",
    **_SCHEDULES,
}
_STARTS_AS = {"mini_step": 0, "notfinite_count": 0, "total_notfinite": 0, "last_finite": 1}
_WRAPPERS = ("MaskedState", "PartitionState", "ApplyIfFiniteState", "ZeroNansState")


@dataclasses.dataclass(frozen=True)
class MomentLeaf:
    parameter: str
    """The name of the model's parameter that it belongs to."""
    moment: str | None
    """torch's name for it, if torch has such a thing."""
    kind: str | None


class OptaxState:
    """The state of an `nnx.Optimizer` or of a transformation, or a state itself.

    Attributes:
        transformation: None if only its state was given.
        nodes: The state of each transformation that has arrays, by its place.
        moments: By the name of the leaf.
    """

    def __init__(self, optimizer: Any, model: Target) -> None:
        self._optimizer, self._model = optimizer, model
        self.transformation, self._state, self._initialize = _opened(optimizer, model)
        has_arrays = bool(jax.tree.leaves(self._state))
        empty = Target(None, {}, {}, lambda _: self._state)
        self._target = target_of(self._state) if has_arrays else empty
        self.nodes: dict[Place, Any] = {}
        self.moments: dict[str, MomentLeaf] = {}
        for place, node in self._target.layers.items():
            is_state = hasattr(node, "_fields") and type(node).__module__.startswith("optax")
            if is_state and place in self._target.inside:
                self.nodes[place] = node
                for field, moment in _MOMENTS.get(type(node).__name__, {}).items():
                    self._add_moments((*place, field), moment, _KINDS.get(type(node).__name__))

    def _add_moments(self, place: Place, moment: str | None, kind: str | None) -> None:
        leaves = self._model.leaves
        for inner, name in self._target.inside.get(place, {}).items():
            parameter = inner if inner in leaves else f"params.{inner}"
            shape = self._target.leaves[name].shape
            if parameter not in leaves or leaves[parameter].shape != shape:
                raise DataError(
                    f"The optimizer has a moment of shape {shape} for {inner}, and the model has "
                    "no such parameter. Give the model that the optimizer was made for."
                )
            self.moments[name] = MomentLeaf(parameter, moment, kind)

    @property
    def trained(self) -> set[str]:
        """The parameters that have moments."""
        return {each.parameter for each in self.moments.values() if each.moment}

    @property
    def has_step(self) -> bool:
        """Whether anything counts steps, if only for the user to read."""
        return isinstance(self._optimizer, nnx.Optimizer) or bool(self.places_of(*_COUNTS))

    @property
    def unknown(self) -> list[str]:
        """The classes of the Optax states for which torch has no counterpart."""
        known = {*_MOMENTS, *_COUNTS, *_WRAPPERS}
        return sorted({type(node).__name__ for node in self.nodes.values()} - known)

    @property
    def schedules(self) -> list[Place]:
        return self.places_of(*_SCHEDULES)

    def places_of(self, *classes: str) -> list[Place]:
        return [place for place, node in self.nodes.items() if type(node).__name__ in classes]

    def read(self, recipes: Mapping[str, Recipe], stepped: Named, mesh: Any) -> dict[str, Any]:
        """An array for each moment. Those with no recipe are zero."""
        mesh, arrays = _placing.current_mesh(mesh), dict[str, Any]()
        for moment in dict.fromkeys(each.moment for each in self.moments.values()):
            own = {n: each.parameter for n, each in self.moments.items() if each.moment == moment}
            leaves = {name: self._placed(name, mesh) for name in own}
            tensors = {n: each.state[moment] for n, each in stepped.items() if moment in each.state}
            known = recipes if tensors else {}
            made = {n: known.get(own[n], Constant((), leaves[n].shape)) for n in own}
            arrays |= _placing.parameters(made, tensors, leaves, mesh)
        return arrays

    def _placed(self, name: str, mesh: Any) -> Leaf:
        """A moment's leaf, with its own sharding or else its parameter's."""
        leaf, parameter = self._target.leaves[name], self.moments[name].parameter
        sharding = _placing.sharding_of(parameter, self._model.leaves[parameter], mesh)
        if _is_placed(leaf.value):
            sharding = _placing.sharding_of(name, leaf, getattr(sharding, "mesh", mesh))
        return Leaf(
            leaf.place, jax.ShapeDtypeStruct(leaf.shape, leaf.value.dtype, sharding=sharding)
        )

    def build(
        self, moments: dict[str, jax.Array], carried: Collection[str], adam_step: int, step: int
    ) -> Any:
        """A new optimizer of the kind that was given, which shares no array with that one.

        An Adam that has none of the `carried` parameters is new, and so counts from 0.
        """
        shardings = (each.sharding for each in moments.values())
        mesh = next((each.mesh for each in shardings if isinstance(each, NamedSharding)), None)

        def placed(value: Any, like: Any) -> jax.Array:
            sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec())
            return jax.device_put(np.asarray(value, like.dtype), sharding)

        arrays = {name: leaf.value for name, leaf in self._target.leaves.items()} | moments
        made = set(map(id, moments.values()))
        for place, node in self.nodes.items():
            kind = type(node).__name__
            values = {field: _STARTS_AS[field] for field in node._fields if field in _STARTS_AS}
            if kind in _COUNTS:
                values[_COUNTS[kind]] = step
            elif _KINDS.get(kind) == ADAM:
                own = self._target.inside.get((*place, "mu"), {}).values()
                is_old = any(self.moments[name].parameter in carried for name in own)
                values["count"] = adam_step if is_old else 0
            for field, value in values.items():
                name = ".".join((*place, field))
                arrays[name] = placed(value, arrays[name])
                made.add(id(arrays[name]))
        state = self._completed(self._target.build(arrays), made)
        if not isinstance(self._optimizer, nnx.Optimizer):
            return state
        optimizer = nnx.clone(self._optimizer)
        optimizer.opt_state = nnx.data(state)
        optimizer.step = jax.tree.map(lambda like: placed(step, like), optimizer.step)
        return optimizer

    def _completed(self, state: Any, made: set[int]) -> Any:
        """Copies the other leaves, or computes just those if they are abstract."""
        leaves, structure = jax.tree.flatten(state)
        abstract = [at for at, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)]
        values = {
            at: jnp.copy(x)
            for at, x in enumerate(leaves)
            if isinstance(x, jax.Array) and id(x) not in made
        }
        if abstract:
            if (initialize := self._initialize) is None:
                raise DataError(
                    "The Optax state is abstract, and has values that torch does not, such as "
                    "injected hyperparameters. Give the transformation itself, or a real state."
                )
            values |= jax.jit(lambda: {at: jax.tree.leaves(initialize())[at] for at in abstract})()
        return jax.tree.unflatten(structure, [values.get(at, x) for at, x in enumerate(leaves)])


def _is_placed(value: Any) -> bool:
    """Whether its sharding was chosen on purpose, and is not just JAX's default."""
    sharding = getattr(value, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return isinstance(sharding.mesh, Mesh) or any(sharding.spec)
    return sharding is not None and getattr(value, "committed", True)


def _opened(optimizer: Any, model: Target) -> tuple[Any, Any, Callable[[], Any] | None]:
    """The transformation if it is known, the state, and a function that makes a new state."""
    is_nnx = isinstance(optimizer, nnx.Optimizer)
    transformation = optimizer.tx if is_nnx else optimizer
    if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
        if not isinstance(optimizer, tuple | list):
            raise DataError(
                "optimizer must be an nnx.Optimizer, an Optax state or an Optax transformation, "
                f"not {type(optimizer).__name__}. Of a TrainState, give the tx or the opt_state."
            )
        return None, optimizer, None

    def initialize() -> Any:
        zeros = {n: jnp.zeros(leaf.shape, leaf.value.dtype) for n, leaf in model.leaves.items()}
        new = model.build(zeros)
        if isinstance(new, nnx.Module):
            return transformation.init(nnx.state(new, optimizer.wrt if is_nnx else nnx.Param))
        if isinstance(model.model, linen.Module):
            return transformation.init(new["params"])
        return transformation.init(jax.tree.map(lambda x: x if _is_trainable(x) else None, new))

    return transformation, optimizer.opt_state if is_nnx else jax.eval_shape(initialize), initialize


def _is_trainable(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)
