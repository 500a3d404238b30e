import json

import numpy as np
import pytest
import safetensors.numpy

from jaxdata import DataError, calibration
from tests.helpers import DATA, assert_same, every_row, run_python
from tests.tiny_tokenizer import sentences, tiny_tokenizer

TEXTS = sentences(np.random.default_rng(0), 500)
SMALL = "--tokenizer", "tokenizer", "--num-samples", 8, "--length", 16


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save_pretrained("tokenizer")
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    (tmp_path / "b.jsonl").write_text(
        "".join(json.dumps({"text": t, "q": "no"}) + "\n" for t in TEXTS)
    )
    return tmp_path


@pytest.mark.slow
def test_opens_without_the_text_libraries_and_with_stock_safetensors(folder):
    rows = calibration.build("a.txt", "tokenizer", num_samples=8, length=16, strategy="documents")
    rows.save("set")
    assert_same(safetensors.numpy.load_file("set"), every_row(rows))
    program = """
import json, sys
sys.modules.update(dict.fromkeys(["datasets", "transformers", "tokenizers", "safetensors"]))
import jaxdata
rows = jaxdata.calibration.load("set")
print(json.dumps([rows.recipe, rows.fingerprint, len(list(jaxdata.loader(rows, 3)))]))
"""
    assert json.loads(run_python(program).stdout) == [rows.recipe, rows.fingerprint, 3]


@pytest.mark.slow
def test_another_process_and_thread_count_give_the_same_checksum(folder):
    parts = {"a.txt": 1, calibration.Data("b.jsonl", template="{q} {text}"): 2}
    rows = calibration.build(parts, "tokenizer", num_samples=9, length=64, seed=5)
    program = """
import json, sys, jaxdata
print(jaxdata.calibration.rebuild(json.loads(sys.argv[1])).checksum)
"""
    result = run_python(program, json.dumps(rows.recipe), RAYON_NUM_THREADS="7", PYTHONHASHSEED="1")
    assert result.stdout.strip() == rows.checksum


def test_what_was_in_memory_must_be_given_again():
    given = {"data": TEXTS, "text": lambda record: record["text"], "tokenizer": tiny_tokenizer()}
    rows = calibration.build(**given, num_samples=2, length=9)
    assert calibration.rebuild(rows.recipe, **given).checksum == rows.checksum
    for name, message in {
        "data": "list in memory",
        "text": "function",
        "tokenizer": "memory",
    }.items():
        with pytest.raises(DataError, match=message):
            calibration.rebuild(rows.recipe, **given | {name: None})


def test_each_part_gets_its_own_function_again(folder):
    def upper(record):
        return record["text"].upper()

    functions = [upper, lambda record: record["text"]]
    parts = {calibration.Data("a.txt", text=each): 1 for each in functions}
    rows = calibration.build(parts, "tokenizer", num_samples=2, length=9)
    assert calibration.rebuild(rows.recipe, text=functions).checksum == rows.checksum
    with pytest.raises(DataError, match="an item for each data set"):
        calibration.rebuild(rows.recipe, text=upper)


def test_a_copy_stands_in_for_a_hub_data_set(folder):
    rows = calibration.build("a.txt", "tokenizer", num_samples=2, length=9, seed=None)
    options = {"config": "en", "split": "test", "revision": "v1"}
    recipe = rows.recipe | {"data": [{"data": "someone/texts", "options": options, "share": 1}]}
    for data in "a.txt", TEXTS:
        assert calibration.rebuild(recipe, data=data).checksum == rows.checksum


def test_several_relative_folders_are_built_and_checked(folder, command):
    for name in "one", "two":
        (folder / name).mkdir()
        (folder / name / "a.txt").write_bytes((folder / "a.txt").read_bytes())
    status, _, errors = command("calibration", "build", "one", "two", "set", *SMALL)
    assert (status, "left out" in errors) == (0, False)
    assert command("calibration", "check", "set")[0] == 0
    (folder / "two").rename("three")
    assert command("calibration", "check", "set", "--data", "one", "--data", "three")[0] == 0
    assert "for saved sets" in command("calibration", "check", "--data", "one", *SMALL)[2]


def test_damage_and_later_versions_are_refused(tmp_path):
    data = (DATA / "calibration_v1.safetensors").read_bytes()
    cases = {
        data[:-1]: "cut, damaged",
        data[:-700] + b"\x7f" + data[-699:]: "checksum",
        data.replace(b'seed\\": 0', b'seed\\": 1'): "checksum",
        data.replace(b'"version": "1"', b'"version": "2"'): "Upgrade jaxdata",
        safetensors.numpy.save({"a": np.ones(1)}): "other tensors",
    }
    for content, message in cases.items():
        (tmp_path / "set").write_bytes(content)
        with pytest.raises(DataError, match=message):
            calibration.load(tmp_path / "set")


def test_build_inspect_and_check(folder, command):
    arguments = (
        "calibration",
        "build",
        "a.txt",
        "b.jsonl",
        "set",
        *SMALL,
        "--share",
        3,
        "--share",
        1,
    )
    status, printed, _ = command(*arguments, "--json")
    rows = calibration.build({"a.txt": 3, "b.jsonl": 1}, "tokenizer", num_samples=8, length=16)
    assert (status, json.loads(printed)) == (0, rows.recipe)
    (folder / "recipe.json").write_text(printed)
    assert "exists" in command(*arguments)[2]
    assert "a.txt: 6 rows from" in command("inspect", "set")[1]
    status, printed, _ = command("calibration", "check", "set", "recipe.json")
    assert (status, printed.count(f"matches {rows.checksum}")) == (0, 2)

    tiny_tokenizer("<bos> $A").save_pretrained("other")
    assert command("calibration", "check", "set", "--tokenizer", "other")[0] == 1
    (folder / "a.txt").rename("c.txt")
    assert "a.txt does not exist" in command("calibration", "check", "set")[2]
    assert command("calibration", "check", "set", "--data", "c.txt", "--data", "b.jsonl")[0] == 0
    (folder / "a.txt").write_text("\n".join(TEXTS[1:]), encoding="utf-8")
    status, printed, _ = command("calibration", "check", "set")
    assert (status, "DIFFERS" in printed) == (1, True)


def test_templates_on_the_command_line(folder, command):
    options = "--field", "q", "--field", "text", "--template", r"{field1}\n{field2}", "--in-order"
    assert command("calibration", "build", "b.jsonl", "set", *SMALL, *options)[0] == 0
    assert tiny_tokenizer().decode(calibration.load("set")[0]["input_ids"]).startswith("no\n")
    assert (
        "named like a file of text"
        in command("calibration", "build", "a.txt", "b.jsonl", *SMALL)[2]
    )


def test_names_are_listed_and_checked(folder, command, monkeypatch):
    assert (
        "https://huggingface.co/datasets/allenai/c4/viewer/en" in command("calibration", "list")[1]
    )
    monkeypatch.setattr(calibration._registry, "_entries", {})
    calibration.register("gone", "gone.txt")
    calibration.register("mine", "a.txt")
    status, printed, errors = command("calibration", "check", *SMALL)
    assert calibration.build("a.txt", "tokenizer", num_samples=8, length=16).checksum in printed
    assert (status, "gone.txt does not exist" in errors) == (1, True)
