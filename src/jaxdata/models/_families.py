"""GPT-2, GPT-NeoX and Llama in transformers: their configurations and their tensors' names."""

import re
from collections.abc import Mapping
from typing import Any

from jaxdata.checkpoints import Conventions
from jaxdata.errors import DataError
from jaxdata.models._config import DecoderConfig

_ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}
_ROPE_SCALING = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


def _renames(prefix: str, names: Mapping[str, str]) -> list[tuple[str, str]]:
    whole_keys = [(rf"(?<![^.]){re.escape(old)}(?![^.])", new) for old, new in names.items()]
    return [(rf"^{prefix}\.", ""), *whole_keys, ("^lm_head$", "head")]


# Older files also hold attention masks and rotary frequencies, which follow from the rest.
CONVENTIONS = {
    "gpt2": Conventions(
        _renames(
            "transformer",
            {
                "wte": "embed",
                "wpe": "position_embed",
                "h": "layers",
                "ln_1": "attention_norm",
                "attn.c_attn": "qkv",
                "attn.c_proj": "out",
                "ln_2": "mlp_norm",
                "mlp.c_fc": "up",
                "mlp.c_proj": "down",
                "ln_f": "final_norm",
            },
        ),
        layouts={f"layers.*.{name}": "conv1d" for name in ("qkv", "out", "up", "down")},
        ignore=("*.attn.bias", "*.attn.masked_bias"),
    ),
    "gpt_neox": Conventions(
        _renames(
            "gpt_neox",
            {
                "embed_in": "embed",
                "input_layernorm": "attention_norm",
                "attention.query_key_value": "qkv",
                "attention.dense": "out",
                "post_attention_layernorm": "mlp_norm",
                "mlp.dense_h_to_4h": "up",
                "mlp.dense_4h_to_h": "down",
                "final_layer_norm": "final_norm",
                "embed_out": "head",
            },
        ),
        ignore=("*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"),
    ),
    "llama": Conventions(
        _renames(
            "model",
            {
                "embed_tokens": "embed",
                "input_layernorm": "attention_norm",
                "self_attn.q_proj": "query",
                "self_attn.k_proj": "key",
                "self_attn.v_proj": "value",
                "self_attn.o_proj": "out",
                "post_attention_layernorm": "mlp_norm",
                "mlp.gate_proj": "gate",
                "mlp.up_proj": "up",
                "mlp.down_proj": "down",
                "norm": "final_norm",
            },
        ),
        ignore=("*.rotary_emb.inv_freq",),
    ),
}


def decoder_config(stored: Mapping[str, Any] | None, path: str) -> DecoderConfig:
    """From a `config.json`. What that leaves out has the default of transformers."""
    family = (stored or {}).get("model_type")
    if stored is None or not isinstance(family, str) or family not in CONVENTIONS:
        found = "no config.json beside it" if stored is None else f"the model_type {family!r}"
        raise DataError(
            f"{path} has {found}, and the reference decoder is {', '.join(CONVENTIONS)}. For "
            "another, write the Flax model and name that in place of auto."
        )
    given = {key: value for key, value in stored.items() if value is not None}
    try:
        options = {"gpt2": _gpt2, "gpt_neox": _neox, "llama": _llama}[family](given)
        return DecoderConfig(vocab_size=given["vocab_size"], family=family, **options)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"The config.json of {path} has, or lacks, what the reference decoder cannot follow: "
            f"{error}. Write the Flax model, and give it as like."
        ) from error


def _gpt2(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("scale_attn_by_inverse_layer_idx") or not given.get("scale_attn_weights", True):
        raise ValueError("another scale of attention")
    return {
        "width": given["n_embd"],
        "num_layers": given["n_layer"],
        "num_heads": given["n_head"],
        "mlp_width": given.get("n_inner"),
        "activation": _ACTIVATIONS[given.get("activation_function", "gelu_new")],
        "norm": "layer",
        "norm_epsilon": given.get("layer_norm_epsilon", 1e-5),
        "attention_bias": True,
        "mlp_bias": True,
        "tied_embeddings": given.get("tie_word_embeddings", True),
        "learned_positions": given["n_positions"],
        "rotary_share": 0.0,
    }


def _neox(given: Mapping[str, Any]) -> dict[str, Any]:
    return _rotary_decoder(given, "gelu", given.get("rotary_pct", 0.25)) | {
        "qkv": "by_head",
        "norm": "layer",
        "norm_epsilon": given.get("layer_norm_eps", 1e-5),
        "attention_bias": given.get("attention_bias", True),
        "mlp_bias": True,
        "parallel_residual": given.get("use_parallel_residual", True),
    }


def _llama(given: Mapping[str, Any]) -> dict[str, Any]:
    return _rotary_decoder(given, "silu", 1.0) | {
        "qkv": "apart",
        "num_kv_heads": given.get("num_key_value_heads"),
        "head_size": given.get("head_dim"),
        "gated_mlp": True,
        "norm_epsilon": given.get("rms_norm_eps", 1e-6),
        "attention_bias": given.get("attention_bias", False),
        "mlp_bias": given.get("mlp_bias", False),
    }


def _rotary_decoder(given: Mapping[str, Any], activation: str, share: float) -> dict[str, Any]:
    rope = {**given, **given.get("rope_scaling", {}), **given.get("rope_parameters", {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"rotary scaling of the type {kind!r}")
    return {
        "width": given["hidden_size"],
        "num_layers": given["num_hidden_layers"],
        "num_heads": given["num_attention_heads"],
        "mlp_width": given["intermediate_size"],
        "activation": _ACTIVATIONS[given.get("hidden_act", activation)],
        "tied_embeddings": given.get("tie_word_embeddings", False),
        "rotary_share": rope.get("partial_rotary_factor", share),
        "rotary_base": float(rope.get("rope_theta", rope.get("rotary_emb_base", 10_000))),
        "rotary_scaling": tuple(rope[key] for key in _ROPE_SCALING) if kind == "llama3" else None,
    }
