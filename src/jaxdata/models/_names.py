"""What each family of transformers calls the decoder's modules."""

import dataclasses
import functools
import re
from typing import Any

from jaxdata.checkpoints import Conventions
from jaxdata.models._config import DecoderConfig
from jaxdata.models._families import decoder_config
from jaxdata.models._to_transformers import transformers_config

_LLAMA = {
    "embed": "model.embed_tokens",
    "layers.{i}.attention_norm": "model.layers.{i}.input_layernorm",
    "layers.{i}.query": "model.layers.{i}.self_attn.q_proj",
    "layers.{i}.key": "model.layers.{i}.self_attn.k_proj",
    "layers.{i}.value": "model.layers.{i}.self_attn.v_proj",
    "layers.{i}.out": "model.layers.{i}.self_attn.o_proj",
    "layers.{i}.mlp_norm": "model.layers.{i}.post_attention_layernorm",
    "layers.{i}.gate": "model.layers.{i}.mlp.gate_proj",
    "layers.{i}.up": "model.layers.{i}.mlp.up_proj",
    "layers.{i}.down": "model.layers.{i}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
NAMES = {
    "gpt2": {
        "embed": "transformer.wte",
        "position_embed": "transformer.wpe",
        "layers.{i}.attention_norm": "transformer.h.{i}.ln_1",
        "layers.{i}.qkv": "transformer.h.{i}.attn.c_attn",
        "layers.{i}.out": "transformer.h.{i}.attn.c_proj",
        "layers.{i}.mlp_norm": "transformer.h.{i}.ln_2",
        "layers.{i}.up": "transformer.h.{i}.mlp.c_fc",
        "layers.{i}.down": "transformer.h.{i}.mlp.c_proj",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    "gpt_neox": {
        "embed": "gpt_neox.embed_in",
        "layers.{i}.attention_norm": "gpt_neox.layers.{i}.input_layernorm",
        "layers.{i}.qkv": "gpt_neox.layers.{i}.attention.query_key_value",
        "layers.{i}.out": "gpt_neox.layers.{i}.attention.dense",
        "layers.{i}.mlp_norm": "gpt_neox.layers.{i}.post_attention_layernorm",
        "layers.{i}.up": "gpt_neox.layers.{i}.mlp.dense_h_to_4h",
        "layers.{i}.down": "gpt_neox.layers.{i}.mlp.dense_4h_to_h",
        "final_norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
    },
    "llama": _LLAMA,
    "ministral": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {
        **_LLAMA,
        "layers.{i}.query_norm": "model.layers.{i}.self_attn.q_norm",
        "layers.{i}.key_norm": "model.layers.{i}.self_attn.k_norm",
    },
}
_CONV1D = {f"layers.*.{name}": "conv1d" for name in ("qkv", "out", "up", "down")}
# Older files also hold attention masks and rotary frequencies, which follow from the rest.
_BUFFERS = ("*.attn.bias", "*.attention.bias", "*.masked_bias", "*.rotary_emb.inv_freq")


def conventions(config: DecoderConfig) -> Conventions:
    if config.family not in NAMES:
        return Conventions()
    names = NAMES[config.family]
    # Files spell these paths in several ways, so `rename` covers the spellings that NAMES lacks.
    rename = [(_pattern(theirs), ours.replace("{i}", r"\1")) for ours, theirs in names.items()]
    rename.append(("^lm_head$", "head"))  # In memory, GPT-NeoX's head has this name too.
    if config.tied_embeddings:
        # A file may keep only the head. A whole tensor's name is tried last, so the embedding wins.
        rename.append((rf"^(lm_head|{names['head']})\.weight$", "embed.weight"))
    layouts = _CONV1D if config.family == "gpt2" else None
    return Conventions(rename, layouts, _BUFFERS, names, config=functools.partial(_written, config))


def _written(config: DecoderConfig, original: dict[str, Any] | None) -> dict[str, Any]:
    """The `config.json` to export: the original's, unless the decoder has other settings."""
    if original is None:
        return transformers_config(config)
    before = decoder_config(original, "The original")
    if dataclasses.replace(before, dtype=config.dtype, vocab_size=config.vocab_size) == config:
        return original
    kept = {
        key: value
        for key, value in original.items()
        if not key.startswith(("rope_", "layer_types"))
    }
    own = transformers_config(dataclasses.replace(config, vocab_size=before.vocab_size))
    return kept | {key: value for key, value in own.items() if not key.endswith(("_id", "dtype"))}


def _pattern(path: str) -> str:
    """A regular expression for the path. Models saved without a head lack its first name."""
    *first, rest = (re.escape(each).replace(r"\{i\}", r"(\d+)") for each in path.split(".", 1))
    return rf"^(?:{first[0]}\.)?{rest}$" if first else f"^{rest}$"
