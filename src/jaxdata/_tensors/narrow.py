"""Tensors of dtypes that are narrower than a byte, or that NumPy lacks."""

from collections.abc import Callable, Hashable, Sequence

import ml_dtypes
import numpy as np

from jaxdata._tensors.lazy import Box, Lazy
from jaxdata.errors import DataError

FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)


class Float4(Lazy):
    """Two values in each byte, the first in the low bits. NumPy gives each a byte of its own."""

    def __init__(self, packed: Lazy) -> None:
        *outer, last = packed.shape or (1,)
        self.shape, self.dtype = (*outer, 2 * last), FLOAT4
        self._packed = packed

    def read_box(self, box: Box) -> np.ndarray:
        start, stop = box[-1].start, box[-1].stop
        inner = (*box[:-1], slice(start // 2, -(-stop // 2))) if self._packed.shape else ()
        pairs = self._packed.read_box(inner)
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
        return codes[..., start % 2 :][..., : stop - start].view(FLOAT4)

    @property
    def identity(self) -> Hashable:
        return self._packed.identity, FLOAT4

    def checks(self) -> list[Callable[[], None]]:
        return self._packed.checks()


class Unreadable(Lazy):
    """A tensor of an unsupported dtype. It is listed like any other, but reading it raises."""

    def __init__(self, path: str, shape: Sequence[int], stored_as: str) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype("V1")
        self._path = path
        self._stored_as = stored_as

    def read_box(self, box: Box) -> np.ndarray:
        raise DataError(
            f"{self._path} holds a tensor of shape {self.shape} in {self._stored_as[:60]}, which "
            "jaxdata does not support. Leave it out with ignore, or save it in another dtype."
        )
