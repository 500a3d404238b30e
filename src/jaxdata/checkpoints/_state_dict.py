"""Finds the weights among all that a training script saves."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata.errors import DataError, warn
from jaxdata.storage.pickles import LazyArray, Record
from jaxdata.storage.tensors import InMemory, Lazy

_NOT_WEIGHTS = re.compile(
    r"(?<![a-z])(optimizer|(opt|optims?|schedulers?|scaler|rng|random|callbacks|loops)(?![a-z]))",
    re.IGNORECASE,
)
_OTHER_TENSOR = re.compile(r"torch\.(_utils\._rebuild|.*Tensor$)")
_DEEPEST, _MOST_ITEMS = 64, 10_000_000


def state_dict_in(saved: object, path: str, key: str | None) -> dict[str, Lazy]:
    leaves = list(_leaves(saved, path))
    if key is None:
        key = _only_key([keys for keys, value in leaves if _is_weight(keys, value)], path)
    tensors: dict[str, Lazy] = {}
    others = []
    for keys, value in leaves:
        name = ".".join(keys)
        if key and not name.startswith(f"{key}."):
            continue
        name = name.removeprefix(f"{key}.") if key else name
        if isinstance(value, Record) and _OTHER_TENSOR.match(value.name):
            raise DataError(
                f"{path}: {name!r} is a sparse, quantized or distributed tensor ({value.name}). "
                "Save it as a plain one."
            )
        if (tensor := _as_tensor(value)) is None:
            others.append(name)
        elif tensors.setdefault(name or "tensor", tensor) is not tensor:
            raise DataError(f"{path} has two tensors named {name!r}. Choose a part with key.")
    if not tensors:
        top = ", ".join(repr(name) for name in dict.fromkeys(keys[0] for keys, _ in leaves if keys))
        under = f" under the key {key!r}" if key else ""
        raise DataError(f"{path} has no tensors{under}. Its keys are: {top[:500] or 'none'}.")
    if others:
        warn(
            f"{path}: {len(others)} values are no tensors and are left out, such as {others[0]!r}."
        )
    return tensors


def _as_tensor(value: object) -> Lazy | None:
    if isinstance(value, Lazy):
        return value
    try:
        array = value.array() if isinstance(value, LazyArray) else value
    except Exception:  # An array of objects, as among the arguments of a run.
        return None
    return (
        InMemory(array) if isinstance(array, np.ndarray) and array.dtype.kind in "biufc" else None
    )


def _is_weight(keys: tuple[str, ...], value: object) -> bool:
    """Not a loss, a random state, or the moments of an optimizer."""
    tensor = _as_tensor(value)
    is_other = isinstance(value, Record) and _OTHER_TENSOR.match(value.name)
    suspect = keys[:-1] if "." in "".join(keys[-1:]) else keys  # A layer may have any name.
    return bool(
        (is_other or (tensor and tensor.shape)) and not any(map(_NOT_WEIGHTS.search, suspect))
    )


def _only_key(weights: list[tuple[str, ...]], path: str) -> str:
    parents = list(dict.fromkeys(".".join(keys[:-1]) for keys in weights))
    if len(parents) > 1:
        listed = ", ".join(repr(parent) if parent else "its top level" for parent in parents[:20])
        raise DataError(
            f"{path} holds several sets of tensors: {listed}. Choose one with key (--key), or all "
            "of them with key=''."
        )
    return parents[0] if parents else ""


def _leaves(saved: object, path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    pending: list[tuple[tuple[str, ...], Any, frozenset[int]]] = [((), saved, frozenset())]
    for _ in range(_MOST_ITEMS):
        if not pending:
            return
        keys, value, above = pending.pop()
        if len(keys) > _DEEPEST:
            break
        children = None if id(value) in above else _children(value)
        if children is None:
            yield keys, value
        else:
            above |= {id(value)}
            pending += [((*keys, str(k)), v, above) for k, v in reversed(children)]
    raise DataError(f"{path} is nested too deeply or widely to be a checkpoint. Save a state dict.")


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple) and any(
        isinstance(v, Lazy | Mapping | Record) for v in value
    ):
        return list(enumerate(value))
    if isinstance(value, Record):
        return _module_tensors(value, 0) or list(value.items.items()) or None
    return None


def _module_tensors(module: Any, depth: int) -> list[tuple[str, Any]]:
    """What `state_dict()` would give, for a module that was pickled whole."""
    state = module.state if isinstance(module, Record) else None
    if not isinstance(state, dict) or "_modules" not in state or depth > _DEEPEST:
        return []
    passing = state.get("_non_persistent_buffers_set", ())
    own = {**state["_parameters"], **state["_buffers"]}
    found = [(k, v) for k, v in own.items() if v is not None and k not in passing]
    for name, child in state["_modules"].items():
        found += [(f"{name}.{key}", value) for key, value in _module_tensors(child, depth + 1)]
    return found
