"""The layouts of Flax's own layers, NNX and Linen. The type decides, and never the shape."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import linen, nnx

from jaxdata.checkpoints._layers.layouts import (
    BiasLayout,
    ConstantLayout,
    GruBiasLayout,
    Layout,
    Shapes,
    Spellings,
    SplitLayout,
)

_T = (1, 0)
_LINEAR = {"kernel": Layout("weight", axes=_T), "bias": BiasLayout("bias")}
_NORM: Spellings = {
    "scale": [Layout("weight"), Layout("gamma")],
    "bias": [Layout("bias"), Layout("beta")],
    "mean": Layout("running_mean"),
    "var": Layout("running_var"),
}
_LORA = {"lora_a": Layout("lora_A.weight", axes=_T), "lora_b": Layout("lora_B.weight", axes=_T)}
PROJECTIONS = {
    "query": ("q_proj", "q", "wq", "to_q", "q_lin"),
    "key": ("k_proj", "k", "wk", "to_k", "k_lin"),
    "value": ("v_proj", "v", "wv", "to_v", "v_lin"),
    "out": ("out_proj", "o_proj", "o", "wo", "to_out.0", "out_lin"),
}
"""What torch's attention modules call their separate projections."""

NAMED: dict[str, Spellings] = {
    "linear": _LINEAR,
    "conv1d": {"kernel": Layout("weight"), "bias": BiasLayout("bias", along=(None, 0))},
}
"""For `layouts`. `conv1d` is GPT-2's Conv1D, a linear layer that is stored as (in, out)."""


def _count(sizes: Any) -> int:
    return 1 if isinstance(sizes, int | np.integer) else len(sizes)


def _general(
    shapes: Shapes, prefix: str, inputs: int, source: str, **part: Any
) -> dict[str, Layout]:
    """A torch Linear, as a kernel whose first `inputs` axes are the input."""
    shape = shapes[f"{prefix}kernel"]
    matrix = math.prod(shape[:inputs]), math.prod(shape[inputs:])
    return {
        f"{prefix}kernel": Layout(f"{source}weight", axes=_T, reshape_from=matrix, **part),
        f"{prefix}bias": BiasLayout(f"{source}bias", reshape_from=matrix[1:], **part),
    }


def _linear_general(layer: Any, shapes: Shapes) -> Spellings:
    return _general(shapes, "", _count(layer.axis), "")


def _einsum(layer: Any, shapes: Shapes) -> Spellings:
    """Axes that the input and the output share, such as experts, stay in front of the matrix."""
    if not layer.einsum_str or "..." in layer.einsum_str.split(",")[1].partition("->")[0]:
        return {}
    given, kernel, result = layer.einsum_str.replace(" ", "").replace("->", ",").split(",")
    shared = [label for label in kernel if label in given and label in result]
    inputs = [label for label in kernel if label not in result]
    outputs = [label for label in kernel if label not in shared + inputs]
    size = dict(zip(kernel, shapes["kernel"], strict=True))
    order = shared + outputs + inputs
    stored = (
        *(size[label] for label in shared),
        *(math.prod(size[label] for label in labels) for labels in (outputs, inputs)),
    )
    split, axes = tuple(size[label] for label in order), tuple(map(order.index, kernel))
    layouts = {"kernel": SplitLayout("weight", axes=axes, stored=stored, split=split)}
    in_bias = [label for label in result if label in kernel]
    if in_bias == order[: len(in_bias)]:
        along = (*range(len(stored) - 1), None)
        return layouts | {"bias": BiasLayout("bias", reshape_from=stored[:-1], along=along)}
    axes = tuple(map(order.index, in_bias))
    return layouts | {
        "bias": SplitLayout("bias", axes=axes, stored=stored[:-1], split=split[: len(axes)])
    }


def _conv(_: Any, shapes: Shapes) -> Spellings:
    spatial = tuple(range(2, len(shapes["kernel"])))
    bias = BiasLayout("bias", along=(0, None, *(None for _ in spatial)))
    return {"kernel": Layout("weight", axes=(*spatial, 1, 0)), "bias": bias}


def _conv_transpose(layer: Any, shapes: Shapes) -> Spellings:
    spatial = tuple(range(2, len(shapes["kernel"])))
    bias = BiasLayout("bias", along=(None, 0, *(None for _ in spatial)))
    if layer.transpose_kernel:
        return {"kernel": Layout("weight", axes=(*spatial, 1, 0)), "bias": bias}
    return {"kernel": Layout("weight", flip=spatial, axes=(*spatial, 0, 1)), "bias": bias}


def _attention(layer: Any, shapes: Shapes) -> Spellings:
    """First as in `torch.nn.MultiheadAttention`, and then with separate projections."""
    choices = [_general(shapes, "out.", 2, f"{each}.") for each in PROJECTIONS["out"]]
    names = ("query", "key", "value")
    joined = len({shapes[f"{name}.kernel"] for name in names}) == 1
    is_grouped = shapes["query.kernel"][1:] != shapes["key.kernel"][1:]
    for number, name in enumerate(names):
        own = _general(shapes, f"{name}.", 1, "in_proj_", part=(number, 3))
        if not joined:  # With kdim or vdim, torch keeps three weights, but still one bias.
            apart = _general(shapes, f"{name}.", 1, f"{name[0]}_proj_")
            own[f"{name}.kernel"] = apart[f"{name}.kernel"]
        choices += [] if is_grouped else [own]
        choices += [_general(shapes, f"{name}.", 1, f"{each}.") for each in PROJECTIONS[name]]
    layouts: dict[str, list[Layout]] = {}
    for choice in choices:
        for name, layout in choice.items():
            layouts.setdefault(name, []).append(layout)
    # A key's bias adds the same to all of a query's scores, so Whisper and others leave it out.
    is_stock = layer.attention_fn in (nnx.dot_product_attention, linen.dot_product_attention)
    if is_stock and not layer.normalize_qk:
        layouts["key.bias"].append(ConstantLayout("bias"))
    return layouts


