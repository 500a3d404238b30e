import json

import numpy as np
import pyarrow.parquet
import pytest

from jaxdata import DataError, DataWarning, tokens
from tests.tiny_tokenizer import read_corpus, tiny_tokenizer

TASKS = [
    {"instruction": "the cat", "instances": [{"input": "a mat", "output": " yes"}]},
    {"instruction": "dogs", "instances": [{"input": "", "output": " no"}]},
]
FIELDS = {"prompt": "{instruction}\n{instances.0.input}", "completion": "instances.0.output"}
FLAT = [
    {"prompt": "the cat\na mat", "completion": " yes"},
    {"prompt": "dogs\n", "completion": " no"},
]


def test_paths_and_templates_give_what_flat_records_do(tmp_path, command):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.json").write_text(json.dumps(TASKS))
    tokens.tokenize(FLAT, tmp_path / "flat", tiny_tokenizer())
    options = [f"--field={role}={name}".replace("\n", "\\n") for role, name in FIELDS.items()]
    arguments = tmp_path / "a.json", tmp_path / "out", "--tokenizer", tmp_path / "tokenizer"
    assert command("tokenize", *arguments, *options)[::2] == (0, "")
    assert read_corpus(tmp_path / "out") == read_corpus(tmp_path / "flat")


def test_a_path_past_a_lists_end_is_null_and_a_wrong_one_an_error(tmp_path):
    records = [*TASKS, {"instruction": "far", "instances": []}]
    with pytest.warns(DataWarning) as caught:
        result = tokens.tokenize(records, tmp_path / "a", tiny_tokenizer(), field=FIELDS)
    assert (result.records, sum(result.skipped.values())) == (2, 1)
    assert "'instances.0.input' is null" in str(caught[0].message)
    with pytest.raises(DataError, match="no field 'instances.0.answer'"):
        tokens.tokenize(TASKS, tmp_path / "b", tiny_tokenizer(), field="instances.0.answer")


def test_tables_on_the_command_line_and_advice_in_flags(tmp_path, command):
    tiny_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.tsv").write_text('text\tid\n"cat\t1\n')
    arguments = tmp_path / "a.tsv", tmp_path / "out", "--tokenizer", tmp_path / "tokenizer.json"
    assert "(--eos-id)" in command("tokenize", *arguments, "--no-quoting")[2]
    assert command("tokenize", *arguments, "--no-quoting", "--eos-id", 0)[0] == 0
    assert tiny_tokenizer().decode(read_corpus(tmp_path / "out")[0][0]) == '"cat<eos>'


def text_in(folder):
    return [tiny_tokenizer().decode(ids) for ids, _ in read_corpus(folder)]


def test_a_prompt_keeps_its_fixed_words_and_its_fields_count_as_used(tmp_path):
    records = [{"system": "", "Context": {"n": np.int64(7)}, "a": "mat"}] * 2
    records[1] = {"system": "dogs", "Context": {"n": ""}, "a": "mat"}
    field = {"prompt": "{system}:{context.n}", "completion": "a"}
    tokens.tokenize(records, tmp_path / "chat", tiny_tokenizer(), field=field, chat=True)
    assert [text.count("dogs") for text in text_in(tmp_path / "chat")] == [0, 1]
    assert ":7<end>" in text_in(tmp_path / "chat")[0]
    tokens.tokenize(
        records[:1], tmp_path / "a", tiny_tokenizer(), field=field | {"prompt": "Q:{system}"}
    )
    assert text_in(tmp_path / "a") == ["Q:mat<eos>"]


def test_a_template_with_an_equals_sign_and_a_parquet_map(tmp_path, command):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    column = pyarrow.array([[("en", "cat")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    pyarrow.parquet.write_table(pyarrow.table({"m": column}), tmp_path / "a.parquet")
    arguments = tmp_path / "a.parquet", tmp_path / "out", "--tokenizer", tmp_path / "tokenizer"
    assert command("tokenize", *arguments, "--field", "{m.en} = a")[0] == 0
    assert text_in(tmp_path / "out") == ["cat = a<eos>"]
