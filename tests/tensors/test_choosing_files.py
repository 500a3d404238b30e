"""Which file of a folder or of a repository on the hub is read."""

import json
import os

import numpy as np
import pytest
from flax import serialization

from jaxdata import DataError, checkpoints, weights
from tests import fake_hub
from tests.checkpoints.oracle import assert_bit_exact
from tests.helpers import run_python
from tests.optional import torch

SHARD = "model-00001-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
DIFFUSERS = "diffusion_pytorch_model"
# The files of a folder, and the one to read. A pair is an index and its shard.
FOLDERS = {
    "stale": ([(INDEX, SHARD), "model.safetensors"], "model.safetensors"),
    "stale-bin": (
        [("pytorch_model.bin.index.json", "a.bin"), "pytorch_model.bin"],
        "pytorch_model.bin",
    ),
    "stale-other": ([("a.pt.index.json", "b.pt"), "a.pt"], "a.pt"),
    "sharded": ([(INDEX, SHARD), "pytorch_model.bin", "model.fp16.safetensors"], INDEX),
    "plain-first": (["model.fp16.safetensors", "pytorch_model.bin"], "pytorch_model.bin"),
    "variant": (
        ["model.fp16.safetensors", "pytorch_model.fp16.bin", "training_args.bin"],
        "model.fp16.safetensors",
    ),
    "variant-shards": (
        [("model.safetensors.index.fp16.json", "model.fp16-00001-of-00002.safetensors")],
        "model.safetensors.index.fp16.json",
    ),
    "stale-variant": (
        [("model.safetensors.index.fp16.json", SHARD), "model.fp16.safetensors"],
        "model.fp16.safetensors",
    ),
    "diffusers": (
        [f"{DIFFUSERS}.{end}" for end in ("bin", "fp16.safetensors", "safetensors")],
        f"{DIFFUSERS}.safetensors",
    ),
    "diffusers-shards": (
        [
            (
                f"{DIFFUSERS}.safetensors.index.fp16.json",
                f"{DIFFUSERS}-00001-of-00002.fp16.safetensors",
            )
        ],
        f"{DIFFUSERS}.safetensors.index.fp16.json",
    ),
    "beside-flax": (["flax_model.msgpack", "labels.npz", "net.pth"], "net.pth"),
    "flax": (["flax_model.msgpack", "labels.npz"], "flax_model.msgpack"),
    "flax-shards": (
        [("flax_model.msgpack.index.json", "flax_model-00001-of-00002.msgpack")],
        "flax_model.msgpack.index.json",
    ),
}


def fill(folder, entries):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    for entry in entries:
        index, name = entry if isinstance(entry, tuple) else (None, entry)
        tree, key = {"fc": {"kernel": np.ones((2, 2))}}, "fc.kernel"
        if name.endswith(".msgpack"):
            (folder / name).write_bytes(serialization.to_bytes(tree))
            key = "fc/kernel"
        else:
            checkpoints.write(tree, folder / name)
        if index:
            (folder / index).write_text(json.dumps({"weight_map": {key: name}}))
    return folder


@pytest.mark.parametrize("case", FOLDERS)
def test_the_choice_in_a_folder(tmp_path, case):
    entries, expected = FOLDERS[case]
    found = checkpoints.read(fill(tmp_path, entries))
    assert (found.file.name, list(found)) == (expected, ["fc.kernel"])
    assert found.layout == ("flax" if "msgpack" in expected else "torch")
    assert checkpoints.is_checkpoint(tmp_path) or expected.endswith(".msgpack.index.json")


class ModelHandler(fake_hub.HubHandler):
    def do_GET(self):
        """A model's files have no `/models` before them, as a data set's have `/datasets`."""
        self.path = self.path if self.path.startswith("/api") else f"/models{self.path}"
        super().do_GET()

    do_HEAD = do_GET


def test_the_hub_gives_the_same_choice_and_no_other_weights(tmp_path):
    cases = ["stale", "sharded", "plain-first", "variant", "variant-shards", "beside-flax", "flax"]
    for case in cases:
        fill(tmp_path / "served/a" / case, FOLDERS[case][0])
    code = "import sys; from jaxdata import checkpoints\n"
    code += "for name in sys.argv[1:]: print(checkpoints.read(f'a/{name}').file.name)"
    with fake_hub.serving_hub(tmp_path / "served") as server:
        server.RequestHandlerClass = ModelHandler
        variables = fake_hub.environment(server, tmp_path)
        online = run_python(code, *cases, **variables).stdout.split()
    assert online == [FOLDERS[case][1] for case in cases]
    for case in cases:
        cached = (tmp_path / f"hub/models--a--{case}/snapshots").glob("*/*")
        assert len([each for each in cached if each.suffix != ".json"]) == 1
    offline = run_python(code, *cases, **variables | {"HF_HUB_OFFLINE": "1"})
    assert offline.stdout.split() == online


