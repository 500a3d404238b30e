import json

import jax
import numpy as np
import pytest
import transformers
from flax import nnx
from huggingface_hub import snapshot_download
from jax.sharding import AxisType

from jaxdata import DataWarning, checkpoints, models
from jaxdata.models._to_transformers import transformers_config
from tests.checkpoints.oracle import assert_bit_exact, randomized
from tests.helpers import from_hub, make_mesh
from tests.optional import safetensors, torch

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 32, "bos_token_id": 0, "eos_token_id": 0}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 16}
LLAMA_3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SECOND_SLIDES = {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 4}
TINY = {
    "gpt2": ("gpt2", {"n_positions": 32, "n_inner": 32}),
    "neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "serial neox": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "relu"}),
    "llama": ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "llama 3": ("llama", {"head_dim": 16, "attention_bias": True, "rope_parameters": LLAMA_3}),
    "mistral": ("mistral", {"num_key_value_heads": 2, "sliding_window": 5}),
    "ministral": ("ministral", {"num_key_value_heads": 1, "head_dim": 8, **SECOND_SLIDES}),
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "max_window_layers": 1, **QWEN_WINDOW}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 16, "rope_theta": 1e6}),
}
IDS = np.random.default_rng(0).integers(64, size=(2, 24))
call = nnx.jit(lambda model, *inputs: model(*inputs))


def tiny(name, folder, **more):
    torch.manual_seed(0)
    family, options = TINY[name]
    config = transformers.AutoConfig.for_model(family, **SIZES, **options | more)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    return model


def logits_of(model, ids, **options):
    with torch.no_grad():
        return model(torch.tensor(ids), **options).logits.double().numpy()


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_logits_agree_and_the_commands_go_there_and_back(tmp_path, command, name):
    original, out, back = tmp_path / "original", tmp_path / "out", tmp_path / "back"
    expected = logits_of(tiny(name, original), IDS)
    assert command("convert", original, out, "--like", "auto", "--verify")[0] == 0
    for path in (original, out):
        np.testing.assert_allclose(call(models.from_pretrained(path), IDS), expected, atol=2e-5)
    assert command("export", out, back, "--like", original)[0] == 0
    assert_bit_exact(
        *(safetensors.torch.load_file(x / "model.safetensors") for x in (back, original))
    )
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(back)
    np.testing.assert_array_equal(logits_of(reloaded, IDS), expected)

    written = transformers_config(models.abstract(original).config)
    (back / "config.json").write_text(json.dumps(written))
    rebuilt = transformers.AutoModelForCausalLM.from_pretrained(back)
    np.testing.assert_array_equal(logits_of(rebuilt, IDS), expected)


def test_a_window_stays_within_each_document_of_a_packed_row(tmp_path):
    reference, lengths = tiny("mistral", tmp_path), [2, 13, 7]
    alone = [logits_of(reference, ids) for ids in np.split(IDS, np.cumsum(lengths), axis=1)[:3]]
    segment_ids = np.tile(np.repeat([1, 2, 3, 0], [*lengths, 2]), (2, 1))
    packed = call(models.from_pretrained(tmp_path), IDS, segment_ids)
    np.testing.assert_allclose(packed[:, :-2], np.concatenate(alone, axis=1), atol=2e-5)


