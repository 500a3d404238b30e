"""Twenty tiny torch models, each with a twin in NNX, Linen or Equinox that has habits of its own.

Every weight and running statistic is random. Given the right weights every twin agrees with torch.
"""

from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from tests.optional import torch
from tests.ports import more_cnns as cnns
from tests.ports import more_decoders as decoders
from tests.ports import more_encoders as encoders
from tests.ports import more_experts as experts
from tests.ports import more_recurrent as recurrent
from tests.ports.pairs import DECODER, ENCODER, Pair, decoder_pair, logits, long, noise, tiny


def plain(name):
    """A model of `more_torch`, with weights scaled so that the signal survives its depth."""
    from tests.ports import more_torch  # Its classes need torch.

    with torch.random.fork_rng(devices=[]):
        model = getattr(more_torch, name)()
    rng = np.random.default_rng(0)
    for key, tensor in sorted(model.state_dict().items()):
        if not tensor.is_floating_point():
            continue
        if key.endswith("running_var"):
            values = rng.uniform(0.5, 1.5, tensor.shape)
        elif tensor.ndim == 1:
            values = rng.normal(float(key.endswith("weight")), 0.2, tensor.shape)
        else:
            values = rng.normal(0, tensor[0].numel() ** -0.5, tensor.shape)
        tensor.copy_(torch.tensor(values))
    return model.eval()


def array(result):
    return result.detach().numpy()


def nchw(images):
    return torch.tensor(images.transpose(0, 3, 1, 2).copy())


def tokens(rows=2, length=9):
    """Without the padding token 0 and the end token 49."""
    return np.random.default_rng(0).integers(1, 49, (rows, length), np.int32)


def with_rngs(twin):
    return lambda: twin(nnx.Rngs(0))


def with_key(twin):
    return lambda: twin(jax.random.key(0))


def float_pair(name, make, *shape):
    x = noise(*shape)
    return Pair(plain(name), (torch.tensor(x),), {}, array, make, (x,))


def token_pair(name, make):
    ids = tokens()
    return Pair(plain(name), (long(ids),), {}, array, make, (ids,))


def image_pair(model, make, *shape, output=array):
    images = noise(*shape)
    return Pair(model, (nchw(images),), {}, output, make, (images,))


def unet_pair():
    def nhwc(result):
        return array(result).transpose(0, 2, 3, 1)

    return image_pair(plain("UNet"), with_rngs(cnns.UNet), 2, 8, 12, 3, output=nhwc)


def convnext_pair():
    model = tiny("ConvNextForImageClassification", **CONVNEXT)
    return image_pair(model, with_rngs(cnns.ConvNeXt), 2, 16, 16, 3, output=logits)


def distilbert_pair():
    def make():
        return encoders.Sentiment(model.config, rngs=nnx.Rngs(0))

    model, ids = tiny("DistilBertForSequenceClassification", **DISTILBERT), tokens()
    ids[1, 6:] = 0
    return Pair(
        model, (long(ids),), {"attention_mask": long(ids > 0)}, logits, make, (ids, ids > 0)
    )


def clip_pair():
    images, ids = noise(2, 12, 12, 3), tokens(rows=3)
    ids[:, -1] = 49
    return Pair(
        tiny("CLIPModel", **CLIP),
        (long(ids), nchw(images)),
        {},
        lambda result: array(result.logits_per_image),
        with_rngs(encoders.TwoTowers),
        (images, ids),
    )


CONVNEXT = {
    "patch_size": 2,
    "num_stages": 2,
    "hidden_sizes": [8, 16],
    "depths": [2, 1],
    "num_labels": 10,
}
DISTILBERT = {
    "vocab_size": 50,
    "max_position_embeddings": 12,
    "dim": 16,
    "hidden_dim": 32,
    "n_heads": 4,
    "n_layers": 2,
    "num_labels": 3,
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
VOCABULARY = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 49}
CLIP = {
    "text_config": {**TOWER, **VOCABULARY, "max_position_embeddings": 10},
    "vision_config": {**TOWER, "image_size": 12, "patch_size": 4},
    "projection_dim": 16,
}
GEMMA = {**DECODER, "num_hidden_layers": 2, "num_key_value_heads": 1, "intermediate_size": 32}
NEOX = {**ENCODER, **VOCABULARY, "rotary_pct": 0.5}
PHI3 = {**ENCODER, **VOCABULARY, "num_key_value_heads": 2}
QWEN_MOE = {
    **DECODER,
    "num_hidden_layers": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 32,
}

MORE: dict[str, Callable[[], Pair]] = {
    "lenet": lambda: image_pair(plain("LeNet"), cnns.LeNet, 2, 16, 20, 1),
    "resnet": lambda: image_pair(plain("ResNet"), with_rngs(cnns.ResNet), 2, 24, 24, 3),
    "mobilenet": lambda: image_pair(plain("MobileNet"), cnns.MobileNet, 2, 12, 12, 3),
    "unet": unet_pair,
    "convnext": convnext_pair,
    "audio_cnn": lambda: float_pair("AudioNet", with_key(cnns.KeywordSpotter), 2, 100),
    "bilstm": lambda: token_pair("LSTMTagger", with_rngs(recurrent.Tagger)),
    "gru": lambda: float_pair("GRUForecaster", recurrent.Forecaster, 2, 7, 8),
    "rnn": lambda: token_pair("CharRNN", with_rngs(recurrent.Elman)),
    "torch_encoder": lambda: token_pair("TextTransformer", encoders.TokenClassifier),
    "distilbert": distilbert_pair,
    "mixer": lambda: image_pair(plain("Mixer"), encoders.Mixer, 2, 12, 12, 3),
    "clip": clip_pair,
    "deep_mlp": lambda: float_pair("DeepMLP", with_key(encoders.Deep), 4, 16),
    "llama": lambda: decoder_pair(decoders.Llama, tiny("LlamaForCausalLM", **DECODER)),
    "gemma": lambda: decoder_pair(decoders.Gemma, tiny("GemmaForCausalLM", **GEMMA)),
    "neox": lambda: decoder_pair(
        lambda config, rngs: decoders.NeoX(), tiny("GPTNeoXForCausalLM", **NEOX)
    ),
    "phi3": lambda: decoder_pair(decoders.Phi, tiny("Phi3ForCausalLM", **PHI3)),
    "qwen_moe": lambda: decoder_pair(experts.RoutedLM, tiny("Qwen2MoeForCausalLM", **QWEN_MOE)),
    "mixture": lambda: float_pair("Mixture", experts.SoftMixture, 5, 8),
}
