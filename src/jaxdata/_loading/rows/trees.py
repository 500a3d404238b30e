"""Nested dicts. A *path* is the keys that lead to a leaf."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]


def leaves_of(tree: Mapping[Any, Any], above: Path = ()) -> dict[Path, Any]:
    """Each leaf by its path.

    >>> leaves_of({"a": {"b": 1}, "c": 2})
    {('a', 'b'): 1, ('c',): 2}
    """
    leaves = {}
    for key, value in tree.items():
        if type(value) is dict:
            leaves.update(leaves_of(value, (*above, key)))
        else:
            leaves[*above, key] = value
    return leaves


def tree_of(leaves: Mapping[Path, Any]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return tree


def map_leaves(function: Callable[[Any], Any], tree: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: map_leaves(function, value) if type(value) is dict else function(value)
        for key, value in tree.items()
    }


def dotted(path: Iterable[object]) -> str:
    """How messages and options name a leaf."""
    return ".".join(map(str, path))
