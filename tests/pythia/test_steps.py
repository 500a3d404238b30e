"""Which files are a run's checkpoints, and which step each one is."""

import flax.serialization
import numpy as np
import pytest

from jaxdata import DataError, DataWarning, checkpoints, pythia
from jaxdata.pythia._runs.steps import steps_of


def steps(names):
    return steps_of([f"/step3/lr0.1_seed2/run/{name}" for name in names.split()])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("epoch=0-step=5.ckpt epoch=0-step=9.ckpt last.ckpt last-v1.ckpt", [5, 9, None, None]),
        ("epoch_1_loss_0.93.pt epoch_2_loss_0.53.pt best_loss_0.40.pt", [1, 2, None]),
        ("resnet18_epoch1.pt resnet18_epoch30.pt resnet18_best.pt", [1, 30, None]),
        ("step_100.pt gpt2_final.pt 7.pt", [100, None, None]),
        ("step_500.pt step_1k.pt Step_1.5K.pt step_2M.pt", [500, 1000, 1500, 2_000_000]),
        ("step_100_seed1.pt step_100_seed2.pt", [100, 100]),
        ("epoch1_iter500.pt epoch2_iter500.pt", [1, 2]),
        ("ep0-ba500-rank0.pt ep1-ba900-rank0.pt", [500, 900]),
        ("model_1_0.93.pt model_2_0.53.pt model_best_0.41.pt", [1, 2, None]),
        ("weights.01-0.93.pt weights.02-1e-3.pt", [1, 2]),
        ("vit_b16_500_fp16.pt vit_b16_2k_fp16.pt vit_b16.pt", [500, 2000, None]),
        ("100_steps_3_layers.pt 200_steps_3_layers.pt", [100, 200]),
        ("resnet18_03_loss0.186.pt resnet18_04_loss0.1.pt", [3, 4]),
        ("a/10/default b/20/default best", [10, 20, None]),
        ("checkpoint-7/model.safetensors", [7]),
        ("resnet18.pt", [None]),
        ("model_100_fp16.pt", [None]),
        ("best.pt last.pt", [None, None]),
    ],
)
def test_steps(names, expected):
    assert steps(names) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("epoch1_iter500.pt epoch2_iter100.pt epoch2_iter300.pt", "by its iter, but after it"),
        ("ep1_step100.pt ep2_step200.pt ep3_step100.pt", "by its ep, but after it"),
        ("model_100_v2.pt model_200_v3.pt", "which number is the step"),
        ("e1_acc30.pt e2_acc50.pt", "which number is the step"),
        ("model_0.93.pt model_0.53.pt", "which number is the step"),
        ("last-v1.ckpt last-v2.ckpt", "which number is the step"),
        ("seed1/best.pt seed2/best.pt", "which number is the step"),
        ("70m.pt 160m.pt", "which number is the step"),
        ("g_1.pt g_2.pt d_3.pt d_4.pt", "which number is the step"),
        ("ckpt_0.93.pt", "numbered 0.93"),
    ],
)
def test_names_in_doubt_are_refused(names, message):
    with pytest.raises(DataError, match=message):
        steps(names)


def save(path, value):
    tensors = {"w": np.full(2, value, np.float32)}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in ("", ".msgpack"):
        path.write_bytes(flax.serialization.to_bytes(tensors))
    elif path.suffix == ".tar":
        checkpoints.write(tensors, path.with_suffix(".pt"))
        path.with_suffix(".pt").rename(path)
    else:
        checkpoints.write(tensors, path)


@pytest.mark.parametrize(
    "name",
    [
        "step_{}.npz",
        "m_{}.msgpack",
        "checkpoint_{}",
        "checkpoint_{}.pth.tar",
        "step_{}/params.npz",
        "m_{}.tar",
    ],
)
def test_checkpoints_with_suffixes_that_data_has_too(tmp_path, name):
    for step in 2, 10:
        save(tmp_path / "run" / name.format(step), step)
        save(tmp_path / f"run/opt_state_{step}.npz", 0)
    (tmp_path / "run/log_step_5").write_text("loss 3")
    for where in "", "run", "run/*", f"run/{name.format('*')}":
        run = pythia.run(tmp_path / where)
        assert run.steps == run.across("w")[:, 0].tolist() == [2, 10]
    save(tmp_path / "run/best.pt", 0)
    with pytest.warns(DataWarning, match="no step in its name: .*best.pt"):
        assert pythia.run(tmp_path / "run").steps == [2, 10]


def test_arrays_beside_ordinary_checkpoints_are_not_steps(tmp_path):
    for name in "step_1.pt", "step_2.pt", "samples_step_2.npz", "batch_7.npz":
        save(tmp_path / name, 0)
    assert pythia.run(tmp_path).steps == [1, 2]
    save(tmp_path / "step_3.npz", 0)
    with pytest.warns(DataWarning, match="another format: .*step_3.npz"):
        assert pythia.run(tmp_path).steps == [1, 2]
