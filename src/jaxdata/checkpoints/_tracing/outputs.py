"""The outputs of a Flax model's modules.

Outputs are marked in the model's jaxpr and then computed from it. A hook could not carry them out
of `scan` or `remat`.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.ad_checkpoint import checkpoint_name

from jaxdata._loading.explicit_axes import across_shards
from jaxdata._loading.rows.trees import dotted
from jaxdata.checkpoints._tracing.program import Operation, Program, Value
from jaxdata.checkpoints._tracing.values import leaves

_MARK = "jaxdata output of "
_PATH = "_jaxdata_path"
_WHOLE_MODEL = "output"


def module_outputs(make: Callable[[], Any], call: Callable[[Any], object]) -> dict[str, jax.Array]:
    """Each module's first floating-point output by its path, in the order in which calls end.

    A module that is called several times, as by `scan`, has `path#0`, `path#1` and so on. The
    model's own output is left out, unless it is the only one. Then it is named `output`.

    Use this under `jit`, which drops the work for outputs that are not wanted.

    Args:
        make: Returns a bound Linen module, or an NNX module that may be changed.
        call: Runs that model.
    """

    def run() -> None:
        with _marking(model := make()):
            call(model)

    with jax.disable_jit():  # Then `scan` is a Python loop.
        program = _MarkedProgram(jax.make_jaxpr(run)())
    values = program.constants | program.run(program.operations, program.constants.__getitem__)
    marked = {path: calls for path, calls in program.marked.items() if path}
    marked = marked or {_WHOLE_MODEL: program.marked[""]}
    return {
        f"{path}#{number}" if len(calls) > 1 else path: values[value]
        for path, calls in marked.items()
        for number, value in enumerate(calls)
    }


class _MarkedProgram(Program):
    def __init__(self, jaxpr: Any) -> None:
        self.marked: dict[str, list[Value]] = collections.defaultdict(list)
        super().__init__(jaxpr, [], [], [])

    def _follow(self, mark: str, values: list[Value]) -> None:
        if mark.startswith(_MARK):
            self.marked[mark.removeprefix(_MARK)] += values

    def segment(self, wanted: Iterable[Value], known: Container[Value]) -> list[Operation]:
        marked = [value for calls in self.marked.values() for value in calls]
        return super().segment([*wanted, *marked], known)


def _mark(path: str | None, module: Any, result: Any) -> None:
    arrays = (each for _, each in leaves(result) if isinstance(each, jax.Array))
    first = next((each for each in arrays if jnp.issubdtype(each.dtype, jnp.floating)), None)
    if path is not None and first is not None:
        checkpoint_name(_with_heads_joined(module, first), _MARK + path)


def _with_heads_joined(module: Any, output: jax.Array) -> jax.Array:
    """Attention's projections have an axis of heads, which would be taken for one of positions."""
    features: Any = None
    if isinstance(module, nnx.LinearGeneral | linen.DenseGeneral):
        features = module.features if isinstance(module, linen.Module) else module.out_features
    if not isinstance(features, Sequence) or len(features) < 2:
        return output
    shape = (*output.shape[: -len(features)], -1)
    return across_shards(lambda output: output.reshape(shape), lambda *_: (), output)


@contextlib.contextmanager
def _marking(model: Any) -> Iterator[None]:
    """Linen can intercept calls. For NNX, each class's `__call__` is wrapped meanwhile."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        if context.method_name == "__call__" and context.module.scope is not None:
            _mark(dotted(context.module.path), context.module, result)
        return result

    def wrapped(owner: type, method: Any) -> Callable[..., Any]:
        @functools.wraps(method, updated=())
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            # Under a decorator such as `nnx.jit`, the method is an object and not a function.
            bound = method.__get__(self, type(self)) if hasattr(method, "__get__") else method
            result = bound(*args, **kwargs)
            if _owner(type(self)) is owner:  # And not a call through `super()`.
                _mark(vars(self).get(_PATH), self, result)
            return result

        return call

    with contextlib.ExitStack() as stack:
        if isinstance(model, linen.Module):
            stack.enter_context(linen.intercept_methods(intercept))
        modules = [] if isinstance(model, linen.Module) else list(nnx.iter_modules(model))
        for path, module in modules:
            setattr(module, _PATH, dotted(path))  # It stays on the copies that transforms make.
        for owner in filter(None, {_owner(type(module)) for _, module in modules}):
            method = vars(owner)["__call__"]
            stack.callback(type.__setattr__, owner, "__call__", method)
            type.__setattr__(owner, "__call__", wrapped(owner, method))
        yield


def _owner(kind: type) -> type | None:
    return next((each for each in kind.__mro__ if "__call__" in vars(each)), None)
