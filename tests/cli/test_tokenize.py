import json

import pytest

from tests.tiny_tokenizer import CHATML, EOS, ids_in, tiny_tokenizer


@pytest.fixture
def tokenize(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer(template=None).save_pretrained("tiny")
    (tmp_path / "a.csv").write_text("q;a\nthe cat;yes\n;\nthe mat;no\n")
    return lambda *arguments: command("tokenize", *arguments, "--tokenizer", "tiny")


@pytest.mark.filterwarnings("default::jaxdata.errors.DataWarning")
def test_text_from_several_files(tokenize, tmp_path):
    status, out, errors = tokenize("a.csv", "a.csv", "out", "--field", "q")
    assert status == 0
    assert "documents  4\n" in out
    assert "skipped    2\n" in out
    assert "warning: Records were skipped: 2 blank" in errors
    assert "a.csv, line 3" in errors
    expected = tiny_tokenizer()(["the cat", "the mat"] * 2)["input_ids"]
    assert ids_in(tmp_path / "out") == [[*ids, EOS] for ids in expected]


def test_a_part_of_a_chat_corpus(tokenize, tmp_path):
    (tmp_path / "chat.jinja").write_text(CHATML, "utf-8-sig", newline="\r\n")
    options = "--field prompt=q --field completion=a --chat --chat-template chat.jinja"
    status, out, _ = tokenize("a.csv", "out", *options.split(), "--shard", "0/2", "--json")
    assert (status, json.loads(out)["kind"], json.loads(out)["records"]) == (0, "examples", 1)
    messages = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "yes"}]
    assert ids_in(tmp_path / "out") == [tiny_tokenizer().apply_chat_template(messages)["input_ids"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.csv out", "Its fields are: 'q', 'a'."),
        ("b.csv out", "b.csv does not exist"),
        ("a.csv out --shard 1", "--shard must be I/N"),
        ("a.csv out --shard 4/4", "Parts count from 0"),
        ("a.csv out --field prompt=q --field prompt=a", "two fields for prompt"),
    ],
)
def test_mistakes_leave_nothing_behind(tokenize, tmp_path, arguments, message):
    status, _, errors = tokenize(*arguments.split())
    assert status == 1
    assert message in errors
    assert not (tmp_path / "out").exists()
