"""Orbax, msgpack and .npz files, as their own libraries write and read them."""

import json
import os
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization, traverse_util
from flax.training.train_state import TrainState

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata._files.access import Access
from jaxdata._tensors.lazy import InMemory
from jaxdata._tensors.orbax.writer import write_orbax
from tests.checkpoints.oracle import assert_bit_exact

VALUES = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
BOX = slice(1, 3), slice(0, 3), slice(2, 5)
PARAMS = {
    "attention": {"value": {"kernel": VALUES}, "key": {"kernel": VALUES + 1}},
    "memory": {"value": VALUES[0], "key": VALUES[1].astype(ml_dtypes.bfloat16)},
}


def flat(tree):
    return {name: np.asarray(x) for name, x in traverse_util.flatten_dict(tree, sep=".").items()}


def train_state():
    """And its leaves."""
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=optax.sgd(0.1, momentum=0.9))
    moments = {"0": {"trace": state.opt_state[0].trace}}
    return state, flat({"step": 0, "params": PARAMS, "opt_state": moments})


def test_a_step_with_several_items(tmp_path):
    rngs, (state, leaves) = nnx.Rngs(0), train_state()
    model = nnx.Dict(value=nnx.Linear(2, 3, rngs=rngs), drop=nnx.Dropout(0.5, rngs=rngs))
    boxed = {"kernel": linen.Partitioned(VALUES, (None,) * 3)}
    run = {"model": nnx.state(model), "step": 3, "key": jax.random.key(7), "boxed": boxed}
    items = {"run": ocp.args.StandardSave(run), "train": ocp.args.StandardSave(state)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"a": 1})))
    stream = model.drop.rngs
    expected = {
        "model.value": {"kernel": model.value.kernel[...], "bias": model.value.bias[...]},
        "model.drop.rngs": {"key": jax.random.key_data(stream.key[...]), "count": np.uint32(0)},
        "step": 3,
        "key": jax.random.key_data(run["key"]),
        "boxed.kernel": VALUES,
    }
    assert_bit_exact(checkpoints.read(tmp_path / "5/train"), leaves)
    for path in tmp_path, tmp_path / "5":
        assert_bit_exact(found := checkpoints.read(path), flat({"run": expected, "train": leaves}))
        assert found.path == str(tmp_path / "5")
    assert_bit_exact(checkpoints.read(tmp_path, key="train.params"), flat(PARAMS))
    with pytest.raises(DataError, match="holds the checkpoint being read"):
        checkpoints.write(found, tmp_path / "5/run", overwrite=True)


def test_what_we_wrote_keeps_a_name_that_ends_in_value(tmp_path):
    checkpoints.write({"a": {"value": VALUES}}, tmp_path / "a")
    assert list(checkpoints.read(tmp_path / "a")) == ["a.value"]


@pytest.mark.parametrize("zarr3", [False, True])
def test_a_missing_chunk_is_zeros_only_where_orbax_leaves_those_out(tmp_path, zarr3):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=zarr3)
    ocp.Checkpointer(handler).save(path := tmp_path / "a", {"w": np.zeros(3), "b": np.ones(2)})
    (path / ("w/c/0" if zarr3 else "w/0")).unlink()
    content = json.loads((path / "_METADATA").read_text())
    flag = "store_array_data_equal_to_fill_value"
    assert content.pop(flag)
    for setting, is_sound in ({flag: True}, False), ({flag: False}, True), ({}, zarr3):
        (path / "_METADATA").write_text(json.dumps(content | setting))
        if is_sound:
            assert_bit_exact(checkpoints.read(path), ocp.Checkpointer(handler).restore(path))
        else:
            with pytest.raises(DataError, match="copied whole"):
                checkpoints.read(path)["w"]


def test_unfinished_saves(tmp_path):
    checkpoints.write({"w": VALUES}, item := tmp_path / "2.orbax-checkpoint-tmp-17/default")
    for path in tmp_path, item.parent, item, item / "_METADATA":
        with pytest.raises(DataError, match="is unfinished|only an unfinished"):
            checkpoints.read(path)
    checkpoints.write({"done": VALUES}, tmp_path / "1/default")
    checkpoints.write({"w": VALUES}, tmp_path / "1/more.orbax-checkpoint-tmp")
    assert list(checkpoints.read(tmp_path)) == list(checkpoints.read(tmp_path / "1")) == ["done"]


def write_step(path, step, overwrite=False, **options):
    tensors = {"fc.kernel": InMemory(VALUES)}
    write_orbax(tensors, str(path), {"layout": "flax"}, overwrite, Access(), step=step, **options)


def test_a_step_for_checkpoint_manager(tmp_path):
    tree = {"fc": {"kernel": np.zeros_like(VALUES)}}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave(tree))
        manager.save(2, args=ocp.args.StandardSave(tree))
    meanwhile = []
    write_step(
        tmp_path,
        7,
        verify=True,
        progress=lambda *_: meanwhile.append(sorted(ocp.CheckpointManager(tmp_path).all_steps())),
    )
    assert meanwhile == [[1, 2]] * 2
    with ocp.CheckpointManager(tmp_path) as manager:
        assert (sorted(manager.all_steps()), manager.latest_step()) == ([1, 2, 7], 7)
        for args in None, ocp.args.StandardRestore(tree):
            assert_bit_exact(flat(manager.restore(7, args=args)), {"fc.kernel": VALUES})
        assert manager.save(8, args=ocp.args.StandardSave(tree))
    assert checkpoints.read(tmp_path / "7").layout == "flax"
    with pytest.raises(DataError, match="7 exists"):
        write_step(tmp_path, 7)
    write_step(tmp_path, 1, overwrite=True)
    (tmp_path / "2/optimizer").mkdir()
    with pytest.raises(DataError, match="holds other files"):
        write_step(tmp_path, 2, overwrite=True)
    with pytest.raises(DataError, match="not a folder of steps"):
        write_step(tmp_path / "7", 0)
    with pytest.raises(DataError, match="step must be"):
        write_step(tmp_path, -1)
    assert sorted(os.listdir(tmp_path)) == ["1", "2", "7", "8"]


