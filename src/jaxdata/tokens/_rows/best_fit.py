"""Best-fit decreasing, over the histogram of lengths rather than item by item.

Rows that were filled alike have the same free space, so they take their next items as one group.
The Python loop then runs a few times for each distinct length, however many items there are.
Saved loader states depend on the result, so ties must always break as they do here.
"""

import bisect

import numpy as np

from jaxdata._util.ranges import join_ranges


def best_fit(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Packs items whose lengths are from 1 to `capacity` into rows.

    Returns the items' indices, longest first, and for each its row and its place in that row.

    >>> [each.tolist() for each in best_fit(np.array([2, 5, 3, 4]), 7)]
    [[1, 3, 2, 0], [0, 1, 1, 0], [0, 0, 1, 1]]
    """
    # In 16 bits, NumPy's stable sort is a radix sort.
    order = np.argsort((capacity - lengths).astype(np.min_scalar_type(capacity)), kind="stable")
    firsts = np.flatnonzero(np.diff(lengths[order], prepend=0))
    distinct, counts = lengths[order[firsts]], np.diff(firsts, append=len(order))

    # For each amount of free space, groups of (first row, rows, items in each so far).
    groups = {capacity: [(0, len(lengths), 0)]}
    spaces = [capacity]
    steps = []
    for length, count in zip(distinct.tolist(), counts.tolist(), strict=True):
        while count:
            at = bisect.bisect_left(spaces, length)
            space = spaces[at]
            first, rows, held = groups[space].pop()
            each = min(space // length, count)  # A row stays the best fit until it is too full.
            used = min(rows, count // each)
            steps.append((first, used, each, held))
            count -= used * each
            if used < rows:
                groups[space].append((first + used, rows - used, held))
            elif not groups[space]:
                del groups[space], spaces[at]
            if left := space - each * length:
                if left not in groups:
                    bisect.insort(spaces, left)
                groups.setdefault(left, []).append((first, used, held + each))

    first_rows, used_rows, taken, places = np.array(steps, np.int64).reshape(-1, 4).T
    taken = np.repeat(taken, used_rows)
    return (
        order,
        np.repeat(join_ranges(first_rows, used_rows), taken),
        join_ranges(np.repeat(places, used_rows), taken),
    )
