"""Lazy tensors made from others. Each reads only what the box that it is asked for needs.

All but `Cast` also work on a base that holds JAX tracers.
"""

import bisect
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Box, InMemory, Lazy, replaced, shape_of, whole
from jaxdata.errors import DataError

_BYTES_WORTH_A_READ = 4096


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
        self._axes, self._back = list(axes), np.argsort(axes).tolist()
        self.is_joined = base.is_joined

    def read_box(self, box: Box) -> np.ndarray:
        return self.base.read_box(tuple(box[axis] for axis in self._back)).transpose(self._axes)

    def read_into(self, box: Box, result: np.ndarray) -> None:
        self.base.read_into(tuple(box[axis] for axis in self._back), result.transpose(self._back))

    @property
    def slow_axes(self) -> Sequence[int]:
        return [self._back[axis] for axis in self.base.slow_axes]


class Flipped(View):
    def __init__(self, base: Lazy, axes: Sequence[int]) -> None:
        super().__init__(base, base.shape)
        self._axes = tuple(axes)

    def read_box(self, box: Box) -> np.ndarray:
        inner = tuple(
            slice(size - each.stop, size - each.start) if axis in self._axes else each
            for axis, (each, size) in enumerate(zip(box, self.shape, strict=True))
        )
        values = self.base.read_box(inner)
        return values.__array_namespace__().flip(values, axis=self._axes)


class Sliced(View):
    def __init__(self, base: Lazy, box: Box) -> None:
        super().__init__(base, shape_of(box))
        self._starts = [each.start for each in box]

    def read_box(self, box: Box) -> np.ndarray:
        both = zip(box, self._starts, strict=True)
        return self.base.read_box(tuple(slice(s.start + at, s.stop + at) for s, at in both))


class _OfSeveral(View):
    def __init__(self, bases: Sequence[Lazy], shape: Sequence[int], dtype: np.dtype) -> None:
        super().__init__(bases[0], shape)
        self.bases, self.dtype = bases, dtype

    def checks(self) -> list[Callable[[], None]]:
        return [check for base in self.bases for check in base.checks()]


class Joined(_OfSeveral):
    """Tensors one after another along an axis, in a dtype that holds them all."""

    is_joined = True

    def __init__(self, bases: Sequence[Lazy], axis: int) -> None:
        self._axis = axis
        self._starts = [0, *itertools.accumulate(base.shape[axis] for base in bases)]
        dtypes = {base.dtype for base in bases}
        shape = replaced(bases[0].shape, axis, self._starts[-1])
        super().__init__(bases, shape, bases[0].dtype if len(dtypes) == 1 else wide(*dtypes))

    def read_box(self, box: Box) -> np.ndarray:
        pieces = [
            base.read_box(inner).astype(self.dtype, copy=False)
            for base, inner, _ in self._pieces(box)
        ]
        return pieces[0] if len(pieces) == 1 else _namespace(pieces).concat(pieces, axis=self._axis)

    def read_into(self, box: Box, result: np.ndarray) -> None:
        for base, inner, place in self._pieces(box):
            base.read_into(inner, result[replaced(whole(result.shape), self._axis, place)])

    def _pieces(self, box: Box) -> Iterator[tuple[Lazy, Box, slice]]:
        """Each base that the box touches, its part of the box, and where in the box that lies."""
        along, starts = box[self._axis], self._starts
        first, end = bisect.bisect(starts, along.start) - 1, bisect.bisect_left(starts, along.stop)
        for number in range(first, end):
            start, stop = max(along.start, starts[number]), min(along.stop, starts[number + 1])
            if start < stop:
                inner = slice(start - starts[number], stop - starts[number])
                place = slice(start - along.start, stop - along.start)
                yield self.bases[number], replaced(box, self._axis, inner), place


class Elementwise(_OfSeveral):
    """A function of the same box of each base, which are of one shape and are cast to `dtype`."""

    def __init__(self, function: Callable[..., Any], dtype: np.dtype, *bases: Lazy) -> None:
        super().__init__(bases, bases[0].shape, dtype)
        self._function = function

    def read_box(self, box: Box) -> np.ndarray:
        values = [base.read_box(box).astype(self.dtype, copy=False) for base in self.bases]
        return _namespace(values).asarray(self._function(*values), dtype=self.dtype)


class WholeArrayFunction(_OfSeveral):
    """A function of whole tensors. The result is cached until all of it has been read once."""

    def __init__(
        self, function: Callable[..., Any], shape: Sequence[int], dtype: np.dtype, *bases: Lazy
    ) -> None:
        super().__init__(bases, shape, dtype)
        self._function = function
        self._lock = threading.Lock()
        self._result: Any = None
        self._unread = 0

    def read_box(self, box: Box) -> np.ndarray:
        with self._lock:
            if (result := self._result) is None:
                result = self._function(*(base.read() for base in self.bases))
                self._unread = result.size
            self._unread -= math.prod(shape_of(box))
            self._result = result if self._unread > 0 else None
        return result[(*box, ...)].astype(self.dtype, copy=False)

    @property
    def slow_axes(self) -> Sequence[int]:
        return range(len(self.shape))


