"""Parameter trees as flat dicts by dotted name, and how to nest them again."""

import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxdata.errors import DataError

Structure: TypeAlias = Any
"""A leaf's name, or `[kind, [[key, structure], ...]]` with kind `dict`, `list` or `tuple`."""


def flatten(tree: Any) -> tuple[dict[str, Any], Structure]:
    """Takes dicts, lists and tuples of arrays, Linen variables, and NNX modules and states."""
    if nnx := sys.modules.get("flax.nnx"):
        if isinstance(tree, nnx.Module):
            tree = nnx.state(tree)
        if isinstance(tree, nnx.State):
            tree = nnx.to_pure_dict(nnx.filter_state(tree, nnx.Not(nnx.RngState)))
    leaves: dict[str, Any] = {}

    def walk(node: Any, name: str) -> Structure:
        if isinstance(node, Mapping):
            kind, items = "dict", list(node.items())
        elif isinstance(node, list | tuple):
            kind, items = "list" if isinstance(node, list) else "tuple", list(enumerate(node))
        elif name in leaves or not name:
            raise DataError(
                f"Expected a tree of arrays with distinct names, but found {name or node!r}."
            )
        else:
            leaves[name] = node.unbox() if hasattr(node, "unbox") else node
            return name
        below = f"{name}." if name else ""
        return [
            kind,
            [[key, walk(child, f"{below}{key}")] for key, child in items if child is not None],
        ]

    return leaves, walk(tree, "")


def unflatten(structure: Structure, leaves: Mapping[str, Any]) -> Any:
    """What is not among `leaves` is left out of a dict, and is None in a list."""
    if isinstance(structure, str):
        return leaves.get(structure)
    kind, items = structure
    children = {key: unflatten(child, leaves) for key, child in items}
    if kind == "dict":
        return {key: child for key, child in children.items() if child is not None} or None
    return list(children.values()) if kind == "list" else tuple(children.values())
