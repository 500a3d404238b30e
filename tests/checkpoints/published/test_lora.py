import copy
import dataclasses
import json
from collections import OrderedDict

import fsspec
import numpy as np
import pytest

from jaxdata import DataError, checkpoints
from jaxdata._files.access import Access
from jaxdata._files.find import find_file
from jaxdata._tensors.lazy import InMemory
from jaxdata.checkpoints._published import lora
from jaxdata.checkpoints._published.lora import LowRank, adapter_beside, read_adapter
from tests.checkpoints.published.lazies import assert_gives, lazy, under_jit
from tests.optional import nn, torch

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*(fan_in_fan_out|embedding|groups)"
)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def network():
    torch.manual_seed(0)
    from transformers.pytorch_utils import Conv1D

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.conv = nn.Embedding(9, 6), nn.Conv2d(2, 4, (3, 1), padding="same")
            self.grouped = nn.Conv2d(4, 4, 1, groups=2)
            self.fc, self.gpt = nn.Linear(6, 6), Conv1D(6, 6)
            self.block = nn.Sequential(OrderedDict(fc=nn.Linear(6, 5), norm=nn.LayerNorm(5)))
            self.lm_head, self.attention = nn.Linear(5, 5), nn.MultiheadAttention(5, 1)

        def forward(self):
            x = self.grouped(self.conv(self.embed(torch.arange(8).reshape(2, 4))))
            return self.lm_head(self.block(self.gpt(self.fc(x))))

    return Network()


def adapted(peft, folder, base=None, **options):
    model = peft.get_peft_model(base or network(), peft.LoraConfig(r=2, lora_alpha=3, **options))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 4 * parameter.requires_grad
    model.eval().save_pretrained(folder)
    return model


def write(layers, replaced, path, **options):
    usual = {"like": None, "base_name": None, "overwrite": False, "access": Access()}
    lora.write_adapter(layers, replaced, str(path), **usual | options)


def merged(adapter, base):
    state = lazy(base.state_dict()) | adapter.replaced
    return state | {
        f"{m}.weight": x.merged(state[f"{m}.weight"]) for m, x in adapter.layers.items()
    }


OPTIONS = [
    {"target_modules": ["fc"]},
    {"target_modules": ["fc", "conv", "embed"], "use_rslora": True},
    {"target_modules": ["fc", "conv", "embed"], "use_dora": True},
    {"target_modules": ["gpt"], "use_dora": True},
    {"target_modules": ["fc", "lm_head"], "rank_pattern": {"^fc": 3}, "alpha_pattern": {"fc": 7}},
    {"target_modules": ["fc"], "bias": "lora_only", "init_lora_weights": "orthogonal"},
    {"target_modules": ["fc"], "bias": "all", "modules_to_save": ["lm_head", "norm"]},
    {"target_modules": ["lm_head"], "modules_to_save": ["block"]},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_merging_equals_pefts_and_peft_loads_what_is_written(peft, tmp_path, options):
    model = adapted(peft, tmp_path / "a", **options)
    adapter, outputs = read_adapter(tmp_path / "a"), model()
    state, expected = merged(adapter, network()), model.merge_and_unload().state_dict()
    assert state.keys() == expected.keys()
    for name, tensor in state.items():
        assert_gives(tensor, expected[name], 1e-5)
    for module, layer in adapter.layers.items():
        assert layer.is_plain == (module not in ("conv", "embed") and "use_dora" not in options)
    for name, like in ("b", adapter), ("c", None):
        write(adapter.layers, adapter.replaced, tmp_path / name, like=like)
        torch.testing.assert_close(
            peft.PeftModel.from_pretrained(network(), tmp_path / name)(), outputs
        )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["c_attn", "c_proj"], "layers_to_transform": [1]},
        {"target_modules": ["c_attn"], "task_type": "SEQ_CLS"},
    ],
    ids=str,
)
def test_gpt2(peft, tmp_path, options):
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2, n_positions=8)
    base, ids = transformers.GPT2ForSequenceClassification(config).eval(), torch.arange(5)[None]
    expected = adapted(peft, tmp_path / "a", copy.deepcopy(base), **options)(ids).logits
    adapter = read_adapter(tmp_path / "a")
    write(adapter.layers, adapter.replaced, tmp_path / "b", like=adapter, base_name="a/b")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "b")
    assert again.active_peft_config.base_model_name_or_path == "a/b"
    torch.testing.assert_close(again(ids).logits, expected)
    base.load_state_dict({n: torch.tensor(x.read()) for n, x in merged(adapter, base).items()})
    torch.testing.assert_close(base(ids).logits, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("tied", [False, True])
def test_llamas_shared_embeddings(peft, tmp_path, options, tied):
    """Each name is merged by itself, since PEFT may adapt only one of the two."""
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    base, ids = transformers.LlamaForCausalLM(config), torch.arange(5)[None]
    model = adapted(peft, tmp_path / "a", copy.deepcopy(base), ensure_weight_tying=tied, **options)
    adapter = read_adapter(tmp_path / "a")
    write(adapter.layers, adapter.replaced, tmp_path / "b", like=adapter)
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "b")
    torch.testing.assert_close(again(ids).logits, model(ids).logits)
    state = {name: torch.tensor(x.read()) for name, x in merged(adapter, base).items()}
    base.load_state_dict(state, assign=True)
    torch.testing.assert_close(base(ids).logits, model(ids).logits)


