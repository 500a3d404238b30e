"""What the examples do beyond the tutorials, which test_tutorials.py follows."""

import re
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.helpers import CPU_ONLY, DATA, ROOT


def figures(name, *arguments):
    command = [sys.executable, ROOT / "scripts/examples" / name, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=CPU_ONLY, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return [float(figure) for figure in re.findall(r": ([\d.]+)$", result.stdout, re.MULTILINE)]


@pytest.mark.long
def test_packed_sft_learns_its_task():
    before, after = figures("sft.py", "--steps", 150)
    assert after < before / 4


@pytest.mark.long
def test_dpo_learns_its_preference():
    assert figures("dpo.py", "--steps", 100)[0] > 0.85


@pytest.mark.long
def test_dpo_takes_stored_references():
    assert figures("dpo.py", "--data", DATA / "allamo/dpo.alm", "--steps", 1)[0] in (0, 1)


@pytest.mark.long
def test_generated_classifiers_are_nearly_as_good_as_their_zoo():
    zoo, samples, *_ = figures("generate_weights.py", "--zoo-size", 2, "--steps", 400, "--align")
    assert zoo > 0.95
    assert samples > zoo - 0.03


@pytest.mark.long
def test_alignment_takes_the_barrier_away(tmp_path):
    before, after = figures("rebasin.py", "--output", tmp_path / "barrier.png")
    assert after < 0.2 * before
    assert (tmp_path / "barrier.png").exists()


@pytest.mark.long
def test_calibrated_int8_keeps_the_perplexity(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tests.tiny_tokenizer import tiny_tokenizer

    torch.manual_seed(0)
    sizes = {"vocab_size": 330, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=0)
    ).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    before, after = figures("quantize.py", "--model", tmp_path, "--num-samples", 8, "--length", 64)
    assert 0 < abs(after - before) < 0.03 * before


@pytest.mark.long
def test_the_image_classifier_learns_from_a_folder(tmp_path):
    pytest.importorskip("torch")
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder := tmp_path / f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).save(folder / f"{number}.png")
    accuracies = figures("image_classifier.py", tmp_path, "--data", folder.parent, "--epochs", 3)
    assert accuracies[-1] > 0.85


@pytest.mark.long
def test_the_text_classifier_learns_and_resumes(tmp_path):
    whole = figures("text_classifier.py", tmp_path, "--steps", 100)
    assert whole[-1] < 0.1
    shutil.rmtree(tmp_path / "100")
    assert figures("text_classifier.py", tmp_path, "--steps", 100) == whole[1:]
