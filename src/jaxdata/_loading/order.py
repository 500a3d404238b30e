"""Which row of a source stands at each position of a run.

An *index* numbers a row of the source. A *position* counts the rows that a run has consumed,
through all its epochs. A *slot* is a row's place in the global batch.
"""

import dataclasses

import numpy as np

from jaxdata._loading.permutation import keys_for, permute

BLOCKS_IN_WINDOW = 32


@dataclasses.dataclass(frozen=True)
class Order:
    """With a `block`, an epoch is a shuffle of blocks, and then of the rows in each *window*.

    A window is `BLOCKS_IN_WINDOW` blocks; the last one also takes what is left over.

    With `interleave`, a window is that many blocks, which give a row each in turn. If that is the
    batch size, each slot reads its blocks alone, and so does each host. What is left over is a
    window of shorter blocks, which are dealt to the slots at random.
    """

    size: int
    seed: int | None
    block: int | None = None
    interleave: int | None = None

    def indices(self, positions: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(positions, self.size)
        if self.seed is None:
            return places
        if self.interleave:
            return self._by_blocks(self.seed, epochs, self._by_turns(self.seed, epochs, places))
        if self._windows > 1:
            return self._by_blocks(self.seed, epochs, self._by_windows(self.seed, epochs, places))
        if epochs.size and epochs.min() == epochs.max():
            epochs = epochs[:1]
        return permute(places, self.size, keys_for("epoch", self.seed, epochs))

    def window_end(self, position: int) -> int:
        """Where the window that holds `position` ends: up to there, the same blocks are read."""
        if self._windows <= 1 and not self.interleave:
            return position + 1
        place = position % self.size
        window = place // self._window + 1
        return position - place + (window * self._window if window < self._windows else self.size)

    @property
    def _window(self) -> int:
        return (self.interleave or BLOCKS_IN_WINDOW) * (self.block or self.size)

    @property
    def _windows(self) -> int:
        return -(-self.size // self._window) if self.interleave else self.size // self._window

    def _by_turns(self, seed: int, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The shuffle within a window under `interleave`. A *lane* is one block of the window."""
        assert self.block is not None
        assert self.interleave is not None
        windows, within = np.divmod(places, self._window)
        turns, lanes = np.divmod(within, self.interleave)
        keys = keys_for("turns", seed, (epochs * self._windows + windows) * self.interleave + lanes)
        is_short, mixed = windows == self.size // self._window, places - within
        if (own := ~is_short).any():
            mixed[own] += lanes[own] * self.block + permute(turns[own], self.block, keys[own])
        # In the short window, the first lanes have one row more than the others.
        size, longer = divmod(self.size % self._window, self.interleave)
        for first, stop, rows in (0, longer, size + 1), (longer, self.interleave, size):
            if (own := is_short & (first <= lanes) & (lanes < stop)).any():
                dealing = keys_for("lanes", seed, epochs[own])
                blocks = permute(lanes[own] - first, stop - first, dealing)
                starts = first * (size + 1) + blocks * rows
                mixed[own] += starts + permute(turns[own], rows, keys[own])
        return mixed

    def _by_windows(self, seed: int, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        windows = np.minimum(places // self._window, self._windows - 1)
        firsts = windows * self._window
        keys = keys_for("window", seed, epochs * self._windows + windows)
        is_last, mixed = windows == self._windows - 1, firsts.copy()
        last_size = self.size - (self._windows - 1) * self._window
        for own, size in ((~is_last, self._window), (is_last, last_size)):
            if own.any():
                mixed[own] += permute((places - firsts)[own], size, keys[own])
        return mixed

    def _by_blocks(self, seed: int, epochs: np.ndarray, mixed: np.ndarray) -> np.ndarray:
        assert self.block is not None
        blocks, rows = np.divmod(mixed, self.block)
        count = self.size // self.block
        whole = blocks < count
        blocks[whole] = permute(blocks[whole], count, keys_for("blocks", seed, epochs[whole]))
        # Each epoch cuts its blocks elsewhere, so that no rows always come together, or last.
        shift = (keys_for("shift", seed, epochs) % np.uint64(self.size)).astype(np.int64)
        return (blocks * self.block + rows - shift) % self.size
