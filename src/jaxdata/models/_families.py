"""Reads the `config.json` of each family of transformers, as transformers does."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxdata.errors import DataError, check_choice
from jaxdata.models._config import DecoderConfig

ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}
LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type` of transformers, and how its `config.json` maps to a `DecoderConfig`."""

    architecture: str
    design: dict[str, Any]
    """The fields of `DecoderConfig` that no key changes, where they are not the default."""
    keys: dict[str, tuple[str, Any]]
    """For each other field, its key in `config.json` and transformers' default for it."""
    context: int
    """The default of `max_position_embeddings`."""


_GATED = {"qkv": "apart", "gated_mlp": True}
_LLAMA_LIKE = {
    "vocab_size": ("vocab_size", 32_000),
    "width": ("hidden_size", 4096),
    "num_layers": ("num_hidden_layers", 32),
    "num_heads": ("num_attention_heads", 32),
    "num_kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "mlp_width": ("intermediate_size", 11_008),
    "activation": ("hidden_act", "silu"),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "tied_embeddings": ("tie_word_embeddings", False),
}
_MISTRAL = _LLAMA_LIKE | {
    "num_kv_heads": ("num_key_value_heads", 8),
    "mlp_width": ("intermediate_size", 14_336),
}
_QWEN = _LLAMA_LIKE | {
    "vocab_size": ("vocab_size", 151_936),
    "num_kv_heads": ("num_key_value_heads", 32),
    "mlp_width": ("intermediate_size", 22_016),
}
FAMILIES = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        {"norm": "layer", "attention_bias": True, "mlp_bias": True, "rotary_share": 0.0},
        {
            "vocab_size": ("vocab_size", 50_257),
            "width": ("n_embd", 768),
            "num_layers": ("n_layer", 12),
            "num_heads": ("n_head", 12),
            "mlp_width": ("n_inner", None),
            "activation": ("activation_function", "gelu_new"),
            "norm_epsilon": ("layer_norm_epsilon", 1e-5),
            "tied_embeddings": ("tie_word_embeddings", True),
            "learned_positions": ("n_positions", 1024),
        },
        context=1024,
    ),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        {"qkv": "by_head", "norm": "layer", "mlp_bias": True},
        {
            "vocab_size": ("vocab_size", 50_432),
            "width": ("hidden_size", 6144),
            "num_layers": ("num_hidden_layers", 44),
            "num_heads": ("num_attention_heads", 64),
            "mlp_width": ("intermediate_size", 24_576),
            "activation": ("hidden_act", "gelu"),
            "norm_epsilon": ("layer_norm_eps", 1e-5),
            "tied_embeddings": ("tie_word_embeddings", False),
            "attention_bias": ("attention_bias", True),
            "parallel_residual": ("use_parallel_residual", True),
        },
        context=2048,
    ),
    "llama": Family(
        "LlamaForCausalLM",
        _GATED,
        _LLAMA_LIKE | {name: (name, False) for name in ("attention_bias", "mlp_bias")},
        context=2048,
    ),
    "ministral": Family("MinistralForCausalLM", _GATED, _MISTRAL, context=131_072),
    "mistral": Family("MistralForCausalLM", _GATED, _MISTRAL, context=131_072),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        _GATED | {"attention_bias": True, "out_bias": False},
        _QWEN,
        context=32_768,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _GATED | {"qk_norm": True},
        _QWEN | {"head_size": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
        context=32_768,
    ),
}
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_NULLABLE = ("n_inner", "num_key_value_heads", "head_dim", "sliding_window")
# Keys that transformers follows and we do not, each with the values that change nothing.
_NOT_FOLLOWED: dict[str, tuple[Any, ...]] = {
    "is_causal": (None, True),
    "per_layer_config": (None, {}),
    "pruned_heads": (None, {}),
    "configuration_files": (),
}
_NOT_FOLLOWED_IN_GPT2: dict[str, tuple[Any, ...]] = {
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_REPLACE_THE_MODEL = {"AutoConfig", "AutoModel", "AutoModelForCausalLM"}


def decoder_config(stored: Mapping[str, Any] | None, path: str) -> DecoderConfig:
    """Reads a `config.json`. Keys that transformers ignores are ignored here too."""
    name = (stored or {}).get("model_type")
    if stored is None or not isinstance(name, str) or name not in FAMILIES:
        found = "no config.json beside it" if stored is None else f"the model_type {name!r}"
        raise DataError(
            f"{path} has {found}, and the reference decoder supports only {', '.join(FAMILIES)}. "
            "For another model, write it in Flax and name that in place of auto."
        )
    try:
        return read_keys(stored, name)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise DataError(
            f"The config.json of {path} does not fit the reference decoder: "
            f"{str(error).rstrip('.')}. If the file is right, write the Flax model, and give it "
            "as like."
        ) from error


def read_keys(stored: Mapping[str, Any], name: str) -> DecoderConfig:
    _refuse_other_models(stored, name)
    if name == "mistral" and "layer_types" in stored:  # As AutoConfig does.
        name = "ministral"
    if name == "gpt2":
        stored = {**stored, **{k: stored[a] for a, k in _GPT2_ALIASES.items() if a in stored}}
    family = FAMILIES[name]
    fields = {field: _value(stored, *key) for field, key in family.keys.items()}
    check_choice(family.keys["activation"][0], fields["activation"], ACTIVATIONS)
    fields["activation"] = ACTIVATIONS[fields["activation"]]
    config = DecoderConfig(family=name, **family.design, **fields, **_rotary(stored, name))
    if name == "gpt_neox" and stored.get("head_dim") not in (None, config.size_of_head):
        _refuse(stored, "head_dim")  # It changes the rotary frequencies, and not the heads.
    return dataclasses.replace(config, **_windows(stored, name, config.num_layers))


def _refuse_other_models(stored: Mapping[str, Any], name: str) -> None:
    for key, harmless in (
        _NOT_FOLLOWED | (_NOT_FOLLOWED_IN_GPT2 if name == "gpt2" else {})
    ).items():
        if key in stored and stored[key] not in harmless:
            _refuse(stored, key)
    if _REPLACE_THE_MODEL.intersection(_value(stored, "auto_map", {})):
        raise ValueError("auto_map replaces the model with code of its own, which is never run")
    # A model saved without its head is complete if the head is tied. Early files spell it LLaMA.
    relatives = ("mistral", "ministral") if name in ("mistral", "ministral") else (name,)
    causal = {FAMILIES[each].architecture.lower() for each in relatives}
    causal |= {f"{each.replace('_', '')}model" for each in relatives}
    for each in _value(stored, "architectures", []):
        if str(each).lower() not in causal:
            raise ValueError(f"architectures has {each!r:.80}, not {FAMILIES[name].architecture}")


def _rotary(stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    """`rope_scaling` replaces all of `rope_parameters`. The top level fills in what that lacks."""
    if name == "gpt2":
        return {}
    key = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    rope = _value(stored, key, {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"{key} has the type {kind!r:.80}, and only llama3 is supported")
    if any(isinstance(each, dict) for each in rope.values()):
        raise ValueError(f"{key} differs from layer to layer")

    def setting(inner: str, outer: str, default: float) -> Any:
        return _value(rope, inner, default) if inner in rope else _value(stored, outer, default)

    if name == "gpt_neox":
        base = setting("rope_theta", "rotary_emb_base", 10_000.0)
        share = setting("partial_rotary_factor", "rotary_pct", 0.25)
    else:  # These rotate the whole head, whatever partial_rotary_factor says.
        base, share = setting("rope_theta", "rope_theta", 10_000.0), 1.0
    fields = {"rotary_base": float(base), "rotary_share": share}
    if kind == "default":
        return fields
    if name != "gpt_neox" and (stored | rope).get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial_rotary_factor does not go with the scaling llama3")
    *factors, original = LLAMA3_KEYS
    if missing := [each for each in factors if each not in rope]:
        raise ValueError(f"{key} lacks {missing[0]}")
    context = _value(stored, "max_position_embeddings", FAMILIES[name].context)
    context = _value(rope | stored, original, context)  # Here alone, the top level wins.
    return fields | {"rotary_scaling": (*(_value(rope, each, 1.0) for each in factors), context)}


def _windows(stored: Mapping[str, Any], name: str, num_layers: int) -> dict[str, Any]:
    if name in ("mistral", "ministral"):
        window, first = _value(stored, "sliding_window", 4096), 0
    elif name in ("qwen2", "qwen3"):
        is_used = _value(stored, "use_sliding_window", False)
        window = _value(stored, "sliding_window", 4096) if is_used else None
        first = _value(stored, "max_window_layers", 28)
    else:
        return {}
    full, sliding = "full_attention", "sliding_attention"
    usual = [sliding if window is not None and i >= first else full for i in range(num_layers)]
    types = _value(stored, "layer_types", usual)
    if len(types) != num_layers or any(each not in (full, sliding) for each in types):
        raise ValueError(f"layer_types must be {full} or {sliding}, for {num_layers} layers")
    if sliding not in types:
        return {}
    if window is None:
        raise ValueError(f"layer_types has {sliding}, but no sliding_window is in use")
    layers = tuple(i for i, each in enumerate(types) if each == sliding)
    return {"sliding_window": window, "sliding_layers": layers if full in types else None}


def _value(stored: Mapping[str, Any], key: str, default: Any) -> Any:
    """Reads a key, which must have the type of its default.

    A null is not the same as a missing key: `sliding_window: null` means that there is no window.
    """
    value, kind = stored.get(key, default), int if default is None else type(default)
    if value is None and kind in (dict, list):
        return default
    if value is None and key in _NULLABLE:
        return None
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise ValueError(f"{key} must be of the type {kind.__name__}, not {value!r:.80}")
    return value


def _refuse(stored: Mapping[str, Any], key: str) -> NoReturn:
    raise ValueError(f"{key} is {stored[key]!r:.80}, which the decoder cannot reproduce")
