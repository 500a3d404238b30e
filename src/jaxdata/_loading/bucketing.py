"""Orders rows so that each run of `group` has similar lengths, and needs little padding.

Each epoch is a permutation of the rows. It is cut into windows, a window is sorted by bucket and
cut into groups, and those are shuffled. Groups are counted through all epochs, so the first rows of
an epoch may complete the last group of the one before. Saved states depend on this order, so it
may never change.
"""

from collections.abc import Mapping

import numpy as np

from jaxdata._loading.padding import Padded
from jaxdata._loading.permutation import keys_for, permute
from jaxdata._loading.rows.trees import Path
from jaxdata._loading.source import BaseSource, Pending, Request

_WINDOW_ROWS = 1 << 16


class Bucketed(Padded):
    def __init__(
        self,
        parent: BaseSource,
        lengths: Mapping[Path, list[int]],
        fills: Mapping[Path, np.ndarray],
        truncate: bool,
        buckets: Mapping[Path, np.ndarray],
        group: int,
        seed: int,
        epochs: int,
    ) -> None:
        """`buckets` has, for each row, the place in `lengths` of the shortest that holds it."""
        super().__init__(parent, lengths, fills, truncate)
        self._size, self.blank = len(parent) * epochs, None
        self._buckets = buckets
        self.seed = seed
        self._window = group * max(_WINDOW_ROWS // group, 1)
        self._plans: dict[tuple[int, int], np.ndarray] = {}
        self.group: int = group
        self.is_shuffled = True

    def parent_indices(self, indices: np.ndarray) -> np.ndarray:
        size, flat = len(self.parent), indices.ravel()
        epochs, places = np.divmod(flat, size)
        # Window 0 is the rows that complete an earlier group. It is not sorted.
        windows, within = np.divmod(
            places - (-(flat - places) % self.group) + self._window, self._window
        )
        within = np.where(windows == 0, places, within)
        found = np.empty_like(flat)
        ids = flat - within  # Where each row's window starts.
        for start in np.unique(ids).tolist():
            own = np.flatnonzero(ids == start)
            found[own] = self._plan(int(epochs[own[0]]), int(windows[own[0]]))[within[own]]
        return found.reshape(indices.shape)

    def widths(self, indices: np.ndarray) -> Mapping[Path, np.ndarray]:
        groups, places = np.unique(indices // self.group, return_inverse=True)
        members = np.minimum(groups[:, None] * self.group + np.arange(self.group), len(self) - 1)
        rows, places = self.parent_indices(members), places.reshape(indices.shape)
        return {
            path: np.array(self._lengths[path])[buckets[rows].max(axis=1)][places]
            for path, buckets in self._buckets.items()
        }

    def fetch(self, request: Request) -> list[Pending]:
        return super().fetch(request._replace(epochs=request.indices // len(self.parent)))

    def _plan(self, epoch: int, window: int) -> np.ndarray:
        """The parent's rows in one window, in their final order."""
        if (plan := self._plans.get((epoch, window))) is not None:
            return plan
        size, head = len(self.parent), -epoch * len(self.parent) % self.group
        stop = head + window * self._window
        places = np.arange(max(stop - self._window, 0), min(stop, size))
        plan = permute(places, size, keys_for("bucketed rows", self.seed, epoch))
        if window and (count := len(plan) // self.group):
            whole = plan[: count * self.group]
            whole = whole[np.lexsort([each[whole] for each in self._buckets.values()][::-1])]
            keys = keys_for(f"bucketed groups {window}", self.seed, epoch)
            order = permute(np.arange(count), count, keys)
            plan[: len(whole)] = whole.reshape(count, self.group)[order].ravel()
        # A new dict, since threads may be reading the old one.
        self._plans = dict([*self._plans.items(), ((epoch, window), plan)][-4:])
        return plan

    def fingerprint_before(self, position: int) -> str:
        return self.fingerprint

    def _identity(self) -> tuple[object, ...]:
        """Without the epochs, so that a resumed run may have more."""
        buckets = list(self._buckets.values())
        return "bucketed", super()._identity(), buckets, self.group, self.seed
