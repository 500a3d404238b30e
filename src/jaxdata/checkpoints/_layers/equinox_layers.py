"""The layouts of Equinox's layers. Most keep torch's names and axes, and need only their rank."""

from collections.abc import Callable
from typing import Any

from equinox import nn

from jaxdata.checkpoints._layers.flax_layers import PROJECTIONS
from jaxdata.checkpoints._layers.layouts import (
    BiasLayout,
    ConstantLayout,
    GruBiasLayout,
    Layout,
    Shapes,
    Spellings,
    SplitLayout,
)

_MANY_STEPS = 2**30  # BatchNorm divides its statistics by 1 - momentum ** steps.


def _conv(_: Any, shapes: Shapes) -> Spellings:
    outputs, *rest = shapes["weight"]
    bias = BiasLayout("bias", reshape_from=(outputs,), along=(0, *(None for _ in rest)))
    return {"weight": Layout("weight"), "bias": bias}


def _conv_transpose(layer: Any, shapes: Shapes) -> Spellings:
    (outputs, inputs, *window), groups = shapes["weight"], layer.groups
    spatial = tuple(range(3, 3 + len(window)))
    weight = SplitLayout(
        "weight",
        stored=(inputs * groups, outputs // groups, *window),
        split=(groups, inputs, outputs // groups, *window),
        flip=spatial,
        axes=(0, 2, 1, *spatial),
    )
    along = (None, 0, *(None for _ in window))
    return {"weight": weight, "bias": BiasLayout("bias", reshape_from=(outputs,), along=along)}


def _attention(_: Any, shapes: Shapes) -> Spellings:
    joined = len({shapes[f"{name}_proj.weight"] for name in ("query", "key", "value")}) == 1
    layouts: dict[str, list[Layout]] = {}
    for number, (name, spellings) in enumerate(PROJECTIONS.items()):
        own = "output_proj" if name == "out" else f"{name}_proj"
        weights = [Layout(f"{each}.weight") for each in spellings]
        biases: list[Layout] = [BiasLayout(f"{each}.bias") for each in spellings]
        if name != "out":
            fused = Layout("in_proj_weight", part=(number, 3))
            weights.insert(0, fused if joined else Layout(f"{name[0]}_proj_weight"))
            biases.insert(0, BiasLayout("in_proj_bias", part=(number, 3)))
        layouts |= {f"{own}.weight": weights, f"{own}.bias": biases}
    return layouts


_AFFINE = {"weight": [Layout("weight"), Layout("gamma")], "bias": [Layout("bias"), Layout("beta")]}
_CELL = {name: Layout(name) for name in ("weight_ih", "weight_hh")}
RULES: dict[type, Any] = {
    nn.Linear: {"weight": Layout("weight"), "bias": BiasLayout("bias")},
    nn.Conv: _conv,
    nn.ConvTranspose: _conv_transpose,
    nn.Embedding: {"weight": Layout("weight")},
    nn.MultiheadAttention: _attention,
    nn.PReLU: {"negative_slope": Layout("weight")},
    nn.LSTMCell: _CELL | {"bias": Layout("bias_ih", plus="bias_hh")},
    nn.GRUCell: {
        **_CELL,
        "bias": GruBiasLayout("bias_ih", plus="bias_hh"),
        "bias_n": Layout("bias_hh", part=(2, 3)),
    },
    nn.BatchNorm: {
        **_AFFINE,
        **{f"{mode}_state_index.init.0": Layout("running_mean") for mode in ("ema", "batch")},
        **{f"{mode}_state_index.init.1": Layout("running_var") for mode in ("ema", "batch")},
        "ema_first_time_index.init": ConstantLayout(""),
        "batch_counter.init": ConstantLayout("", _MANY_STEPS),
    },
    **dict.fromkeys((nn.LayerNorm, nn.RMSNorm, nn.GroupNorm), _AFFINE),
}
RANKS: dict[type, Callable[[Any], dict[str, int]]] = {
    nn.MultiheadAttention: lambda _: {"query_proj.weight": 2},
    **dict.fromkeys((nn.Linear, nn.Embedding), lambda _: {"weight": 2}),
    **dict.fromkeys((nn.LSTMCell, nn.GRUCell), lambda _: {"weight_ih": 2}),
    **dict.fromkeys(
        (nn.Conv, nn.ConvTranspose), lambda conv: {"weight": conv.num_spatial_dims + 2}
    ),
}
