"""Folders are laid out as the libraries that write them do."""

import itertools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata._files.paths import natural_order
from jaxdata._tensors.collection import checkpoints_in, find_checkpoints
from jaxdata._util.path_numbers import number_in

BESIDE = ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin", "scaler.pt"]


def lay_out(root, names):
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(("_METADATA", ".json", ".md")):
            path.write_text("{}")
        else:
            checkpoints.write({"w": np.arange(3.0)}, path)


def found(root, where=""):
    paths = find_checkpoints(f"{root}/{where}")
    for path in paths:
        assert any(name.endswith("w") for name in checkpoints.read(path))
    return [os.path.relpath(path, root) for path in paths]


@pytest.mark.parametrize("weights", ["model.safetensors", "adapter_model.bin"])
def test_trainer_and_peft_folders(tmp_path, weights):
    steps = [f"{run}/checkpoint-{step}" for run in "ab" for step in (500, 1000)]
    lay_out(tmp_path, [f"{step}/{name}" for step in steps for name in [weights, *BESIDE]])
    lay_out(tmp_path, ["a/checkpoint-500/optimizer_0", "a/runs/notes.md"])
    for where in "", "*", "*/", "*/checkpoint-*":
        assert found(tmp_path, where) == steps
    for where in "**", "*/*/*":
        assert found(tmp_path, where) == [f"{step}/{weights}" for step in steps]
    assert found(tmp_path, steps[0]) == [f"{steps[0]}/{weights}"]
    assert len(found(tmp_path, "*/*/optimizer.pt")) == 4


def test_lightning_folders_and_a_run_with_one_checkpoint(tmp_path):
    names = [
        "short/epoch_1.pt",
        "version_0/checkpoints/epoch=2-step=30.ckpt",
        "version_0/checkpoints/epoch=10-step=110.ckpt",
        "version_1/checkpoints/epoch=0-step=10.ckpt",
    ]
    lay_out(tmp_path, names)
    (tmp_path / "data").mkdir()
    np.arange(99, dtype="u2").tofile(tmp_path / "data/train.bin")
    (tmp_path / "version_0/back").symlink_to(tmp_path / "version_0")
    assert found(tmp_path) == names


def test_orbax_runs(tmp_path):
    steps = [f"{run}/{step}" for run in "ab" for step in (5, 10)]
    items = ["params", "ema", "_CHECKPOINT_METADATA"]
    lay_out(tmp_path, [f"{step}/{item}" for step in steps for item in items])
    lay_out(tmp_path, ["a/15.orbax-checkpoint-tmp/params"])
    assert found(tmp_path) == found(tmp_path, "**") == steps
    assert found(tmp_path, "a") == steps[:2]
    assert found(tmp_path, "a/5") == ["a/5"]


def test_the_nearest_checkpoints_are_the_collection_and_the_rest_are_named(tmp_path):
    lay_out(tmp_path, ["0.pt", "1/best.pt", "generated/a.pt", "generated/b.pt"])
    with pytest.warns(DataWarning, match="generated/b.pt, which are left out"):
        assert found(tmp_path) == ["0.pt", "1"]
    assert len(found(tmp_path, "**")) == 4


def test_npz_files_count_when_a_glob_asks_for_them(tmp_path):
    lay_out(tmp_path, ["a/1.npz", "a/2.npz"])
    assert found(tmp_path, "*/*.npz") == ["a/1.npz", "a/2.npz"]
    with pytest.raises(DataError, match="holds no checkpoints"):
        found(tmp_path)


@given(
    runs=st.sets(st.sampled_from(["0.1", "0.01", "0.001", "0.5", "0.05", "1", "01"]), min_size=1),
    joint=st.sampled_from("/_"),
)
def test_runs_stay_together_and_an_order_without_ties_stays(tmp_path_factory, runs, joint):
    root = tmp_path_factory.mktemp("runs")
    for run, epoch in itertools.product(runs, (2, 10)):
        (path := root / f"lr{run}{joint}epoch{epoch}.pth").parent.mkdir(exist_ok=True)
        path.touch()
    paths = find_checkpoints(f"{root}/**")
    assert [number_in(path, "epoch") for path in paths] == [2, 10] * len(runs)
    assert [path.replace("epoch2", "epoch10") for path in paths[::2]] == paths[1::2]
    tied = find_checkpoints(f"{root}/**", runs_together=False)
    assert tied == natural_order(paths)
    assert (tied == paths) == (len({tuple(map(int, run.split("."))) for run in runs}) == len(runs))


