"""Does each tutorial as a reader would: in an empty folder, with the scripts that it links."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from jaxdata import pythia
from tests.helpers import CPU_ONLY, ROOT, from_hub

PAGES = ROOT / "docs/tutorials"
STEP = re.compile(r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?")
SHELL = f"""
set -e
python() {{ "{sys.executable}" "$@"; }}
jaxdata() {{ python -P -m jaxdata "$@"; }}
"""


def run(language, code, folder):
    command = ["bash", "-c", SHELL + code] if language == "sh" else [sys.executable, "-c", code]
    environment = CPU_ONLY | {"JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr
    assert not re.search(r"\wWarning|^warning", result.stderr, re.M), result.stderr
    return result.stdout.replace(f"{folder.resolve()}/", "")


def shows(shown, output):
    """Whether a page shows this output, numbers and spacing aside. `...` stands for any words."""
    wanted, words = (NUMBER.sub("0", text).split() for text in (shown, output))
    pattern = "".join(".*" if word == "..." else re.escape(f"{word} ") for word in wanted)
    return re.fullmatch(pattern, "".join(f"{word} " for word in words)) is not None


def follow(name, folder, *modules):
    """Runs the page's code blocks, checks what the page shows, and returns each one's output."""
    for module in "matplotlib", *modules:
        pytest.importorskip(module)
    page = (PAGES / f"{name}.md").read_text()
    for script in re.findall(r"\]\(\.\./\.\./(scripts/examples/\w+\.py)\)", page.split("\n## ")[0]):
        shutil.copy(ROOT / script, folder)
    outputs = []
    for language, code, shown in STEP.findall(page):
        outputs.append(run(language, code, folder))
        assert shows(shown, outputs[-1]), f"{code}printed:\n{outputs[-1]}"
    for picture in re.findall(r"\]\((\S+\.png)\)", page):
        assert list(folder.rglob(picture)), f"No step draws {picture}."
    return outputs


def figures(output):
    return [float(each) for each in re.findall(rf": ({NUMBER.pattern})$", output, re.M)]


def download(name):
    from_hub(
        pytest.importorskip("huggingface_hub").hf_hub_download, name, filename="model.safetensors"
    )


def test_only_numbers_and_marked_gaps_may_differ_from_the_page():
    assert shows("loss:  1,024.5\n...\ndone\n", "loss: -3e-07\nmore\nand more\ndone\n")
    assert not shows("loss: 1.5\n", "loss: nan\n")
    assert not shows("loss: 1.5\n", "loss: 1.5\nmore\n")
    assert not shows("...\ndone\n", "failed\n")


def test_every_tutorial_is_followed_here_and_listed_in_the_index():
    names = {page.stem for page in PAGES.glob("*.md")} - {"index"}
    assert {name for name in names if f"test_{name.replace('-', '_')}" in globals()} == names
    assert {name for name in names if f"]({name}.md)" in (PAGES / "index.md").read_text()} == names


@pytest.mark.long
def test_pretraining(tmp_path):
    _, whole, interrupted, _ = follow("pretraining", tmp_path, "tokenizers")
    losses = figures(whole)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.5
    assert "resuming after step 100, with 800 rows" in interrupted
    assert figures(interrupted) == losses


@pytest.mark.long
@pytest.mark.hub
def test_fine_tuning(tmp_path):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    *_, training, answers = follow("fine-tuning", tmp_path, "torch")
    before, after = figures(training)
    assert after < before / 10
    command = {"room": "garage", "device": "printer", "state": "off"}
    assert json.loads(answers.split("\ntuned: ")[1]) == command


@pytest.mark.long
def test_images(tmp_path):
    whole, resumed = map(figures, follow("images", tmp_path, "torch"))
    assert whole[-1] > 0.85
    assert resumed == whole[1:]


@pytest.mark.long
@pytest.mark.hub
def test_porting(tmp_path):
    download("timm/resnet18.a1_in1k")
    _, faulty, *sound = follow("porting", tmp_path, "torch")
    assert re.findall(r"^(\S+) .* differs$", faulty, re.M) == ["stages.3.layers.0.unit1.conv"]
    for output in sound:
        assert float(re.search(r"agree.* differs by (\S+)\.", output)[1]) < 1e-5


@pytest.mark.long
def test_continuing(tmp_path):
    with_moments, without = figures(follow("continuing", tmp_path, "torch")[-1])
    assert with_moments < 1e-4
    assert without > 1e-2


@pytest.mark.long
def test_zoo(tmp_path):
    _, survey, training = follow("zoo", tmp_path, "torch")
    assert set(re.findall(r"^zoo/(\w+)/", survey, re.M)) == {"run_119"}
    as_saved, aligned, augmented = figures(training)
    assert 0 < as_saved < min(aligned, augmented) - 0.05


@pytest.mark.long
def test_dynamics(tmp_path):
    training, _ = follow("dynamics", tmp_path)
    losses = re.findall(r"from (\S+) to (\S+)", training)
    assert [float(last) < float(first) - 1 for first, last in losses] == [True, True]
    fast, slow = (pythia.run(tmp_path / f"runs/rate_{rate}") for rate in (0.003, 0.0003))
    distances = [pythia.analyze("relative_distance", each).values[:, -1] for each in (fast, slow)]
    assert (distances[0] > 2 * distances[1]).all()
    assert (pythia.analyze("debiased_cka", fast).values[:, 0] < 0.9).all()
