"""Lazy tensors for tests, and the check that every computed one must pass."""

import jax
import ml_dtypes
import numpy as np

from jaxdata._tensors.lazy import InMemory, Lazy
from tests.optional import torch


class Watched(InMemory):
    def __init__(self, array):
        super().__init__(array)
        self.reads = []

    def read_box(self, box):
        self.reads.append((values := super().read_box(box)).size)
        return values

    def check(self):
        pass

    def checks(self):
        return [self.check]


class Traced(Lazy):
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read_box(self, box):
        return self.array[box]


def as_array(value):
    if isinstance(value, np.ndarray):
        return value
    value, name = value.detach().clone(), str(value.dtype).removeprefix("torch.")
    if hasattr(ml_dtypes, name):
        bits = torch.uint8 if value.itemsize == 1 else torch.int16
        return value.view(bits).numpy().view(getattr(ml_dtypes, name))
    return value.numpy()


def lazy(state):
    return {name: Watched(as_array(value)) for name, value in state.items()}


def under_jit(function, tensors):
    arrays = {name: each.read() for name, each in tensors.items()}
    return jax.jit(lambda arrays: function({n: Traced(x) for n, x in arrays.items()}).read())(
        arrays
    )


def assert_gives(tensor, expected, tolerance=0.0):
    """The whole is as expected, and any box is exactly the same slice of the whole."""
    whole, expected, rng = tensor.read(), as_array(expected), np.random.default_rng(0)
    assert (whole.shape, whole.dtype) == (tensor.shape, tensor.dtype)
    assert whole.shape == expected.shape
    np.testing.assert_allclose(whole, expected, rtol=tolerance, atol=tolerance)
    for _ in range(10):
        box = tuple(
            slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in whole.shape
        )
        np.testing.assert_array_equal(tensor.read_box(box), whole[box], strict=True)
