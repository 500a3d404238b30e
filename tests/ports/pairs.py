"""Models of transformers, each with a Flax twin that has names and layouts of its own.

`PAIRS` are tiny, with seeded random weights. `REAL` have the hub's weights. Given the right
weights every twin agrees with torch, except `tunix_llama3_as_shipped`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import transformers
from flax import linen, nnx

from tests.helpers import from_hub
from tests.optional import torch
from tests.ports import bert, gpt2, mixtral, t5, tunix_models, vit, whisper


@dataclasses.dataclass
class Pair:
    torch_model: torch.nn.Module  # In eval mode, float32.
    args: tuple  # With `kwargs`, the torch model's inputs.
    kwargs: dict
    output: Callable  # From torch's result, what the Flax model returns, as NumPy.
    make: Callable[[], Any]  # Builds the NNX model, or returns the Linen module.
    inputs: tuple  # The Flax model's positional inputs.
    hub_id: str | None = None


def logits(result):
    return result.logits.detach().numpy()


def hidden_states(result):
    return result.last_hidden_state.detach().numpy()


def token_ids(config, length):
    """Two rows, without the padding token 0."""
    return np.random.default_rng(length).integers(1, config.vocab_size, (2, length), np.int32)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def long(array):
    return torch.tensor(array, dtype=torch.long)


def bert_pair(model):
    def make():
        twin = bert.TextEncoder(model.config, rngs=nnx.Rngs(0))
        twin.eval()
        return twin

    ids = token_ids(model.config, 11)
    ids[1, 8:] = 0
    segments = np.zeros_like(ids)
    segments[:, 5:] = 1
    kwargs = {"attention_mask": long(ids > 0), "token_type_ids": long(segments)}
    return Pair(model, (long(ids),), kwargs, hidden_states, make, (ids, segments, ids > 0))


def vit_pair(model):
    config = model.config
    images = noise(2, config.image_size, config.image_size, config.num_channels)
    return Pair(
        model,
        (torch.tensor(images.transpose(0, 3, 1, 2).copy()),),
        {},
        logits,
        lambda: vit.VisionTransformer(config, rngs=nnx.Rngs(0)),
        (images,),
    )


def whisper_pair(model):
    config = model.config
    mel, ids = noise(2, 2 * config.max_source_positions, config.num_mel_bins), token_ids(config, 7)
    return Pair(
        model,
        (torch.tensor(mel.transpose(0, 2, 1).copy()),),
        {"decoder_input_ids": long(ids)},
        logits,
        lambda: whisper.from_config(config),
        (mel, ids),
    )


def t5_pair(model):
    source, target = token_ids(model.config, 14), token_ids(model.config, 11)
    source[1, 10:] = 0
    return Pair(
        model,
        (long(source),),
        {"attention_mask": long(source > 0), "decoder_input_ids": long(target)},
        logits,
        lambda: t5.from_config(model.config),
        (source, target),
    )


def decoder_pair(twin, model):
    ids = token_ids(model.config, 11)
    return Pair(
        model, (long(ids),), {}, logits, lambda: twin(model.config, rngs=nnx.Rngs(0)), (ids,)
    )


def tunix_pair(twin, model, **options):
    """The Flax model takes None for its cache, and returns `(logits, None)`."""
    ids = token_ids(model.config, 23)
    positions = np.tile(np.arange(23, dtype=np.int32), (2, 1))
    mask = positions[:, :, None] >= positions[:, None, :]
    make = twin(model.config, **options)
    return Pair(model, (long(ids),), {}, logits, make, (ids, positions, None, mask))


def tiny(architecture, **sizes):
    """Every parameter is random, and large enough to move the output."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        cls = getattr(transformers, architecture)
        model = cls(cls.config_class(**sizes))
        rng = np.random.default_rng(0)
        for name, parameter in sorted(model.named_parameters()):
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(torch.tensor(rng.normal(float(is_scale), 0.2, parameter.shape)))
    return model.eval()


