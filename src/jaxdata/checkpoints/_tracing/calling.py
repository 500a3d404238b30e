"""Calls a JAX model on the inputs that torch had, and gives the program of that call."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import linen, nnx

from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints._matching.models import arrays_of, linen_target, target_of
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._placing import other_state
from jaxdata.checkpoints._tracing.marks import marked_jaxpr
from jaxdata.checkpoints._tracing.program import Program
from jaxdata.checkpoints._tracing.trace import Trace
from jaxdata.errors import DataError

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def without_variables(model: Any, variables: Any) -> tuple[Any, Any]:
    """Takes a Linen module's variables out of `(module, variables)`, or out of a bound module."""
    if isinstance(model, linen.Module) and model.scope is not None:
        return model.unbind()
    is_pair = isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], linen.Module)
    if is_pair and isinstance(model[1], Mapping) and "params" in model[1]:
        return model
    return model, variables


def traced_model(
    like: Any,
    trace: Trace | None,
    inputs: tuple[Any, ...],
    *,
    variables: Any = None,
    in_eval_mode: bool = False,
) -> tuple[Target, Program]:
    """With no `inputs`, the trace's are taken: as they are, or with channels last."""
    known = None if isinstance(like, linen.Module) else target_of(like)
    model, examples = (known.model, known.inputs) if known else (like, ())
    if not callable(model):
        raise DataError(f"The model is a {type(model).__name__}, which cannot be called.")
    errors = []
    for args, kwargs in (
        _arrangements(model, examples, trace)
        if trace and not inputs
        else [(inputs or examples, {})]
    ):
        try:
            target = known or linen_target(model, *args, **kwargs)
            if variables is not None:
                arrays_of(target, variables)
            state = other_state(target, None)
            jaxpr, arrays, keys = marked_jaxpr(target, state, args, kwargs, in_eval_mode)
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
        else:
            return target, Program(jaxpr, list(target.leaves), arrays, keys)
    what, fix = (
        ("these inputs", "Fix it, or them")
        if inputs
        else ("torch's inputs", "Give its own inputs after it")
    )
    cause = f"{type(errors[0]).__name__}: {str(errors[0]).strip().splitlines()[:1]}"
    raise DataError(
        f"The model cannot be traced under jax.jit on {what} ({cause:.400}). {fix}."
    ) from errors[0]


def _arrangements(model: Any, examples: tuple[Any, ...], trace: Trace) -> list[Arguments]:
    """Ways to call the model. Unknown keywords become positional, or are dropped if flags."""
    names = inspect.signature(type(model).__call__).parameters
    kwargs = {key: value for key, value in trace.kwargs.items() if key in names}
    others = (
        x for key, x in trace.kwargs.items() if key not in names and isinstance(x, np.ndarray)
    )
    args = (*trace.args, *others)
    # A Linen model's example inputs may end in flags, such as `train`.
    forms = [((*args, *examples[len(args) + len(kwargs) :]), kwargs)]
    if any(map(_has_channels, jax.tree.leaves((args, kwargs)))):
        last = jax.tree.map(lambda x: np.moveaxis(x, 1, -1) if _has_channels(x) else x, forms[0])
        is_flax = isinstance(model, nnx.Module | linen.Module)
        forms.insert(0 if is_flax and _has_channels_first(trace) else 1, last)
    return forms


def _has_channels(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 2 and is_float(value.dtype)


def _has_channels_first(trace: Trace) -> bool:
    """A sequence may well be (batch, time, features), unless it goes straight into a Conv1d."""
    given = {each.identity for each in trace.calls[0].inputs.values()}
    return any(
        call.kind in ("Conv2d", "Conv3d")
        or (call.kind == "Conv1d" and any(x.identity in given for x in call.inputs.values()))
        for call in trace.calls
    )
