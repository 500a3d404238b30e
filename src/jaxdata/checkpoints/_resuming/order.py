"""What is known of the order in which a torch model lists its parameters."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jaxdata.checkpoints._weights import Weights

Order: TypeAlias = Callable[[str, str], int]
"""Negative if the first name comes first, positive if the second does, and 0 if it is unknown."""

_LLAMA = (
    "model embed_tokens layers self_attn q_proj k_proj v_proj o_proj q_norm k_norm mlp gate_proj "
    "up_proj down_proj input_layernorm post_attention_layernorm norm lm_head score weight bias"
)
WORDS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma"), _LLAMA),
    "gpt2": "transformer wte wpe h ln_1 attn c_attn c_fc c_proj ln_2 mlp ln_f lm_head score "
    "weight bias",
    "gpt_neox": "gpt_neox embed_in layers input_layernorm post_attention_layernorm attention "
    "query_key_value dense mlp dense_h_to_4h dense_4h_to_h final_layer_norm embed_out lm_head "
    "score weight bias",
    "bert": "bert embeddings word_embeddings position_embeddings token_type_embeddings encoder "
    "layer attention self query key value intermediate output dense LayerNorm pooler classifier "
    "weight gamma bias beta",
}
"""By `model_type`, the order in which transformers makes sibling modules. safetensors sorts its
names, so a Trainer's folder has no other trace of it."""


def has_models_order(weights: Weights, names: Sequence[str]) -> bool:
    """Whether the tensors are in the model's order. A torch file keeps it, unless sorted."""
    checkpoint = weights.checkpoint
    if checkpoint is not None and (checkpoint.format != "torch" or checkpoint.shards):
        return False
    dtypes = {name: weights.tensors[name].dtype for name in names}
    return any(a > b and dtypes[a] == dtypes[b] for a, b in itertools.pairwise(names))


def order_of(weights: Weights, names: Sequence[str]) -> Order:
    if has_models_order(weights, names):
        places = {name: place for place, name in enumerate(names)}
        return lambda one, other: places[one] - places[other]
    config: dict[str, Any] = weights.config or {}
    is_stock = "auto_map" not in config
    words = WORDS.get(str(config.get("model_type")), "").split() if is_stock else []

    def compare(one: str, other: str) -> int:
        pairs = zip(one.split("."), other.split("."), strict=False)
        a, b = next(((a, b) for a, b in pairs if a != b), ("", ""))
        if a.isdecimal() and b.isdecimal():  # A Sequential or a ModuleList.
            return -1 if (len(a), a) < (len(b), b) else 1
        return words.index(a) - words.index(b) if a in words and b in words else 0

    return compare
