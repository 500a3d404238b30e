"""The names of the leaves of a tree that Flax saved."""

from collections import Counter
from collections.abc import Sequence

from jaxdata._util.parsing import expect


def dotted_names(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """Joins each path with dots, dropping a last key `value` that has no siblings.

    Flax stores the array of an `nnx.Variable`, or of one of Linen's boxes, under that key.

    >>> dotted_names([("kernel", "value"), ("value", "kernel"), ("a", "value"), ("a", "key")])
    ['kernel', 'value.kernel', 'a.value', 'a.key']
    """
    below = Counter(path[:depth] for path in paths for depth in range(1, len(path)))
    names = [
        ".".join(path[:-1] if path[-1:] == ("value",) and below[path[:-1]] == 1 else path)
        for path in paths
    ]
    expect(len(set(names)) == len(names), "two leaves have one name")
    return names
