import argparse
import collections
import json
import os
import pathlib
import warnings

import fsspec
import numpy as np
import optax
import pytest

from jaxdata import DataError
from jaxdata.checkpoints import metadata, restore_optimizer, write
from tests.checkpoints.resuming.twins import (
    BEFORE,
    CONSTANT_RATE_IS_MEANT,
    RATE,
    Net,
    TorchRun,
    schedule,
)
from tests.helpers import run_python
from tests.optional import nn, torch

KEYS = "step", "epoch", "learning_rate", "param_groups", "scheduler", "arguments"


def test_weights_alone(tmp_path):
    for name in "a.safetensors", "a.pt":
        write({"fc.weight": np.ones((2, 2)), "count": np.array(3)}, tmp_path / name)
        assert metadata(tmp_path / name) == dict.fromkeys(KEYS)


@pytest.mark.slow
def test_all_that_a_script_saves_is_read_with_neither_torch_nor_jax(tmp_path):
    options = argparse.Namespace(data=pathlib.Path("/data/train"), dtype=torch.bfloat16, step=9)
    path = (run := TorchRun()).save(
        tmp_path,
        opt=options,
        epoch=np.int64(2),
        loss=torch.tensor(0.5),
        ema=nn.BatchNorm1d(2).state_dict(),
        whole=nn.Linear(2, 2),
        seen=collections.Counter(cats=3),
        random={"seed": 1, "torch": torch.get_rng_state()},
    )
    found = metadata(path)
    group = {k: v for k, v in run.optimizer.param_groups[0].items() if k != "params"}
    arguments = {"data": "/data/train", "dtype": "bfloat16", "step": 9}
    assert found == {
        "step": BEFORE,
        "epoch": 2,
        "learning_rate": schedule(BEFORE),
        "param_groups": [group],
        "scheduler": run.scheduler.state_dict(),
        "arguments": arguments,
        "opt": arguments,
        "loss": 0.5,
        "seen": {"cats": 3},
        "random": {"seed": 1},
    }
    code = f"""
import json, sys
from jaxdata import checkpoints
print(json.dumps(checkpoints.metadata({str(path)!r})))
assert not {{"torch", "jax", "optax"}} & sys.modules.keys()
"""
    assert run_python(code).stdout.strip() == json.dumps(found)


@pytest.mark.slow
def test_moments_are_read_without_torch(tmp_path):
    run = TorchRun(lambda m: torch.optim.Adam(m.named_parameters(), RATE))
    from torch.distributed import checkpoint as dcp

    saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(saved, checkpoint_id=tmp_path / "dcp")
    code = """
import sys, optax
from flax import nnx
from jaxdata import checkpoints
model = nnx.Dict({name: nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for name in ("up", "down")})
for path in sys.argv[1:]:
    print(checkpoints.restore_optimizer(path, optax.adam(1.0), model)[0].count)
assert "torch" not in sys.modules
"""
    assert run_python(code, run.save(tmp_path), tmp_path / "dcp").stdout.split() == ["5", "5"]


def test_an_optimizer_that_was_pickled_whole_gives_only_its_settings(tmp_path):
    torch.save(
        {"optimizer": torch.optim.Adam(nn.Linear(4, 4).parameters(), RATE)}, tmp_path / "a.pt"
    )
    assert metadata(tmp_path / "a.pt")["learning_rate"] == RATE
    with pytest.raises(DataError, match="a.pt.*pickled whole.*state_dict"):
        restore_optimizer(tmp_path / "a.pt", optax.adam(RATE), Net)


def test_nothing_in_a_file_runs(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = TorchRun().save(tmp_path, extra=Maker())
    from torch.distributed import checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.save({"extra": Maker(), "step": 3}, checkpoint_id=tmp_path / "dcp")
    assert (metadata(path)["step"], metadata(tmp_path / "dcp")["step"]) == (BEFORE, 3)
    assert not (tmp_path / "made").exists()


def test_circles_end_and_endless_sharing_is_refused(tmp_path):
    circle, shared = {"name": "a"}, [0]
    circle["parent"] = circle
    torch.save({"config": circle}, tmp_path / "a.pt")
    assert metadata(tmp_path / "a.pt")["config"] == {"name": "a", "parent": None}
    for _ in range(40):
        shared = [shared, shared]
    torch.save({"config": shared}, tmp_path / "a.pt")
    with pytest.raises(DataError, match="a.pt.*same parts too often"):
        metadata(tmp_path / "a.pt")


@CONSTANT_RATE_IS_MEANT
def test_a_folder_in_a_bucket(tmp_path):
    run, bucket = TorchRun(), f"memory://{tmp_path.name}"
    parts = {"pytorch_model.bin": run.model, "optimizer.pt": run.optimizer}
    for name, part in parts.items():
        with fsspec.open(f"{bucket}/{name}", "wb") as stream:
            torch.save(part.state_dict(), stream)
    assert metadata(bucket)["step"] == BEFORE
    mu = restore_optimizer(bucket, optax.adam(RATE), Net)[0].mu
    np.testing.assert_array_equal(mu["up"]["bias"][...], run.moment("up.bias"))
