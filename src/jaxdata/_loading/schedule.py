"""Which part of a mixture each row comes from, in constant time and with no randomness.

The parts are the leaves of a Huffman tree. Of the first n rows that reach a node, its left child
gets `floor(n * share + phase)`, which is within half a row of its due. A leaf inherits the errors
of the nodes above it, scaled by its share of each; in a Huffman tree those shares fall at least
as fast as 1 / Fibonacci, which keeps the total below 1.7 rows. A later stage sets its phases so as
to make up for what earlier stages rounded. Changing any of this would break saved states.
"""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

_ONE = 2**64  # Shares and phases are fixed-point numbers, exact to one row in this many.

Weights: TypeAlias = Sequence[Fraction]
"""One for each part. They sum to 1."""


@dataclasses.dataclass(frozen=True)
class _Node:
    left: "_Node | int"
    right: "_Node | int"
    share: int
    phase: int


class Schedule:
    def __init__(self, stages: Sequence[tuple[int, Weights]]) -> None:
        self._firsts = [first for first, _ in stages]
        self._trees: list[_Node | int] = []
        self._drawn_before: list[list[int]] = []
        drawn, owed = [0] * len(stages[0][1]), [Fraction(0)] * len(stages[0][1])
        for (first, weights), stop in zip(stages, [*self._firsts[1:], None], strict=True):
            self._trees.append(_tree(weights, owed))
            self._drawn_before.append(drawn.copy())
            if stop is not None:
                for part, count in _counts(self._trees[-1], stop - first):
                    drawn[part] += count
                    owed[part] += weights[part] * (stop - first) - count

    def draws(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, its part, and how many earlier rows came from that part."""
        parts, draws = np.empty(len(rows), np.int32), np.empty(len(rows), np.int64)
        stages = np.searchsorted(self._firsts, rows, "right") - 1
        for stage in np.unique(stages).tolist():
            where = np.flatnonzero(stages == stage)
            pending = [
                (self._trees[stage], where, (rows[where] - self._firsts[stage]).astype("u8"))
            ]
            while pending:
                node, where, before = pending.pop()
                if isinstance(node, int):
                    parts[where] = node
                    draws[where] = before.view(np.int64) + self._drawn_before[stage][node]
                elif where.size:
                    whole, fraction = _scale(before, node.share, node.phase)
                    left = fraction + np.uint64(node.share) < fraction  # The next row carries.
                    pending.append((node.left, where[left], whole[left]))
                    pending.append((node.right, where[~left], (before - whole)[~left]))
        return parts, draws


def _tree(weights: Weights, owed: Sequence[Fraction]) -> _Node | int:
    heap: list[tuple[Fraction, int, Fraction, _Node | int]] = [
        (weight, part, owed[part], part) for part, weight in enumerate(weights) if weight
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        left_weight, tie, left_owed, left = heapq.heappop(heap)
        right_weight, _, right_owed, right = heapq.heappop(heap)
        weight, both_owed = left_weight + right_weight, left_owed + right_owed
        share = left_weight / weight
        phase = Fraction(1, 2) + left_owed - share * both_owed
        node = _Node(left, right, int(share * _ONE), min(max(int(phase * _ONE), 0), _ONE - 1))
        heapq.heappush(heap, (weight, tie, both_owed, node))
    return heap[0][-1]


def _counts(node: _Node | int, rows: int) -> Iterator[tuple[int, int]]:
    if isinstance(node, int):
        yield node, rows
    else:
        left = (rows * node.share + node.phase) // _ONE
        yield from _counts(node.left, left)
        yield from _counts(node.right, rows - left)


def _scale(values: np.ndarray, factor: int, offset: int) -> tuple[np.ndarray, np.ndarray]:
    """The high and the low 64 bits of `values * factor + offset`."""
    mask = 2**32 - 1
    high, low = values >> 32, values & mask
    first = high * (factor & mask) + ((low * (factor & mask)) >> 32)
    second = low * (factor >> 32) + (first & mask)
    product = values * np.uint64(factor)
    total = product + np.uint64(offset)
    return high * (factor >> 32) + (first >> 32) + (second >> 32) + (total < product), total
