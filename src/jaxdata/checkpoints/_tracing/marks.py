"""Traces a model to a jaxpr in which each module's call is marked."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from jax.ad_checkpoint import checkpoint_name

from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._tracing.values import leaves

ENTER, INPUT, OUTPUT, LEAVE = (f"jaxdata {each}" for each in ("enter", "input", "output", "leave"))


def marked_jaxpr(
    target: Target,
    state: Mapping[str, Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    in_eval_mode: bool,
) -> tuple[Any, list[Any], list[str]]:
    """The jaxpr, the arrays among the inputs, and the keys of the outputs.

    The jaxpr takes the model's leaves, and then those arrays.
    With `jit` disabled, `scan` is a Python loop, so that each of its layers is a call of its own.
    """
    given, structure = jax.tree.flatten((args, kwargs))
    places = [at for at, each in enumerate(given) if isinstance(each, np.ndarray | jax.Array)]

    outputs: dict[str, Any] = {}

    def run(parameters: list[Any], arrays: list[Any]) -> Any:
        traced = dict(zip(places, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(
            structure, [traced.get(*each) for each in enumerate(given)]
        )
        model = target.build({**state, **dict(zip(target.leaves, parameters, strict=True))})
        if isinstance(target.model, linen.Module):
            result = target.model.apply(
                model, *args, rngs=jax.random.key(0), mutable=True, **kwargs
            )[0]
        else:
            if in_eval_mode and isinstance(model, nnx.Module):
                model.eval()
            result = model(*args, **kwargs)
        outputs.update(_arrays_in(result))
        return list(outputs.values())

    dtypes = [jax.dtypes.canonicalize_dtype(leaf.value.dtype) for leaf in target.leaves.values()]
    shapes = map(jax.ShapeDtypeStruct, (leaf.shape for leaf in target.leaves.values()), dtypes)
    arrays = [jax.numpy.asarray(given[at]) for at in places]
    with _marking(target), jax.disable_jit(), jax.default_matmul_precision("highest"):
        return jax.make_jaxpr(run)(list(shapes), arrays), arrays, list(outputs)


def _arrays_in(tree: Any) -> dict[str, Any]:
    """By the same dotted keys as in a trace. A dict keeps its order, where JAX would sort it."""
    arrays: dict[str, Any] = {}
    for key, node in leaves(tree):
        found = jax.tree.leaves_with_path(node, is_leaf=lambda each: isinstance(each, nnx.Pytree))
        for path, each in found:
            is_array = isinstance(each, jax.Array | np.ndarray)
            if is_array and not jax.numpy.issubdtype(each.dtype, jax.dtypes.extended):
                arrays[key + jax.tree_util.keystr(path)] = each
    return arrays


def _marked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The marks say nothing of which module this is, since `scan` and `remat` work on copies."""
    checkpoint_name(np.zeros(()), ENTER)
    checkpoint_name([*_arrays_in([args, list(kwargs.values())]).values()], INPUT)
    result = function(*args, **kwargs)
    checkpoint_name([*_arrays_in(result).values()], OUTPUT)
    checkpoint_name(np.zeros(()), LEAVE)
    return result


@contextlib.contextmanager
def _marking(target: Target) -> Iterator[None]:
    """Linen can intercept calls. For others, each class's `__call__` is wrapped meanwhile."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        call = functools.partial(_marked, method) if context.method_name == "__call__" else method
        return call(*args, **kwargs)

    def wrapped(method: Any) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return _marked(functools.partial(method, self), *args, **kwargs)

        return call

    kinds = {type(each) for each in target.layers.values() if not isinstance(each, linen.Module)}
    owners = {next((k for k in kind.__mro__ if "__call__" in vars(k)), None) for kind in kinds}
    with contextlib.ExitStack() as stack:
        stack.enter_context(linen.intercept_methods(intercept))
        for owner in filter(None, owners):
            if inspect.isfunction(method := vars(owner)["__call__"]):
                stack.callback(type.__setattr__, owner, "__call__", method)
                type.__setattr__(owner, "__call__", wrapped(method))
        yield
