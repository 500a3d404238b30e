import json
import shutil

import numpy as np
import pytest
import tokenizers

from jaxdata import DataError, DataWarning, tokens
from jaxdata._text.vocabulary import vocabulary_fingerprint
from jaxdata.cli.show import show_examples as show
from tests.helpers import write_raw
from tests.tiny_tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def say(role, content):
    return {"role": role, "content": content}


def trained_in(item):
    return [span["text"] for span in item["spans"] if span["trained"]]


@pytest.fixture
def chats(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    turns = [say("user", "a \x1b[2J[red]\ntrained | cat"), say("assistant", "naïve 日本")]
    tokens.tokenize([{"messages": turns}] * 3, tmp_path / "chats", tmp_path / "tokenizer")
    return tmp_path / "chats"


def test_the_margin_marks_what_is_trained_and_text_stays_text(command, chats):
    status, output, errors = command("inspect", chats, "--show", 2)
    document = tokens.load(chats)[0]
    sizes = f"{len(document['input_ids'])} tokens, {document['loss_mask'].sum()} trained"
    assert (status, errors, output.count("example ")) == (0, "", 2)
    assert output.splitlines()[:6] == [
        f"example 0: {sizes}",
        "        | <bos><start>user\\n",
        "        | a \\x1b[2J[red]\\n",
        "        | trained | cat<end>\\n",
        "        | <start>assistant\\n",
        "trained | naïve 日本<end>",
    ]
    items = json.loads(command("inspect", chats, "--show", 9, "--json")[1])
    assert list(map(trained_in, items)) == [["naïve 日本<end>"]] * 3
    text = "".join(span["text"] for span in items[0]["spans"])
    assert text == TOKENIZER.decode(document["input_ids"])


@pytest.mark.filterwarnings("default::jaxdata.errors.DataWarning")
def test_a_lost_or_wrong_tokenizer_is_told(command, chats, tmp_path):
    words = {f"w{number}": number for number in range(400)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words)).save(str(tmp_path / "other.json"))
    status, _, errors = command(
        "inspect", chats, "--show", 1, "--tokenizer", tmp_path / "other.json"
    )
    assert (status, "may not be that of" in errors) == (0, True)
    shutil.rmtree(tmp_path / "tokenizer")
    status, _, errors = command("inspect", chats, "--show", 1)
    assert (status, "give its place with --tokenizer" in errors) == (1, True)
    assert "Add --show" in command("inspect", chats, "--tokenizer", "a")[2]
    with pytest.warns(DataWarning, match="no token with the id 5000"):
        assert "<bos><id 5000><eos>" in show(tokens.from_arrays([[0, 1, 5000, 0]]), 1, TOKENIZER)


def test_a_recorded_vocabulary_decides_whatever_the_name():
    corpus, other = tokens.from_arrays([[5, 6]]), tiny_tokenizer()
    other.add_tokens(["more"])
    vocabulary = vocabulary_fingerprint(TOKENIZER.backend_tokenizer)
    corpus.tokenizer = {"name": "elsewhere", "vocabulary": vocabulary}
    show(corpus, 1, tiny_tokenizer(template=None))
    with pytest.warns(DataWarning, match="another vocabulary"):
        show(corpus, 1, other)


def test_pairs_show_both_sides(tmp_path):
    pair = {"prompt": "the cat", "chosen": " sat", "rejected": " ran"}
    corpus = tokens.load(tokens.tokenize([pair] * 2, tmp_path, TOKENIZER))
    items = json.loads(show(corpus, 1, TOKENIZER, True))
    assert [(item["side"], trained_in(item)) for item in items] == [
        ("chosen", [" sat<eos>"]),
        ("rejected", [" ran<eos>"]),
    ]
    with pytest.warns(DataWarning, match="names no tokenizer"):
        assert "pair 0, rejected: " in show(corpus, 1)


def test_shifted_and_packed_examples_and_ids_with_no_tokenizer():
    example = {"input_ids": [5, 6, 7, 8, 9], "attention_mask": [1, 1, 1, 2, 2]}
    with pytest.warns(DataWarning, match="names no tokenizer"):
        text = show(tokens.from_arrays([example | {"labels": [5, -100, 7, 8, 9]}]), 1)
    assert text.splitlines() == [
        "example 0: 5 tokens, 2 trained",
        "        | 5 6",
        "trained | 7",
        "        + sequence 1",
        "        | 8",
        "trained | 9",
    ]


def test_a_space_that_a_decoder_strips_from_a_first_word_is_kept():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}))
    backend.decoder = tokenizers.decoders.Metaspace()
    (item,) = json.loads(show(tokens.from_arrays([[0, 1]]), 1, backend, True))
    assert [span["text"] for span in item["spans"]] == ["a", " b"]


@pytest.mark.parametrize("size", [1000, 200_000])
@pytest.mark.parametrize("is_masked", [False, True])
def test_what_is_left_out_of_a_long_document_is_counted(tmp_path, size, is_masked):
    path = write_raw(tmp_path / "input_ids.bin", np.arange(size) % 200 + 100)
    if is_masked:
        write_raw(
            tmp_path / "loss_mask.bin", np.arange(size) // 50 % 2 * (np.arange(size) % 7 > 0), "u1"
        )
    (item,) = json.loads(show(tokens.load(path), 1, TOKENIZER, True))
    assert item["tokens"] == sum(span["tokens"] for span in item["spans"]) == size
    text = show(tokens.load(path), 1, TOKENIZER)
    assert "tokens not shown" in text
    assert len(text) < 4000


def test_a_dry_run_shows_the_same_and_writes_nothing(command, chats, tmp_path):
    turns = [say("user", "a \x1b[2J[red]\ntrained | cat"), say("assistant", "naïve 日本")]
    (data := tmp_path / "in.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 1000 + "{")
    arguments = data, tmp_path / "new", "--tokenizer", tmp_path / "tokenizer", "--show", 2
    status, output, errors = command("tokenize", *arguments, "--dry-run")
    assert (status, errors, (tmp_path / "new").exists()) == (0, "", False)
    assert output.startswith(command("inspect", chats, "--show", 2)[1])
    assert "from the first 1,000 of the records" in output


def test_a_trial_corpus_is_not_taken_for_the_whole(tmp_path):
    texts = ["a cat"] * 5
    assert tokens.tokenize(texts, tmp_path, TOKENIZER, limit=2).records == 2
    assert tokens.tokenize(texts, tmp_path, TOKENIZER, limit=2).records == 2
    with pytest.raises(DataError, match="another limit option"):
        tokens.tokenize(texts, tmp_path, TOKENIZER)
