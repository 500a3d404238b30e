"""Takes the chosen layers' weights, activations and gradients from a Flax model.

It works on a copy in evaluation mode, so the model's random streams and statistics do not move.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.experimental import multihost_utils

from jaxdata._files.paths import natural_order
from jaxdata._loading.explicit_axes import across_shards
from jaxdata._tensors.given import from_torch, is_tensor
from jaxdata._util.fingerprint import fingerprint
from jaxdata.checkpoints._shared import module_outputs, target_of, without_variables
from jaxdata.errors import DataError, check_choice
from jaxdata.pythia._runs.choosing import check_globs, matches

Loss: TypeAlias = Callable[[Any, Any], Any]
"""A function of the model and a batch. It may return a tuple that starts with the loss."""

_POSITIONS = ("all", "last", "mean")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """Carries a Linen module through `jit`. Its fields need not be hashable."""

    module: linen.Module


class Probe:
    def __init__(self, globs: list[str], batch: Any, loss: Loss | None, positions: str) -> None:
        check_choice("positions", positions, _POSITIONS)
        if loss is not None and (batch is None or not callable(loss)):
            raise DataError("loss must be a function of (model, batch), and needs a batch.")
        self.globs, self.loss, self.positions = globs, loss, positions
        self.batch = _checked_batch(batch)
        self.kinds = ["activations"] * (batch is not None) + ["gradients"] * (loss is not None)
        self._linen: _Static | None = None
        self._activations, self._gradients = jax.jit(self._outputs), jax.jit(self._derivatives)
        self._order: list[str] = []

    def weights(self, model: Any) -> dict[str, Any]:
        return self.chosen("weights", _parameters_of(model), "The model")

    def activations(self, model: Any) -> dict[str, Any]:
        outputs = self._activations(*self._split(model), self.batch)
        return {name: outputs[name] for name in self._order}  # `jit` sorts a dict.

    def gradients(self, model: Any, batch: Any) -> dict[str, Any]:
        gradients = self._gradients(*self._split(model), _checked_batch(batch))
        return {name: gradients[name] for name in natural_order(gradients)}

    def chosen(self, kind: str, tree: Any, what: str) -> dict[str, Any]:
        """The arrays of a tree that the globs match, by dotted name."""
        arrays = _named(tree)
        check_globs(arrays, self.globs, what, functools.partial(matches, kind))
        return {name: arrays[name] for name in natural_order(arrays) if self._wants(kind, name)}

    def _wants(self, kind: str, name: str) -> bool:
        return any(matches(kind, name, glob) for glob in self.globs)

    @staticmethod
    def on_host(arrays: Mapping[Any, Any], *, keep: bool = True) -> dict[str, np.ndarray]:
        """Copies arrays to the host, so they stay valid when the next step donates its buffers.

        Every host must call it. With `keep=False`, a host holds only one array at a time.
        """
        for array in arrays.values() if keep else ():
            if isinstance(array, jax.Array) and array.is_fully_addressable:
                array.copy_to_host_async()
        copies = {}
        for name, array in arrays.items():
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                array = multihost_utils.process_allgather(array, tiled=True)
            if keep:
                copies[name] = np.array(array)
        return copies

    def batch_fingerprint(self) -> str | None:
        arrays = self.on_host(dict(enumerate(jax.tree.leaves(self.batch))))
        # Loaders give int32 where NumPy gives int64, and JAX computes the same from both.
        narrow = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays.values()]
        return None if self.batch is None else fingerprint(narrow)

    def _split(self, model: Any) -> tuple[Any, ...]:
        """What the model is made of: its structure, its parameters, and its other state."""
        if isinstance(model, nnx.Module):
            return nnx.split(model, nnx.Param, ...)
        module, variables = _linen_parts(model)
        if module is None:
            raise DataError(
                f"Activations and gradients need a Flax model to call, and this is a "
                f"{type(model).__name__}. Give an NNX module, (Linen module, variables), or a "
                "TrainState. In a torch loop, leave out batch and loss, and give record the "
                "activations and gradients themselves."
            )
        if self._linen is None or self._linen.module != module:
            self._linen = _Static(module)
        others = {name: each for name, each in variables.items() if name != "params"}
        return self._linen, variables["params"], others

    def _outputs(self, structure: Any, parameters: Any, rest: Any, batch: Any) -> dict[str, Any]:
        make = functools.partial(_merged, structure, parameters, rest)
        outputs = module_outputs(make, lambda model: (self.loss or _call)(model, batch))
        if not outputs:
            raise DataError(
                "No module of the model returned a floating-point array, so there are no "
                "activations. Make loss call the model, or leave out batch."
            )
        # A glob may name only a parameter, such as a table of positions, which has no output.
        self._order = [name for name in outputs if self._wants("activations", name)]
        if not self._order:
            check_globs(outputs, self.globs, "The model's call", lambda *_: False)
        return {name: pooled(outputs[name], self.positions) for name in self._order}

    def _derivatives(self, structure: Any, parameters: Any, rest: Any, batch: Any) -> Any:
        def loss(parameters: Any) -> Any:
            assert self.loss is not None
            value = self.loss(_merged(structure, parameters, rest), batch)
            value = value[0] if isinstance(value, tuple) else value
            if getattr(value, "shape", None) != ():
                got = getattr(value, "shape", type(value).__name__)
                raise DataError(f"loss must return one number, not {got}. Take its mean.")
            return value

        return self.chosen("gradients", jax.grad(loss)(parameters), "The model")


def _checked_batch(batch: Any) -> Any:
    for leaf in jax.tree.leaves(batch):
        is_array = isinstance(leaf, jax.Array) or (
            isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSU"
        )
        if not is_array:
            raise DataError(
                f"A batch must be a NumPy or JAX array of numbers, or a tuple or dict of them, and "
                f"this one holds a {type(leaf).__name__}. Convert it, and pass flags in loss."
            )
    # The loop may reuse the memory of a NumPy batch, and its step may donate a JAX one.
    return jax.tree.map(lambda leaf: leaf.copy(), batch)


def _linen_parts(model: Any) -> tuple[linen.Module | None, Any]:
    """The module and its variables, from a pair, a bound module or a `TrainState`."""
    if hasattr(model, "apply_fn") and hasattr(model, "params"):
        variables = dict(model.params) if "params" in model.params else {"params": model.params}
        if getattr(model, "batch_stats", None):
            variables["batch_stats"] = model.batch_stats
        module = getattr(model.apply_fn, "__self__", None)
    elif isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], linen.Module):
        module, variables = model[0], model[1] if "params" in model[1] else {"params": model[1]}
    else:
        module, variables = without_variables(model, None)
    return module if variables and isinstance(module, linen.Module) else None, variables


def is_torch_module(model: Any) -> bool:
    """Whether `model` is a torch module or a class of one. This does not import torch."""
    kind, torch = model if isinstance(model, type) else type(model), sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.nn.Module)


def _parameters_of(model: Any) -> Any:
    if is_torch_module(model):
        return dict(model.named_parameters())
    if isinstance(model, nnx.Module):
        return nnx.state(model, nnx.Param)
    variables = _linen_parts(model)[1]
    if variables is None and isinstance(model, linen.Module):
        raise DataError("A Linen module holds no weights. Give (module, variables).")
    return variables or model


def _named(tree: Any) -> dict[str, Any]:
    """Flattens a tree to dotted names, without Linen's `params.`, so they match module names."""
    if isinstance(tree, Mapping) and not isinstance(tree, nnx.State) and "params" in tree:
        tree = tree["params"]
    if isinstance(tree, dict) and "torch" in sys.modules:
        tree = jax.tree.map(lambda leaf: from_torch(leaf) if is_tensor(leaf) else leaf, tree)
    return {name: leaf.value for name, leaf in target_of(tree).leaves.items()}


def _merged(structure: Any, parameters: Any, rest: Any) -> Any:
    if isinstance(structure, _Static):
        return structure.module.bind({"params": parameters, **rest})
    model = nnx.merge(structure, parameters, rest, copy=True)
    model.eval()
    return model


def _call(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        try:
            return model(**batch)
        except TypeError as error:
            error.add_note(
                "A dict as batch is passed to the model as keywords. Give just the model's input, "
                "or a loss(model, batch) that takes the dict."
            )
            raise
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def pooled(output: Any, positions: str) -> Any:
    """Keeps all positions, the last, or their mean. Positions are all but the outer two axes."""
    if positions == "all" or output.ndim < 3:
        return output

    def pool(output: jax.Array) -> jax.Array:
        if positions == "last":
            return output[(slice(None), *[-1] * (output.ndim - 2))]
        return output.mean(tuple(range(1, output.ndim - 1)), dtype=jnp.float32)

    if not isinstance(output, jax.Array):
        return pool(output)
    # The model may have made this output with other axis types than its caller has.
    mesh = jax.typeof(output).sharding.mesh
    with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        return across_shards(pool, lambda *_: (), output)
