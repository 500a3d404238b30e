import runpy
import sys

import numpy as np
import pytest
from flax import nnx
from huggingface_hub import hf_hub_download

from jaxdata import checkpoints
from tests.helpers import ROOT, from_hub
from tests.optional import safetensors, torch

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
EXAMPLE = runpy.run_path(str(ROOT / "scripts/examples/resnet.py"))


def torch_resnet(state, images):
    def unit(x, conv, norm, stride):
        weight = state[f"{conv}.weight"]
        keys = ("running_mean", "running_var", "weight", "bias")
        x = torch.nn.functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return torch.nn.functional.batch_norm(x, *(state[f"{norm}.{key}"] for key in keys))

    x = torch.nn.functional.max_pool2d(
        unit(torch.tensor(images).movedim(-1, 1), "conv1", "bn1", 2).relu(), 3, 2, 1
    )
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in state else 1
        y = unit(
            unit(x, f"{block}.conv1", f"{block}.bn1", stride).relu(),
            f"{block}.conv2",
            f"{block}.bn2",
            1,
        )
        x = (
            y + (unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x)
        ).relu()
    return torch.nn.functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


def random_state(width):
    torch.manual_seed(0)
    state = {"fc.weight": torch.randn(1000, 8 * width), "fc.bias": torch.randn(1000)}
    units = [("conv1", "bn1", (width, 3, 7, 7))]
    for stage in range(1, 5):
        outputs = width * 2 ** (stage - 1)
        for number, inputs in enumerate((max(outputs // 2, width), outputs)):
            at = f"layer{stage}.{number}"
            units += [(f"{at}.conv1", f"{at}.bn1", (outputs, inputs, 3, 3))]
            units += [(f"{at}.conv2", f"{at}.bn2", (outputs, outputs, 3, 3))]
            if inputs != outputs:
                units += [(f"{at}.downsample.0", f"{at}.downsample.1", (outputs, inputs, 1, 1))]
    for conv, norm, shape in units:
        state[f"{conv}.weight"] = torch.randn(shape) / np.prod(shape[1:]) ** 0.5
        for key in ("running_mean", "running_var", "weight", "bias"):
            state[f"{norm}.{key}"] = torch.rand(shape[0]) + 0.5
    return state


def assert_agrees(path, state, width, size):
    images = np.random.default_rng(0).normal(size=(1, size, size, 3)).astype(np.float32)
    like = nnx.eval_shape(lambda: EXAMPLE["ResNet18"](nnx.Rngs(0), width))
    model = checkpoints.restore(path, like, rules=EXAMPLE["RULES"])
    expected = torch_resnet(state, images)
    actual = nnx.jit(lambda model: model(images))(model)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    return expected


def test_a_tiny_random_resnet(tmp_path):
    torch.save(state := random_state(4), tmp_path / "a.pth")
    assert_agrees(tmp_path / "a.pth", state, 4, 64)


@pytest.mark.hub
@pytest.mark.slow
def test_timms_resnet(tmp_path, monkeypatch, capsys):
    path = from_hub(hf_hub_download, "timm/resnet18.a1_in1k", filename="model.safetensors")
    monkeypatch.setattr(sys, "argv", ["resnet.py", "--output", str(tmp_path / "out")])
    EXAMPLE["main"]()
    expected = assert_agrees(tmp_path / "out", safetensors.torch.load_file(path), 64, 224)
    assert str(np.argsort(-expected[0])[:5].tolist()) in capsys.readouterr().out