def low_rank(inputs, rank, outputs, scale=1.0, **options):
    rng = np.random.default_rng(rank)
    a, b = (rng.normal(size=x).astype(np.float32) for x in ((rank, inputs), (outputs, rank)))
    return LowRank(InMemory(a), InMemory(b), scale, **options)


@pytest.mark.parametrize(
    ("layers", "replaced", "saved"),
    [
        ({"fc": low_rank(6, 2, 6, 0.3)}, ["block.norm.weight", "block.norm.bias"], ["block.norm"]),
        ({"fc": low_rank(6, 1, 6, 0.7), "block.fc": low_rank(6, 3, 5, 2)}, ["fc.bias"], None),
        ({"block.fc": low_rank(6, 3, 5)}, ["fc.weight", "fc.bias", "block.fc.weight"], None),
        ({"gpt": low_rank(6, 2, 6, fan_in_fan_out=True), "lm_head": low_rank(5, 1, 5)}, [], None),
    ],
)
def test_a_new_adapter(peft, tmp_path, layers, replaced, saved):
    base = network()
    replaced = lazy({name: base.state_dict()[name] + 1 for name in replaced})
    write(layers, replaced, tmp_path)
    assert read_adapter(tmp_path).config["modules_to_save"] == saved
    for adapter in lora.Adapter("", {}, layers, replaced), read_adapter(tmp_path):
        base.load_state_dict(
            {n: torch.tensor(x.read()) for n, x in merged(adapter, network()).items()}
        )
        outputs = peft.PeftModel.from_pretrained(network(), tmp_path)()
        torch.testing.assert_close(outputs, base(), atol=1e-4, rtol=1e-4)


def test_merging_under_jit_with_checks_and_shapes():
    layer = low_rank(6, 2, 4, 0.5)
    half = np.ones((4, 6), np.float16)
    tensors = lazy({"a": layer.a.read(), "b": layer.b.read(), "m": half[:, 0], "w": half})

    def merge(some):
        x = tensors | some
        return LowRank(x["a"], x["b"], 0.5, magnitude=x["m"]).merged(x["w"])

    assert merge({}).dtype == np.float32
    assert set(merge({}).checks()) == {each.check for each in tensors.values()}
    for names in "abmw", "a", "w":
        traced = under_jit(merge, {name: tensors[name] for name in names})
        np.testing.assert_allclose(traced, merge({}).read(), atol=1e-6)
    with pytest.raises(DataError, match=r"\(4, 6\), not \(6, 4\).*fan_in_fan_out"):
        layer.merged(InMemory(half.T))


