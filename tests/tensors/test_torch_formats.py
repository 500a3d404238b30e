"""Rare tensors in torch and safetensors files, and rewriting a torch file."""

import argparse
import json
import os
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jaxdata import DataError, checkpoints
from jaxdata._files.find import find_file
from jaxdata._tensors.lazy import InMemory
from jaxdata._tensors.torch.rewriter import is_lightning, replace_tensors
from tests.checkpoints.oracle import assert_bit_exact
from tests.optional import safetensors, torch

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_float4(tmp_path, name):
    codes = np.random.default_rng(0).integers(16, size=(3, 8), dtype=np.uint8)
    pairs = torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
    save = torch.save if name == "a.pt" else safetensors.torch.save_file
    save({"codes": pairs, "w": torch.ones(2)}, tmp_path / name)
    found, expected = checkpoints.read(tmp_path / name), E2M1[codes].astype(ml_dtypes.float4_e2m1fn)
    assert_bit_exact(found, {"codes": expected, "w": torch.ones(2)})
    for box in (slice(1, 3), slice(1, 6)), (slice(0, 1), slice(2, 5)):
        np.testing.assert_array_equal(found.tensors["codes"].read(box), expected[box])
    for destination in "b", "b.pt", "b.safetensors", "b.npz":
        with pytest.raises(DataError, match="'codes'"):
            checkpoints.write(found, tmp_path / destination)
    checkpoints.convert(found, tmp_path / "b", ignore=["codes"])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_and_a_dtype_that_numpy_lacks(tmp_path):
    state = {"w": torch.ones(2), "half": torch.tensor([1 + 2j, -0.5j]).to(torch.complex32)}
    bits = torch.zeros(2, 3, dtype=torch.int16).view(torch.bits16)
    torch.save(state | {"bits": bits}, tmp_path / "a.pt")
    found = checkpoints.read(tmp_path / "a.pt")
    assert found["half"].astype(complex).tolist() == [1 + 2j, -0.5j]
    assert found.tensors["bits"].shape == (2, 3)
    with pytest.raises(DataError, match="a.pt holds .*torch.bits16"):
        found["bits"]
    checkpoints.write({name: found[name] for name in state}, tmp_path / "b.pt")
    assert_bit_exact(torch.load(tmp_path / "b.pt"), state)
    with pytest.raises(DataError, match="Orbax cannot store 'half'"):
        checkpoints.convert(found, tmp_path / "b")


class Reduces:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_tensors_of_torch_xla(tmp_path):
    """As `Tensor.__reduce_ex__` saves them, but for a device that torch can load them on here."""
    values, utils = torch.arange(6.0).reshape(2, 3).T, torch._utils
    old, new = utils._rebuild_device_tensor_from_numpy, utils._rebuild_device_tensor_from_cpu_tensor
    state = {
        "new": Reduces(new, values.half(), torch.float16, "cpu", False),
        "old": Reduces(old, values.numpy(), torch.float32, "cpu", True),
        "widened": Reduces(old, values.numpy(), torch.bfloat16, "cpu", False),
    }
    torch.save({"model": state, "epoch": 1}, path := tmp_path / "a.pt")
    assert_bit_exact(checkpoints.read(path), torch.load(path, weights_only=False)["model"])


def test_safetensors_are_aligned_and_keep_their_order(tmp_path):
    dtypes = {"z": "bool", "y": "float32", "x": "float16", "w": "int64", "v": "int8"}
    arrays = {name: np.arange(3).astype(dtype) for name, dtype in dtypes.items()}
    arrays = {"empty": np.ones(0, "f2"), **arrays}
    checkpoints.write(arrays, path := tmp_path / "a.safetensors")
    data = path.read_bytes()
    header = json.loads(data[8 : (start := 8 + int.from_bytes(data[:8], "little"))])
    for name, array in arrays.items():
        assert (start + header[name]["data_offsets"][0]) % array.itemsize == 0
    assert_bit_exact(pytest.importorskip("safetensors.numpy").load_file(path), arrays)
    assert_bit_exact(found := checkpoints.read(path), arrays)
    assert list(found) == list(arrays)


