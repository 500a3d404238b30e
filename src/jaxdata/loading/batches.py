"""A run's batches, as a pure function of the position that they start from."""

import dataclasses
from collections.abc import Generator

import numpy as np

from jaxdata.errors import DataError
from jaxdata.loading.order import Order
from jaxdata.loading.placement import Batch, HostPlacement
from jaxdata.loading.source import Arrays, BaseSource

_INDICES_AT_ONCE = 8192  # Spreads the permutation's fixed cost over many batches.
NEVER = 2**62


@dataclasses.dataclass(frozen=True)
class Batches:
    source: BaseSource
    order: Order
    placement: HostPlacement
    batch_size: int
    end: int
    """The position at which the last epoch ends, or `NEVER`."""
    drop_remainder: bool
    worker: int = 0
    workers: int = 1
    """Under Grain's `mp_prefetch`, each worker makes one batch in every `workers`."""

    @property
    def step(self) -> int:
        return self.batch_size * self.workers

    def starting_at(self, position: int) -> Generator[Batch, None, None]:
        slots, read, place = self.placement.slots, self._read, self.placement.place
        position += self.worker * self.batch_size
        at_once = max(_INDICES_AT_ONCE // max(len(slots), 1), 1)
        while (full := (self.end - self.batch_size - position) // self.step + 1) > 0:
            count = min(full, at_once)
            positions = (position + self.step * np.arange(count))[:, None] + slots
            for indices in self.order.indices(positions.ravel()).reshape(positions.shape):
                yield place(read(indices), None)
            position += count * self.step
        if position < self.end and not self.drop_remainder:
            yield self._short_batch(position)

    def _read(self, indices: np.ndarray) -> Arrays:
        rows = self.source.read_checked(indices)
        if "valid" in rows:
            raise DataError("The source has a key 'valid', which the loader adds. Rename it.")
        return rows

    def _short_batch(self, position: int) -> Batch:
        slots, real, blank = self.placement.slots, self.end - position, self.source.blank
        valid = slots < real
        if blank is None:
            rows = self._read(self.order.indices(position + slots % real))
            return self.placement.place(rows, valid)
        rows = self._read(self.order.indices(position + slots[valid]))
        for key, value in rows.items():
            if key not in blank or blank[key].shape != value.shape[1:]:
                raise DataError(
                    f"The source's blank row needs {key!r} with the shape {value.shape[1:]}, "
                    "like its other rows."
                )
            rows[key] = np.empty((len(slots), *value.shape[1:]), value.dtype)
            rows[key][valid], rows[key][~valid] = value, blank[key]
        return self.placement.place(rows, valid)
