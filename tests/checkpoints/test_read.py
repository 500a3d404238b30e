import argparse
import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata._tensors.lazy import InMemory
from jaxdata._tensors.views import Reshaped
from tests.checkpoints.oracle import assert_bit_exact, odd_tensors
from tests.helpers import run_python
from tests.optional import torch
from tests.tensors.test_pickles import save_torch

STATE = odd_tensors()
PLAIN = {name: tensor.contiguous().clone() for name, tensor in STATE.items()}


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated"])
def test_torch_files_in_stored_order(tmp_path, form):
    save_torch(STATE, tmp_path / "a.ckpt", form)
    found = checkpoints.read(tmp_path / "a.ckpt")
    assert list(found) == list(STATE)
    assert_bit_exact(found, STATE)


def test_cuda_tags(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(STATE, tmp_path / "a.pt")
    assert b"cuda:3" in (tmp_path / "a.pt").read_bytes()
    assert_bit_exact(checkpoints.read(tmp_path / "a.pt"), STATE)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_and_their_index(tmp_path, suffix):
    places = {name: f"model-{number % 2}.{suffix}" for number, name in enumerate(PLAIN)}
    for shard in set(places.values()):
        save = torch.save if suffix == "bin" else pytest.importorskip("safetensors.torch").save_file
        save({name: PLAIN[name] for name in PLAIN if places[name] == shard}, tmp_path / shard)
    index = tmp_path / f"model.{suffix}.index.json"
    index.write_text("\ufeff" + json.dumps({"weight_map": places}, indent=1), newline="\r\n")
    for path in (index, tmp_path):
        assert_bit_exact(checkpoints.read(path), STATE)
    with pytest.raises(DataError, match="holds the checkpoint being read"):
        checkpoints.write(checkpoints.read(index), tmp_path / f"model-0.{suffix}", overwrite=True)
    index.write_text(json.dumps({"weight_map": places | {"more": places["fp8"]}}))
    with pytest.raises(DataError, match="disagree on 'more'"):
        checkpoints.read(tmp_path)
    (tmp_path / f"model-0.{suffix}").unlink()
    with pytest.raises(DataError, match=f"model-0.{suffix} is missing"):
        checkpoints.read(tmp_path)


@pytest.mark.long
def test_a_distributed_checkpoint_from_two_ranks(tmp_path):
    code = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, subprocess
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
folder, rank = sys.argv[1], int(sys.argv[2])
other = None if rank else subprocess.Popen([*sys.orig_argv[:-1], "1"])
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
whole, mesh = torch.arange(35.0).reshape(5, 7), DeviceMesh("cpu", [0, 1])
model = {f"by.{axis}": distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1)}
state = {"model": model, "optimizer": {"state": {"w": {"exp_avg": whole}}}, "step": 3}
dcp.save(state, checkpoint_id=f"{folder}/saved")
dcp.save(state, checkpoint_id=f"{folder}/apart", use_collectives=False)
form = dcp.filesystem.SerializationFormat.SAFETENSORS
dcp.save(state, storage_writer=dcp.FileSystemWriter(f"{folder}/safe", serialization_format=form))
dcp.save(model, storage_writer=dcp.HuggingFaceStorageWriter(f"{folder}/hf", save_distributed=True))
dist.destroy_process_group()
os._exit(other.wait() if other else 0)  # gloo sometimes aborts at a normal exit.
"""
    run_python(code, tmp_path, 0)
    whole = torch.arange(35.0).reshape(5, 7)
    lost = {"saved": "__1_0.distcp", "apart": "__1.metadata", "safe": "__0_0.distcp"}
    for form, name in (lost | {"hf": "shard-00001-model-00001-of-00001.safetensors"}).items():
        for path in tmp_path / form, *(tmp_path / form).glob("shard-*"):
            assert_bit_exact(found := checkpoints.read(path), {"by.0": whole, "by.1": whole})
            assert (found.format, found.path) == ("torch.distributed", str(tmp_path / form))
        np.testing.assert_array_equal(
            found.tensors["by.1"].read([slice(1, 4), slice(2, 6)]), whole[1:4, 2:6]
        )
        (tmp_path / form / name).unlink()
        with pytest.raises(DataError, match="rank's files"):
            checkpoints.read(tmp_path / form)


@pytest.mark.parametrize("version", [0, 1])
def test_what_stock_orbax_wrote(tmp_path, version):
    model = nnx.Linear(2, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    if version == 0:
        with ocp.CheckpointManager(tmp_path / "run") as manager:
            manager.save(7, args=ocp.args.StandardSave(nnx.state(model)))
    else:
        ocp.v1.save(tmp_path / "run", nnx.to_pure_dict(nnx.state(model)))
    assert_bit_exact(checkpoints.read(tmp_path / "run"), nnx.to_pure_dict(nnx.state(model)))
    restored = checkpoints.restore(tmp_path / "run", nnx.eval_shape(lambda: model))
    np.testing.assert_array_equal(restored.kernel[...], model.kernel[...])


def test_the_weights_are_found_beside_a_run_and_nothing_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
    run = {
        "args": argparse.Namespace(rate=np.float32(0.1), out=Path("a"), hook=MakesFolder()),
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "loss": torch.tensor(0.5),
        "view": torch.Size([-1, 2]),
        "rng_state": torch.get_rng_state(),
        "numpy": {"rng": np.random.RandomState(0).get_state(), "when": np.datetime64("2020")},
    }
    for saved in (run, model, {"model": model}):
        torch.save(saved, tmp_path / "a.pt")
        assert_bit_exact(found := checkpoints.read(tmp_path / "a.pt"), model.state_dict())
        assert found.key == ("state_dict" if saved is run else "" if saved is model else "model")
    assert not (tmp_path / "ran").exists()


def test_several_candidates_ask_for_a_key(tmp_path):
    torch.save({"model": STATE, "ema": {"net": {"w": torch.ones(2)}}}, tmp_path / "a.pt")
    with pytest.raises(DataError, match="'model', 'ema.net'. Choose one with key"):
        checkpoints.read(tmp_path / "a.pt")
    assert list(checkpoints.read(tmp_path / "a.pt", key="ema")) == ["net.w"]
    assert len(checkpoints.read(tmp_path / "a.pt", key="")) == len(STATE) + 1
    with pytest.raises(DataError, match="Its keys are: 'model', 'ema'"):
        checkpoints.read(tmp_path / "a.pt", key="net")
    torch.save(dict.fromkeys(("upscaler", "optimized", "optimizer_G"), STATE), tmp_path / "a.pt")
    with pytest.raises(DataError, match="tensors: 'upscaler', 'optimized'. "):
        checkpoints.read(tmp_path / "a.pt")


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_nothing_in_a_state_dict_is_dropped_silently(tmp_path):
    torch.save({"w": torch.ones(2), "a._extra_state": "x"}, tmp_path / "a.pt")
    with pytest.warns(DataWarning, match="a._extra_state"):
        checkpoints.read(tmp_path / "a.pt")
    torch.save({"w": torch.ones(2), "s": torch.eye(2).to_sparse()}, tmp_path / "a.pt")
    with pytest.raises(DataError, match="'s' is a sparse"):
        checkpoints.read(tmp_path / "a.pt")


def test_converting_imports_neither_torch_nor_jax(tmp_path):
    torch.save(STATE, tmp_path / "a.pt")
    code = "import sys; from jaxdata import checkpoints; checkpoints.convert(*sys.argv[1:])\n"
    run_python(
        code + "assert not {'torch', 'jax'} & set(sys.modules)", tmp_path / "a.pt", tmp_path / "out"
    )


def boxes(data, shape):
    ends = [sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in shape]
    return tuple(slice(*each) for each in ends)


@given(data=st.data(), axes=st.permutations(range(3)), step=st.integers(1, 3))
def test_any_box_of_any_view(tmp_path_factory, data, axes, step):
    view = torch.arange(6 * 5 * 1300).reshape(6, 5, 1300)[1:, ::step].permute(*axes)
    path = tmp_path_factory.mktemp("view") / "a.pt"
    torch.save({"x": view}, path)
    box = boxes(data, view.shape)
    np.testing.assert_array_equal(checkpoints.read(path).tensors["x"].read(box), view[box])


SHAPES = st.sampled_from([(24,), (4, 6), (6, 4), (2, 2, 6), (4, 2, 3), (1, 24, 1), (4, 1, 6)])


@given(data=st.data(), old=SHAPES, new=SHAPES)
def test_any_box_of_any_reshape(data, old, new):
    values, box = np.arange(24), boxes(data, new)
    found = Reshaped(InMemory(values.reshape(old)), new).read(box)
    np.testing.assert_array_equal(found, values.reshape(new)[box])


def test_paths_that_are_no_checkpoint(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        checkpoints.read(tmp_path / "a.pt")
    with pytest.raises(DataError, match="holds no checkpoint"):
        checkpoints.read(tmp_path)
    for name in ("a.safetensors", "b.pt"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
        with pytest.raises(DataError, match="Git LFS"):
            checkpoints.read(tmp_path / name)
    with pytest.raises(DataError, match="several checkpoints: a.safetensors, b.pt"):
        checkpoints.read(tmp_path)


def test_a_key_is_not_ignored_for_a_checkpoint_that_is_open(tmp_path):
    checkpoints.write({"w": np.ones(2, np.float32)}, path := tmp_path / "a.safetensors")
    with pytest.raises(DataError, match="already open"):
        checkpoints.restore(checkpoints.read(path), {"w": np.zeros(2, np.float32)}, key="ema")
