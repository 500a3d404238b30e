"""The readers of what training leaves beside its weights meet damage, as in test_mutations.py."""

import json
import shutil
import tempfile
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from flax import nnx

from jaxdata import checkpoints, pythia, tokens, weights
from jaxdata._text.records.opening import open_records
from tests.helpers import DATA
from tests.mutations import assert_only_data_errors, json_mutants, mutants
from tests.test_mutations import SEED, TRIALS
from tests.tiny_tokenizer import tiny_tokenizer
from tests.tokens.chats.helpers import WITH_TOOLS

STATE = {"fc.weight": np.ones((2, 2), np.float32), "fc.bias": np.ones(2, np.float32)}
FP8 = {"w": np.ones((2, 2), ml_dtypes.float8_e4m3fn), "w_scale_inv": np.ones((1, 1), np.float32)}
MXFP4 = {"w_blocks": np.ones((1, 2, 1, 16), np.uint8), "w_scales": np.ones((1, 2, 1), np.uint8)}


def like():
    return nnx.eval_shape(lambda: nnx.Dict(fc=nnx.Linear(2, 2, rngs=nnx.Rngs(0))))


def with_json(path, content):
    path.write_text(json.dumps(content))
    return path


def rules(folder):
    path = shutil.copy(DATA / "rules_v1.json", folder / "rules.json")
    return path, lambda: repr(checkpoints.load_rules(path))


def adapter(folder):
    factors = {f"base_model.model.fc.lora_{x}.weight": STATE["fc.weight"] for x in "AB"}
    checkpoints.write(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["fc"]}
    config |= {"rank_pattern": {"fc": 2}, "alpha_pattern": {"fc": 8}, "use_rslora": False}
    model, path = like(), with_json(folder / "adapter_config.json", config)
    return path, lambda: checkpoints.restore(STATE, model, adapter=folder)


def quantization(folder):
    tensors = {"fc.weight": np.ones((2, 2), np.int8), "fc.weight_scale": np.ones((2, 1), "f4")}
    checkpoints.write(STATE | tensors, folder / "model.safetensors")
    scheme = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    model, path = like(), with_json(folder / "config.json", {"quantization_config": config})
    return path, lambda: checkpoints.restore(folder, model)


def scaled(method, tensors, shape, folder):
    model = {"w": np.ones(shape, np.float32)}
    checkpoints.write(tensors, folder / "model.safetensors")
    config = {"quant_method": method, "weight_block_size": [2, 2], "activation_scheme": "dynamic"}
    path = with_json(folder / "config.json", {"quantization_config": config})
    return path, lambda: checkpoints.restore(folder, model)


def sentence_modules(folder):
    (original := folder / "original").mkdir()
    checkpoints.write(STATE, original / "model.safetensors")
    with_json(original / "config.json", {"model_type": "bert"})
    (original / "1_Pooling").mkdir()
    with_json(original / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    modules = [{"idx": 0, "path": ""}, {"idx": 1, "path": "1_Pooling"}]
    model, path = checkpoints.restore(STATE, like()), with_json(original / "modules.json", modules)
    return path, lambda: checkpoints.export(model, folder / "out", like=original, overwrite=True)


def tool_chat(folder):
    call = {"type": "function", "function": {"name": "cat", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "a cat"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "mat"}]},
        {"role": "assistant", "content": "the mat"},
    ]
    chat = {"messages": messages, "tools": [{"type": "function", "function": {"name": "cat"}}]}
    path, tokenizer = with_json(folder / "a.json", [chat]), tiny_tokenizer(template=WITH_TOOLS)
    return path, lambda: tokens.tokenize(path, tempfile.mkdtemp(dir=folder), tokenizer)


def converted_run(folder):
    shutil.copytree(DATA / "converted_run_v1", folder, dirs_exist_ok=True)
    return folder / "2/_METADATA", lambda: list(pythia.run(folder))


def pico_train(folder):
    path = folder / "checkpoints/step_0/learning_dynamics/train_weights.pt"
    checkpoints.write({"fc": STATE["fc.weight"]}, path)
    return path, lambda: list(pythia.run(folder))


def trainer_state(folder):
    checkpoints.write(STATE, folder / "model.safetensors")
    state = {"global_step": 5, "epoch": 0.5, "max_steps": 9, "log_history": [{"loss": 1.0}]}
    return with_json(folder / "trainer_state.json", state), lambda: checkpoints.metadata(folder)


def optimizer(folder):
    optax, torch = pytest.importorskip("optax"), pytest.importorskip("torch")
    net = torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 2)})
    adam = torch.optim.Adam(net.parameters())
    net.fc(torch.ones(2)).sum().backward()
    adam.step()
    saved = {"model": net.state_dict(), "optimizer": adam.state_dict(), "step": 1}
    # The legacy format has no checksum, which would hide every other check.
    torch.save(saved, path := folder / "a.pt", _use_new_zipfile_serialization=False)
    model, transformation = like(), optax.adam(1e-3)

    def read():
        checkpoints.metadata(path)
        checkpoints.restore_optimizer(path, transformation, model)

    return path, read


def recording(name):
    def case(folder):
        shutil.copytree(DATA / "recording_v1", folder, dirs_exist_ok=True)
        return folder / name, lambda: list(pythia.run(folder))

    return case


def zoo_table(folder):
    for name in "ab":
        checkpoints.write(STATE, folder / f"{name}.pt")
    tokenizer = weights.fit([STATE], token_size=4)
    (path := folder / "results.csv").write_text('path,run,acc\na.pt,"x, y",0.5\nb.pt,z,1e-3\n')
    return path, lambda: weights.zoo(path, tokenizer)[0]


def documents(kind):
    def case(folder):
        (path := folder / "a.txt").write_text("Één é\ntwo\n\n" * 9)
        return path, lambda: list(open_records(path, document=kind).read())

    return case


CASES = {
    "rules": rules,
    "adapter": adapter,
    "quantization": quantization,
    "fp8": partial(scaled, "fp8", FP8, (2, 2)),
    "mxfp4": partial(scaled, "mxfp4", MXFP4, (1, 32, 2)),
    "sentence modules": sentence_modules,
    "tool chat": tool_chat,
    "converted run": converted_run,
    "pico-train": pico_train,
    "trainer state": trainer_state,
    "optimizer": optimizer,
    "recording": recording("start_1/recording.json"),
    "recorded weights": recording("start_0/step_0.weights.safetensors"),
    "zoo table": zoo_table,
    "paragraphs": documents("paragraph"),
    "whole files": documents("file"),
}


@pytest.mark.parametrize("name", CASES)
def test_damage_gives_only_data_errors(name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    path, read = CASES[name](tmp_path)

    def read_bytes(content):
        path.write_bytes(content)
        read()

    mutate = json_mutants if path.name.endswith((".json", "_METADATA")) else mutants
    assert_only_data_errors(path.read_bytes(), read_bytes, TRIALS, 0.05, seed=SEED, mutate=mutate)