class Reshaped(View):
    """A reshaped view.

    The old and new axes are divided into groups with the same number of values, such as (12,) and
    (3, 4). Each group is read in contiguous runs.
    """

    def __init__(self, base: Lazy, shape: Sequence[int]) -> None:
        super().__init__(base, shape)
        self._groups = _groups(base.shape, self.shape) if base.shape and self.shape else []
        self.is_joined = base.is_joined

    def read_into(self, box: Box, result: np.ndarray) -> None:
        """Skips a copy if the box is also a box of the base, as a range of whole heads is."""
        inner: list[slice] = []
        for old, new, first in self._groups:
            own = box[first : first + len(new)]
            start, last = (
                int(np.ravel_multi_index(corner, new))
                for corner in zip(*((each.start, each.stop - 1) for each in own), strict=True)
            )
            inner += _cover(old, start, last + 1)[0]
        try:
            view = result.reshape(shape_of(tuple(inner)), copy=False) if inner else None
        except ValueError:  # The base's box is larger, or the strides do not allow it.
            view = None
        if view is None:
            super().read_into(box, result)
        else:
            self.base.read_into(tuple(inner), view)

    def read_box(self, box: Box) -> np.ndarray:
        if not self._groups:
            return self.base.read().reshape(self.shape)
        inner: list[slice] = []
        wanted, covering, sizes, final = [], [], [], []
        for old, new, first in self._groups:
            own = box[first : first + len(new)]
            # The run of values starts at the first axis of which more than one index is wanted.
            lead = next((a for a, n in enumerate(shape_of(own)) if n > 1), len(new) - 1)
            if shape_of(own[lead + 1 :]) != new[lead + 1 :] and self._is_worth_cutting(
                box, first + lead
            ):
                return self._read_one_by_one(box, first + lead)
            step = math.prod(new[lead + 1 :])
            start = sum(own[a].start * math.prod(new[a + 1 :]) for a in range(lead + 1))
            count = shape_of(own)[lead] * step
            cover, offset = _cover(old, start, start + count)
            inner += cover
            covering.append(math.prod(shape_of(cover)))
            wanted.append(slice(start - offset, start - offset + count))
            sizes += [*shape_of(own[: lead + 1]), *new[lead + 1 :]]
            final += [*[slice(None)] * (lead + 1), *own[lead + 1 :]]
        flat = self.base.read_box(tuple(inner)).reshape(covering)[tuple(wanted)]
        return flat.reshape(sizes)[tuple(final)]

    def _is_worth_cutting(self, box: Box, axis: int) -> bool:
        size = math.prod(replaced(shape_of(box), axis, self.dtype.itemsize))
        return size >= _BYTES_WORTH_A_READ

    def _read_one_by_one(self, box: Box, axis: int) -> np.ndarray:
        indices = range(box[axis].start, box[axis].stop)
        pieces = [self.read_box(replaced(box, axis, slice(at, at + 1))) for at in indices]
        return _namespace(pieces).concat(pieces, axis=axis)

    @property
    def slow_axes(self) -> Sequence[int]:
        ranks = {axis: rank for rank, axis in enumerate(self.base.slow_axes)}
        order, start = dict[int, int](), 0
        for old, new, first in self._groups:
            rank = min(ranks[axis] for axis in range(start, start + len(old)))
            order |= dict.fromkeys(range(first, first + len(new)), rank)
            start += len(old)
        return sorted(range(len(self.shape)), key=lambda axis: order.get(axis, 0))


def _cover(shape: tuple[int, ...], start: int, stop: int) -> tuple[Box, int]:
    """The smallest box that holds a range of the flattened values, and its flat offset."""
    if not shape:
        return (), 0
    step = math.prod(shape[1:])
    rows = slice(start // step, -(-stop // step))
    offset = rows.start * step
    if rows.stop - rows.start > 1:
        return (rows, *whole(shape[1:])), offset
    rest, within = _cover(shape[1:], start - offset, stop - offset)
    return (rows, *rest), offset + within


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


class Cast(View):
    """A cast that may round floats, but raises if a value overflows or an integer changes."""

    def __init__(self, base: Lazy, dtype: np.dtype, name: str, rounded: set[str] | None) -> None:
        """`name` is added to `rounded` as soon as a read has rounded a value."""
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


def reshaped(tensor: Lazy, shape: Sequence[int]) -> Lazy:
    return tensor if tensor.shape == tuple(shape) else Reshaped(tensor, shape)


def filled(shape: Sequence[int], dtype: np.dtype, value: float = 0) -> Lazy:
    return InMemory(np.broadcast_to(np.array(value, dtype), shape))


def resized(tensor: Lazy, axis: int, size: int) -> Lazy:
    """Cut, or padded with zeros, at the end of an axis."""
    if (more := size - tensor.shape[axis]) > 0:
        return Joined([tensor, filled(replaced(tensor.shape, axis, more), tensor.dtype)], axis)
    return Sliced(tensor, whole(replaced(tensor.shape, axis, size))) if more else tensor


def wide(*dtypes: np.dtype) -> np.dtype:
    """At least float32, so that arithmetic on half-precision weights loses nothing."""
    return np.result_type(np.float32, *(dtype for dtype in dtypes if dtype.itemsize >= 4))


def _namespace(arrays: Sequence[Any]) -> Any:
    """NumPy, unless one of the arrays is JAX's."""
    others = (each for each in arrays if not isinstance(each, np.ndarray | np.generic))
    return next((each.__array_namespace__() for each in others), np)
