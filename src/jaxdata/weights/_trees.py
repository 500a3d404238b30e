"""Parameter trees as flat dicts by dotted name, and how to nest them again."""

import sys
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.given import from_torch, is_tensor
from jaxdata._util.parsing import validated
from jaxdata.errors import DataError

Structure: TypeAlias = Any
"""A leaf's name, None, or `[kind, [[key, structure], ...]]` for a `dict`, `list` or `tuple`."""

_Key: TypeAlias = str | int | bool | list[str | int | bool]
_Node: TypeAlias = tuple[Literal["dict", "list", "tuple"], list[tuple[_Key, Any]]]


def flatten(tree: Any) -> tuple[dict[str, Any], Structure]:
    """Takes dicts, lists and tuples of arrays, Linen variables, and NNX modules and states."""
    nnx = sys.modules.get("flax.nnx")
    leaves: dict[str, Any] = {}

    def walk(node: Any, name: str) -> Structure:
        if nnx and isinstance(node, nnx.Module | nnx.State):
            state = nnx.state(node) if isinstance(node, nnx.Module) else node
            node = nnx.to_pure_dict(nnx.filter_state(state, nnx.Not(nnx.RngState)))
        if isinstance(node, Mapping):
            kind, items = "dict", [(_checked_key(key), child) for key, child in node.items()]
        elif isinstance(node, list | tuple):
            kind, items = "list" if isinstance(node, list) else "tuple", list(enumerate(node))
        elif not name:
            raise DataError(
                f"A {type(node).__name__} is not a tree of arrays. Give a dict of them, such as a "
                "state_dict() or a train state's params, or an NNX module."
            )
        elif node is None:
            return None
        elif name in leaves:
            raise DataError(f"Two arrays are named {name!r}. Rename one.")
        else:
            leaves[name] = node.unbox() if hasattr(node, "unbox") else node
            return name
        below = f"{name}." if name else ""
        return [kind, [[key, walk(child, f"{below}{key}")] for key, child in items]]

    return leaves, walk(tree, "")


def _checked_key(key: Any) -> Any:
    """Refuses a key that a saved tokenizer cannot hold. Flax's `flatten_dict` makes tuple keys."""
    if not all(isinstance(part, str | int) for part in (key if type(key) is tuple else [key])):
        raise DataError(f"A tree has the key {key!r}. Make its keys strings or ints.")
    return key


def as_array(leaf: Any, name: str, where: str) -> Any:
    """A JAX array as it is, and any other numbers as NumPy."""
    try:
        if is_tensor(leaf):
            array: Any = from_torch(leaf)
        else:
            array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error)[:200]
    else:
        if array.dtype.name in DTYPES:
            return array
        cause = f"its type is {type(leaf).__name__}, and its dtype {array.dtype}"
    raise DataError(
        f"{where}: {name!r} is not an array of numbers that can be stored ({cause}). Convert it, "
        "or leave it out."
    )


def check_structure(structure: Structure) -> None:
    """Validates a structure that was read from a file. Call it inside `parsing`."""
    if not isinstance(structure, str | None):
        for _, below in validated(structure, _Node)[1]:
            check_structure(below)


def unflatten(structure: Structure, leaves: Mapping[str, Any]) -> Any:
    """A part with none of its arrays among `leaves` is left out of a dict, and None in a list."""
    return _rebuilt(structure, leaves)[0]


def _rebuilt(structure: Structure, leaves: Mapping[str, Any]) -> tuple[Any, set[bool]]:
    """The tree, and whether each of its arrays is among `leaves`."""
    if structure is None:
        return None, set()
    if isinstance(structure, str):
        return leaves.get(structure), {structure in leaves}
    kind, items = structure
    children, found = {}, set()
    for key, below in items:
        child, own = _rebuilt(below, leaves)
        found |= own
        if own != {False} or kind != "dict":
            children[tuple(key) if isinstance(key, list) else key] = child
    if found == {False}:
        return None, found
    if kind == "dict":
        return children, found
    return (list if kind == "list" else tuple)(children.values()), found
