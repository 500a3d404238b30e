import re
import subprocess
import sys

from tests.helpers import CPU_ONLY, DATA, ROOT


def figures(name, *arguments):
    command = [sys.executable, ROOT / "scripts/examples" / name, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=CPU_ONLY, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return [float(figure) for figure in re.findall(r": ([\d.]+)$", result.stdout, re.MULTILINE)]


def test_packed_sft_learns_its_task():
    before, after = figures("sft.py", "--steps", 150)
    assert after < before / 4


def test_dpo_learns_its_preference():
    assert figures("dpo.py", "--steps", 100)[0] > 0.85


def test_dpo_takes_stored_references():
    assert figures("dpo.py", "--data", DATA / "allamo/dpo.alm", "--steps", 1)[0] in (0, 1)


def test_generated_classifiers_are_nearly_as_good_as_their_zoo():
    zoo, samples = figures("generate_weights.py", "--zoo-size", 2, "--steps", 400)
    assert zoo > 0.95
    assert samples > zoo - 0.03
