"""Arrays that are read a box at a time, so that none need fit in memory."""

import abc
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from jaxdata._files.columns import Extent
from jaxdata._files.file import File

T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[slice, ...]
"""For each axis, a slice with a start and a stop, and no step."""

BOX_BYTES = 1 << 24
_BYTES_WORTH_A_READ = 4096
_STRIP, _TILE = 64, 256


class Lazy(abc.ABC):
    """A tensor whose values are read only on request, a box at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_joined = False
    """Whether it is made of several tensors, so that `read_into` saves a copy."""

    @abc.abstractmethod
    def read_box(self, box: Box) -> np.ndarray:
        """Reads a box, which must not be empty. The result may be a view with any strides."""

    def read(self, index: Sequence[slice] | None = None) -> np.ndarray:
        box = self._box(index)
        return self.read_box(box) if all(shape_of(box)) else np.empty(shape_of(box), self.dtype)

    def read_into(self, box: Box, result: np.ndarray) -> None:
        """Reads a box into `result`, which may have any strides."""
        _copy(self.read_box(box), result)

    def read_in_order(self, index: Sequence[slice] | None = None) -> np.ndarray:
        """As `read`, in C order, and with no more copies than that needs."""
        box = self._box(index)
        if not self.is_joined or not all(shape_of(box)):
            return in_c_order(self.read(box))
        self.read_into(box, result := np.empty(shape_of(box), self.dtype))
        return result

    def _box(self, index: Sequence[slice] | None) -> Box:
        index = index or [slice(None)] * len(self.shape)
        return tuple(slice(*s.indices(n)[:2]) for s, n in zip(index, self.shape, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def slow_axes(self) -> Sequence[int]:
        """The axes, starting with the one along which it is cheapest to read in pieces."""
        return range(len(self.shape))

    @property
    def identity(self) -> Hashable:
        """Equal for tensors that are the same memory, such as tied weights."""
        return id(self)

    def extent(self) -> Extent | None:
        """Where the values are in a file, if they are stored uncompressed and in C order."""
        return None

    def checks(self) -> list[Callable[[], None]]:
        """Calls that compare the stored bytes with their stored checksums."""
        return []


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in box)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    """A shape or a box with one axis changed."""
    return (*items[:axis], item, *items[axis + 1 :])


def box_shape(tensor: Lazy, axes: Sequence[int] | None = None) -> tuple[int, ...]:
    """A shape of at most `BOX_BYTES` that tiles the tensor evenly, cutting `axes` in turn."""
    shape = [max(size, 1) for size in tensor.shape]
    for axis in tensor.slow_axes if axes is None else axes:
        rest = math.prod(shape) // shape[axis] * max(tensor.dtype.itemsize, 4)
        pieces = -(-shape[axis] // max(BOX_BYTES // rest, 1))
        shape[axis] = -(-shape[axis] // pieces)
    return tuple(shape)


def tiles(shape: Sequence[int], tile: Sequence[int]) -> Iterator[Box]:
    along = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, tile, strict=True)
    )
    return itertools.product(*along)


def in_c_order(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values)
    if values.flags.c_contiguous:
        return values
    _copy(values, result := np.empty(values.shape, values.dtype))
    return result


def _copy(values: np.ndarray, result: np.ndarray) -> None:
    """Transposes in pieces, since NumPy's own transposing copy misses the cache on every value."""
    order = sorted(range(result.ndim), key=lambda a: (result.shape[a] > 1, -abs(result.strides[a])))
    values, result = np.asarray(values, result.dtype).transpose(order), result.transpose(order)
    if values.ndim < 2 or values.strides[-1] == values.itemsize or values.itemsize > 8:
        result[...] = values
        return
    values, result = values.view(bits := f"u{values.itemsize}"), result.view(bits)
    rows, columns = values.shape[-2:]
    if values.strides[-1] % 1024 or min(rows, columns) < _TILE:
        for start in range(0, columns, _STRIP):
            result[..., start : start + _STRIP] = values[..., start : start + _STRIP]
        return
    # Rows that lie a power of two apart share a few cache lines, so tiles first go to padded rows.
    padded = np.empty((_TILE, _TILE + 32), bits).T
    for outer, tile in itertools.product(
        np.ndindex(values.shape[:-2]), tiles((rows, columns), (_TILE, _TILE))
    ):
        staged = padded[whole(shape_of(tile))]
        staged[...] = values[(*outer, *tile)]
        result[(*outer, *tile)] = staged


