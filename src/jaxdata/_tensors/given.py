"""Arrays that a user hands over in memory: NumPy's, torch's, JAX's, and JAX's tracers."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import Box, InMemory, Lazy
from jaxdata.errors import DataError


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # If torch was never imported, this is not a tensor.
    return torch is not None and isinstance(value, torch.Tensor)


def from_torch(tensor: Any) -> np.ndarray:
    try:
        return tensor.numpy(force=True)
    except TypeError as error:  # NumPy itself has no bfloat16 or float8, so they go as integers.
        name, torch = str(tensor.dtype).removeprefix("torch."), sys.modules["torch"]
        if name not in DTYPES or tensor.layout != torch.strided or tensor.is_meta:
            raise DataError(f"A torch tensor cannot become an array: {error}") from error
        bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
        return tensor.detach().view(bits).numpy(force=True).view(DTYPES[name])


class Borrowed(InMemory):
    """A user's NumPy array. Reads return copies, or JAX would share memory that may change."""

    def read_box(self, box: Box) -> np.ndarray:
        return super().read_box(box).copy(order="K")


class TorchTensor(Lazy):
    """A user's torch tensor, on any device. Reads return copies, as for `Borrowed`."""

    def __init__(self, tensor: Any, dtype: np.dtype) -> None:
        self.shape, self.dtype = tuple(tensor.shape), dtype
        self._tensor = tensor

    def read_box(self, box: Box) -> np.ndarray:
        return from_torch(self._tensor.detach()[box].to("cpu", copy=True))

    @property
    def identity(self) -> Hashable:
        return self._tensor.data_ptr(), self._tensor.stride(), self.shape, self.dtype


class Traced(InMemory):
    """A JAX array that cannot come to the host: a tracer, or one that is spread over hosts."""

    def read_box(self, box: Box) -> Any:
        return self._array[box]


def lazy_tree(tree: Any, name: str = "") -> Any:
    """Nested mappings and lists, with a `Lazy` in place of each array. Other leaves stay."""
    if isinstance(tree, Mapping):
        keys = {key: ".".join(map(str, key)) if isinstance(key, tuple) else key for key in tree}
        return {new: lazy_tree(tree[key], f"{name}{new}.") for key, new in keys.items()}
    if isinstance(tree, list | tuple):
        return [lazy_tree(each, f"{name}{number}.") for number, each in enumerate(tree)]
    for unwrap in ("get_value", "unbox"):  # NNX's variables, and Linen's annotated ones.
        tree = getattr(tree, unwrap)() if hasattr(tree, unwrap) else tree
    return _lazy(tree, name.rstrip("."))


def _lazy(value: Any, name: str) -> Any:
    jax = sys.modules.get("jax")
    if is_tensor(value):
        dtype = DTYPES.get(str(value.dtype).removeprefix("torch."))
        if dtype is None or value.is_meta or value.is_sparse or hasattr(value, "device_mesh"):
            raise DataError(
                f"{name!r} is a meta, sparse, quantized or distributed tensor ({value.dtype} on "
                f"{value.device}). Give a plain one."
            )
        return TorchTensor(value, dtype)
    if getattr(getattr(value, "dtype", None), "name", None) not in DTYPES:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return Borrowed(value)
    if jax and isinstance(value, jax.Array):
        is_here = not isinstance(value, jax.core.Tracer) and value.is_fully_addressable
        return InMemory(value) if is_here else Traced(value)
    return value