@pytest.fixture
def folder(tmp_path):
    write({"fc": low_rank(6, 2, 6, 1.5)}, {}, tmp_path / "adapter")
    return tmp_path / "adapter"


def change_config(folder, changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"of_a_later_version": 1}, "of_a_later_version"),
        ({"r": 4}, "rank 2"),
        ({"lora_alpha": "3"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "damaged"),
        ({"use_dora": True}, "lora_magnitude_vector"),
    ],
)
def test_settings_that_are_refused(folder, changes, words):
    change_config(folder, changes)
    with pytest.raises(DataError, match=f"{folder}.*{words}"):
        read_adapter(folder)


def test_every_option_of_peft_that_is_not_followed_is_refused(peft, folder):
    defaults = peft.LoraConfig(r=2).to_dict()
    for name in [
        *("megatron_config", "trainable_token_indices", "velora_config", "alora_invocation_tokens"),
        *("use_qalora", "monteclora_config", "layer_replication", "lora_bias", "use_bdlora"),
        *("target_parameters", "arrow_config", "kasa_config"),
    ]:
        change_config(folder, defaults | {name: True})
        with pytest.raises(DataError, match=f"LoRA with {name}, which"):
            read_adapter(folder)


@pytest.mark.parametrize(
    ("target", "words"), [("attention", "Multihead"), ("grouped", "grouped c")]
)
def test_layers_that_are_refused(peft, tmp_path, target, words):
    adapted(peft, tmp_path, target_modules=[target])
    with pytest.raises(DataError, match=words):
        read_adapter(tmp_path)


@pytest.mark.parametrize(
    "name", ["head.weight", "base_model.model.fc.lora_E", "base_model.model.fc.weight"]
)
def test_a_tensor_with_no_place_is_refused(folder, name):
    path = folder / "adapter_model.safetensors"
    checkpoints.write({**checkpoints.read(path), name: np.ones(2)}, path, overwrite=True)
    with pytest.raises(DataError, match=f"{name}', a tensor with no place"):
        read_adapter(folder)


def test_ways_to_name_an_adapter(folder, monkeypatch):
    weights, url = folder / "adapter_model.safetensors", f"memory://{folder.parent.name}"
    monkeypatch.setattr(lora, "download_model", lambda *_: str(folder))
    write(read_adapter(folder).layers, {}, url)
    for where in weights, folder / "adapter_config.json", url, "owner/name":
        assert read_adapter(where).layers["fc"].scale == 1.5
    fsspec.filesystem("memory").rm(url, recursive=True)
    checkpoints.write(checkpoints.read(weights), folder / "adapter_model.bin")
    weights.unlink()
    assert list(read_adapter(folder).layers) == ["fc"]
    (folder / "adapter_model.bin").unlink()
    for where, words in (folder, "no adapter_model"), (folder.parent, "no PEFT adapter"):
        with pytest.raises(DataError, match=words):
            read_adapter(where)


def test_an_adapter_is_beside_only_the_weights_that_transformers_loads(folder):
    paths = [folder / "model.safetensors", folder / "ema.pt", folder.parent / "model.safetensors"]
    for path in paths:
        path.touch()
    paths.append(folder / "adapter_model.safetensors")
    assert [adapter_beside(find_file(str(x))) for x in paths] == [str(folder), None, None, None]


def test_writing_keeps_what_is_there(folder):
    adapter = read_adapter(folder)
    dora = dataclasses.replace(adapter.layers["fc"], magnitude=InMemory(np.ones(6)))
    for layers, options, words in [
        (adapter.layers, {}, "exists"),
        (adapter.layers, {"like": adapter, "overwrite": True}, "being read"),
        (adapter.layers | {"other": dora}, {"overwrite": True}, "DoRA in only some"),
        ({}, {"overwrite": True}, "no LoRA layers"),
    ]:
        with pytest.raises(DataError, match=words):
            write(layers, {}, folder, **options)
    write({"fc": low_rank(6, 2, 6, 0.25)}, {}, folder, overwrite=True)
    assert read_adapter(folder).layers["fc"].scale == 0.25
