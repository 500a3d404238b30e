"""Keys of config.json, in both directions. Nothing here compiles a model."""

import dataclasses
import json

import numpy as np
import pytest
import transformers

from jaxdata import DataError, checkpoints, models
from jaxdata.models import DecoderConfig
from jaxdata.models._families import FAMILIES, LLAMA3_KEYS, decoder_config
from jaxdata.models._to_transformers import transformers_config
from tests.optional import torch

SIZES = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 8, "eos_token_id": 0, "bos_token_id": 0}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
MIXED = ["sliding_attention", "full_attention"]
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1}
LLAMA = {"family": "llama", "qkv": "apart", "gated_mlp": True}


def read(family, keys):
    return decoder_config({"model_type": family, **SIZES, **keys}, "a")


def built(folder, stored):
    """The model of transformers, with no weights."""
    with torch.device("meta"):
        (folder / "config.json").write_text(json.dumps(stored))
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_have_the_defaults_of_transformers(family):
    theirs = transformers.AutoConfig.for_model(family)
    ours = decoder_config({"model_type": family}, "a")
    spelled_out = decoder_config(theirs.to_dict(), "a")
    assert transformers_config(ours) == transformers_config(spelled_out)
    assert FAMILIES[family].context == theirs.max_position_embeddings


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 7}}),
        ("llama", {"rope_theta": 5, "rope_scaling": None, "rope_parameters": {}}),
        ("llama", {"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 7}}),
        ("llama", {"rope_scaling": SCALING, "rope_parameters": {"rope_type": "default"}}),
        ("llama", {"rope_scaling": SCALING | {ORIGINAL: 16}, "max_position_embeddings": 64}),
        ("llama", {"rope_scaling": SCALING | {ORIGINAL: 16}, ORIGINAL: 32}),
        ("llama", {"rotary_emb_base": 5, "rotary_pct": 0.5, "rope_type": "yarn"}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("mistral", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("qwen2", {"rope_scaling": SCALING}),
        ("gpt_neox", {"rope_theta": 5, "partial_rotary_factor": 0.5}),
        ("gpt_neox", {"rope_theta": 5, "rotary_emb_base": 7, "rotary_pct": 0.5}),
        ("gpt_neox", {"rotary_pct": 0.5, "rope_parameters": {"partial_rotary_factor": 1.0}}),
    ],
)
def test_rotary_keys_have_the_precedence_of_transformers(tmp_path, family, keys):
    model = built(tmp_path, {"model_type": family, **SIZES, **keys})
    rope, ours = model.config.rope_parameters, read(family, keys)
    assert ours.rotary_size == 2 * len(model.base_model.rotary_emb.inv_freq)
    assert ours.rotary_base == rope["rope_theta"]
    is_scaled = rope["rope_type"] == "llama3"
    assert ours.rotary_scaling == (tuple(rope[key] for key in LLAMA3_KEYS) if is_scaled else None)


@pytest.mark.parametrize(
    ("family", "keys", "windows"),
    [
        ("mistral", {}, (4096, 4096)),
        ("mistral", {"sliding_window": None}, (None, None)),
        ("mistral", {"sliding_window": 3, "layer_types": MIXED, "head_dim": 16}, (3, None)),
        ("qwen2", {"sliding_window": 3, "max_window_layers": 0}, (None, None)),
        ("qwen2", {"use_sliding_window": True}, (None, None)),
        ("qwen2", QWEN_WINDOW, (None, 4096)),
        ("qwen3", QWEN_WINDOW | {"sliding_window": None}, (None, None)),
        ("qwen3", QWEN_WINDOW | {"layer_types": MIXED}, (4096, None)),
        ("llama", {"sliding_window": 3}, (None, None)),
    ],
)
def test_which_layers_slide(tmp_path, family, keys, windows):
    assert read(family, keys).windows == windows
    model = built(tmp_path, {"model_type": family, **SIZES, **keys})
    everywhere = model.config.sliding_window if family == "mistral" else None
    layers = model.model.layers
    assert tuple(getattr(x.self_attn, "sliding_window", everywhere) for x in layers) == windows


def test_the_usual_name_of_a_size_wins_over_that_of_gpt2(tmp_path):
    model = built(tmp_path, {"model_type": "gpt2", **SIZES, "n_head": 4})
    assert read("gpt2", {"n_head": 4}).num_heads == model.transformer.h[0].attn.num_heads == 2


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"model_type": "bert"}),
        ("llama", {"is_causal": False}),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}),
        ("llama", {"architectures": ["Qwen2ForCausalLM"]}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("qwen2", {"auto_map": {"AutoModel": "own.Model"}}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}),
        ("llama", {"hidden_act": "relu2"}),
        ("llama", {"rms_norm_eps": None}),
        ("llama", {"tie_word_embeddings": "false"}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}),
        (
            "llama",
            {"rope_scaling": {"type": "linear"}, "rope_parameters": {"rope_type": "default"}},
        ),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}),
        ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": SCALING}),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}),
        ("qwen3", {"layer_types": ["full_attention"]}),
        ("qwen3", {"layer_types": MIXED}),
        ("mistral", {"sliding_window": 0}),
        ("gpt_neox", {"head_dim": 8}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"pruned_heads": {"0": [1]}}),
    ],
    ids=lambda each: each if isinstance(each, str) else next(iter(each)),
)
def test_a_key_that_we_cannot_follow_is_refused_by_name(tmp_path, family, keys):
    checkpoints.write({"w": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **SIZES, **keys}))
    with pytest.raises(DataError, match=f"model.safetensors .*{next(iter(keys))}"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_harmless_keys_pass(family):
    keys = {
        "architectures": [FAMILIES[family].architecture],
        "auto_map": {"AutoTokenizer": ["own.Tokenizer", None]},
        "quantization_config": {"quant_method": "fp8"},
        "is_causal": True,
        "pruned_heads": {},
        "rope_scaling": None,
        "rope_interleaved": False,
        "pretraining_tp": 2,
        "reorder_and_upcast_attn": True,
        "attention_dropout": 0.1,
        "torch_dtype": "bfloat16",
        "unsloth_version": "1",
    }
    assert read(family, keys) == read(family, {})


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("gpt2", "GPT2Model"), ("llama", "LLaMAForCausalLM"), ("ministral", "MistralForCausalLM")],
)
def test_other_names_of_the_same_architecture_pass(family, architecture):
    assert read(family, {"architectures": [architecture]}) == read(family, {})


