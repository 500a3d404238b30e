"""Finds which scale belongs to which code, and refuses to guess."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import Box, Lazy
from jaxdata._tensors.views import Reshaped
from jaxdata.checkpoints._published.computed import Computed

E8M0 = DTYPES["float8_e8m0fnu"]
"""Powers of two, which are often stored as uint8."""


def as_floats(scales: Lazy) -> Lazy:
    if scales.dtype != np.uint8:
        return scales
    return Computed(lambda box: scales.read_box(box).view(E8M0), [scales], scales.shape, E8M0)


def spread(scales: Lazy, shape: Sequence[int], blocks: Collection[tuple[int, ...]]) -> Lazy | None:
    """Scales that broadcast to codes of `shape`, if there is just one way to lay them out."""
    if all(size == 1 for size in scales.shape):
        return Reshaped(scales, [1] * len(shape))
    if len(scales.shape) != len(shape):
        sizes = [size for size in scales.shape if size != 1]
        choices = itertools.combinations(range(len(shape)), len(sizes))
        fitting = [axes for axes in choices if [shape[axis] for axis in axes] == sizes]
        if len(fitting) != 1:
            return None
        return Reshaped(scales, [n if axis in fitting[0] else 1 for axis, n in enumerate(shape)])
    if all(count in (1, size) for count, size in zip(scales.shape, shape, strict=True)):
        return scales
    block = _block(scales.shape, shape, blocks)
    return None if block is None else _repeated(scales, shape, block)


def _block(
    grid: tuple[int, ...], shape: Sequence[int], blocks: Collection[tuple[int, ...]]
) -> tuple[int, ...] | None:
    if 0 in grid or 0 in shape:
        return None
    if not blocks:
        # Two scales for 192 rows may be for 96 and 96, or for 128 and 64. Two for 256 are clear.
        even = tuple(size // count for size, count in zip(shape, grid, strict=True))
        is_clear = all(
            count == 1 or (step * count == size and step.bit_count() == 1)
            for size, count, step in zip(shape, grid, even, strict=True)
        )
        return even if is_clear else None
    fitting = set()
    for block in blocks:
        steps = tuple(map(min, (*[1] * (len(shape) - 2), *block), shape))
        if grid == tuple(-(-size // step) for size, step in zip(shape, steps, strict=True)):
            fitting.add(steps)
    return fitting.pop() if len(fitting) == 1 else None


def _repeated(scales: Lazy, shape: Sequence[int], block: Sequence[int]) -> Lazy:
    def compute(box: Box) -> Any:
        steps = list(zip(box, block, strict=True))
        cells = tuple(slice(each.start // step, -(-each.stop // step)) for each, step in steps)
        values = scales.read_box(cells).astype(np.float32)
        for axis, (each, step) in reversed(list(enumerate(steps))):
            if step > 1:
                values = values.take(
                    np.arange(each.start, each.stop) // step - cells[axis].start, axis
                )
        return values

    return Computed(compute, [scales], shape, np.dtype(np.float32))
