"""What a set offers, the formats that it is saved in, and what its recipe records."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import transformers

import jaxdata
from jaxdata import DataError, DataWarning, calibration
from jaxdata.calibration import Data, build
from tests import fake_hub
from tests.helpers import DATA, assert_good_source, assert_same, every_row, from_hub, run_python
from tests.tiny_tokenizer import sentences, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXTS = [f"{n} {t}" for n, t in enumerate(sentences(np.random.default_rng(0), 300, 30))]
SMALL = "--tokenizer", "tokenizer", "--num-samples", 8, "--length", 16
SIZES = {"num_samples": 8, "length": 16}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "my [1] project").mkdir()
    monkeypatch.chdir(folder)
    TOKENIZER.save_pretrained("tokenizer")
    Path("a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    Path("b.jsonl").write_text("".join(json.dumps({"q": f"{n}?" * 4}) + "\n" for n in range(99)))
    return folder


def mixture():
    parts = {"a.txt": 3, Data("b.jsonl", field="q", strategy="documents", separator=""): 1}
    return build(parts, "tokenizer", **SIZES)


def test_each_part_has_its_own_strategy_and_each_row_its_part():
    rows = mixture()
    assert rows.parts.tolist() == [int("?" in TOKENIZER.decode(ids)) for ids in rows.input_ids]
    assert rows.attention_mask.all(axis=1).tolist() == (rows.parts == 0).tolist()
    assert (
        rows[rows.parts == 0].checksum
        == build("a.txt", TOKENIZER, num_samples=6, length=16).checksum
    )
    assert not any("\n" in text for text in rows[rows.parts == 1].texts)
    assert calibration.rebuild(rows.recipe).recipe == rows.recipe
    long = build(Data(TEXTS, min_length=25), TOKENIZER, **SIZES)
    assert min(len(TOKENIZER(text).input_ids) for text in long.texts) >= 25
    with pytest.raises(DataError, match="Give a seed"):
        build(Data(TEXTS, strategy="windows"), TOKENIZER, seed=None)
    with pytest.raises(DataError, match="must be one of"):
        build(Data(TEXTS, strategy="best"), TOKENIZER)
    with pytest.raises(DataError, match="Give it to build"):
        calibration.register("mine", TEXTS, strategy="windows")


@pytest.mark.filterwarnings("default::jaxdata.errors.DataWarning")
def test_the_command_gives_options_to_one_part(command):
    def run(*flags):
        shares = "--share", 3, "--share", 1, "--overwrite"
        return command("calibration", "build", "a.txt", "b.jsonl", "s.pt", *SMALL, *shares, *flags)

    status, printed, _ = run("--field", "b.jsonl=q", "--strategy", "2=documents", "--separator=2=")
    assert (status, calibration.load("s.pt").recipe) == (0, mixture().recipe)
    assert "by concat and documents" in printed
    assert command("inspect", "s.pt")[1] in printed
    assert "--field b.jsonl=NAME" in run("--field", "text", "--field", "q")[2]
    assert "names no data set" in run("--strategy", "3=windows")[2]
    assert run("--limit", "2=many")[0] == 2
    twice = "--strategy", "windows", "--strategy", "concat"
    assert "write --strategy a.txt=windows" in run("--field", "2=q", *twice)[2]


def test_arrays_are_the_rows_and_cannot_be_changed():
    rows = mixture()
    assert_same(
        {"input_ids": rows.input_ids, "attention_mask": rows["attention_mask"]}, every_row(rows)
    )
    with pytest.raises(ValueError, match="read-only"):
        rows.input_ids[0, 0] = 1
    with pytest.raises(IndexError, match="index its input_ids"):
        rows[:, :4]


@pytest.mark.parametrize(
    "index", [slice(3), slice(-5, None), slice(None, None, -2), [7, 0, 0], np.arange(8) % 3 == 0]
)
def test_a_slice_is_a_set_that_is_saved_and_rebuilt(index, command):
    rows = mixture()
    some = rows[index][1:]
    assert_good_source(some)
    assert some.input_ids.tolist() == rows.input_ids[index][1:].tolist()
    assert some.parts.tolist() == rows.parts[index][1:].tolist()
    some.save("some", texts=True)
    assert calibration.load("some").texts == some.texts
    left = set(rows.texts) - set(some.texts)
    saved = safetensors.safe_open("some", "np").metadata()["texts"]
    assert left
    assert left.isdisjoint(json.loads(saved)[0])
    assert f"matches {some.checksum}" in command("calibration", "check", "some")[1]
    assert f"{len(some)} x 16" in command("inspect", "some")[1]


def test_an_empty_slice_is_not_saved():
    empty = mixture()[8:]
    assert len(empty) == len(empty.parts) == len(empty.texts) == 0
    with pytest.raises(DataError, match="no rows"):
        empty.save("none")


@pytest.mark.parametrize("length", [1, 7, 40])
def test_texts_are_the_documents_that_a_row_has_tokens_of(length):
    rows = build(TEXTS, TOKENIZER, num_samples=60, length=length)
    assert hashlib.sha256("".join(rows.texts).encode()).hexdigest() == rows.text_checksum
    owners = [text for text in rows.texts for _ in TOKENIZER(text).input_ids]
    for row in range(60):
        expected = list(dict.fromkeys(owners[row * length :][:length]))
        assert rows[row : row + 1].texts == expected


@pytest.mark.parametrize("strategy", ["windows", "documents"])
def test_each_row_is_within_its_texts(strategy):
    rows = build(TEXTS, TOKENIZER, **SIZES, strategy=strategy)
    for row, (ids, mask) in enumerate(zip(rows.input_ids, rows.attention_mask, strict=True)):
        assert TOKENIZER.decode(ids[mask == 1]).strip("\ufffd") in "".join(rows[[row]].texts)


def test_to_dataset():
    rows = mixture()
    assert rows.to_dataset()[:] == {key: value.tolist() for key, value in every_row(rows).items()}
    expected = TOKENIZER(rows[rows.parts == 1].texts).data
    assert rows[rows.parts == 1].to_dataset(padding=False)[:] == expected


@pytest.mark.filterwarnings("default::jaxdata.errors.DataWarning")
def test_much_padding_is_reported_even_of_one_part(command):
    options = {"num_samples": 8, "length": 100, "separator": ""}
    size = len(TOKENIZER("cat").input_ids)
    with pytest.warns(DataWarning, match=f"rows are {100 - size}.0% padding"):
        rows = build({"a.txt": 3, Data(["cat"] * 9, strategy="documents"): 1}, TOKENIZER, **options)
    assert rows.padding == rows.recipe["padding"] == pytest.approx((100 - size) / 400)
    arguments = "calibration", "build", "a.txt", "s", *SMALL, "--strategy", "documents"
    _, printed, errors = command(*arguments, "--length", 512)
    share = f"{(calibration.load('s').attention_mask == 0).mean():.1%}"
    assert ["padding", share] in [line.split() for line in printed.splitlines()]
    assert f"{share} padding" in errors
    assert command(*arguments, "--overwrite")[2] == ""


@pytest.mark.parametrize("name", ["s.pt", "s.PTH", "s.bin", "s.npz", "s.safetensors", "s", "s.v2"])
def test_a_file_is_what_its_suffix_says(name):
    (rows := mixture()).save(name, texts=True)
    if name == "s.npz":
        with np.load(name) as arrays:
            found = {key: arrays[key] for key in every_row(rows)}
    elif name in ("s.pt", "s.PTH", "s.bin"):
        torch = pytest.importorskip("torch")
        found = {k: v.numpy() for k, v in torch.load(name, weights_only=True, mmap=True).items()}
    else:
        found = safetensors.numpy.load_file(name)
    assert_same(found, every_row(rows))
    Path(name).rename("renamed.ckpt")  # As the first release's safetensors under any name.
    assert calibration.is_saved_set("renamed.ckpt")
    loaded = calibration.load("renamed.ckpt")
    assert (loaded.fingerprint, loaded.recipe) == (rows.fingerprint, rows.recipe)
    assert (loaded.texts, loaded.parts.tolist()) == (rows.texts, rows.parts.tolist())


@pytest.mark.parametrize("name", ["s.json", "s.parquet", "s.NPY", "s.pkl", "s.pt.gz", "s.msgpack"])
def test_a_suffix_of_another_format_gets_safetensors_and_a_warning(name):
    with pytest.warns(DataWarning, match=r"written as safetensors.*\.safetensors, \.pt or \.npz"):
        (rows := mixture()).save(name)
    assert_same(safetensors.numpy.load_file(name), every_row(rows))
    assert calibration.load(name).fingerprint == rows.fingerprint


@pytest.mark.filterwarnings("default::jaxdata.errors.DataWarning")
def test_the_command_writes_a_name_like_source_code_but_replaces_no_source(command):
    for _ in range(2):
        assert command("calibration", "build", "a.txt", "s.v", *SMALL, "--overwrite")[0] == 0
    Path("b.py").write_text("pass")
    errors = command("calibration", "build", "a.txt", "b.py", *SMALL, "--overwrite")[2]
    assert "Give the file to write last" in errors


@pytest.mark.parametrize("suffix", ["pt", "npz", "safetensors"])
def test_other_tensors_changed_texts_and_missing_texts(suffix):
    jaxdata.checkpoints.write(every_row(rows := mixture()), path := Path(f"s.{suffix}"))
    assert not calibration.is_saved_set(path)
    with pytest.raises(DataError, match="other tensors"):
        calibration.load(path)
    rows.save(path, texts=True)
    path.write_bytes(path.read_bytes().replace(b"cat", b"bat"))
    with pytest.raises(DataError, match="damaged"):
        calibration.load(path)
    rows.save(path)
    assert b"cat " not in path.read_bytes()
    with pytest.raises(DataError, match="without its texts"):
        _ = calibration.load(path).texts


@pytest.mark.parametrize("suffix", ["pt", "npz"])
def test_files_of_version_1_open(suffix):
    rows = calibration.load(DATA / f"calibration_v1.{suffix}")
    assert (rows.fingerprint, rows.parts.tolist()) == (
        "143f0e30bb1d6e10d5faee4bc2a6faf9",
        [0, 1, 0],
    )
    assert rows.texts == ["the cat sat on a mat\n", "dogs\n"]


@pytest.mark.parametrize("data", ["a.txt", "*.txt", "./a.txt", "more/texts", ["a.txt", "*.txt"]])
def test_check_works_from_another_folder(data, folder, tmp_path, monkeypatch, command):
    Path("more/texts").mkdir(parents=True)
    shutil.copy("a.txt", "more/texts")
    (rows := build(data, "tokenizer", **SIZES)).save("out/set.pt")
    Path("out/recipe.json").write_text(json.dumps(rows.recipe))
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("Another file of that name.")
    assert calibration.rebuild(rows.recipe).checksum == rows.checksum
    assert (
        command("calibration", "check", folder / "out/set.pt", folder / "out/recipe.json")[0] == 0
    )
    assert tmp_path.name.encode() not in (folder / "out/set.pt").read_bytes()

    shutil.copytree(folder, "copy")
    for path in "copy/a.txt", "copy/more/texts/a.txt":
        Path(path).write_text("\n".join(TEXTS[1:]), encoding="utf-8")
    assert "DIFFERS" in command("calibration", "check", "copy/out/set.pt")[1]
    folder.rename("moved")
    assert command("calibration", "check", "moved/out/set.pt")[0] == 0


def test_a_set_that_is_moved_beside_other_files_of_the_same_names(folder, command):
    build("a.txt", "tokenizer", **SIZES).save("set.pt")
    other = shutil.copytree(folder, folder.parent / "other")
    (other / "a.txt").write_bytes(Path("a.txt").read_bytes().replace(b"cat", b"bat"))
    assert calibration.read_recipe(other / "set.pt")["folder"] == str(folder)
    assert command("calibration", "check", other / "set.pt")[0] == 0


def test_a_recipe_with_no_folder_is_checked_beside_its_file(folder, monkeypatch, command):
    recipe = {key: value for key, value in mixture().recipe.items() if key != "folder"}
    Path("recipe.json").write_text(json.dumps(recipe))
    monkeypatch.chdir(folder.parent)
    assert command("calibration", "check", folder / "recipe.json")[0] == 0


REVISION_PROGRAM = """
import json, sys, jaxdata
from jaxdata.calibration import build, rebuild
if sys.argv[1:]:
    recipe = json.loads(sys.argv[1])
    sets = [rebuild(recipe), rebuild(recipe, tokenizer="someone/words")]
    try:
        rebuild(recipe | {"tokenizer_revision": "gone"})
    except jaxdata.DataError as error:
        assert "at the revision gone" in str(error)
        print(json.dumps([each.recipe for each in sets]))
