"""Reads ranges of values from one model's tensors, wherever and however they are stored."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata._files.file import File
from jaxdata._files.mapping import Watch, map_files
from jaxdata._tensors.lazy import Lazy, in_c_order

CHUNK = 1 << 17
"""Values that are worked on at a time, so that they stay in the processor's cache."""

Fill: TypeAlias = Callable[[int, int, np.ndarray, int], None]
"""Writes the values of a tensor (by number), from a place in C order, into a float32 buffer.

The last argument is the place where the caller will stop, up to which it may read ahead.
"""


class Reader:
    """The index of one model. For a tensor that lies plainly in a file, that is just an offset.

    Args:
        where: The model, as errors name it.
        tensors: In the order that `Fill` numbers them.
        origin: The file that they were indexed from, which shows whether they were rewritten.
    """

    def __init__(self, where: str, tensors: Sequence[Lazy], origin: File | None = None) -> None:
        self.where = where
        self._origin = origin
        self._files: list[File] = []
        self._places = np.zeros((len(tensors), 2), np.int64)  # A file by number, and an offset.
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._others: dict[int, Lazy] = {}
        numbers: dict[str, int] = {}
        for number, tensor in enumerate(tensors):
            if (extent := tensor.extent()) is None:
                self._others[number] = tensor
                continue
            if extent.file.path not in numbers:
                numbers[extent.file.path] = len(self._files)
                self._files.append(extent.file)
            self._places[number] = numbers[extent.file.path], extent.offset
            self._dtypes[number] = extent.dtype

    @contextlib.contextmanager
    def opened(self) -> Iterator[Fill]:
        """Gives a `Fill` function for use in one thread. It keeps one file open at a time."""
        if self._others and self._origin:
            with self._origin.reading():  # Refuses a rewritten file.
                pass
        fill_other = self._fill_from_others()
        current: list[Any] = [None, None]  # A file by number, and what reads it.

        def fill(number: int, first: int, out: np.ndarray, stop: int) -> None:
            if number in self._others:
                fill_other(number, first, out, stop)
                return
            (file, offset), dtype = self._places[number].tolist(), self._dtypes[number]
            if current[0] != file:
                stack.close()
                current[:] = file, stack.enter_context(self._files[file].reading())
            stored = out if dtype == out.dtype else np.empty(len(out), dtype)
            current[1](offset + first * dtype.itemsize, stored.view(np.uint8).data)
            if stored is not out:
                out[:] = stored

        with contextlib.ExitStack() as stack:
            yield fill

    @contextlib.contextmanager
    def mapped(self) -> Iterator[dict[int, np.ndarray]]:
        """Maps the float32 tensors that need no conversion. Each view runs on past its tensor."""
        if not self._files or not (mapping := map_files(self._files)):
            yield {}
            return
        memory, starts = mapping
        values = memory[: len(memory) // 4 * 4].view(np.float32)
        places = (starts[self._places[:, 0]] + self._places[:, 1]).tolist()
        with Watch(self._files, at_once=len(self._files)):
            yield {
                number: values[at // 4 :]
                for number, at in enumerate(places)
                if self._dtypes[number] == "f4" and at % 4 == 0 and number not in self._others
            }

    def _fill_from_others(self) -> Fill:
        held: list[Any] = [None, 0, np.empty(0)]  # A tensor, a place in it, the values from there.

        def fill(number: int, first: int, out: np.ndarray, stop: int) -> None:
            if held[0] != number or not held[1] <= first <= held[1] + len(held[2]) - len(out):
                tensor, stop = self._others[number], min(first + max(len(out), 16 * CHUNK), stop)
                start, box = _box_around(tensor.shape, first, stop)
                held[:] = number, start, in_c_order(tensor.read(box)).reshape(-1)
            out[:] = held[2][first - held[1] :][: len(out)]

        return fill


def _box_around(shape: tuple[int, ...], first: int, stop: int) -> tuple[int, list[slice]]:
    """The smallest slice that is contiguous in C order and holds the values `first` to `stop`.

    Returns the flat index at which it starts, and the slice of each axis.
    """
    start, box = 0, [slice(None)] * len(shape)
    for axis in range(len(shape)):
        row = math.prod(shape[axis + 1 :])
        low, high = (first - start) // row, -(-(stop - start) // row)
        start, box[axis] = start + low * row, slice(low, high)
        if high - low > 1:
            break
    return start, box
