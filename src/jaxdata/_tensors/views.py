"""Lazy tensors made from others. Each reads only what the box that it is asked for needs."""

import math
from collections.abc import Callable, Hashable, Sequence

import ml_dtypes
import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Box, Lazy, shape_of
from jaxdata.errors import DataError


class View(Lazy):
    def __init__(self, base: Lazy, shape: Sequence[int]) -> None:
        self.base = base
        self.shape, self.dtype = tuple(shape), base.dtype

    @property
    def slow_axes(self) -> Sequence[int]:
        return self.base.slow_axes

    def checks(self) -> list[Callable[[], None]]:
        return self.base.checks()


class Transposed(View):
    def __init__(self, base: Lazy, axes: Sequence[int]) -> None:
        super().__init__(base, [base.shape[axis] for axis in axes])
        self._axes = list(axes)

    def read_box(self, box: Box) -> np.ndarray:
        inner = tuple(box[self._axes.index(axis)] for axis in range(len(box)))
        return self.base.read_box(inner).transpose(self._axes)

    @property
    def slow_axes(self) -> Sequence[int]:
        return [self._axes.index(axis) for axis in self.base.slow_axes]


class Flipped(View):
    def __init__(self, base: Lazy, axes: Sequence[int]) -> None:
        super().__init__(base, base.shape)
        self._axes = tuple(axes)

    def read_box(self, box: Box) -> np.ndarray:
        inner = tuple(
            slice(size - each.stop, size - each.start) if axis in self._axes else each
            for axis, (each, size) in enumerate(zip(box, self.shape, strict=True))
        )
        return np.flip(self.base.read_box(inner), self._axes)


class Rows(View):
    def __init__(self, base: Lazy, start: int, count: int) -> None:
        super().__init__(base, (count, *base.shape[1:]))
        self._start = start

    def read_box(self, box: Box) -> np.ndarray:
        rows = slice(box[0].start + self._start, box[0].stop + self._start)
        return self.base.read_box((rows, *box[1:]))


class Reshaped(View):
    """Axes go in groups of equal size on both sides. A group is cut along its first axis only."""

    def read_box(self, box: Box) -> np.ndarray:
        if not self.shape or not self.base.shape:
            return self.base.read().reshape(self.shape)
        inner: list[slice] = []
        wanted, covering, final = [], [], []
        for old, new, first in _groups(self.base.shape, self.shape):
            lead, old_step, step = box[first], math.prod(old[1:]), math.prod(new[1:])
            start, stop = lead.start * step // old_step, -(-lead.stop * step // old_step)
            inner += [slice(start, stop), *(slice(0, size) for size in old[1:])]
            covering.append((stop - start) * old_step)
            wanted.append(
                slice(lead.start * step - start * old_step, lead.stop * step - start * old_step)
            )
            final += [(slice(0, shape_of((lead,))[0]), shape_of((lead,))[0])]
            final += zip(box[first + 1 : first + len(new)], new[1:], strict=True)
        flat = self.base.read_box(tuple(inner)).reshape(covering)[tuple(wanted)]
        return flat.reshape([size for _, size in final])[tuple(each for each, _ in final)]

    @property
    def slow_axes(self) -> Sequence[int]:
        return range(len(self.shape))


def _groups(
    old: tuple[int, ...], new: tuple[int, ...]
) -> list[tuple[tuple[int, ...], tuple[int, ...], int]]:
    """The old and the new sizes of each group, and the new axis that it begins at."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        size, (_, last) = math.prod(old[:i]), cuts[-1]
        equal = [j for j in range(last + 1, len(new)) if math.prod(new[:j]) == size]
        cuts += [(i, j) for j in equal[:1]]
    ends = [*cuts[1:], (len(old), len(new))]
    return [(old[i:k], new[j:m], j) for (i, j), (k, m) in zip(cuts, ends, strict=True)]


class Sum(View):
    """In at least float32, so that adding two half-precision biases loses nothing."""

    def __init__(self, base: Lazy, other: Lazy) -> None:
        super().__init__(base, base.shape)
        self._other = other
        self.dtype = base.dtype if base.dtype.itemsize > 4 else np.dtype(np.float32)

    def read_box(self, box: Box) -> np.ndarray:
        one, other = (each.read_box(box).astype(self.dtype) for each in (self.base, self._other))
        return np.asarray(one + other)

    def checks(self) -> list[Callable[[], None]]:
        return self.base.checks() + self._other.checks()


class Cast(View):
    """Rounds, but refuses to turn a number into another or into infinity."""

    def __init__(self, base: Lazy, dtype: np.dtype, name: str, rounded: set[str] | None) -> None:
        """`rounded` gains the name once a value has changed."""
        super().__init__(base, base.shape)
        self._rounded = rounded
        self.dtype = dtype
        self._name = name

    def read_box(self, box: Box) -> np.ndarray:
        values = self.base.read_box(box)
        with np.errstate(all="ignore"):
            result = values.astype(self.dtype)
            if self._rounded is not None and _differ(result.astype(values.dtype), values):
                self._rounded.add(self._name)
            if not is_float(self.dtype):
                lost = (result != values) & (self.dtype.kind != "c")
            elif (is_float(values.dtype) and _largest(values.dtype) <= _largest(self.dtype)) or (
                finite := np.isfinite(result)
            ).all():
                return result
            else:
                lost = ~finite & np.isfinite(values)
        if lost.any():
            raise DataError(
                f"{self._name!r} holds {values[lost][0]}, which does not fit {self.dtype}. "
                "Use a dtype with a wider range."
            )
        return result

    @property
    def identity(self) -> Hashable:
        return self.base.identity, self.dtype


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(((one != other) & (other == other)).any())


def _largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def cast(tensor: Lazy, dtype: np.dtype, name: str, rounded: set[str] | None = None) -> Lazy:
    return tensor if tensor.dtype == dtype else Cast(tensor, dtype, name, rounded)