@pytest.mark.slow
def test_we_read_what_transformers_loads(tmp_path):
    torch.manual_seed(0)
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=8, n_embd=4, n_layer=1, n_head=1, n_positions=4, bos_token_id=0, eos_token_id=0
    )

    def save(name, **options):
        transformers.GPT2Model(config).save_pretrained(tmp_path / name, **options)

    def check(name, **options):
        loaded = transformers.GPT2Model.from_pretrained(tmp_path / name, **options)
        assert_bit_exact(checkpoints.read(tmp_path / name), loaded.state_dict())

    save("a")
    os.rename(tmp_path / "a/model.safetensors", tmp_path / "first")
    save("a", max_shard_size="1KB")
    check("a")
    os.rename(tmp_path / "first", tmp_path / "a/model.safetensors")
    check("a")
    save("b", variant="fp16", max_shard_size="1KB")
    check("b", variant="fp16")
    content = json.loads((tmp_path / "a/config.json").read_text())
    (tmp_path / "a/config.json").write_text(json.dumps(content | {"transformers_weights": INDEX}))
    check("a")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["model.fp16.safetensors", "model.bf16.safetensors"], "several checkpoints: model.bf16"),
        (["model.ema.safetensors", "model.pt"], "several checkpoints"),
        ([("model.safetensors.index.fp16.json", SHARD), "model.ema.safetensors"], "several"),
        ([SHARD], "only the shard"),
    ],
)
def test_no_guess_is_made(tmp_path, entries, message):
    with pytest.raises(DataError, match=message):
        checkpoints.read(fill(tmp_path, entries))


@pytest.mark.parametrize("name", ["gone.safetensors", "../a/model.safetensors", 3])
def test_a_config_that_names_no_file_of_the_folder(tmp_path, name):
    folder = fill(tmp_path / "a", ["model.safetensors"])
    (folder / "config.json").write_text(json.dumps({"transformers_weights": name}))
    with pytest.raises(DataError, match="is missing|no file in that folder"):
        checkpoints.read(folder)


def test_data_sets_are_not_taken_for_weights(tmp_path, command):
    (data := tmp_path / "zoo/data").mkdir(parents=True)
    np.savez(data / "a.npz", weight=np.ones((4, 2)), embedding=np.ones((4, 3)))
    (tmp_path / "rows.msgpack").write_bytes(serialization.msgpack_serialize({"text": "a"}) * 2)
    (tmp_path / "ids.bin").write_bytes(b"\x81\xa1" * 9)  # As a msgpack map begins.
    for path in data, data / "a.npz", tmp_path / "rows.msgpack", tmp_path / "ids.bin":
        assert not checkpoints.is_checkpoint(path)
    assert "columns" in json.loads(command("inspect", data / "a.npz", "--json")[1])
    fill(tmp_path / "zoo", ["0.pt", "1.pt", "vit.npz", "vit.msgpack"])
    for name in "vit.npz", "vit.msgpack":
        assert "fc.kernel" in command("inspect", tmp_path / "zoo" / name)[1]
    assert len(weights.zoo(tmp_path / "zoo", weights.fit(tmp_path / "zoo"))) == 2


def test_deepspeed(tmp_path):
    """The files are as `DeepSpeedEngine._save_checkpoint` lays them out."""
    model, step = torch.nn.Sequential(*[torch.nn.Linear(2, 3)] * 2), tmp_path / "global_step9"
    whole = model.state_dict()
    empty = {name: torch.empty(0) for name in whole}
    run = {
        "module": whole,
        "param_shapes": [{name: tensor.shape for name, tensor in whole.items()}],
        "frozen_param_fragments": {"0.bias": whole["0.bias"]},
        "dp_world_size": 2,
        "mp_world_size": 1,
    }
    step.mkdir()
    (tmp_path / "latest").write_text(step.name)
    torch.save({}, tmp_path / "training_args.bin")
    torch.save(run, step / "mp_rank_00_model_states.pt")
    assert_bit_exact(checkpoints.read(step / "mp_rank_00_model_states.pt"), whole)
    moments = {"optimizer_state_dict": {"zero_stage": 3, "fp32_flat_groups": [torch.ones(5)]}}
    refused = {
        "zero_pp_rank_0_mp_rank_00_model_states.pt": run | {"module": empty},
        "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt": moments,
        "renamed_model.pt": run | {"module": empty},
        "renamed_optimizer.pt": moments,
        "ungathered.bin": empty,
    }
    for name, saved in refused.items():
        torch.save(saved, step / name)
    for path in tmp_path, step, *(step / name for name in refused):
        with pytest.raises(DataError, match="DeepSpeed ZeRO.*zero_to_fp32.py"):
            checkpoints.read(path)
    torch.save(run | {"mp_world_size": 2}, step / "mp_rank_01_model_states.pt")
    with pytest.raises(DataError, match="one part of a model"):
        checkpoints.read(step / "mp_rank_01_model_states.pt")
    torch.save(whole, tmp_path / "adapter_model.bin")  # What was gathered goes first.
    assert_bit_exact(checkpoints.read(tmp_path), whole)
