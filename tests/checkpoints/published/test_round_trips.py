"""Published forms of weights, through `restore` and `export`, judged by their own libraries."""

import json

import jax
import numpy as np
import pytest
import transformers
from flax import nnx

from jaxdata import DataError, checkpoints, models
from jaxdata.checkpoints import resized, transpose
from tests.checkpoints.oracle import assert_bit_exact, randomized
from tests.optional import nn, torch

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
IDS = np.arange(1, 9)[None]
X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
WEIGHT = np.random.default_rng(1).normal(size=(3, 4)).astype(np.float32)
SCALE = np.abs(WEIGHT).max(1, keepdims=True) / 127
INT8 = {"weight": np.round(WEIGHT / SCALE).astype(np.int8), "weight_scale": SCALE}


def linear():
    return nnx.Linear(4, 3, use_bias=False, rngs=nnx.Rngs(0))


def test_codes_never_pass_for_weights(tmp_path):
    for options in {}, {"ignore": "*scale"}:
        kernel = checkpoints.restore(INT8, linear, **options).kernel[...]
        np.testing.assert_allclose(kernel.T, WEIGHT, atol=0.01)
    with pytest.raises(DataError, match="quantized"):
        checkpoints.restore({"weight": INT8["weight"]}, linear)
    with pytest.raises(DataError, match="GPTQ"):
        checkpoints.restore(
            {name: np.ones((2, 2), np.int32) for name in ("qweight", "qzeros", "scales", "g_idx")},
            linear,
        )
    fp8 = {"weight": WEIGHT.astype(jax.numpy.float8_e4m3fn), "weight_scale": np.float32([3])}
    checkpoints.convert(fp8, tmp_path / "converted", dtype="float32")
    checkpoints.write(fp8, tmp_path / "written", dtype="float32")
    for name in "converted", "written":
        assert_bit_exact(
            checkpoints.read(tmp_path / name), {"weight": fp8["weight"].astype("f4") * 3}
        )


def test_a_model_that_holds_the_codes_gets_them(tmp_path):
    for like in INT8, INT8 | {"weight": WEIGHT}:
        model = checkpoints.restore(INT8, like)
        np.testing.assert_array_equal(model["weight"], INT8["weight"])
        checkpoints.export(model, tmp_path / "a.pt", like=INT8, overwrite=True)
        assert_bit_exact(checkpoints.read(tmp_path / "a.pt"), INT8)


def test_a_quantized_model_is_exported_plainly(tmp_path):
    checkpoints.write(INT8, tmp_path / "original/model.safetensors")
    config = {"width": 4, "quantization_config": {"quant_method": "compressed-tensors"}}
    (tmp_path / "original/config.json").write_text(json.dumps(config))
    model = checkpoints.restore(tmp_path / "original", linear)
    checkpoints.export(model, tmp_path / "back", like=tmp_path / "original")
    back = checkpoints.read(tmp_path / "back")
    assert_bit_exact(back, {"weight": model.kernel[...].T})
    assert back.config == {"width": 4}


def pruned(layer):
    from torch.nn.utils import prune

    return prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "pruned"])
def test_folded_weights_come_back_in_their_own_form(tmp_path, name):
    wrap = getattr(nn.utils.parametrizations, name, pruned)
    twin = wrap(randomized(nn.Linear(4, 3, bias=False))).eval()
    model = checkpoints.restore(state := twin.state_dict(), linear)
    np.testing.assert_allclose(model(X), twin(torch.tensor(X)).detach(), atol=1e-5)
    checkpoints.export(model, tmp_path / "a.pt", like=state)
    assert_bit_exact(torch.load(tmp_path / "a.pt"), state)
    model.kernel[...] += 0.25
    checkpoints.export(model, tmp_path / "b.pt", like=state)
    twin.load_state_dict(torch.load(tmp_path / "b.pt"))
    np.testing.assert_allclose(model(X), twin(torch.tensor(X)).detach(), atol=1e-5)


def logits(model):
    return model.eval()(torch.tensor(IDS)).logits.detach().numpy()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def save_base(family, folder, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
    sizes |= {"intermediate_size": 16, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **options)
    randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def with_lora(model, name):
    for layer in model.layers:
        old = getattr(layer, name)
        sizes = old.in_features, old.out_features
        setattr(
            layer,
            name,
            nnx.LoRALinear(*sizes, lora_rank=2, use_bias=old.use_bias, rngs=nnx.Rngs(0)),
        )
    return model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "theirs", "ours"), [("llama", "v_proj", "value"), ("gpt2", "c_attn", "qkv")]
)
def test_lora_is_merged_or_kept_and_goes_back_to_peft(tmp_path, family, theirs, ours):
    peft = pytest.importorskip("peft")
    base, adapter = save_base(family, tmp_path / "base"), tmp_path / "adapter"
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=[theirs], init_lora_weights=False)
    (tuned := peft.get_peft_model(load(base), config)).save_pretrained(adapter)
    run = nnx.jit(lambda model: model(IDS))
    np.testing.assert_allclose(
        run(models.from_pretrained(base, adapter=adapter)), logits(tuned), atol=1e-4
    )

    model = checkpoints.restore(
        base, with_lora(models.from_pretrained(base), ours), adapter=adapter
    )
    np.testing.assert_allclose(run(model), logits(tuned), atol=1e-4)
    checkpoints.export(model, tmp_path / "same", like=base, adapter=adapter)
    assert_bit_exact(*(checkpoints.read(tmp_path / each) for each in ("same", "adapter")))

    getattr(model.layers[1], ours).lora.lora_b[...] += 0.5
    model.final_norm.scale[...] += 0.5
    checkpoints.export(model, tmp_path / "new", like=base, adapter=True)
    checkpoints.export(model, tmp_path / "merged", like=base)
    for back in (
        peft.PeftModel.from_pretrained(load(base), tmp_path / "new"),
        load(tmp_path / "merged"),
    ):
        np.testing.assert_allclose(run(model), logits(back), atol=1e-4)


