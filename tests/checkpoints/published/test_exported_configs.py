"""transformers and PEFT load what `export` writes when the model is no longer as it was."""

import json

import numpy as np
import pytest
import transformers
from flax import nnx

from jaxdata import DataError, DataWarning, checkpoints, models
from jaxdata.checkpoints import resized
from tests.checkpoints.oracle import randomized
from tests.checkpoints.published.test_round_trips import IDS, load, logits, save_base, with_lora
from tests.optional import torch

pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
run = nnx.jit(lambda model: model(IDS))


def arrays(folder):
    """A model that is a plain tree, under torch's names."""
    return {name: np.array(x) for name, x in checkpoints.read(folder).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("positions", [12, 20])  # The vocabulary has 20 too.
@pytest.mark.parametrize("how", ["resized", "keep", "no rule"])
@pytest.mark.parametrize("tokens", [20, 24])
def test_each_size_in_the_config_follows_its_own_tensors(tmp_path, positions, how, tokens):
    model = arrays(base := save_base("gpt2", tmp_path / "base", n_positions=positions))
    sizes = {"transformer.wpe.weight": 32, "transformer.wte.weight": tokens}
    model |= {name: np.ones((size, 16), "f4") for name, size in sizes.items()}
    options = {"resized": {"rules": {n: resized(n) for n in sizes}}, "keep": {"keep": list(sizes)}}
    checkpoints.export(model, tmp_path / "back", like=base, **options.get(how, {}))
    config = load(tmp_path / "back").config
    assert (config.vocab_size, config.n_positions) == (tokens, 32)


def test_unused_padding_is_cut_though_another_size_has_grown(tmp_path):
    base = save_base("gpt2", tmp_path / "base", n_positions=12)
    sizes = {"transformer.wpe.weight": 32, "transformer.wte.weight": 32}
    like = arrays(base) | {name: np.ones((size, 16), "f4") for name, size in sizes.items()}
    model = checkpoints.restore(base, like, rules=(rules := {n: resized(n) for n in sizes}))
    model["transformer.wpe.weight"] += 1
    checkpoints.export(model, tmp_path / "back", like=base, rules=rules)
    config = load(tmp_path / "back").config
    assert (config.vocab_size, config.n_positions) == (20, 32)


def test_a_kept_head_that_the_config_ties_must_equal_the_embedding(tmp_path):
    model = arrays(base := save_base("llama", tmp_path / "base", tie_word_embeddings=True))
    model["lm_head.weight"] = model["model.embed_tokens.weight"]
    checkpoints.export(model, tmp_path / "a", like=base, keep="lm_head")
    model["lm_head.weight"] = model["lm_head.weight"] + 1
    with pytest.raises(DataError, match="one tensor in torch"):
        checkpoints.export(model, tmp_path / "b", like=base, keep="lm_head")


@pytest.mark.parametrize("before", [None, 2, 3, 5])
def test_the_labels_follow_a_new_head(tmp_path, before):
    auto = transformers.AutoModelForSequenceClassification
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.BertConfig(**sizes, intermediate_size=8, num_labels=before or 2)
    if before == 3:
        config.id2label = dict(enumerate("abc"))
    auto.from_config(config).save_pretrained(base := tmp_path / "base")
    if before is None:
        body = {name: x for name, x in arrays(base).items() if name.startswith("bert")}
        checkpoints.write(body, base / "model.safetensors", overwrite=True)
    head = {"classifier.weight": np.ones((3, 8), "f4"), "classifier.bias": np.ones(3, "f4")}
    checkpoints.export(model := arrays(base) | head, tmp_path / "a", like=base, keep="classifier")
    back = auto.from_pretrained(tmp_path / "a")
    assert back.classifier.weight.eq(1).all()
    assert back.config.id2label[2] == ("c" if before == 3 else "LABEL_2")
    names = {"id2label": dict(enumerate("xyz"))}
    checkpoints.export(model, tmp_path / "b", like=base, keep="classifier", config=names)
    assert config_in(tmp_path / "b")["label2id"] == {"x": 0, "y": 1, "z": 2}


def tuned(base, layer="value"):
    model = with_lora(models.from_pretrained(base), layer)
    model = checkpoints.restore(base, model, keep="*lora*")
    getattr(model.layers[0], layer).lora.lora_b[...] += 0.5
    return model


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt2 as on the hub"])
def test_pefts_auto_class_loads_a_new_adapter(tmp_path, family):
    peft = pytest.importorskip("peft")
    base = save_base(family.split()[0], tmp_path / "base")
    if "hub" in family:
        bare = {name.removeprefix("transformer."): x for name, x in arrays(base).items()}
        checkpoints.write(bare, base / "model.safetensors", overwrite=True)
    model = tuned(base, "value" if family == "llama" else "qkv")
    checkpoints.export(model, tmp_path / "a", like=base, adapter=True)
    back = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a")
    assert isinstance(back, peft.PeftModelForCausalLM)
    np.testing.assert_allclose(logits(back), run(model), atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_the_adapter_of_a_classifier_has_the_head_that_peft_asks_for(tmp_path, family):
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.AutoConfig.for_model(family, **sizes)
    twin = randomized(transformers.AutoModelForSequenceClassification.from_config(config))
    twin.save_pretrained(base := tmp_path / "base")
    model = arrays(base)
    layer = next(n for n in model if n.endswith(("query.weight", "q_lin.weight")))[:-7]
    model[f"{layer}.lora_A.weight"] = np.ones((2, 8), "f4")
    model[f"{layer}.lora_B.weight"] = np.ones((8, 2), "f4")
    checkpoints.export(model, tmp_path / "a", like=base, adapter=True)
    back = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "a")
    assert isinstance(back, peft.PeftModelForSequenceClassification)
    with torch.no_grad():
        twin.get_submodule(layer).weight += 2
    np.testing.assert_allclose(logits(back), logits(twin), atol=1e-4)


def test_an_adapter_warns_of_base_weights_that_were_trained(tmp_path):
    peft = pytest.importorskip("peft")
    model = tuned(base := save_base("llama", tmp_path / "base"))
    model.layers[1].value.kernel[...] += 0.5
    with pytest.warns(DataWarning, match="layers.1.self_attn.v_proj"):
        checkpoints.export(model, tmp_path / "a", like=base, adapter=True)
    back = peft.PeftModel.from_pretrained(load(base), tmp_path / "a")
    np.testing.assert_allclose(logits(back), run(model), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_with_a_trained_embedding_has_the_tied_head_too(tmp_path, family):
    peft = pytest.importorskip("peft")
    base = save_base(family, tmp_path / "base", tie_word_embeddings=True)
    model = tuned(base, "value" if family == "llama" else "qkv")
    model.embed.embedding[...] *= 2
    checkpoints.export(model, tmp_path / "a", like=base, adapter=True)
    back = peft.PeftModel.from_pretrained(load(base), tmp_path / "a")
    np.testing.assert_allclose(logits(back), run(model), atol=1e-4)


def test_the_adapter_of_a_t5_has_its_task_and_warns_of_a_trained_embedding(tmp_path):
    peft = pytest.importorskip("peft")
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(base := tmp_path / "base")
    model, layer = arrays(base), "encoder.block.0.layer.1.DenseReluDense.wi"
    model[f"{layer}.lora_A.weight"] = np.ones((2, 8), "f4")
    model[f"{layer}.lora_B.weight"] = np.ones((8, 2), "f4")
    checkpoints.export(model, tmp_path / "a", like=base, adapter=True)
    back = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "a")
    assert isinstance(back, peft.PeftModelForSeq2SeqLM)
    model["shared.weight"] += 1
    with pytest.warns(DataWarning, match="tied to it"):
        checkpoints.export(model, tmp_path / "b", like=base, adapter=True)
