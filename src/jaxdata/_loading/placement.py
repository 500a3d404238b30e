"""Which rows of a batch this process reads, and how they become global arrays."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdata._loading.assembling import Assembler
from jaxdata._loading.rows.trees import Path, dotted, leaves_of, map_leaves
from jaxdata._loading.shardings import sharding_for, shardings_by_key
from jaxdata._loading.source import Arrays
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError

Batch: TypeAlias = dict[str, Any]
"""NumPy arrays or `jax.Array`s, by key."""


class HostPlacement:
    """The whole batch, as NumPy arrays."""

    hosts: tuple[int, ...] = ()
    """The processes that share each batch."""

    def __init__(self, batch_size: int, microbatches: int | None) -> None:
        if microbatches and batch_size % microbatches:
            raise DataError(
                f"batch_size={batch_size} does not divide into {microbatches} microbatches. "
                f"Use a multiple of {microbatches}."
            )
        self._batch_size = batch_size
        self._outer = (microbatches,) if microbatches else ()
        self._microbatch_size = batch_size // (microbatches or 1)
        self.slots = np.arange(batch_size)
        """The rows of the global batch that this process reads, ascending."""
        self._all_valid = np.ones(batch_size, bool)

    def place(self, rows: Arrays, valid: np.ndarray | None = None) -> Batch:
        """Makes the batch from the rows of `slots`. Each batch gets a `valid` of its own."""
        if "valid" in rows:
            raise DataError(
                "The source has a key 'valid', which the loader adds itself. Rename it."
            )
        return self._placed({**rows, "valid": (self._all_valid if valid is None else valid).copy()})

    def own_rows(self, batch: Arrays) -> Arrays:
        """This process's part of what a collate made of the global batch."""
        if self._outer or self.hosts:
            for path, value in leaves_of(batch).items():
                if value.shape[:1] != (self._batch_size,):
                    raise DataError(
                        f"collate returned {dotted(path)!r} with the shape {value.shape}, which "
                        f"cannot be split as {self._batch_size} rows. Leave it out, or repeat it."
                    )
        if len(self.slots) == self._batch_size:
            return batch
        return map_leaves(lambda value: value[self.slots], batch)

    def layout(self) -> str:
        return str((*self._outer, self._microbatch_size))

    def _placed(self, rows: Arrays) -> Batch:
        return map_leaves(self._fold, rows) if self._outer else rows

    def _fold(self, value: np.ndarray) -> np.ndarray:
        return value.reshape(*self._outer, len(value) // math.prod(self._outer), *value.shape[1:])


class DevicePlacement(HostPlacement):
    """Global `jax.Array`s, from only the rows that this process's devices hold."""

    def __init__(self, batch_size: int, microbatches: int | None, sharding: object) -> None:
        super().__init__(batch_size, microbatches)
        self._shardings = shardings_by_key(sharding)
        named = list(dict.fromkeys(filter(None, self._shardings.values())))
        self.hosts = tuple(
            sorted({d.process_index for each in named for d in each.mesh.devices.flat})
        )
        # Not an equal slice for each host: its devices' rows may be scattered, or shared.
        size, held = self._microbatch_size, np.zeros(self._microbatch_size, bool)
        for each in named:
            self._check_divides(each)
            for index in _of_rank(each, 0, 1).addressable_devices_indices_map((size,)).values():
                held[index] = True
        self._held = np.flatnonzero(held)
        self.slots = self.slots.reshape(-1, size)[:, held].ravel()
        self._all_valid = np.ones(len(self.slots), bool)
        self._placers: dict[tuple[Any, ...], Callable[[np.ndarray], Any]] = {}

    def layout(self) -> str:
        def described(sharding: NamedSharding | None) -> str:
            if sharding is None:
                return "on the host"
            devices = fingerprint(sharding.mesh.device_ids.tolist())[:8]
            return f"as {sharding.spec} on {dict(sharding.mesh.shape)}, order {devices}"

        each = (
            f"{key} {described(value)}".strip() for key, value in sorted(self._shardings.items())
        )
        return f"{super().layout()} {', '.join(each)}"

    def _check_divides(self, sharding: NamedSharding) -> None:
        size, ways, count = self._microbatch_size, _shard_count(sharding, 0), math.prod(self._outer)
        if size % ways:
            step = ways * count
            each = f" ({size} rows in each of {count} microbatches)" if self._outer else ""
            raise DataError(
                f"batch_size={self._batch_size}{each} does not divide among the {ways} shards of "
                f"mesh axis {sharding.spec[0]!r}. Use a multiple of {step}, such as "
                f"{-(-self._batch_size // step) * step}."
            )

    def _placed(self, rows: Arrays, above: Path = ()) -> Batch:
        batch, x64 = {}, jax.enable_x64.value
        for key, value in rows.items():
            if type(value) is dict:
                batch[key] = self._placed(value, (*above, key))
                continue
            signature = above, key, value.shape, value.dtype, x64
            if (placer := self._placers.get(signature)) is None:
                placer = self._placers[signature] = self._make_placer((*above, key), value)
            batch[key] = placer(self._fold(value) if self._outer else value)
        return batch

    def _make_placer(self, path: Path, value: np.ndarray) -> Callable[[np.ndarray], Any]:
        """Works out once what is the same for this key in every batch."""
        key = dotted(path)
        if value.dtype.kind in "OSTUMm" or (given := sharding_for(self._shardings, path)) is None:
            return lambda on_host: on_host
        for axis, size in enumerate(value.shape[1:], 1):
            if size % _shard_count(given, axis):
                raise DataError(
                    f"Axis {axis} of {key!r} has length {size}, which does not divide among the "
                    f"{_shard_count(given, axis)} shards of mesh axis {given.spec[axis]!r}. "
                    "Change the length, or leave that axis unsharded."
                )
        shape = (*self._outer, self._microbatch_size, *value.shape[1:])
        row_axis = len(self._outer)
        sharding = _of_rank(given, row_axis, value.ndim)
        dtype = jax.dtypes.canonicalize_dtype(value.dtype.newbyteorder("="))
        indices = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            assert index is not None
            start, stop, _ = index[row_axis].indices(self._microbatch_size)
            first = int(self._held.searchsorted(start))
            rows = slice(first, first + stop - start)
            indices[device] = (*index[:row_axis], rows, *index[row_axis + 1 :])
        assemble = Assembler(shape, dtype, sharding)

        def place(local: np.ndarray) -> jax.Array:
            if local.dtype != dtype:
                local = _narrowed(key, local, dtype)
            return assemble([local[index] for index in indices.values()])

        return place


def _of_rank(sharding: NamedSharding, unsharded: int, rank: int) -> NamedSharding:
    """For a leaf of that rank, after some leading axes that are not sharded."""
    return sharding.update(spec=PartitionSpec(*[None] * unsharded, *tuple(sharding.spec)[:rank]))


def _shard_count(sharding: NamedSharding, axis: int) -> int:
    """How many shards the spec cuts an axis of the batch into."""
    names = (sharding.spec[axis] if axis < len(sharding.spec) else None) or ()
    names = names if isinstance(names, tuple) else (names,)
    return math.prod(sharding.mesh.shape[name] for name in names)


def _narrowed(key: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """JAX holds 64-bit values in 32 bits by default, and would wrap large integers silently."""
    narrow = values.astype(dtype)
    if dtype.kind in "iu" and (lost := values[narrow != values]).size:
        raise DataError(
            f"{key!r} holds {lost[0]}, which does not fit JAX's {dtype}. "
            "Turn on jax_enable_x64, or keep such values as strings."
        )
    return narrow
