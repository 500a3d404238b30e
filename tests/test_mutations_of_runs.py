"""The readers of what training leaves beside its weights meet damage, as in test_mutations.py."""

import json
import shutil

import numpy as np
import pytest
from flax import nnx

from jaxdata import checkpoints, pythia, weights
from jaxdata._text.records.opening import open_records
from tests.helpers import DATA
from tests.mutations import assert_only_data_errors, json_mutants, mutants
from tests.test_mutations import SEED, TRIALS

STATE = {"fc.weight": np.ones((2, 2), np.float32), "fc.bias": np.ones(2, np.float32)}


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

    mutate = json_mutants if path.suffix == ".json" else mutants
    assert_only_data_errors(path.read_bytes(), read_bytes, TRIALS, 0.05, seed=SEED, mutate=mutate)
