"""Options that mean the same are spelled the same, and work wherever they apply."""

import json

import pytest

from jaxdata import DataError, calibration, tokens
from tests.helpers import documents_of, every_row
from tests.tiny_tokenizer import CHATML, contents, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
RECORDS = [{"q": "a cat", "a": "the {dog}"}] * 9
SPELLINGS = [
    {"field": "{q} {{{a}}}"},
    {"template": "{q} {{{a}}}"},
    {"template": "{field1} {{{field2}}}", "fields": ["q", "a"]},
]


def built(data, tokenizer=TOKENIZER, **options):
    rows = calibration.build(
        data, tokenizer, num_samples=1, length=64, strategy="documents", **options
    )
    return rows, every_row(rows)["input_ids"][0, every_row(rows)["attention_mask"][0] > 0].tolist()


def test_tokenize_and_build_take_each_spelling_of_a_template(tmp_path):
    expected = built(["a cat {the {dog}}"])[1]
    plain = tokens.tokenize(["a cat {the {dog}}"] * 9, tmp_path / "plain", TOKENIZER)
    for number, spelling in enumerate(SPELLINGS):
        assert built(RECORDS, **spelling)[1] == expected
        result = tokens.tokenize(RECORDS, tmp_path / str(number), TOKENIZER, **spelling)
        assert documents_of(tokens.load(result)) == documents_of(tokens.load(plain))
        assert contents(tmp_path / str(number)) == contents(tmp_path / "0")
    with pytest.raises(DataError, match="Give only one"):
        tokens.tokenize(RECORDS, tmp_path / "both", TOKENIZER, field="q", template="{a}")


@pytest.mark.parametrize(
    "flags",
    [["--field", "{q} {a}"], ["--template", "{q} {a}"], ["--field", "q", "--field", "a"]],
)
def test_both_commands_take_each_spelling(tmp_path, command, flags):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    (data := tmp_path / "a.json").write_text(json.dumps([{"q": "a cat", "a": "<eos> dog"}]))
    flags = [*flags, "--tokenizer", tmp_path / "tokenizer", "--parse-special-tokens"]
    assert command("tokenize", data, tmp_path / "corpus", *flags)[0] == 0
    sizes = "--num-samples", 1, "--length", 64, "--strategy", "documents", "--separator", ""
    assert command("calibration", "build", data, tmp_path / "set", *flags, *sizes)[0] == 0
    expected = TOKENIZER("a cat <eos> dog")["input_ids"]
    assert documents_of(tokens.load(tmp_path / "corpus"))[0][:-1] == expected
    assert calibration.load(tmp_path / "set")[0]["input_ids"].tolist()[: len(expected)] == expected


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("parse", [None, False, True])
def test_build_reads_special_tokens_as_it_is_told_or_else_as_the_tokenizer_does(parse, splits):
    tokenizer, text = tiny_tokenizer(), "a <eos> cat"
    tokenizer.split_special_tokens = tokenizer.backend_tokenizer.encode_special_tokens = splits
    rows, ids = built([text], tokenizer, parse_special_tokens=parse, separator="")
    again = calibration.rebuild(
        json.loads(json.dumps(rows.recipe)), data=[text], tokenizer=tokenizer
    )
    assert again.checksum == rows.checksum
    split = splits if parse is None else not parse
    assert ids == tokenizer(text, split_special_tokens=split)["input_ids"]
    assert (tokenizer.eos_token_id in ids) != split


@pytest.mark.parametrize("parse", [False, True])
def test_build_and_tokenize_agree_on_special_tokens_in_a_chat(tmp_path, parse):
    turns = [("user", "a <end> cat"), ("assistant", "a dog")]
    chats = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    options = {"chat_template": CHATML, "parse_special_tokens": parse}
    ids = built(chats, **options)[1]
    assert [ids] == documents_of(
        tokens.load(tokens.tokenize(chats, tmp_path, TOKENIZER, **options))
    )
    assert ids.count(TOKENIZER.convert_tokens_to_ids("<end>")) == 2 + parse
