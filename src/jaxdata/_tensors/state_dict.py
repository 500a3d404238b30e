"""Finds the weights among all that a training script saves."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata._tensors.pickles.placeholders import LazyArray, Placeholder
from jaxdata._util import limits
from jaxdata._util.parsing import Unsupported, expect, parsing, validated
from jaxdata.errors import DataError, warn

_NOT_WEIGHTS = re.compile(
    r"(?<![a-z])(optimizer|(opt|optims?|schedulers?|scaler|rng|random|callbacks|loops)(?![a-z]))",
    re.IGNORECASE,
)
_OTHER_TENSOR = re.compile(r"torch\.(_utils\._rebuild|.*Tensor$)")


class Saved(NamedTuple):
    """What the reader of a checkpoint format returns."""

    tree: Any
    """Tensors, with anything else that was saved around them."""
    layout: str | None = "torch"
    config: dict[str, Any] | None = None
    """The model's `config.json`, where the checkpoint itself stores it."""
    default_key: str | None = None
    """The part of the tree to read if the user names none. None looks for the one state dict."""
    parts: tuple[str, ...] = ()
    """The paths of the shards or items that it is made of."""


def state_dict_in(saved: object, path: str, key: str | None) -> dict[str, Lazy]:
    """The tensors under `key`, by dotted name. With None, those of the only state dict."""
    return find_state_dict(saved, path, key)[1]


def find_state_dict(saved: object, path: str, key: str | None) -> tuple[str, dict[str, Lazy]]:
    """Like `state_dict_in`, but also returns the key that the tensors are under."""
    with parsing(path, "a checkpoint"):
        return _find_state_dict(saved, path, key)


def _find_state_dict(saved: object, path: str, key: str | None) -> tuple[str, dict[str, Lazy]]:
    leaves = list(_Walk(path).leaves(saved))
    if key is None:
        key = _only_key([keys for keys, value in leaves if _is_weight(keys, value)], path)
    tensors: dict[str, Lazy] = {}
    others = []
    for keys, value in leaves:
        name = ".".join(keys)
        if key and not name.startswith(f"{key}."):
            continue
        name = name.removeprefix(f"{key}.") if key else name
        if isinstance(value, Placeholder) and _OTHER_TENSOR.match(value.name):
            raise DataError(
                f"{path}: {name!r} is a sparse, quantized or distributed tensor ({value.name}). "
                "Save it as a plain one."
            )
        if (tensor := _as_tensor(value)) is None:
            others.append(name)
        elif tensors.setdefault(name or "tensor", tensor) is not tensor:
            raise DataError(f"{path} has two tensors named {name!r}. Choose a part with key.")
    if not tensors:
        tops = dict.fromkeys(keys[0].partition(".")[0] for keys, _ in leaves if keys)
        top = ", ".join(map(repr, tops))
        under = f" under the key {key!r}" if key else ""
        raise DataError(f"{path} has no tensors{under}. Its keys are: {top[:500] or 'none'}.")
    if others:
        warn(
            f"{path}: {len(others)} values are no tensors and are left out, such as {others[0]!r}."
        )
    return key, tensors


def _as_tensor(value: object) -> Lazy | None:
    if isinstance(value, Lazy):
        return value
    try:
        array = value.array() if isinstance(value, LazyArray) else value
    except Unsupported:  # An array of objects, as among the arguments of a run.
        return None
    return (
        InMemory(array) if isinstance(array, np.ndarray) and array.dtype.kind in "biufc" else None
    )


def _is_weight(keys: tuple[str, ...], value: object) -> bool:
    """Whether it looks like a weight, and not a loss, a random state or an optimizer's moment."""
    tensor = _as_tensor(value)
    is_other = isinstance(value, Placeholder) and _OTHER_TENSOR.match(value.name)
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


class _Walk:
    """Walks a tree within limits: a small pickle that shares containers can have endless paths."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._known: dict[int, list[tuple[str, Any]] | None] = {}
        self._modules: set[int] = set()
        self._repeats_left = limits.FREE_REPEATS

    def leaves(self, saved: object) -> Iterator[tuple[tuple[str, ...], Any]]:
        pending: list[tuple[tuple[str, ...], Any, frozenset[int]]] = [((), saved, frozenset())]
        while pending:
            keys, value, above = pending.pop()
            self._check(len(keys), sum(map(len, keys if isinstance(value, Lazy) else keys[:-1])))
            is_leaf = id(value) in above or not isinstance(
                value, Mapping | list | tuple | Placeholder
            )
            if is_leaf or (children := self._children(value)) is None:
                yield keys, value
            else:
                above |= {id(value)}
                pending += [((*keys, k), v, above) for k, v in reversed(children)]

    def _children(self, value: Any) -> list[tuple[str, Any]] | None:
        if not (again := id(value) in self._known):
            items = self._items(value)
            self._known[id(value)] = None if items is None else [(str(k), v) for k, v in items]
        self._count(len(self._known[id(value)] or ()), again)
        return self._known[id(value)]

    def _items(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        if isinstance(value, Mapping):
            return value.items()
        if isinstance(value, Placeholder):
            return list(self._module_tensors(value, "", 0)) or value.items.items() or None
        holds_more = any(isinstance(each, Lazy | Mapping | Placeholder) for each in value)
        return enumerate(value) if holds_more else None

    def _module_tensors(self, module: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        """What `state_dict()` would give, for a module that was pickled whole."""
        state = module.state if isinstance(module, Placeholder) else None
        if not isinstance(state, dict) or "_modules" not in state:
            return
        self._check(depth, len(prefix))
        parts = [state.get(key) for key in ("_parameters", "_buffers", "_modules")]
        expect(all(isinstance(each, dict) for each in parts), "a module lacks its parameters")
        unsaved = validated(state.get("_non_persistent_buffers_set", ()), set[str])
        own = {**state["_parameters"], **state["_buffers"]}
        self._count(len(own) + len(state["_modules"]), id(state) in self._modules)
        self._modules.add(id(state))
        for name, value in own.items():
            if value is not None and name not in unsaved:
                self._check(depth, len(key := f"{prefix}{name}"))
                yield key, value
        for name, child in state["_modules"].items():
            yield from self._module_tensors(child, f"{prefix}{name}.", depth + 1)

    def _count(self, items: int, again: bool) -> None:
        self._repeats_left += -items if again else items * limits.MOST_REPEATS
        if self._repeats_left < 0:
            raise self._error("refers to the same parts too often")

    def _check(self, depth: int, name_length: int) -> None:
        if depth > limits.DEEPEST_CHECKPOINT:
            raise self._error("is nested too deeply")
        if name_length > limits.LONGEST_NAME:
            raise self._error("has names that are too long")

    def _error(self, cause: str) -> DataError:
        return DataError(f"{self._path} {cause} to be a checkpoint. Save a state dict.")