def test_transformers_builds_a_decoder_that_was_made_by_hand(tmp_path):
    fields = LLAMA | {"family": "qwen3", "qk_norm": True, "sliding_window": 3, "dtype": "bfloat16"}
    config = DecoderConfig(vocab_size=np.int64(50), sliding_layers=(1,), **fields)
    model = built(tmp_path, transformers_config(config))
    assert (model.dtype, model.config.eos_token_id) == (torch.bfloat16, None)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    sizes = {"num_kv_heads": 4, "head_size": 16, "mlp_width": 256, "dtype": "float32"}
    assert decoder_config(model.config.to_dict(), "a") == dataclasses.replace(config, **sizes)


@pytest.mark.parametrize(
    "fields",
    [
        {"family": None},
        {"qkv": "joined"},
        {"norm": "layer"},
        {"qk_norm": True},
        {"out_bias": True},
        {"rotary_share": 0.5},
        {"learned_positions": 8},
        {"sliding_window": 3},
        {"num_heads": 3, "head_size": 8},
        {"sliding_layers": (0,), "sliding_window": 3, "family": "mistral"},
        {"attention_bias": False, "family": "qwen2"},
        {"head_size": 8, "family": "gpt_neox"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_the_family_cannot_express_is_named(fields):
    with pytest.raises(DataError, match=next(iter(fields))):
        transformers_config(DecoderConfig(vocab_size=50, **LLAMA | fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"dtype": "float64"}, "dtype must be"),
        ({"sliding_layers": (0,)}, "needs a sliding_window"),
        ({"sliding_layers": (2,), "sliding_window": 3}, "below num_layers"),
        ({"num_kv_heads": 3, "qkv": "apart"}, "cannot share"),
    ],
)
def test_impossible_configs(fields, message):
    with pytest.raises(DataError, match=message):
        DecoderConfig(vocab_size=50, **fields)