else:
    print(json.dumps(build("a.txt", "someone/words", num_samples=2, length=9).recipe))
"""


@pytest.mark.long
def test_a_recipe_survives_a_push_to_its_tokenizer(tmp_path, monkeypatch):
    def refuse(self, status, code):  # The stand-in would name its first commit even after a push.
        self.answer(status, b"", {"X-Error-Code": code})

    monkeypatch.setattr(fake_hub.HubHandler, "refuse", refuse)
    TOKENIZER.save_pretrained(repository := tmp_path / "served/someone/words")
    with fake_hub.serving_hub(tmp_path / "served") as server:
        environment = fake_hub.environment(server, tmp_path / "one")
        printed = run_python(REVISION_PROGRAM, **environment).stdout
        fake_hub.push(server, "someone/words")
        tiny_tokenizer("<bos> $A").save_pretrained(repository)
        environment = fake_hub.environment(server, tmp_path / "another")
        pinned, newest = json.loads(run_python(REVISION_PROGRAM, printed, **environment).stdout)
    assert pinned == json.loads(printed)
    assert [each["tokenizer_revision"] for each in (pinned, newest)] == [
        fake_hub.COMMIT,
        server.commit,
    ]
    assert newest["checksum"] != pinned["checksum"]


@pytest.mark.hub
def test_a_tokenizer_object_from_the_hub_tells_its_commit():
    name = "openai-community/gpt2"
    given = from_hub(transformers.AutoTokenizer.from_pretrained, name)
    recipe = build("a.txt", given, **SIZES).recipe
    assert len(commit := recipe["tokenizer_revision"]) == 40
    assert build("a.txt", name, **SIZES, tokenizer_revision=commit).recipe == recipe


def test_a_local_tokenizer_has_no_revision():
    assert "tokenizer_revision" not in mixture().recipe
    with pytest.raises(DataError, match="Leave it out for a path"):
        build("a.txt", "tokenizer", tokenizer_revision="v1")


@pytest.mark.filterwarnings("ignore:.*padding")
def test_messages_name_the_part_of_a_mixture(folder, command):
    mixture().save("set.pt")
    Path("b.jsonl").write_text('{"q": "other"}\n' * 9)
    printed = command("calibration", "check", "set.pt")[1]
    assert f"The rows of b.jsonl differ. Relative paths were read from {folder}" in printed
    Path("src").mkdir()
    Path("src/a.py").write_text("pass")
    flags = *SMALL, "--share", 3, "--share", 1, "--strategy", "src=windows"
    errors = command("calibration", "build", "a.txt", "src/", "s", *flags)[2]
    assert "src/ (data set 2, whose share is 2 rows) has too little text" in errors
    assert "a window needs" in errors


def test_a_list_may_name_folders():
    Path("src").mkdir()
    Path("src/a.py").write_text("def cat(): pass\n" * 9)
    Path("c.txt").write_text("a dog\n")
    rows = build(["src", "c.txt"], "tokenizer", num_samples=2, length=2, strategy="documents")
    assert sorted(rows.texts) == ["a dog\n", "def cat(): pass\n" * 9]
    assert calibration.rebuild(rows.recipe).checksum == rows.checksum
    rows = build(["src", "a text"], TOKENIZER, num_samples=2, length=2, strategy="documents")
    assert sorted(rows.texts) == ["a text\n", "src\n"]


def test_rows_that_are_cut_to_the_same_start_are_warned_of():
    texts = [f"the cat sat on a mat {number}" for number in range(8)]
    with pytest.warns(DataWarning, match="only 1 of its 8 rows differ"):
        build(texts, TOKENIZER, num_samples=8, length=3, strategy="documents")
