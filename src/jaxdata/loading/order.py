"""Which row of a source stands at each position of a run.

An *index* numbers a row of the source. A *position* counts the rows that a run has consumed,
through all its epochs. A *slot* is a row's place in the global batch.
"""

import dataclasses

import numpy as np

from jaxdata.loading.permutation import keys_for, permute


@dataclasses.dataclass(frozen=True)
class Order:
    size: int
    seed: int | None

    def indices(self, positions: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(positions, self.size)
        if self.seed is None:
            return places
        if epochs.size and epochs.min() == epochs.max():
            epochs = epochs[:1]
        return permute(places, self.size, keys_for("epoch", self.seed, epochs))
