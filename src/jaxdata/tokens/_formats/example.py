"""One document or example, and the sequences that were packed into it."""

import dataclasses

import numpy as np

from jaxdata.tokens._formats.shard import IGNORE


@dataclasses.dataclass
class Example:
    """Either a plain document in `inputs`, or inputs with shifted `targets` of the same length."""

    inputs: np.ndarray
    targets: np.ndarray | None = None
    weights: np.ndarray | None = None
    seq_lens: np.ndarray | None = None
    is_bare: bool = False
    """Whether it was stored as an array, and not in a dict."""

    def shifted(self) -> "Example":
        if self.targets is not None:
            return self
        return Example(self.inputs[:-1], self.inputs[1:], self.weights, self.seq_lens)

    def unpadded_length(self) -> int:
        if self.targets is None:
            return len(self.inputs)
        if not len(self.targets) or self.targets[-1] != IGNORE:
            return len(self.targets)
        return int(np.flatnonzero(self.targets != IGNORE).max(initial=-1)) + 1

    def divided(self, firsts: np.ndarray, *, was_shifted: bool) -> "Example":
        """Starts a new sequence at each of the places `firsts`. No target crosses into one."""
        whole = self.shifted()
        stored = np.zeros(0, np.int64) if whole.seq_lens is None else whole.seq_lens.cumsum()
        # Positions may start again in the padding too, which is not a sequence. If we did the
        # shifting, the last token is only a target, and a sequence may still start there.
        firsts = np.setdiff1d(firsts[firsts < whole.unpadded_length() + (not was_shifted)], stored)
        if not len(firsts):
            return self
        targets, lasts = np.array(whole.targets, np.int64), firsts - 1
        if was_shifted:  # If each sequence was shifted alone, its last target is its own.
            lasts = lasts[targets[lasts] == whole.inputs[firsts]]
        targets[lasts] = IGNORE
        ends = np.union1d(stored, [*firsts, len(targets)])
        return Example(whole.inputs, targets, whole.weights, np.diff(ends, prepend=0))


def sequence_starts(mask: np.ndarray | None, positions: np.ndarray | None) -> np.ndarray:
    """Where packed sequences begin: the mask's non-zero number changes, or positions restart.

    >>> sequence_starts(np.array([1, 1, 2, 2, 2]), np.array([0, 1, 0, 1, 0]))
    array([2, 4])
    """
    firsts = np.zeros(0, np.int64)
    if mask is not None and mask.max(initial=0) > 1:
        (real,) = mask.nonzero()
        firsts = real[1:][mask[real[1:]] != mask[real[:-1]]]
    if positions is not None:
        falls = positions[1:] <= positions[:-1]
        if mask is not None:
            falls &= (mask[1:] != 0) & (mask[:-1] != 0)
        firsts = np.union1d(firsts, np.flatnonzero(falls) + 1)
    return firsts