def test_steps_in_a_bucket(tmp_path):
    for step in 0, 1:
        write_step(url := f"memory://{tmp_path.name}/run", step)
    assert_bit_exact(checkpoints.read(f"{url}/0"), {"fc.kernel": VALUES})


@pytest.mark.parametrize("name", ["a.msgpack", "checkpoint_100"])
@pytest.mark.parametrize("chunk_bytes", [28, 1 << 30])
def test_msgpack(tmp_path, monkeypatch, name, chunk_bytes):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    state, leaves = train_state()
    (tmp_path / name).write_bytes(serialization.to_bytes(state))
    assert_bit_exact(found := checkpoints.read(tmp_path / name), leaves)
    assert (found.format, found.layout) == ("msgpack", "flax")
    np.testing.assert_array_equal(
        found.tensors["params.attention.value.kernel"].read(BOX), VALUES[BOX]
    )


def test_every_kind_of_msgpack_item(tmp_path):
    numbers = [True, -1, -99, 200, -999, 999, 1 << 20, -(1 << 20), 1 << 40, -(1 << 40), 0.5, 1j]
    tree = {str(n): x for n, x in enumerate([*numbers, np.float16(2), jnp.zeros((0, 2))])}
    tree |= {"x" * size: np.ones(size, np.int8) for size in (1, 2, 3, 4, 5, 6, 7, 40, 300)}
    tree |= {"long": np.arange(20_000)}
    others = {"name": "é" * 40_000, "blob": b"ab", "none": None, "list": [np.ones(1)] * 20}
    (tmp_path / "a.msgpack").write_bytes(serialization.msgpack_serialize(tree | others))
    with pytest.warns(DataWarning, match="2 values are no tensors"):
        found = checkpoints.read(tmp_path / "a.msgpack")
    assert_bit_exact(found, flat(tree | {f"list.{n}": np.ones(1) for n in range(20)}))


@pytest.mark.parametrize("name", ["a.msgpack", "stored.npz", "compressed.npz"])
def test_indexing_loads_no_array(tmp_path, name):
    tree = {"w": np.zeros((4, 1 << 20), np.float32)}
    if name == "a.msgpack":
        (tmp_path / name).write_bytes(serialization.to_bytes(tree))
    else:
        (np.savez if name == "stored.npz" else np.savez_compressed)(tmp_path / name, **tree)
    tracemalloc.start()
    tensor = checkpoints.read(tmp_path / name).tensors["w"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < tensor.nbytes / 8


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    arrays = {"Transformer/block_0/kernel": VALUES, "step": np.int64(3), "empty": np.ones((0, 2))}
    arrays |= {"fortran": np.asfortranarray(VALUES), "half": VALUES.astype(ml_dtypes.bfloat16)}
    save(tmp_path / "a.npz", **arrays, big=VALUES.astype(">f4"))
    found = checkpoints.read(tmp_path / "a.npz")
    expected = {name.replace("/", "."): x for name, x in arrays.items()} | {"big": VALUES}
    assert_bit_exact(found, expected)
    assert list(found) == list(expected)
    np.testing.assert_array_equal(found.tensors["fortran"].read(BOX), VALUES[BOX])


def test_what_an_npz_file_does_not_describe(tmp_path):
    fp8 = VALUES.astype(ml_dtypes.float8_e4m3fn)
    np.savez(tmp_path / "a.npz", w=VALUES, fp8=fp8, name="vit", options={"a": 1})
    with pytest.warns(DataWarning, match="2 values are no tensors"):
        found = checkpoints.read(tmp_path / "a.npz")
    assert found.tensors["fp8"].shape == VALUES.shape
    with pytest.raises(DataError, match="a.npz holds a tensor of shape .* in NumPy's"):
        found["fp8"]


def test_a_flipped_bit_in_an_npz_file_stops_a_conversion(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.zeros(9999))
    data = bytearray(path.read_bytes())
    data[50_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match="an .npz file: .* fails its checksum"):
        checkpoints.convert(path, tmp_path / "out")


def test_writing_by_suffix(tmp_path):
    arrays = {"fc.kernel": VALUES.T, "step": np.int64(3), "on": VALUES > 9}
    checkpoints.write(arrays, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as loaded:
        assert_bit_exact(loaded, arrays)
    checkpoints.write(PARAMS, tmp_path / "b.npz")
    assert_bit_exact(checkpoints.read(tmp_path / "b.npz"), flat(PARAMS))
    with pytest.raises(DataError, match="cannot hold 'w' as float8"):
        checkpoints.write({"w": VALUES}, tmp_path / "c.npz", dtype=ml_dtypes.float8_e5m2)
    with pytest.raises(DataError, match="does not write"):
        checkpoints.write(arrays, tmp_path / "a.msgpack")
    assert sorted(os.listdir(tmp_path)) == ["a.npz", "b.npz"]
