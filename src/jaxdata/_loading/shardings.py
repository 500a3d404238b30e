"""The loader's `sharding`: one for the whole batch, or one for each key."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata._loading.rows.trees import Path, dotted, leaves_of
from jaxdata.errors import DataError

Shardings: TypeAlias = dict[str, NamedSharding | None]
"""By dotted key. The empty key stands for all keys, and None keeps a key on the host."""


def shardings_by_key(given: object) -> Shardings:
    if not isinstance(given, Mapping):
        return {"": _as_named(given)}
    leaves = leaves_of(given)
    shardings = {
        dotted(path): None if each is None else _as_named(each) for path, each in leaves.items()
    }
    if (first := next(filter(None, shardings.values()), None)) is None:
        raise DataError("The sharding dict names no sharding. For NumPy batches, leave it out.")
    return shardings | {"valid": shardings.get("valid", first)}


def sharding_for(shardings: Shardings, path: Path) -> NamedSharding | None:
    """The one given for this leaf, or for the nearest dict around it."""
    for length in range(len(path), -1, -1):
        if (key := dotted(path[:length])) in shardings:
            return shardings[key]
    raise DataError(
        f"sharding has nothing for the key {dotted(path)!r}, only for {list(shardings)}. Give it a "
        "sharding, or None to keep it on the host."
    )


def _as_named(sharding: Any) -> NamedSharding:
    other = isinstance(sharding, jax.sharding.Sharding) and not isinstance(sharding, NamedSharding)
    if other and len(sharding.device_set) == 1:
        mesh = Mesh(np.array(list(sharding.device_set)), "device")
        return NamedSharding(mesh, PartitionSpec(), memory_kind=sharding.memory_kind)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        raise DataError(
            f"sharding must be a NamedSharding on a mesh of devices, not {sharding!r}. "
            'Pass, for example, NamedSharding(mesh, P("data")).'
        )
    if PartitionSpec.UNCONSTRAINED in tuple(sharding.spec):
        raise DataError(
            f"{sharding.spec} leaves an axis unconstrained. Give it a mesh axis, or None."
        )
    return sharding
