"""Runs the code blocks of each page, in order, in a folder with the files that they name."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from flax import nnx

from jaxdata import calibration, checkpoints
from tests.helpers import CPU_ONLY, ROOT, write_raw
from tests.pythia.runs import write_run
from tests.sources.files import PIXELS, encoded
from tests.tiny_tokenizer import sentences, tiny_tokenizer

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "tpu/README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT_DEMO = "--steps", "1", "--length", "4"
NET = """
from flax import nnx
def make():
    return nnx.Dict(head=nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
"""
# What would bill a cloud account, or needs a cluster.
STAND_INS = f"""
set -e
tpu/slice() {{ "{ROOT}/tpu/slice" --dry-run "$@"; }}
srun() {{ while [ "$1" != python ]; do shift; done; "{sys.executable}" "{ROOT}/$2"; }}
jaxdata() {{ "{sys.executable}" -m jaxdata "$@" {" ".join(SHORT_DEMO)}; }}
"""


def write_files(folder):
    """Folders named like the hub's models stand in for them."""
    rng = np.random.default_rng(0)
    for name in "data", "crawl", "zoo":
        (folder / name).mkdir()
    for number in range(2):
        ids = [[*rng.integers(50256, size=n), 50256] for n in rng.integers(1, 200, 999)]
        write_raw(folder / f"data/train.{number}.bin", np.concatenate(ids))
        layer = {"weight": rng.normal(size=(4, 4)), "bias": rng.normal(size=4)}
        checkpoints.write({"fc": layer}, folder / f"zoo/000{number}.pth")
    fsspec.filesystem("memory").pipe("/my-bucket/train/0.bin", bytes(range(1, 256)) * 200)
    texts = "".join(json.dumps({"title": "A", "text": t}) + "\n" for t in sentences(rng, 999, 40))
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "mat"}]
    files = {"texts.jsonl": texts, "chats.jsonl": json.dumps({"messages": chat})}
    files["tasks.jsonl"] = '{"instruction": "cat", "instances": [{"input": "", "output": "a"}]}'
    files["rules.json"] = '{"head": "fc"}'
    for name, text in (files | {"qa.csv": "question,answer\ncat,mat", "my_net.py": NET}).items():
        (folder / name).write_text(text)
    (folder / "crawl/0.jsonl.zst").write_bytes(zstandard.compress(texts.encode()))
    for number, pixels in enumerate(PIXELS):
        (place := folder / "photos/train" / ("cat", "dog")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        (place / f"{number}.jpg").write_bytes(encoded(pixels, "JPEG"))
    reviews = {"input_ids": [[7] * n for n in rng.integers(1, 60, 400)], "label": [0, 1] * 200}
    pq.write_table(pa.table(reviews | {"author": np.arange(400) // 9}), folder / "reviews.parquet")
    write_run(folder / "run", steps=[0, 1, 1000], gradients=False)
    for name in "my/tokenizer", "model", "openai-community/gpt2":
        tiny_tokenizer().save_pretrained(folder / name)


def write_model(folder):
    sizes = {"vocab_size": 330, "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 0}
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    matrices = [f"self_attn.{each}" for each in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"model.layers.0.{name}_proj": (16, 16) for name in matrices}
    shapes |= {f"model.layers.0.{name}_layernorm": 16 for name in ("input", "post_attention")}
    shapes |= {"model.norm": 16, "model.embed_tokens": (330, 16), "lm_head": (330, 16)}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.random(shape, np.float32) for name, shape in shapes.items()}
    checkpoints.write(tensors, folder / "model.safetensors")


def readers_own_model():
    torch = pytest.importorskip("torch")

    class FlaxModel(nnx.Module):
        def __init__(self):
            self.head = nnx.Linear(4, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(x)

    torch_model = torch.nn.Sequential(torch.nn.Linear(4, 2)).eval()
    return {"torch_model": torch_model, "inputs": torch.randn(3, 4), "FlaxModel": FlaxModel}


def run_shell(block, command):
    """Plain `jaxdata` commands run in this process, which spares importing JAX for each."""
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    if all(words[0] == "jaxdata" for words in lines):
        for words in lines:
            words = [re.sub("^(gs|s3)://", "memory://", word) for word in words[1:]]
            status, _, errors = command(*words, *SHORT_DEMO * (words[0] == "demo"))
            assert status == 0, errors
    elif all(words[0].startswith("scripts/") for words in lines):  # This test is within one.
        called = (ROOT / ".ci/run").read_text().split()
        assert [words[0] for words in lines if words[0] not in called] == []
    else:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            block = block.replace(":7777", f":{probe.getsockname()[1]}")
        script = f"{STAND_INS}{block}wait"
        environment = CPU_ONLY | {"JAX_NUM_CPU_DEVICES": "1"}
        result = subprocess.run(
            ["bash", "-c", script], env=environment, capture_output=True, timeout=300
        )
        assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text())],
    ids=lambda page: os.path.relpath(page, ROOT),
)
@pytest.mark.slow
def test_code_blocks_run(page, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(calibration._registry, "_entries", calibration.registered())
    write_files(tmp_path)
    if (name := "HuggingFaceTB/SmolLM2-135M-Instruct") in page.read_text():
        write_model(tmp_path / name)
    if "\nimport torch\n" in page.read_text():
        pytest.importorskip("torch")
    names = readers_own_model() if "FlaxModel" in page.read_text() else {}
    for language, block in BLOCK.findall(page.read_text()):
        assert language in ("python", "sh", "text")
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "sh":
            run_shell(block, command)


@pytest.mark.parametrize(
    "page",
    [*PAGES, *sorted(ROOT.glob("docs/tutorials/*.md"))],
    ids=lambda page: os.path.relpath(page, ROOT),
)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        if not path.exists() or (anchor and anchor not in anchors):
            broken.append(f"{target}#{anchor}")
    assert broken == []