def replaced(path, key, arrays):
    tensors = {name: InMemory(array) for name, array in arrays.items()}
    with open(result := path.with_name("new.ckpt"), "wb") as stream:
        replace_tensors(find_file(str(path)), key, tensors, stream)
    return result


@pytest.mark.parametrize("protocol", [2, 4])
def test_all_but_the_replaced_weights_is_kept(tmp_path, protocol):
    old = {"large": torch.ones(1 << 16), "shared": torch.arange(4.0), "viewed": torch.arange(6)}
    (loop := []).append(loop)
    run = {
        "epoch": 3,
        "state_dict": old,
        "ema": [old["shared"], old["shared"], old["viewed"][2:]],
        "names": {"large", "state_dict"},
        "args": argparse.Namespace(out=Path("a"), rate=np.float32(0.5), loop=loop),
        "inner": {"state_dict": 1},
        "hook": Reduces(os.mkdir, str(tmp_path / "ran")),
    }
    torch.save(run, tmp_path / "a.ckpt", pickle_protocol=protocol)
    new = {"shared": np.ones((2, 2), ml_dtypes.bfloat16), "more": np.arange(3, dtype=np.uint16)}
    path = replaced(tmp_path / "a.ckpt", "state_dict", new)
    assert not (tmp_path / "ran").exists()
    assert path.stat().st_size < 5000
    assert_bit_exact(checkpoints.read(path, key="state_dict"), new)
    found = torch.load(path, weights_only=False, mmap=True)
    assert list(found) == list(run)
    assert_bit_exact(found["state_dict"], new)
    assert_bit_exact(dict(enumerate(found["ema"])), dict(enumerate(run["ema"])))
    assert found["ema"][0] is found["ema"][1]
    assert all(found[key] == run[key] for key in ("epoch", "names", "inner"))
    assert (found["args"].out, found["args"].rate) == (Path("a"), 0.5)
    assert found["args"].loop[0] is found["args"].loop
    assert (tmp_path / "ran").exists()


def test_what_cannot_be_rewritten(tmp_path):
    run = {"model": {"w": torch.ones(2)}, "moments": torch.full((9,), 7, dtype=torch.uint8)}
    torch.save(run, path := tmp_path / "a.ckpt")
    assert not is_lightning(find_file(str(path)))
    with pytest.raises(DataError, match="has no 'w' at its top level"):
        replaced(path, "w", {})
    path.write_bytes(path.read_bytes().replace(b"\7" * 9, b"\6" * 9))
    with pytest.raises(DataError, match="a.ckpt is .* fails its checksum"):
        replaced(path, "model", {})
    torch.save(run, path, _use_new_zipfile_serialization=False)
    with pytest.raises(DataError, match="legacy format"):
        replaced(path, "model", {})
    checkpoints.write({"w": np.ones(2)}, path := tmp_path / "a.safetensors")
    assert not is_lightning(find_file(str(path)))


@pytest.mark.slow
def test_lightning_opens_a_rewritten_checkpoint(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        lightning = pytest.importorskip("lightning")

        class Net(lightning.LightningModule):
            def __init__(self, width):
                super().__init__()
                self.save_hyperparameters()
                self.layers = torch.nn.Sequential(
                    torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width)
                )

            def training_step(self, batch):
                return self.layers(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        trainer = lightning.Trainer(
            max_steps=1, accelerator="cpu", barebones=True, default_root_dir=tmp_path
        )
        trainer.fit(Net(3), torch.utils.data.DataLoader(torch.randn(4, 2), 4))
        trainer.save_checkpoint(original := tmp_path / "a.ckpt")
    assert is_lightning(find_file(str(original)))
    new = {name: np.asarray(array + 1) for name, array in checkpoints.read(original).items()}
    path = replaced(original, "state_dict", new)
    model = Net.load_from_checkpoint(path, weights_only=True)
    assert model.hparams.width == 3
    assert_bit_exact(model.state_dict(), new)
    before, after = (torch.load(each)["optimizer_states"][0]["state"] for each in (original, path))
    for number, moments in before.items():
        assert_bit_exact(after[number], moments)