@pytest.mark.parametrize(("name", "dtype"), [("qwen3", "bfloat16"), ("neox", "float16")])
def test_half_precision_is_as_exact_as_in_transformers(tmp_path, name, dtype):
    tiny(name, tmp_path).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    positions = np.tile(np.arange(5000, 5024), (2, 1))  # Half precision cannot tell these apart.
    exact, theirs = (
        logits_of(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=each),
            IDS,
            position_ids=torch.tensor(positions),
        )
        for each in ("float32", dtype)
    )
    model = models.from_pretrained(tmp_path, dtype=dtype)
    ours = call(model, IDS, None, positions)
    assert {each.dtype.name for each in (ours, *jax.tree.leaves(model))} == {dtype}
    assert np.abs(np.float32(ours) - exact).mean() < 1.2 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize(
    ("name", "tied", "old", "new"),
    [
        ("llama", True, "model.embed_tokens", "lm_head"),  # As safetensors' save_model leaves it.
        ("neox", True, "gpt_neox.embed_in", "embed_out"),
        ("neox", False, "embed_out", "lm_head"),
        ("gpt2", True, "transformer.", ""),
    ],
)
def test_other_names_that_transformers_loads(tmp_path, name, tied, old, new):
    expected = logits_of(tiny(name, tmp_path, tie_word_embeddings=tied), IDS)
    state = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    assert any(old in key for key in state)
    state = {key.replace(old, new): tensor.clone() for key, tensor in state.items()}
    safetensors.torch.save_file(state, path)
    model = models.from_pretrained(tmp_path)
    np.testing.assert_allclose(call(model, IDS), expected, atol=2e-5)
    checkpoints.export(model, tmp_path / "back.pt", like=path)
    assert_bit_exact(torch.load(tmp_path / "back.pt"), state)


@pytest.mark.parametrize("copied", [False, True])
def test_a_tied_head_follows_the_trained_embedding(tmp_path, copied):
    reference = tiny("llama", tmp_path)
    state = {k: v.clone() if copied else v for k, v in reference.state_dict().items()}
    torch.save(state, original := tmp_path / "pytorch_model.bin")
    model = models.from_pretrained(original)
    model.embed.embedding[...] += 1
    checkpoints.export(model, tmp_path / "new.pt", like=original)
    exported = torch.load(tmp_path / "new.pt")
    np.testing.assert_array_equal(exported["lm_head.weight"], model.embed.embedding[...])
    reference.load_state_dict(exported, strict=True)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_on_a_mesh(tmp_path, axis_type):
    expected, mesh = logits_of(tiny("neox", tmp_path), IDS), make_mesh((4, 2), axis_type)
    model = models.from_pretrained(tmp_path, mesh=mesh)
    assert model.embed.embedding[...].addressable_shards[0].data.shape == (8, 32)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(call(model, IDS), expected, atol=2e-5)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
@pytest.mark.slow
def test_real_models_agree_as_well_as_torch_does_with_itself(name):
    from_hub(
        snapshot_download,
        name,
        allow_patterns=["*.json", "model.safetensors"],
        ignore_patterns="*/*",
    )
    text = "The ferry left the harbour at dawn, and by noon the island was a line on the sea. " * 4
    ids = np.array([transformers.AutoTokenizer.from_pretrained(name)(text).input_ids])
    dtype = torch.float32
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    single, double = logits_of(reference, ids), logits_of(reference.double(), ids)
    ours = np.asarray(call(models.from_pretrained(name), ids))
    errors = [np.abs(a - b).max() for a, b in ((ours, single), (ours, double), (single, double))]
    print(
        name,
        "against float32, against float64, torch against itself:",
        *(f"{e:.1e}" for e in errors),
    )
    assert errors[1] < 2 * errors[2]


def test_a_trained_bfloat16_model_is_not_rounded_silently(tmp_path, command):
    original = tmp_path / "original"
    tiny("llama", original).bfloat16().save_pretrained(original)
    model = models.from_pretrained(original)
    checkpoints.export(model, tmp_path / "same", like=original)
    nnx.update(model, jax.tree.map(lambda weight: weight * 1.001, nnx.state(model)))
    with pytest.warns(DataWarning, match="rounded to the original's bfloat16"):
        checkpoints.export(model, tmp_path / "rounded", like=original)
    checkpoints.export(model, tmp_path / "tuned", like=original, dtype="float32")
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.dtype == torch.float32
    np.testing.assert_allclose(call(model, IDS), logits_of(tuned, IDS), atol=1e-4)

    assert command("convert", original, tmp_path / "out", "--like", "auto")[0] == 0
    options = "--like", original, "--dtype", "float16"
    assert command("export", tmp_path / "out", tmp_path / "half.pt", *options)[0] == 0
    assert {each.dtype for each in torch.load(tmp_path / "half.pt").values()} == {torch.float16}
