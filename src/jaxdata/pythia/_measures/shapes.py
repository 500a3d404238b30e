"""The matrix that a kernel or an activation of any rank is measured as."""

import re

import numpy as np

from jaxdata._tensors.lazy import Shape

_INTO_HEADS = re.compile(r"(^|\.)(query|key|value|[qkv](_proj)?)\.kernel(#[0-9]+)?$")
_KERNEL = re.compile(r"(^|\.)(kernel|weight)(#[0-9]+)?$")
_VECTOR = re.compile(r"(^|\.)(bias|scale)(#[0-9]+)?$")
"""Flax keeps these by head, and `scan` by layer, so they may have several axes."""
_KNOWN = re.compile(r"conv|(^|\.)(out|o_proj)\.kernel", re.IGNORECASE)


def is_matrix(kind: str, name: str, shape: Shape) -> bool:
    if kind == "activations":
        return len(shape) > 1
    return len(_own_shape(name, shape)) > 1 and not _VECTOR.search(name)


def as_matrix(kind: str, name: str, array: np.ndarray, layout: str) -> np.ndarray:
    """Activations get a row for each token or pixel, and kernels one for each output.

    So a layer gives the same matrix in both layouts, but for the order of its columns.

    >>> as_matrix("weights", "conv.kernel", np.ones((3, 3, 2, 8)), "flax").shape
    (8, 18)
    >>> as_matrix("activations", "conv", np.ones((10, 8, 4, 4)), "torch").shape
    (160, 8)
    """
    if kind == "activations":
        array = np.moveaxis(array, 1, -1) if layout == "torch" and array.ndim > 3 else array
        return _flattened(array, -1)
    array = array.reshape(_own_shape(name, array.shape))
    if layout == "torch" or (array.ndim == 2 and not _KERNEL.search(name)):
        return _flattened(array, 1)
    return _flattened(array, 1 if array.ndim == 3 and _INTO_HEADS.search(name) else -1).T


def may_be_a_stack(kind: str, name: str, shape: Shape) -> bool:
    """Scanned layers and fused experts have the rank of a 1-D convolution, or one more."""
    if kind == "activations":
        return False
    rank = len(_own_shape(name, shape))
    return rank > 3 if _INTO_HEADS.search(name) else rank == 3 and not _KNOWN.search(name)


def _own_shape(name: str, shape: Shape) -> Shape:
    """A class token or a table of positions has leading axes of 1, only so that it broadcasts."""
    if len(shape) > 2 and not _KERNEL.search(name):
        while shape[:1] == (1,):
            shape = shape[1:]
    return shape


def _flattened(array: np.ndarray, first_column: int) -> np.ndarray:
    halves = array.shape[:first_column], array.shape[first_column:]
    return array.reshape([int(np.prod(half)) for half in halves])
