"""The layouts of Flax's own layers, NNX and Linen. The type decides, and never the shape."""

import math
from typing import Any

from flax import linen, nnx

from jaxdata.checkpoints._layouts import Layout, Rule, Shapes
from jaxdata.errors import DataError

_T = (1, 0)
_BIAS = {"bias": Layout("bias")}
_LINEAR = {"kernel": Layout("weight", axes=_T), **_BIAS}
_NORM = {
    "scale": Layout("weight"),
    "mean": Layout("running_mean"),
    "var": Layout("running_var"),
    **_BIAS,
}

NAMED: dict[str, Rule] = {"linear": _LINEAR, "conv1d": {"kernel": Layout("weight"), **_BIAS}}
"""For `layouts`. `conv1d` is GPT-2's Conv1D, a linear layer that is stored as (in, out)."""


def _general(
    shapes: Shapes, prefix: str, inputs: int, source: str, **part: Any
) -> dict[str, Layout]:
    """A torch Linear, as a kernel whose first `inputs` axes are the input."""
    shape = shapes[f"{prefix}kernel"]
    matrix = math.prod(shape[:inputs]), math.prod(shape[inputs:])
    return {
        f"{prefix}kernel": Layout(f"{source}weight", axes=_T, reshape_from=matrix, **part),
        f"{prefix}bias": Layout(f"{source}bias", reshape_from=matrix[1:], **part),
    }


def _linear_general(layer: Any, shapes: Shapes) -> dict[str, Layout]:
    return _general(shapes, "", 1 if isinstance(layer.axis, int) else len(layer.axis), "")


def _conv(_: Any, shapes: Shapes) -> dict[str, Layout]:
    return {"kernel": Layout("weight", axes=(*range(2, len(shapes["kernel"])), 1, 0)), **_BIAS}


def _conv_transpose(layer: Any, shapes: Shapes) -> dict[str, Layout]:
    spatial = tuple(range(2, len(shapes["kernel"])))
    if layer.transpose_kernel:
        return {"kernel": Layout("weight", axes=(*spatial, 1, 0)), **_BIAS}
    return {"kernel": Layout("weight", flip=spatial, axes=(*spatial, 0, 1)), **_BIAS}


def _attention(_: Any, shapes: Shapes) -> dict[str, Layout]:
    layouts = _general(shapes, "out.", 2, "out_proj.")
    names = ("query", "key", "value")
    joined = len({shapes[f"{name}.kernel"] for name in names}) == 1
    for number, name in enumerate(names):
        layouts |= _general(shapes, f"{name}.", 1, "in_proj_", part=(number, 3))
        if not joined:  # With kdim or vdim, torch keeps three weights, but still one bias.
            apart = _general(shapes, f"{name}.", 1, f"{name[0]}_proj_")
            layouts[f"{name}.kernel"] = apart[f"{name}.kernel"]
    return layouts


def _lstm(_: Any, __: Shapes) -> dict[str, Layout]:
    layouts = {
        "dense_i.kernel": Layout("weight_ih", axes=_T),
        "dense_h.kernel": Layout("weight_hh", axes=_T),
        "dense_h.bias": Layout("bias_ih", plus="bias_hh"),
    }
    for number, gate in enumerate("ifgo"):
        layouts |= _gate(gate, (number, 4))
        layouts[f"h{gate}.bias"] = Layout("bias_ih", plus="bias_hh", part=(number, 4))
    return layouts | {"if_.kernel": layouts["if.kernel"]}


def _gru(_: Any, __: Shapes) -> dict[str, Layout]:
    layouts = {"hn.bias": Layout("bias_hh", part=(2, 3))}
    for number, gate in enumerate("rzn"):
        layouts |= _gate(gate, (number, 3))
        plus = None if gate == "n" else "bias_hh"
        layouts[f"i{gate}.bias"] = Layout("bias_ih", plus=plus, part=(number, 3))
    return layouts


def _gate(gate: str, part: tuple[int, int]) -> dict[str, Layout]:
    return {f"{s}{gate}.kernel": Layout(f"weight_{s}h", part=part, axes=_T) for s in "ih"}


def _refuse_gru(_: Any, __: Shapes) -> dict[str, Layout]:
    raise DataError(
        "nnx.GRUCell cannot hold torch's GRU: it has no hidden bias for the n gate, which the "
        "reset gate multiplies. Use Linen's GRUCell, or register a cell that has one."
    )


RULES: dict[type, Rule] = {
    nnx.Linear: _LINEAR,
    linen.Dense: _LINEAR,
    nnx.LinearGeneral: _linear_general,
    linen.DenseGeneral: _linear_general,
    linen.MultiHeadDotProductAttention: _attention,
    nnx.MultiHeadAttention: _attention,
    nnx.GRUCell: _refuse_gru,
    linen.GRUCell: _gru,
}
for _api in (nnx, linen):
    RULES |= {
        _api.Conv: _conv,
        _api.ConvTranspose: _conv_transpose,
        _api.Embed: {"embedding": Layout("weight")},
        _api.PReLU: {"negative_slope": Layout("weight", reshape_from=(1,))},
        _api.LSTMCell: _lstm,
        _api.OptimizedLSTMCell: _lstm,
    }
    _norms = _api.BatchNorm, _api.LayerNorm, _api.RMSNorm, _api.GroupNorm, _api.InstanceNorm
    RULES |= dict.fromkeys(_norms, _NORM)