def raw_bytes(values: np.ndarray) -> memoryview:
    """The array's bytes in C order, for any dtype."""
    return in_c_order(values).reshape(-1).view(np.uint8).data


def same_bits(one: Lazy, other: Lazy) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and all(
        np.array_equal(raw_bytes(one.read(box)), raw_bytes(other.read(box)))
        for box in tiles(one.shape, box_shape(one))
    )


def bytes_in_order(tensor: Lazy) -> Iterator[memoryview]:
    for box in tiles(tensor.shape, box_shape(tensor, range(len(tensor.shape)))):
        yield raw_bytes(tensor.read_in_order(box))


def read_strided(
    file: File, offset: int, dtype: np.dtype, strides: Sequence[int], box: Box
) -> np.ndarray:
    """Reads a box of an array in a file, and little else. `strides` count elements."""
    shape, steps = shape_of(box), [stride * dtype.itemsize for stride in strides]
    offset += sum(each.start * step for each, step in zip(box, steps, strict=True))
    axes = sorted((axis for axis in range(len(shape)) if steps[axis]), key=lambda a: -steps[a])

    # Each index of the outer axes costs one read, which spans the inner axes and any gaps in them.
    def span(outer: int) -> int:
        return dtype.itemsize + sum((shape[axis] - 1) * steps[axis] for axis in axes[outer:])

    def cost(outer: int) -> int:
        return math.prod(shape[axis] for axis in axes[:outer]) * (span(outer) + _BYTES_WORTH_A_READ)

    outer = min(range(len(axes) + 1), key=cost)
    size, starts = span(outer), np.array([offset])
    for axis in reversed(axes[:outer]):
        starts, steps[axis] = (
            (np.arange(shape[axis])[:, None] * steps[axis] + starts).ravel(),
            len(starts) * size,
        )
    data = np.empty(len(starts) * size, np.uint8)
    buffer = data.data
    file.read_into(
        [(at, buffer[i * size : (i + 1) * size]) for i, at in enumerate(starts.tolist())]
    )
    return np.ndarray(shape, dtype, data, 0, steps)


class InFile(Lazy):
    """Values that lie in a file in C order."""

    def __init__(self, file: File, offset: int, dtype: np.dtype, shape: Sequence[int]) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._file = file
        self._offset = offset

    def read_box(self, box: Box) -> np.ndarray:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return read_strided(self._file, self._offset, self.dtype, strides, box)

    def extent(self) -> Extent:
        return Extent(self._file, self._offset, math.prod(self.shape), self.dtype)


class InMemory(Lazy):
    """A NumPy or a JAX array. One on a device is fetched when it is first read."""

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype = tuple(array.shape), np.dtype(array.dtype).newbyteorder("=")
        self._array = array

    def read_box(self, box: Box) -> np.ndarray:
        index: Any = (*box, ...)  # So that a scalar stays an array.
        return np.asarray(self._array)[index].astype(self.dtype, copy=False)

    @property
    def identity(self) -> Hashable:
        return id(self._array)


class Pieced(Lazy):
    """A tensor made of boxes, each of which is opened only when it is needed."""

    def __init__(
        self, shape: Sequence[int], dtype: np.dtype, pieces: list[tuple[Box, Callable[[], Lazy]]]
    ) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._pieces = [(box, piece) for box, piece in pieces if all(shape_of(box))]

    def read_box(self, box: Box) -> np.ndarray:
        needed = []
        for place, piece in self._pieces:
            both = list(zip(box, place, strict=True))
            shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in both]
            if all(each.start < each.stop for each in shared):
                needed.append((piece(), _within(shared, place), _within(shared, box)))
        if len(needed) == 1 and shape_of(needed[0][1]) == shape_of(box):
            return needed[0][0].read_box(needed[0][1])
        # Allocated only after the pieces have opened, so that a false shape cannot fill the memory.
        values = np.empty(shape_of(box), self.dtype)
        for tensor, source, target in needed:
            values[target] = tensor.read_box(source)
        return values

    def checks(self) -> list[Callable[[], None]]:
        return [check for _, piece in self._pieces for check in piece().checks()]


def _within(box: Sequence[slice], outer: Box) -> Box:
    both = zip(box, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in both)
