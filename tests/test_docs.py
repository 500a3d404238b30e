"""Runs the Python blocks of each page, in order, in a folder with the files that they name."""

import json
import re

import numpy as np
import pytest

from jaxdata import calibration
from tests.helpers import ROOT, write_raw
from tests.pythia.runs import write_run
from tests.tiny_tokenizer import sentences, tiny_tokenizer

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "tpu/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    rng = np.random.default_rng(0)
    for number in range(2):
        ids = np.concatenate(
            [[*rng.integers(50256, size=n), 50256] for n in rng.integers(1, 200, 999)]
        )
        write_raw(tmp_path / f"data/train.{number}.bin", ids)
    tiny_tokenizer().save_pretrained("my/tokenizer")
    records = [json.dumps({"title": "A", "text": text}) for text in sentences(rng, 999, 40)]
    (tmp_path / "texts.jsonl").write_text("\n".join(records))
    monkeypatch.setattr(calibration._registry, "_entries", calibration.registered())
    write_run(tmp_path / "run", steps=[0, 1, 1000], gradients=False)
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
