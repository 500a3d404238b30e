import os
import signal
import subprocess
import sys
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import traverse_util
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, DataWarning, checkpoints
from tests.checkpoints.oracle import assert_bit_exact, odd_tensors
from tests.helpers import DATA, files_of_at_most, make_mesh
from tests.optional import safetensors, torch
from tests.sizes import shrink
from tests.tensors.test_pickles import save_torch

BASE = np.random.default_rng(0).normal(size=(4, 6, 5)).astype(np.float32)
STATE = {
    "z.weight": BASE,
    "a.0.view": BASE.transpose(2, 0, 1)[1:, :, ::2],
    "a.1.bf16": BASE.astype(ml_dtypes.bfloat16),
    "fp8": BASE.astype(ml_dtypes.float8_e4m3fn),
    "count": np.array(2**40),
    "flags": BASE[0] > 0,
}


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Needs no torch, so that these tests also run with the newest JAX and Orbax."""
    shrink(monkeypatch, box_bytes=50)  # Many chunks, and uneven ones.
    checkpoints.write(STATE, tmp_path / "a.pt")
    return tmp_path / "a.pt"


def stock_restore(path, version, like=None):
    if version == 1:
        return ocp.v1.load(path, like)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


@pytest.mark.parametrize("version", [0, 1])
def test_stock_orbax_opens_the_result_on_any_mesh(source, tmp_path, version):
    checkpoints.convert(source, tmp_path / "out", verify=True)
    tree = stock_restore(tmp_path / "out", version)
    assert_bit_exact(traverse_util.flatten_dict(tree, sep="."), STATE)
    sharding = NamedSharding(make_mesh((4, 2)), P("data", "model"))
    tree["z"]["weight"] = jax.ShapeDtypeStruct((4, 6, 5), np.float32, sharding=sharding)
    weight = stock_restore(tmp_path / "out", version, tree)["z"]["weight"]
    assert weight.sharding == sharding
    np.testing.assert_array_equal(weight, STATE["z.weight"])


def test_stock_orbax_opens_what_was_converted_from_torchs_own_file(source, tmp_path):
    torch.save(state := odd_tensors(), source)
    checkpoints.convert(source, tmp_path / "out", verify=True)
    assert_bit_exact(traverse_util.flatten_dict(stock_restore(tmp_path / "out", 0), sep="."), state)


def test_a_version_1_checkpoint_opens():
    path, expected = DATA / "checkpoint_v1", np.arange(6, dtype=ml_dtypes.bfloat16).reshape(2, 3)
    assert_bit_exact(checkpoints.read(path), {"layer.weight": expected})
    assert_bit_exact(stock_restore(path, 0)["layer"], {"weight": expected})


def test_wrappers_go_and_only_floats_are_cast(tmp_path):
    state = {
        "_orig_mod.module.a._orig_mod.w": torch.randn(9),
        "module.module_b.n": torch.tensor([3]),
    }
    torch.save(state, tmp_path / "a.pt")
    checkpoints.convert(
        tmp_path / "a.pt", tmp_path / "out", dtype="bfloat16", rename=[("^a$", "x.y")]
    )
    weight, count = state.values()
    assert_bit_exact(
        checkpoints.read(tmp_path / "out"), {"x.y.w": weight.bfloat16(), "module_b.n": count}
    )
    assert list(checkpoints.read(tmp_path / "a.pt")) == list(state)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"a.b": [1.0], "a.b.c": [1.0]}, {}, "also the parent"),
        ({"a/../b": [1.0]}, {}, "cannot store a tensor named"),
        ({"a.w": [1.0], "b.w": [1.0]}, {"rename": [("b", "a")]}, "would both become 'a.w'"),
        ({"w": [1e5]}, {"dtype": "float16"}, "'w' holds 100000.0, which does not fit"),
        ({"w": [1.0]}, {"dtype": "int8"}, "dtype must be one of"),
        ({"w": [1.0]}, {"rename": [("(", "")]}, "regular expression"),
        ({"w": [1.0]}, {"like": {"w": 1}}, "must be an NNX module"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, state, options, message):
    checkpoints.write(state, tmp_path / "a.pt")
    with pytest.raises(DataError, match=message):
        checkpoints.convert(tmp_path / "a.pt", tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["a.pt"]


def test_empty_arrays_are_skipped_aloud(tmp_path):
    with pytest.warns(DataWarning, match="left out: none"):
        checkpoints.write({"none": np.zeros((0, 2)), "one": np.ones(1)}, tmp_path / "out")


@pytest.mark.parametrize("name", ["b.pt", "b.safetensors"])
def test_written_files_open_in_torch(source, tmp_path, name):
    state = odd_tensors()
    state |= {"tied": state["z.weight"], "none": torch.zeros(0, 2)}
    torch.save(state, source)
    checkpoints.write(checkpoints.read(source), tmp_path / name)
    if name == "b.pt":
        loaded = torch.load(tmp_path / name, weights_only=True, mmap=True)
        assert loaded["tied"].data_ptr() == loaded["z.weight"].data_ptr()
        assert loaded["fp8"].data_ptr() % 64 == 0
    else:
        loaded = safetensors.torch.load_file(tmp_path / name)
    assert_bit_exact(loaded, state)
    assert list(checkpoints.read(tmp_path / name)) == list(state)


@pytest.mark.parametrize("form", ["zip", "deflated"])
def test_the_heap_does_not_follow_the_largest_tensor(tmp_path, monkeypatch, form):
    shrink(monkeypatch, box_bytes=1 << 20)
    save_torch({"w": torch.ones(4000, 4000).T}, tmp_path / "a.pt", form)
    tracemalloc.start()
    checkpoints.convert(tmp_path / "a.pt", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32e6  # Half of the tensor.


@pytest.fixture
def unharmed(source, tmp_path):
    """An earlier result. After the test, it and the source must be as they were."""
    checkpoints.write({"old": np.ones(2)}, tmp_path / "out")
    before = source.read_bytes()
    yield tmp_path / "out"
    assert source.read_bytes() == before
    assert list(checkpoints.read(tmp_path / "out")) == ["old"]
    assert [path.parent.name for path in tmp_path.glob("*/_METADATA")] == ["out"]


def test_nothing_is_replaced_unasked_or_that_is_no_checkpoint(source, unharmed, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()
    for origin, destination, overwrite, message in [
        (source, unharmed, False, "exists"),
        (source, tmp_path / "notes", True, "holds other files"),
        (source, tmp_path, True, "holds the checkpoint being read"),
        (source, tmp_path / "notes/mine.txt", True, "is a file"),
        (unharmed, unharmed, True, "holds the checkpoint being read"),
    ]:
        with pytest.raises(DataError, match=message):
            checkpoints.convert(origin, destination, overwrite=overwrite)


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_source(source, unharmed, tmp_path, damage):
    data = bytearray(source.read_bytes())
    data[data.index(BASE.tobytes()) + 9] ^= 1
    (tmp_path / "bad.pt").write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    with pytest.raises(DataError, match="bad.pt is cut, damaged"):
        checkpoints.convert(tmp_path / "bad.pt", unharmed, overwrite=True)


def test_a_full_disk(source, unharmed):
    with pytest.raises(DataError, match="out cannot be written"), files_of_at_most(40):
        checkpoints.convert(source, unharmed, overwrite=True)
    assert not list(unharmed.parent.glob(".*"))


def test_verify_catches_a_bad_write(source, unharmed, tmp_path):
    def garble(*_):
        for chunk in tmp_path.glob(".*/z.weight/0.0.0"):
            chunk.write_bytes(bytes(chunk.stat().st_size))

    with pytest.raises(DataError, match="'z.weight' reads back differently"):
        checkpoints.convert(source, unharmed, overwrite=True, verify=True, progress=garble)


def killed_while_converting(source, destination):
    code = """
import os, signal, sys
from jaxdata import checkpoints
checkpoints.convert(*sys.argv[1:], overwrite=True, progress=lambda *_: os.kill(os.getpid(), 9))
"""
    assert subprocess.call([sys.executable, "-c", code, source, destination]) == -signal.SIGKILL


def test_a_kill_keeps_the_old_result(source, unharmed):
    killed_while_converting(source, unharmed)


def test_the_run_after_a_kill_cleans_up_and_replaces(source, tmp_path):
    killed_while_converting(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    checkpoints.write({"old": np.ones(2)}, tmp_path / "out")
    checkpoints.convert(source, tmp_path / "out", overwrite=True)
    assert_bit_exact(checkpoints.read(tmp_path / "out"), STATE)
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "out"]
