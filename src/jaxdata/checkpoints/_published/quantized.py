"""Dequantizes fp8, int8 and mxfp4 to float32, a box at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Box, Lazy, shape_of
from jaxdata._tensors.views import Reshaped, Transposed
from jaxdata.checkpoints._published.computed import Computed, DerivedWeight, elementwise, is_numpy
from jaxdata.checkpoints._published.scales import E8M0, as_floats, spread
from jaxdata.checkpoints._published.schemes import Quantization
from jaxdata.errors import DataError

_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_FP4_PAIRS = _FP4[np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1)]
"""The two values in each byte, low nibble first."""

_UNREAD_SUFFIXES = ("_g_idx", "_scale_2", "_global_scale", "_offset", "_codebook", "_zero", "_zp")
_UNREAD_IN_LAYER = ("pre_quant_scale", "input_quantizer._pre_quant_scale", "zero_point", "zeros")
"""If a layer has one of these, its weight is not simply its codes times its scales."""

_CACHE_SCALES = ["kv_scale", *(f"{x}_{kind}" for x in "qkv" for kind in ("scale", "zero_point"))]
_ACTIVATION_SCALES = [
    *(f"{side}_{kind}" for side in ("input", "output") for kind in ("scale", "zero_point")),
    *("activation_scale", "input_scale_ub", "qscale_act", *_CACHE_SCALES),
]


def is_fp8(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and is_float(dtype)


def dequantized_weights(
    tensors: Mapping[str, Lazy], quantization: Quantization, path: str
) -> Iterator[tuple[str, DerivedWeight]]:
    if quantization.unread:  # The same names may mean something else there.
        return
    unclaimed = {name for name in tensors if name.rpartition(".")[2] in _ACTIVATION_SCALES}
    for name, codes in tensors.items():
        if codes.dtype.itemsize != 1 or len(codes.shape) < 2:
            continue
        layer = _layer_of(name)
        if codes.dtype == np.uint8:
            plain, kind, found = name.removesuffix("_blocks"), "mxfp4", _mxfp4(name, tensors)
        elif name == f"{layer}weight" and f"{layer}SCB" in tensors:
            plain, kind, found = name, "int8", _bitsandbytes(layer, tensors, path)
        else:
            kind = "int8" if codes.dtype == np.int8 else "fp8"
            plain, found = name, _scaled(name, tensors, quantization)
        if found:
            tensor, stored = found
            stored += _activation_scales(plain, tensors, unclaimed)
            yield plain, DerivedWeight(tensor, tuple(stored), f"dequantized from {kind}", None)


def scale_names(name: str, tensors: Mapping[str, Lazy], quantization: Quantization) -> list[str]:
    """Those of the tensors that could be what fp8 or int8 codes are multiplied by."""
    names, layer = [], _layer_of(name)
    if is_fp8(tensors[name].dtype) and tensors[name].dtype != E8M0:
        names = [f"{name}_scale", f"{name}_scale_inv"]  # Both multiply, whatever the name says.
        if quantization.method in ("fp8", "mxfp8") and name == f"{layer}weight":
            names += [f"{layer}scale", f"{layer}qscale_weight"]
    # Under the other methods, an int8 holds two fp4 values.
    elif tensors[name].dtype == np.int8 and quantization.method in ("", "compressed-tensors"):
        names = [f"{name}_scale"]
    return [each for each in names if each in tensors]


def _scaled(
    name: str, tensors: Mapping[str, Lazy], quantization: Quantization
) -> tuple[Lazy, list[str]] | None:
    codes, names = tensors[name], scale_names(name, tensors, quantization)
    layer, unread = _layer_of(name), [name + each for each in _UNREAD_SUFFIXES]
    unread += [layer + each for each in _UNREAD_IN_LAYER]
    if len(names) != 1 or not tensors.keys().isdisjoint(unread):
        return None
    # Bytes beside int8 codes are the exponents of packed fp4, or of another microscaling format.
    stored = as_floats(tensors[names[0]]) if is_fp8(codes.dtype) else tensors[names[0]]
    if not is_float(stored.dtype) or (codes.dtype == np.int8 and stored.dtype.itemsize == 1):
        return None
    if (scales := spread(stored, codes.shape, quantization.blocks)) is None:
        return None
    if (zero := f"{name}_zero_point") not in tensors:
        return elementwise(lambda q, s: q * s, codes, scales), [name, *names]
    if (zeros := spread(tensors[zero], codes.shape, quantization.blocks)) is None:
        return None
    if tensors[zero].shape != stored.shape and math.prod(tensors[zero].shape) != 1:  # Packed.
        return None
    return elementwise(lambda q, s, z: (q - z) * s, codes, scales, zeros), [name, *names, zero]


def _bitsandbytes(
    layer: str, tensors: Mapping[str, Lazy], path: str
) -> tuple[Lazy, list[str]] | None:
    """`SCB` is the largest magnitude in each row."""
    names = [layer + each for each in ("weight", "SCB", "weight_format") if layer + each in tensors]
    codes, largest, *order = (tensors[each] for each in names)
    if codes.dtype != np.int8 or largest.shape != codes.shape[:-1] or any(x.shape for x in order):
        return None

    def dequantize(q: Any, largest: Any, order: Any = None) -> Any:
        if is_numpy(order) and order != 0:
            raise DataError(
                f"{names[0]!r} in {path} is quantized in the tiled order of an old bitsandbytes. "
                "Load the model in transformers, call dequantize(), and save it again."
            )
        return q * largest / 127

    return elementwise(dequantize, codes, Reshaped(largest, (*largest.shape, 1)), *order), names


def _mxfp4(name: str, tensors: Mapping[str, Lazy]) -> tuple[Lazy, list[str]] | None:
    """From bytes of (experts, out, groups, 16) to transformers' (experts, in, out)."""
    blocks, scales_name = tensors[name], name.removesuffix("_blocks") + "_scales"
    if not name.endswith("_blocks") or scales_name not in tensors or len(blocks.shape) != 4:
        return None
    scales, (experts, rows, groups, width) = as_floats(tensors[scales_name]), blocks.shape
    if scales.shape != (experts, rows, groups) or scales.dtype != E8M0:
        return None

    def compute(box: Box) -> Any:
        (*outer, columns), size = box, 2 * width
        cells = (*outer, slice(columns.start // size, -(-columns.stop // size)))
        packed: Any = blocks.read_box((*cells, slice(0, width)))
        values = packed.__array_namespace__().take(_FP4_PAIRS, packed, axis=0)
        values = values * scales.read_box(cells).astype(np.float32)[..., None, None]
        first, (*counts, count) = columns.start % size, shape_of(box)
        return values.reshape(*counts, -1)[..., first : first + count]

    shape = (experts, rows, groups * 2 * width)
    unpacked = Computed(compute, [scales, blocks], shape, np.dtype(np.float32))
    return Transposed(unpacked, (0, 2, 1)), [name, scales_name]


def _activation_scales(name: str, tensors: Mapping[str, Lazy], unclaimed: set[str]) -> list[str]:
    """Claims the activation scales beside a weight, so that they do not count as unused."""
    layer, parent = _layer_of(name), _layer_of(name.rpartition(".")[0])
    names = [layer + each for each in _ACTIVATION_SCALES]
    names += [parent + each for each in _CACHE_SCALES if layer]
    # One value for each channel would be a trained parameter that has the same name.
    found = [x for x in names if x in unclaimed and tensors[x].shape[-1:] in ((), (1,))]
    unclaimed.difference_update(found)
    of_experts = (f"{name}_activation_scale", f"{name}_input_scale")
    return found + [each for each in of_experts if each in tensors]


def _layer_of(name: str) -> str:
    """The path of the tensor's layer, including the final dot."""
    return name[: name.rfind(".") + 1]