_FUSED_CELL = {
    "dense_i.kernel": Layout("weight_ih", axes=_T),
    "dense_h.kernel": Layout("weight_hh", axes=_T),
}
_BOTH_BIASES = Layout("bias_ih", plus="bias_hh")
_NO_HIDDEN_BIAS = (
    "nnx.GRUCell has no hidden bias for the n gate, which the reset gate multiplies, and this "
    "GRU's is not known to be zero. Use Linen's GRUCell, or register a cell that has one."
)


def _gate(gate: str, part: tuple[int, int] = (0, 1)) -> dict[str, Layout]:
    return {f"{s}{gate}.kernel": Layout(f"weight_{s}h", part=part, axes=_T) for s in "ih"}


def _lstm(_: Any, __: Shapes) -> Spellings:
    layouts = _FUSED_CELL | {"dense_h.bias": _BOTH_BIASES}
    for number, gate in enumerate("ifgo"):
        layouts |= _gate(gate, (number, 4))
        layouts[f"h{gate}.bias"] = dataclasses.replace(_BOTH_BIASES, part=(number, 4))
    return layouts | {"if_.kernel": layouts["if.kernel"]}


def _linen_gru(_: Any, __: Shapes) -> Spellings:
    layouts = {"hn.bias": Layout("bias_hh", part=(2, 3))}
    for number, gate in enumerate("rzn"):
        layouts |= _gate(gate, (number, 3))
        plus = None if gate == "n" else "bias_hh"
        layouts[f"i{gate}.bias"] = Layout("bias_ih", plus=plus, part=(number, 3))
    return layouts


_NNX_GRU_BIAS = GruBiasLayout("bias_ih", _NO_HIDDEN_BIAS, plus="bias_hh")
RULES: dict[type, Any] = {
    nnx.Linear: _LINEAR,
    linen.Dense: _LINEAR,
    nnx.LinearGeneral: _linear_general,
    linen.DenseGeneral: _linear_general,
    linen.MultiHeadDotProductAttention: _attention,
    nnx.MultiHeadAttention: _attention,
    nnx.GRUCell: _FUSED_CELL | {"dense_i.bias": _NNX_GRU_BIAS},
    linen.GRUCell: _linen_gru,
    nnx.SimpleCell: _FUSED_CELL | {"dense_i.bias": _BOTH_BIASES},
    linen.SimpleCell: _gate("") | {"i.bias": _BOTH_BIASES},
    nnx.LoRA: _LORA | {f"base_module.{name}": each for name, each in _LINEAR.items()},
    nnx.LoRALinear: _LINEAR | {f"lora.{name}": each for name, each in _LORA.items()},
}
RANKS: dict[type, Callable[[Any], dict[str, int]]] = {
    nnx.Linear: lambda _: {"kernel": 2},
    linen.Dense: lambda _: {"kernel": 2},
    nnx.LinearGeneral: lambda layer: {"kernel": len(layer.axis) + len(layer.out_features)},
    linen.DenseGeneral: lambda layer: {"kernel": _count(layer.axis) + _count(layer.features)},
    nnx.Einsum: lambda layer: {"kernel": len(layer.kernel_shape)},
    linen.Einsum: lambda layer: {"kernel": len(layer.shape)},
    nnx.LoRA: lambda _: {"lora_a": 2},
}
"""The number of axes that a parameter has in one layer. Any more are of stacked layers."""

for _api in (nnx, linen):
    _norms = _api.BatchNorm, _api.LayerNorm, _api.RMSNorm, _api.GroupNorm, _api.InstanceNorm
    RULES |= dict.fromkeys(_norms, _NORM) | {
        _api.Conv: _conv,
        _api.ConvTranspose: _conv_transpose,
        _api.Einsum: _einsum,
        _api.Embed: {"embedding": Layout("weight")},
        _api.PReLU: {"negative_slope": Layout("weight", reshape_from=(1,))},
        _api.LSTMCell: _lstm,
        _api.OptimizedLSTMCell: _lstm,
    }
    RANKS |= {
        **dict.fromkeys(
            _norms,
            lambda norm: dict.fromkeys(
                _NORM, _count(getattr(norm, "feature_axes", getattr(norm, "axis", -1)))
            ),
        ),
        **dict.fromkeys(
            (_api.Conv, _api.ConvTranspose), lambda conv: {"kernel": _count(conv.kernel_size) + 2}
        ),
        _api.Embed: lambda _: {"embedding": 2},
        _api.PReLU: lambda _: {"negative_slope": 0},
        _api.LSTMCell: lambda _: {"ii.kernel": 2},
        _api.OptimizedLSTMCell: lambda _: {"ii.kernel": 2, "dense_i.kernel": 2},
        _api.GRUCell: lambda _: {"ir.kernel": 2, "dense_i.kernel": 2},
    }
RANKS |= dict.fromkeys(
    (nnx.MultiHeadAttention, linen.MultiHeadDotProductAttention), lambda _: {"query.kernel": 3}
)
RANKS |= dict.fromkeys(
    (nnx.SimpleCell, linen.SimpleCell), lambda _: {"i.kernel": 2, "dense_i.kernel": 2}
)
