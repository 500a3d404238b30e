"""Which rows of a batch this process reads, and how they become global arrays."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata._loading.assembling import Assembler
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
        self._outer = (microbatches,) if microbatches else ()
        self._microbatch_size = batch_size // (microbatches or 1)
        self.slots = np.arange(batch_size)
        """The rows of the global batch that this process reads, ascending."""
        self._all_valid: Any = np.ones((*self._outer, self._microbatch_size), bool)

    def place(self, rows: Arrays) -> Batch:
        """Makes the batch from the rows of `slots`."""
        if self._outer:
            return {key: self._fold(value) for key, value in rows.items()}
        return rows

    def all_valid(self) -> Any:
        """The `valid` of a batch with no filler."""
        return self._all_valid.copy()

    def layout(self) -> str:
        return str((*self._outer, self._microbatch_size))

    def _fold(self, value: np.ndarray) -> np.ndarray:
        return value.reshape(*self._outer, len(value) // math.prod(self._outer), *value.shape[1:])


class DevicePlacement(HostPlacement):
    """Global `jax.Array`s, from only the rows that this process's devices hold."""

    def __init__(self, batch_size: int, microbatches: int | None, sharding: object) -> None:
        super().__init__(batch_size, microbatches)
        self._sharding = _as_named(sharding)
        self.hosts = tuple(
            sorted({device.process_index for device in self._sharding.mesh.devices.flat})
        )
        size, ways = self._microbatch_size, self._ways(0)
        if size % ways:
            step = ways * (microbatches or 1)
            each = f" ({size} rows in each of {microbatches} microbatches)" if microbatches else ""
            raise DataError(
                f"batch_size={batch_size}{each} does not divide among the {ways} shards of mesh "
                f"axis {self._sharding.spec[0]!r}. Use a multiple of {step}, such as "
                f"{-(-batch_size // step) * step}."
            )
        # Not an equal slice for each host: its devices' rows may be scattered, or shared.
        held = np.zeros(size, bool)
        for index in self._sharding_of((), 1).addressable_devices_indices_map((size,)).values():
            held[index] = True
        self._held = np.flatnonzero(held)
        self.slots = self.slots.reshape(-1, size)[:, held].ravel()
        self._placers: dict[tuple[Any, ...], Callable[[np.ndarray], Any]] = {}
        self._all_valid = None

    def place(self, rows: Arrays) -> Batch:
        return {key: self._place(key, value) for key, value in rows.items()}

    def all_valid(self) -> Any:
        # Batches share one array, until a step that is given it as a donation deletes it.
        if self._all_valid is None or self._all_valid.is_deleted():
            self._all_valid = self._place("valid", np.ones(len(self.slots), bool))
        return self._all_valid

    def layout(self) -> str:
        mesh = self._sharding.mesh
        devices = fingerprint(mesh.device_ids.tolist())[:8]
        return f"{super().layout()} as {self._sharding.spec} on {dict(mesh.shape)}, order {devices}"

    def _place(self, key: str, value: np.ndarray) -> Any:
        signature = key, value.shape, value.dtype
        placer = self._placers.get(signature)
        if placer is None:
            placer = self._placers[signature] = self._make_placer(key, value)
        return placer(self._fold(value) if self._outer else value)

    def _make_placer(self, key: str, value: np.ndarray) -> Callable[[np.ndarray], Any]:
        """Works out once what is the same for this key in every batch."""
        if value.dtype.kind in "OSTUMm":
            return lambda on_host: on_host
        for axis, size in enumerate(value.shape[1:], 1):
            if size % self._ways(axis):
                raise DataError(
                    f"Axis {axis} of {key!r} has length {size}, which does not divide among the "
                    f"{self._ways(axis)} shards of mesh axis {self._sharding.spec[axis]!r}. "
                    "Change the length, or leave that axis unsharded."
                )
        shape = (*self._outer, self._microbatch_size, *value.shape[1:])
        sharding = self._sharding_of(self._outer, value.ndim)
        dtype = jax.dtypes.canonicalize_dtype(value.dtype.newbyteorder("="))
        row_axis = len(self._outer)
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

    def _sharding_of(self, outer: tuple[int, ...], rank: int) -> NamedSharding:
        spec = PartitionSpec(*[None] * len(outer), *tuple(self._sharding.spec)[:rank])
        return self._sharding.update(spec=spec)

    def _ways(self, axis: int) -> int:
        """How many shards the spec cuts an axis of the batch into."""
        spec = self._sharding.spec
        names = (spec[axis] if axis < len(spec) else None) or ()
        names = names if isinstance(names, tuple) else (names,)
        return math.prod(self._sharding.mesh.shape[name] for name in names)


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
        raise DataError(f"{sharding.spec} leaves an axis open. Name a mesh axis for it, or None.")
    return sharding


def _narrowed(key: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """JAX holds 64-bit values in 32 bits by default, and would wrap large integers silently."""
    narrow = values.astype(dtype)
    if dtype.kind in "iu" and (lost := values[narrow != values]).size:
        raise DataError(
            f"{key!r} holds {lost[0]}, which does not fit JAX's {dtype}. "
            "Turn on jax_enable_x64, or keep such values as strings."
        )
    return narrow
