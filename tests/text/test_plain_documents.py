"""A line, a paragraph or a whole file as a document, in `tokenize` and in `calibration`."""

import gzip
import re
from pathlib import Path

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, DataWarning, calibration, tokens
from jaxdata._text.records.opening import open_records
from tests.tiny_tokenizer import EOS, contents, ids_in, sentences, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
CODE = "def cat():\n    return 1\n\n\nclass Mat:\n\tpass\n"
EXPECTED = {
    "file": [CODE],
    "paragraph": ["def cat():\n    return 1", "class Mat:\n\tpass"],
    "line": ["def cat():", "    return 1", "class Mat:", "\tpass"],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    """Each file holds its own name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f'"{name}"' if name.endswith("json") else name)


def texts(data, **options):
    return [record.text("text") for record in open_records(data, **options).read()]


@pytest.mark.parametrize("document", EXPECTED)
def test_files_as_people_save_them_read_alike(document):
    forms = {
        "a.txt": CODE.encode(),
        "A.PY": ("\ufeff" + CODE.replace("\n", "\r\n")).encode(),
        "mac.md": CODE.replace("\n", "\r").encode(),
        "wide.rs": CODE.encode("utf-16"),
        "a.py.gz": gzip.compress(CODE.encode()),
        "Makefile": CODE.encode(),
    }
    for name, content in forms.items():
        Path(name).write_bytes(content)
        assert texts(name, document=document) == EXPECTED[document]
    assert (texts("a.txt"), texts("A.PY")) == (EXPECTED["line"], EXPECTED["file"])


@given(st.lists(st.sampled_from(["a", " b ", "\n", "\n\n", "\t", "\u3000", "é"])))
def test_paragraphs_are_those_of_a_pattern(tmp_path_factory, pieces):
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_bytes(
        (text := "".join(pieces)).encode()
    )
    found = re.finditer(r"(?m)^.*\S.*(\n.*\S.*)*", text)
    expected = [(each[0], text.count("\n", 0, each.start()) + 1) for each in found]
    records = open_records(path, document="paragraph")
    assert [(each.text("text"), each.number) for each in records.read()] == expected
    picked = records.pick(np.arange(0, records.count, 2))
    assert [(each.text("text"), each.number) for each in picked] == expected[::2]


def test_a_source_tree_is_read_whole_and_in_order():
    names = ["r/README.md", "r/a/2.py", "r/a/10.c", "r/test.py", "r/train.py"]
    write(*names, "r/.git/x.py", "r/__pycache__/a.pyc", "r/LICENSE")
    assert texts("r") == texts("r/", document="file") == names
    assert texts("r/**/*.py") == [each for each in names if each.endswith(".py")]
    assert texts(names) == names
    for name in names:
        fsspec.filesystem("memory").pipe(f"/documents/{name}", name.encode())
    assert texts("memory://documents/r") == names


def test_files_of_records_go_first_unless_plain_text_is_asked_for():
    write("r/a.json", "r/b.py", "r/c.txt", "r/d/e.md", "r/f.foo")
    with (
        pytest.warns(DataWarning, match=r"left out.*b\.py.*document='file'"),
        pytest.warns(DataWarning, match=r"subfolders are left out.*d/e\.md"),
    ):
        assert texts("r") == ["r/a.json", "r/c.txt"]
    with pytest.warns(DataWarning, match=r"left out.*a\.json, r/f\.foo"):
        assert texts("r", document="file") == ["r/b.py", "r/c.txt", "r/d/e.md"]
    assert texts("r/*.foo", document="file") == ["r/f.foo"]
    write("books/README.md", "books/a.txt")
    assert texts("books", document="file") == ["books/a.txt"]


def test_what_lies_below_a_folder_is_looked_at():
    write("set/README.md", "set/prepare.py", "set/data/train.json")
    for data in "set", "set/*":
        with pytest.raises(DataError, match="only in its subfolders: set/data/train.json"):
            texts(data)
    assert texts("set/*.py") == ["set/prepare.py"]
    write("set/requirements.txt")
    with (
        pytest.warns(DataWarning, match="read as set/requirements.txt.*set/data/train.json"),
        pytest.warns(DataWarning, match="left out.*prepare.py"),
    ):
        assert texts("set") == ["set/requirements.txt"]
    write("code/README.md", "code/src/deep/a.py", "docs/README.md", "docs/x/README.md")
    assert texts("code") == ["code/README.md", "code/src/deep/a.py"]
    assert texts("docs/**/*.md") == ["docs/README.md", "docs/x/README.md"]
    with pytest.raises(DataError, match="A README or a licence alone"):
        texts("docs/x")
    write("code/requirements.txt", "plain/a.txt", "plain/out/about.json")
    with pytest.warns(DataWarning, match=r"such as code/src/deep/a\.py.*document='file'"):
        assert texts("code") == ["code/requirements.txt"]
    assert texts("plain") == ["plain/a.txt"]
    write("mixed/chats.json", "mixed/notes/a.md")
    with pytest.warns(DataWarning, match=r"such as mixed/notes/a\.md"):
        assert texts("mixed") == ["mixed/chats.json"]


def test_texts_that_end_like_source_files_stay_texts():
    given = ["see main.py", "https://example.invalid/index.html", "what is *.md", "\0*.py"]
    assert texts(given) == given


def test_errors_name_their_cause():
    write("a.json", "a.foo", "a.py", "s/train/a.txt", "s/test/a.txt")
    Path("binary.py").write_bytes(b"abcd\nb\0")
    Path("latin.md").write_bytes("a\n\né".encode("cp1252"))
    Path("pointer.md").write_text("version https://git-lfs.github.com/spec/v1\n")
    for data, document, message in [
        ("a.json", "file", "has records of its own"),
        (["some text"], "paragraph", "has records of its own"),
        ("a.py", "page", "one of 'line', 'paragraph', 'file'"),
        ("a.foo", None, "no known format.*--document"),
        (["a.py", "gone.py"], None, "gone.py does not exist"),
        ("s", None, "only in its subfolders: s/test/a.txt, s/train/a.txt"),
        ("s", "file", "both training and held-out"),
        ("binary.py", None, "line 2: there is a NUL"),
        ("latin.md", None, "line 3: this is not utf-8"),
        ("pointer.md", None, "Git LFS pointer"),
    ]:
        with pytest.raises(DataError, match=message):
            list(open_records(data, document=document).pick(np.arange(1)))


@pytest.mark.parametrize("document", EXPECTED)
def test_both_commands_take_the_option(command, document):
    TOKENIZER.save_pretrained("tokenizer")
    Path("a.txt").write_text(CODE)
    flags, expected = ("--tokenizer", "tokenizer", "--document", document), EXPECTED[document]
    assert command("tokenize", "a.txt", "corpus", *flags)[0] == 0
    assert ids_in(Path("corpus")) == [[*TOKENIZER(text).input_ids, EOS] for text in expected]
    sizes = "--num-samples", len(expected), "--length", 4, "--strategy", "documents"
    assert command("calibration", "build", "a.txt", "set", *flags, *sizes, "--texts")[0] == 0
    assert sorted(calibration.load("set").texts) == sorted(t.rstrip() + "\n" for t in expected)
    assert command("calibration", "check", "set")[0] == 0


@pytest.mark.parametrize("document", ["paragraph", "file"])
def test_a_stopped_run_continues_only_with_the_same_documents(document):
    Path("r").mkdir()
    for number in range(6):
        lines = sentences(np.random.default_rng(number), 9)
        Path(f"r/{number}.md").write_text("".join(f"{line}\n{line}\n\n" for line in lines))
    options = {"document": document, "shard_tokens": 70}
    tokens.tokenize("r", "whole", TOKENIZER, **options)
    sound = Path("r/4.md").read_bytes()
    Path("r/4.md").write_bytes(b"\xff" * 9)
    with pytest.raises(DataError, match="4.md, line 1"):
        tokens.tokenize("r", "parts", TOKENIZER, **options)
    Path("r/4.md").write_bytes(sound)
    with pytest.raises(DataError, match="another document option"):
        tokens.tokenize("r", "parts", TOKENIZER, **options | {"document": "line"})
    tokens.tokenize("r", "parts", TOKENIZER, **options)
    assert contents(Path("parts")) == contents(Path("whole"))
