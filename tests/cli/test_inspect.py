import json

import numpy as np
import pytest

from tests.helpers import DATA, run_python, write_raw
from tests.sizes import shrink


def test_json_has_the_facts(command):
    documents = json.loads((DATA / "tokens/expected.json").read_text())["large"]["documents"]
    status, output, _ = command("inspect", DATA / "tokens/large.ds", "--json")
    summary, stream = json.loads(output), np.concatenate(documents)
    assert status == 0
    assert [summary[key] for key in ("format", "dtype", "tokens", "documents")] == [
        "datatrove",
        "uint32",
        len(stream),
        12,
    ]
    assert summary["ids"] == {"min": stream.min(), "max": stream.max(), "sampled": False}
    bins = summary["lengths"]["histogram"]
    assert sum(each["documents"] for each in bins) == 12
    for each in bins:
        assert each["documents"] == sum(each["from"] <= len(d) <= each["to"] for d in documents)


def test_the_table_says_what_it_does_not_know(command, tmp_path, monkeypatch):
    shrink(monkeypatch, ids_scanned=5000)
    path = write_raw(tmp_path / "a.bin", range(100, 9100))
    _, output, _ = command("inspect", path)
    assert "100 to 9,099 (sampled" in output
    assert "--eos-id" in output
    _, output, _ = command("inspect", path, "--full", "--eos-id", 103)
    assert "sampled" not in output
    assert "4 to 8,996" in output


@pytest.mark.parametrize("name", ["inspect", "demo"])
def test_an_error_is_one_line_with_the_name_as_text(command, tmp_path, name):
    path = tmp_path / "[red]:smile:\x1b[2J.bin"
    path.write_bytes(b"odd")
    status, output, errors = command(name, *(["--data"] if name == "demo" else []), path)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith(f"error: {tmp_path}/[red]:smile:\\x1b[2J.bin has 3 bytes")


def test_help_imports_nothing_heavy():
    run_python("import sys, jaxdata.cli; assert not {'jax', 'numpy', 'grain'} & set(sys.modules)")
