import numpy as np
from flax import nnx

from jaxdata import checkpoints


def dtypes(path):
    return {name: value.dtype.name for name, value in checkpoints.read(path).items()}


def test_the_originals_buffers_keep_their_dtype(tmp_path):
    original = {"weight": np.ones((2, 2), np.float32), "masked_bias": np.float32([-1e9])}
    checkpoints.write(original, like := tmp_path / "a.pt")
    model = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    checkpoints.export(model, tmp_path / "b.pt", like=like, ignore=["masked*"], dtype="float16")
    assert dtypes(tmp_path / "b.pt") == {"weight": "float16", "masked_bias": "float32"}


def test_a_checkpoint_in_torchs_layout_needs_no_model(tmp_path, command):
    checkpoints.write({"weight": np.ones(2, np.float32), "steps": np.arange(2)}, tmp_path / "a")
    assert command("export", tmp_path / "a", tmp_path / "b.pt", "--dtype", "bfloat16")[0] == 0
    assert dtypes(tmp_path / "b.pt") == {"weight": "bfloat16", "steps": "int64"}