def real(pair, architecture, hub_id):
    dtype = torch.float32  # This skips the test where torch is absent.
    model = from_hub(getattr(transformers, architecture).from_pretrained, hub_id, dtype=dtype)
    return dataclasses.replace(pair(model.eval()), hub_id=hub_id)


ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
}
DECODER = {**ENCODER, "vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8}
BERT = {**ENCODER, "vocab_size": 50, "max_position_embeddings": 20}
VIT = {**ENCODER, "image_size": 12, "patch_size": 4, "num_labels": 10}
WHISPER = {
    "vocab_size": 50,
    "num_mel_bins": 10,
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 48,
    "max_source_positions": 12,
    "max_target_positions": 20,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "begin_suppress_tokens": None,
}
T5 = {
    "vocab_size": 50,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_heads": 4,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
}
GPT2 = {
    "vocab_size": 50,
    "n_positions": 20,
    "n_embd": 32,
    "n_head": 4,
    "n_layer": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTRAL = {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {**DECODER, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5}
QWEN3 = {**DECODER, "rope_theta": 1_000_000.0, "tie_word_embeddings": True}

gpt2_pair = functools.partial(decoder_pair, gpt2.GPT)

PAIRS: dict[str, Callable[[], Pair]] = {
    "bert": lambda: bert_pair(tiny("BertModel", **BERT)),
    "vit": lambda: vit_pair(tiny("ViTForImageClassification", **VIT)),
    "whisper": lambda: whisper_pair(tiny("WhisperForConditionalGeneration", **WHISPER)),
    "t5": lambda: t5_pair(tiny("T5ForConditionalGeneration", **T5)),
    "gpt2": lambda: gpt2_pair(tiny("GPT2LMHeadModel", **GPT2)),
    "mixtral": lambda: decoder_pair(mixtral.SparseLM, tiny("MixtralForCausalLM", **MIXTRAL)),
    "tunix_llama3_as_shipped": lambda: tunix_pair(
        tunix_models.llama3, tiny("LlamaForCausalLM", **LLAMA3), fixed=False
    ),
    "tunix_llama3_fixed": lambda: tunix_pair(
        tunix_models.llama3, tiny("LlamaForCausalLM", **LLAMA3), fixed=True
    ),
    "tunix_qwen3": lambda: tunix_pair(tunix_models.qwen3, tiny("Qwen3ForCausalLM", **QWEN3)),
}

REAL: dict[str, Callable[[], Pair]] = {
    "bert": lambda: real(bert_pair, "BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "vit": lambda: real(vit_pair, "ViTForImageClassification", "google/vit-base-patch16-224"),
    "whisper": lambda: real(whisper_pair, "WhisperForConditionalGeneration", "openai/whisper-tiny"),
    "t5": lambda: real(t5_pair, "T5ForConditionalGeneration", "google-t5/t5-small"),
    "gpt2": lambda: real(gpt2_pair, "GPT2LMHeadModel", "distilbert/distilgpt2"),
}


def like_of(pair):
    """The Flax model as `restore` takes it, with no weight initialized."""
    made = []
    jax.eval_shape(lambda: made.append(pair.make()))
    return (made[0], *pair.inputs) if isinstance(made[0], linen.Module) else pair.make


def outputs(pair, like, restored):
    """What the Flax model and torch each return."""
    if isinstance(like, tuple):
        ours = jax.jit(lambda variables: like[0].apply(variables, *pair.inputs))(restored)
    else:
        leaves, structure = jax.tree.flatten(restored)
        arrays = [each if isinstance(each, jax.Array) else None for each in leaves]

        def call(arrays):
            both = zip(leaves, arrays, strict=True)
            return structure.unflatten([x if a is None else a for x, a in both])(*pair.inputs)

        ours = jax.jit(call)(arrays)
    with torch.no_grad():
        theirs = pair.output(pair.torch_model(*pair.args, **pair.kwargs))
    return np.asarray(jax.tree.leaves(ours)[0]), theirs
