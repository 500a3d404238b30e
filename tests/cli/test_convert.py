import json

import pytest

from tests.checkpoints.oracle import assert_bit_exact, randomized
from tests.helpers import DATA
from tests.optional import torch

MODEL = """
from flax import nnx
def make():
    return nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
"""


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_net.py").write_text(MODEL)
    layers = torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 2), "bn": torch.nn.BatchNorm1d(2)})
    torch.save({"model": randomized(layers).state_dict(), "epoch": 3}, "a.pt")
    return layers.state_dict()


def test_a_model_of_ones_own_there_and_back(command, state, tmp_path):
    rules = ["--rename", "fc=0", "--rename", "bn=1"]
    convert = ["convert", "a.pt", "out", "--like", "my_net:make", *rules]
    _, output, _ = command(*convert, "--dry-run", "--dtype", "float16")
    rows = [line.split(maxsplit=2) for line in output.splitlines()]
    assert ["fc.weight", "layers.0.kernel", "transpose, cast to float16"] in rows
    assert ["bn.num_batches_tracked", "-", "left out"] in rows
    assert not (tmp_path / "out").exists()
    assert command(*convert)[1].startswith("Wrote 6 tensors")
    assert (
        command("export", "out", "b.pth", "--model", "my_net:make", "--like", "a.pt", *rules)[0]
        == 0
    )
    assert_bit_exact(torch.load("b.pth"), state)


def test_without_a_model_names_stay(command, state):
    assert (
        command("convert", "a.pt", "out")[0]
        == command("export", "out", "b.pt", "--like", "a.pt")[0]
        == 0
    )
    assert_bit_exact(torch.load("b.pt"), state)


def test_inspect_tells_weights_from_tokens(command, state):
    command("convert", "a.pt", "out")
    for path in ("a.pt", "out"):
        listing = json.loads(command("inspect", path, "--json")[1])
        assert listing["tensors"][0] == {"name": "fc.weight", "dtype": "float32", "shape": [2, 2]}
    assert "7 tensors, 15 values" in command("inspect", "a.pt")[1]
    for path in ("allamo/list.pt", "allamo/stream.pt", "corpus_v1", "tokens/small.megatron"):
        assert "documents" in command("inspect", DATA / path)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--like", "auto"], "no config.json"),
        (["--like", "nowhere:make"], "cannot be found"),
        (["--like", "my_net:make"], "does not fit the model"),
        (["--like", "flax.nnx:Linear"], "with no arguments"),
        (["--rename", "fc"], "OLD=NEW"),
    ],
)
def test_errors(command, state, options, message):
    status, _, errors = command("convert", "a.pt", "out", *options)
    assert status == 1
    assert message in errors
