"""Turns a kernel or an activation of any rank into the matrix that is measured."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxdata._tensors.lazy import Shape
from jaxdata.errors import warn

_LAYOUT_OF_LEAF = {"kernel": "flax", "weight": "torch"}
_VECTORS = ("bias", "scale")
"""Flax keeps these by head, and `scan` by layer, so they may have several axes."""
_INTO_HEADS = re.compile(r"query|key|value|query_key_value|(to_|w_?)?([qkv]|q?kv)(_proj)?")
_OUT_OF_HEADS = re.compile(r"(to_|w_?)?(o|out)(_proj)?")
_CONVOLUTION = re.compile(r"conv|patch|embed|stem")
_UNUSUAL = re.compile(r"expert|deconv|transpose")
_MOST_WIDENING = 8  # All heads together are seldom wider than this many times the model.


class Flattening(NamedTuple):
    """A tensor's axes in two groups, one for the rows of a matrix and one for its columns."""

    shape: Shape
    cut: int
    """The number of axes in the first group."""
    rows_first: bool
    is_certain: bool = True
    """Whether the tensor's name and shape rule out other groupings."""

    def __str__(self) -> str:
        groups = self.shape[: self.cut], self.shape[self.cut :]
        rows, columns = (" x ".join(map(str, g)) for g in groups[:: 1 if self.rows_first else -1])
        return f"a matrix of {rows} rows and {columns} columns"


def is_matrix(kind: str, name: str, shape: Shape) -> bool:
    if kind == "activations":
        return len(shape) > 1
    leaf = _module_and_leaf(name)[1]
    return len(_own_shape(leaf, shape)) > 1 and leaf not in _VECTORS


def as_matrix(kind: str, name: str, array: np.ndarray, layout: str) -> np.ndarray:
    """Activations get a row for each token or pixel, and kernels a row for each output.

    So a layer gives the same matrix in both layouts, apart from the order of its columns.

    >>> as_matrix("weights", "conv.kernel", np.ones((3, 3, 2, 8)), "flax").shape
    (8, 18)
    >>> as_matrix("activations", "conv", np.ones((10, 8, 4, 4)), "torch").shape
    (160, 8)
    """
    if kind == "activations":
        array = np.moveaxis(array, 1, -1) if layout == "torch" and array.ndim > 3 else array
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    shape, cut, rows_first, _ = flattening(name, array.shape, layout)
    matrix = array.reshape(math.prod(shape[:cut]), math.prod(shape[cut:]))
    return matrix if rows_first else matrix.T


def warn_of_channels(shapes: Mapping[str, Shape], layout: str) -> None:
    """Warns of an activation that would be a batch of square images only in the other layout."""
    taken, other = ("first", "last") if layout == "torch" else ("last", "first")
    for name, shape in shapes.items():
        axes = shape[1:] if layout == "torch" else shape[:0:-1]  # Channels, and two sides.
        if len(axes) == 3 and axes[0] == axes[1] != axes[2]:
            warn(
                f"The activation {name!r} {shape} is taken to have its channels {taken}, but it "
                f"looks as if they were {other}. If so, transpose it before it is saved."
            )
            return


def flattening(name: str, shape: Shape, file_layout: str) -> Flattening:
    """How a parameter becomes a matrix. Its own name decides, since a file may mix layouts.

    >>> print(flattening("attn.qkv.kernel", (32, 3, 4, 8), "flax"))
    a matrix of 3 x 4 x 8 rows and 32 columns
    >>> flattening("layers.o_proj.kernel", (4, 32, 32), "flax").is_certain  # Four layers?
    False
    """
    module, leaf = _module_and_leaf(name)
    shape, layout = _own_shape(leaf, shape), _LAYOUT_OF_LEAF.get(leaf)
    if len(shape) == 2:
        return Flattening(shape, 1, rows_first=leaf not in ("kernel", "w"))
    is_haikus = leaf == "w"  # It has Flax's layout, but anyone may call a parameter `w`.
    owner = module if layout or is_haikus else leaf
    fitting = [each for each in ("torch", "flax") if _is_convolution(owner, shape, each)]
    if layout is None:
        layout = fitting[0] if len(fitting) == 1 else "flax" if is_haikus else file_layout
    is_certain = layout in fitting and not _UNUSUAL.search(name.lower())
    if layout == "torch":
        return Flattening(shape, 1, True, is_certain)
    if _INTO_HEADS.fullmatch(owner) and not (is_certain and shape[0] <= shape[-2]):
        # The axes are [inputs, heads, head size], with one more if Q, K and V are fused.
        fits = len(shape) == 3 or (len(shape) == 4 and shape[1] in (2, 3) and "kv" in owner)
        is_certain = fits and math.prod(shape[1:]) <= _MOST_WIDENING * shape[0]
        return Flattening(shape, 1, False, is_certain)
    if _OUT_OF_HEADS.fullmatch(owner) and len(shape) == 3:
        heads, size, outputs = shape  # Scanned layers would have a `size` near `outputs`.
        is_certain = heads * size == outputs or (2 * size < outputs <= 2 * heads * size)
    return Flattening(shape, len(shape) - 1, False, is_certain)


def _is_convolution(module: str, shape: Shape, layout: str) -> bool:
    """Whether the axes at which this layout has a convolution's window look like one."""
    size, is_named = len(shape) - 2, bool(_CONVOLUTION.search(module))
    window, other_end = (shape[-size:], shape[:size])[:: 1 if layout == "torch" else -1]

    def is_window(axes: Shape) -> bool:
        return len(set(axes) - {1}) <= 1 and max(axes) <= (32 if is_named else 7)

    # With one such axis, any stack of matrices would pass.
    if not is_window(window) or size > 3 or (size == 1 and "conv" not in module):
        return False
    return not (len(set(other_end)) == 1 and 1 < other_end[0] < max(window))


def _module_and_leaf(name: str) -> tuple[str, str]:
    """The last two parts of a name, without the `#3` that `stacked` adds."""
    module, leaf = ["", *re.split(r"[./]", re.sub(r"#[0-9]+$", "", name))][-2:]
    return module.lower(), leaf


def _own_shape(leaf: str, shape: Shape) -> Shape:
    """A class token or a table of positions has leading axes of 1, only so that it broadcasts."""
    if len(shape) > 2 and leaf not in _LAYOUT_OF_LEAF:
        while shape[:1] == (1,):
            shape = shape[1:]
    return shape
