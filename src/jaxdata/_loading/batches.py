"""A run's batches, as a pure function of the position that they start from."""

import dataclasses
import functools
from collections.abc import Generator

import numpy as np

from jaxdata._loading.order import Order
from jaxdata._loading.placement import Batch, HostPlacement
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata.errors import DataError

# Indices are worked out for many batches at once, but few at first, for a quick first batch.
_FIRST_INDICES, _FEWEST_INDICES, _MOST_INDICES = 1 << 8, 1 << 10, 1 << 16
_VALID_IS_TAKEN = "The source has a key 'valid', which the loader adds itself. Rename it."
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

    @functools.cached_property
    def step(self) -> int:
        return self.batch_size * self.workers

    def facts(self) -> dict[str, object]:
        """All that decides the batches, by the name that an error gives it."""
        return {
            "number of rows": len(self.source),
            "data's fingerprint": self.source.fingerprint,
            "seed": self.order.seed,
            "shuffle_block": self.order.block,
            "batch size": self.batch_size,
            "number of epochs": None if self.end == NEVER else self.end // len(self.source),
            "drop_remainder": self.drop_remainder,
            "layout": self.placement.layout(),
        }

    def starting_at(self, position: int) -> Generator[Batch, None, None]:
        """Only a short batch comes with `valid`."""
        slots, place = self.placement.slots, self.placement.place
        position += self.worker * self.batch_size
        at_once = _FIRST_INDICES
        while (full := (self.end - self.batch_size - position) // self.step + 1) > 0:
            count = min(full, self._batches_at_once(position, at_once))
            at_once = min(at_once * 16, _MOST_INDICES)
            positions = (position + self.step * np.arange(count))[:, None] + slots
            indices = self.order.indices(positions.ravel()).reshape(positions.shape)
            for rows in self.source.read_batches(indices):
                if "valid" in rows:
                    raise DataError(_VALID_IS_TAKEN)
                yield place(rows)
            position += count * self.step
        if position < self.end and not self.drop_remainder:
            yield place(self._short_batch(position))

    def _batches_at_once(self, position: int, indices: int) -> int:
        rows = max(len(self.placement.slots), 1)
        if self.order.block is None:
            return max(indices // rows, 1)
        # To the end of a window, so that the source sees all that it needs of each block.
        end = self.order.window_end(position + min(indices, _FEWEST_INDICES) // rows * self.step)
        return min(-(-(end - position) // self.step), max(_MOST_INDICES // rows, 1))

    def _short_batch(self, position: int) -> Arrays:
        slots, real, blank = self.placement.slots, self.end - position, self.source.blank
        valid = slots < real
        wanted = slots % real if blank is None else slots[valid]
        rows = self.source.read(self.order.indices(position + wanted))
        if "valid" in rows:
            raise DataError(_VALID_IS_TAKEN)
        if blank is None:
            return rows | {"valid": valid}
        for key, value in rows.items():
            if key not in blank or blank[key].shape != value.shape[1:]:
                raise DataError(
                    f"The source's blank row needs {key!r} with the shape {value.shape[1:]}, "
                    "like its other rows."
                )
            rows[key] = np.empty((len(slots), *value.shape[1:]), value.dtype)
            rows[key][valid], rows[key][~valid] = value, blank[key]
        return rows | {"valid": valid}