@pytest.mark.parametrize(
    ("path", "field", "number"),
    [
        *((f"run/{name}.pt", "epoch", 3) for name in ("epoch3", "epoch_3", "epoch=3", "Epoch-03")),
        ("epoch=3-step=100-val_loss=0.25.ckpt", "step", 100),
        ("epoch=3-step=100-val_loss=0.25.ckpt", "val_loss", 0.25),
        ("epoch_9/lr1e-3_seed4/epoch_3.pt", "epoch", 3),
        ("lr1e-3_seed4/epoch_3.pt", "lr", 0.001),
        ("lr-0.01/seed/4/a.pt", "lr", 0.01),
        ("lr-0.01/seed/4/a.pt", "seed", 4),
        ("out/checkpoint-500/", "checkpoint", 500),
        ("a_shift-3.pt", "shift", -3),
        ("shift=-3-a.pt", "shift", -3),
        ("net-heads-3.pt", "heads", 3),
        ("max_epoch=100-epoch=3.ckpt", "epoch", 3),
        ("val_loss=0.2-loss=0.1.ckpt", "loss", 0.1),
        ("class0_0012_class5.pt", "class", 0),
        ("epoch_3_0.93.pt", "epoch", 3),
        ("lr0.1_seed2/checkpoints/a.pt", "lr", 0.1),
        ("substep3.pt", "step", None),
        ("step10k.pt", "step", 10_000),
        ("step_1.5k/model.pt", "step", 1500),
        ("globalstep20.pt", "step", 20),
        ("width4k.pt", "width", None),
    ],
)
def test_numbers(path, field, number):
    assert repr(number_in(path, field)) == repr(number)


def test_numbers_in_doubt():
    with pytest.raises(DataError, match="both 0.5 and 0.99"):
        number_in("train_acc=0.99-val_acc=0.5.ckpt", "acc")
    for path in "lr0p01.pt", "lr0_001.pt", "lr0_001/a.pt", "lr1p5_s1/a.pt":
        with pytest.raises(DataError, match="or a decimal written with"):
            number_in(path, "lr")
    with pytest.warns(DataWarning, match="below /data/epoch200_sweep is taken from"):
        assert number_in("/data/epoch200_sweep/run1/best.pt", "epoch") == 200


def test_a_runs_folder_loses_no_checkpoint_silently(tmp_path):
    def inside(run):
        return [os.path.relpath(path, tmp_path) for path in checkpoints_in(f"{tmp_path}/{run}")]

    lay_out(tmp_path, ["a/pytorch_model.bin", "a/checkpoint-1/pytorch_model.bin"])
    assert inside("a") == ["a", "a/checkpoint-1"]
    lay_out(tmp_path, names := ["b/best.pt", "b/checkpoints/epoch_1.pt"])
    assert inside("b") == names
    lay_out(tmp_path, ["c/model.safetensors", "c/original/whole.pth"])
    lay_out(tmp_path, ["d/pytorch_model.bin", "d/epoch_1.pt"])
    for run, left in ("c", "whole.pth"), ("d", "epoch_1.pt"):
        with pytest.warns(DataWarning, match=f"{left}, are left out"):
            assert inside(run) == [run]


def test_models_that_are_named_like_training_state(tmp_path):
    lay_out(tmp_path, ["a/optimizer_0/model.pt", "a/optimizer_1/model.pt", "b/rng_0.pt"])
    lay_out(tmp_path, ["c/1/model.pt", "c/1/rng_0.pt"])
    assert found(tmp_path, "a") == ["a/optimizer_0", "a/optimizer_1"]
    assert found(tmp_path, "b") == ["b/rng_0.pt"]
    assert find_checkpoints(tmp_path / "c") == [f"{tmp_path}/c/1/model.pt"]