def test_an_adapter_beside_the_weights_is_applied_once(tmp_path):
    peft = pytest.importorskip("peft")
    plain = logits(load(base := save_base("llama", tmp_path / "base")))
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(load(base), config).save_pretrained(base)
    run = nnx.jit(lambda model: model(IDS))
    np.testing.assert_allclose(run(models.from_pretrained(base, adapter=False)), plain, atol=1e-4)
    checkpoints.export(model := models.from_pretrained(base), tmp_path / "back", like=base)
    for folder in base, tmp_path / "back":
        np.testing.assert_allclose(run(model), logits(load(folder)), atol=1e-4)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_resized_vocabulary(tmp_path, is_tied):
    pytest.importorskip("torch")
    base = save_base("llama", tmp_path / "base", tie_word_embeddings=is_tied)
    config = models.abstract(base).config
    rules = {"embed": resized("model.embed_tokens")} | (
        {} if is_tied else {"head": resized("lm_head")}
    )
    larger = models.DecoderConfig(**vars(config) | {"vocab_size": 24})
    model = checkpoints.restore(base, lambda: models.Decoder(larger, rngs=nnx.Rngs(0)), rules=rules)
    checkpoints.export(model, tmp_path / "padded", like=base, rules=rules)
    assert_bit_exact(checkpoints.read(tmp_path / "padded"), checkpoints.read(base))
    model.embed.embedding[...] += 0.1
    ours = nnx.jit(lambda model: model(IDS))(model)
    for name, size, options in [
        ("a", 24, {"rules": rules}),
        ("b", 24, {}),
        ("c", 21, {"vocab_size": 21}),
    ]:
        checkpoints.export(model, tmp_path / name, like=base, **options)
        np.testing.assert_allclose(logits(load(tmp_path / name)), ours[..., :size], atol=1e-4)


def test_a_head_that_the_config_ties_is_found(tmp_path):
    checkpoints.write({"wte.weight": WEIGHT}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true, "vocab_size": 3}')
    like, rules = (
        {"embed": WEIGHT, "head": WEIGHT.T},
        {"embed": "wte.weight", "head": transpose("lm_head.weight")},
    )
    np.testing.assert_array_equal(
        checkpoints.restore(tmp_path, like, rules=rules)["head"], WEIGHT.T
    )


def test_tensors_that_torch_ties_must_not_have_been_trained_apart(tmp_path):
    state = dict.fromkeys(["a", "b"], torch.ones(2))
    with pytest.raises(DataError, match="tied to"):
        checkpoints.export({"a": np.ones(2), "b": np.zeros(2)}, tmp_path / "a.pt", like=state)


def test_a_decoder_with_no_original_gets_a_config_and_a_template(tmp_path):
    pytest.importorskip("torch")
    config = models.DecoderConfig(
        vocab_size=20, width=16, family="llama", qkv="apart", gated_mlp=True, activation="silu"
    )
    run, model = (
        nnx.jit(lambda model: model(IDS)),
        nnx.jit(lambda: models.Decoder(config, rngs=nnx.Rngs(0)))(),
    )
    checkpoints.export(model, tmp_path / "a", config={"eos_token_id": 2}, chat_template="{{ x }}")
    np.testing.assert_allclose(logits(back := load(tmp_path / "a")), run(model), atol=1e-4)
    assert (back.config.eos_token_id, (tmp_path / "a/chat_template.jinja").read_text()) == (
        2,
        "{{ x }}",
    )
    slower = models.DecoderConfig(**vars(config) | {"rotary_base": 7.0})
    model = checkpoints.restore(tmp_path / "a", lambda: models.Decoder(slower, rngs=nnx.Rngs(0)))
    checkpoints.export(model, tmp_path / "b", like=tmp_path / "a")
    np.testing.assert_allclose(logits(load(tmp_path / "b")), run(model), atol=1e-4)


def test_sub_folders_are_copied_but_not_other_copies_of_the_weights(tmp_path):
    source, needed = (
        tmp_path / "source",
        ["1_Pooling/config.json", "2_Dense/model.safetensors", "templates/a.jinja"],
    )
    checkpoints.write({"weight": WEIGHT}, source / "model.safetensors")
    for name in *needed, "config.json", "onnx/config.json", "onnx/model.onnx":
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    (source / "modules.json").write_text(
        '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]'
    )
    checkpoints.export(linear(), back := tmp_path / "back", like=source)
    assert sorted(str(path.relative_to(back)) for path in back.glob("*/*")) == needed


@pytest.mark.parametrize("key", [None, "state_dict.net"])
def test_lightning_opens_an_export(tmp_path, key):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.net, self.scale = nn.Linear(width, 3, bias=False), nn.Parameter(torch.ones(1))

    saved = {"state_dict": Task(4).state_dict(), "hyper_parameters": {"width": 4}}
    torch.save(saved | {"pytorch-lightning_version": lightning.__version__}, tmp_path / "a.ckpt")
    original = checkpoints.read(tmp_path / "a.ckpt", key=key)
    options = {} if key else {"rules": {"": "net"}, "ignore": "scale"}
    checkpoints.export(model := linear(), tmp_path / "b.ckpt", like=original, **options)
    task = Task.load_from_checkpoint(tmp_path / "b.ckpt")
    np.testing.assert_array_equal(task.net.weight.detach(), model.kernel[...].T)
