"""Makes global arrays of one shape and sharding, again and again, from their local shards."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding


class Assembler:
    """Shards come in the order of `addressable_devices_indices_map`.

    `make_array_from_callback` spends half its time on checks that give the same answer for every
    batch, and then calls a private function. So only the first batch takes the public way, and
    later ones go to that function, unless this JAX lacks it or it answers differently.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding) -> None:
        self._dtype = dtype
        self._shape = shape
        self._sharding = sharding
        self._indices: Any = sharding.addressable_devices_indices_map(shape)
        self._assemble: Callable[[list[np.ndarray]], jax.Array] = self._first

    def __call__(self, shards: list[np.ndarray]) -> jax.Array:
        return self._assemble(shards)

    def _public(self, shards: list[np.ndarray]) -> jax.Array:
        def corner(index: Any) -> tuple[int, ...]:
            return tuple(each.start or 0 for each in index)

        by_corner = dict(zip(map(corner, self._indices.values()), shards, strict=True))
        return jax.make_array_from_callback(
            self._shape, self._sharding, lambda index: by_corner[corner(index)], self._dtype
        )

    def _first(self, shards: list[np.ndarray]) -> jax.Array:
        array: Any = self._public(shards)
        self._assemble = self._public
        with contextlib.suppress(Exception):  # It is private, so any failure is ignored.
            from jax._src.interpreters.pxla import batched_device_put

            devices = list(self._indices)
            direct = functools.partial(
                batched_device_put, array.aval, self._sharding, devices=devices
            )
            trial = direct(shards)
            if (trial.aval, trial.format, trial.committed) == (array.aval, array.format, True):
                self._assemble = direct
        return array
