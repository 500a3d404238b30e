"""Arithmetic on lazy tensors. It works alike on NumPy arrays, JAX arrays and tracers."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata._tensors.checksums import checks_of
from jaxdata._tensors.lazy import Box, Lazy, box_shape, tiles


@dataclasses.dataclass(frozen=True)
class DerivedWeight:
    """A weight that a checkpoint holds in another form."""

    tensor: Lazy
    """The plain weight, as torch's layer computes with it."""
    stored: tuple[str, ...]
    """The checkpoint's tensors that it is made of."""
    how: str
    """A description for `plan`, such as "dequantized from fp8"."""
    store: Callable[[Lazy], dict[str, Lazy]] | None
    """Turns a new value back into the stored tensors. It is None for a quantized weight."""


class Computed(Lazy):
    """A tensor computed a box at a time. The first of `sources` must have the same axes."""

    def __init__(
        self,
        compute: Callable[[Box], Any],
        sources: Sequence[Lazy],
        shape: Sequence[int],
        dtype: np.dtype,
    ) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._compute = compute
        self._sources = sources

    def read_box(self, box: Box) -> np.ndarray:
        with np.errstate(all="ignore"):  # torch gives infinities and NaNs without a word, too.
            values = self._compute(box).astype(self.dtype, copy=False)
        return np.asarray(values) if is_numpy(values) else values

    @property
    def slow_axes(self) -> Sequence[int]:
        return self._sources[0].slow_axes

    def checks(self) -> list[Callable[[], None]]:
        return list(dict.fromkeys(checks_of(self._sources)))


def elementwise(
    function: Callable[..., Any], *operands: Lazy, dtype: np.dtype | None = None
) -> Lazy:
    """Applies a function in at least float32, broadcasting to the first operand's shape."""
    working = working_dtype(operands[0])

    def compute(box: Box) -> Any:
        boxes = (each.read_box(_broadcast(box, each.shape)) for each in operands)
        return function(*(values.astype(working, copy=False) for values in boxes))

    return Computed(compute, operands, operands[0].shape, working if dtype is None else dtype)


def once(compute: Callable[[], Any], sources: Sequence[Lazy], shape: Sequence[int]) -> Lazy:
    """A small tensor that is computed once and cached, since it needs a pass over a large one."""
    lock, kept = threading.Lock(), list[Any]()

    def part(box: Box) -> Any:
        with lock:
            values = kept[0] if kept else compute()
            if is_numpy(values):  # A tracer must not outlive its trace.
                kept[:] = [values]
        return values.reshape(shape)[box]

    return Computed(part, sources, shape, working_dtype(sources[0]))


def norms(tensor: Lazy, axis: int | None) -> Lazy:
    """The Euclidean norm of each slice along `axis`, or of the whole. It keeps every axis."""
    others = other_axes(tensor, axis)
    shape = _reduced(tensor.shape, others)
    return once(lambda: summed(tensor, others, power=2) ** 0.5, [tensor], shape)


def summed(tensor: Lazy, axes: tuple[int, ...], power: int = 1) -> Any:
    """The sums of a power of the values, read a box at a time. It keeps every axis."""
    total = np.zeros(_reduced(tensor.shape, axes))
    for box in tiles(tensor.shape, box_shape(tensor)):
        if not is_numpy(values := tensor.read_box(box)):  # JAX has all of it in memory already.
            return (widened(tensor.read()) ** power).sum(axes, keepdims=True)
        total[_broadcast(box, total.shape)] += (widened(values) ** power).sum(axes, keepdims=True)
    return total


def where(condition: Any, one: Any, other: Any) -> Any:
    return condition.__array_namespace__().where(condition, one, other)


def widened(values: Any) -> Any:
    """Casts up for summing. In float64, the result does not depend on how boxes were cut."""
    return values.astype(np.float64 if is_numpy(values) else working_dtype(values))


def working_dtype(tensor: Any) -> np.dtype:
    return np.dtype(np.float64 if tensor.dtype == np.float64 else np.float32)


def is_numpy(values: Any) -> bool:
    return isinstance(values, np.ndarray | np.generic)


def other_axes(tensor: Lazy, axis: int | None) -> tuple[int, ...]:
    return tuple(each for each in range(len(tensor.shape)) if each != axis)


def along(tensor: Lazy, axis: int) -> tuple[int, ...]:
    """The shape of one value for each slice along `axis`."""
    return _reduced(tensor.shape, other_axes(tensor, axis))


def _reduced(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _broadcast(box: Box, shape: Sequence[int]) -> Box:
    return tuple(slice(0, 1) if size == 1 else box[axis] for axis, size in enumerate(shape))
