"""Tables with a title above their header, and the folders of `save_to_disk`."""

import datasets
import numpy as np
import pytest

from jaxdata import DataError, DataWarning, calibration, tokens
from jaxdata._text.records.opening import open_records
from tests.helpers import assert_same, documents_of, every_row
from tests.tiny_tokenizer import sentences, tiny_tokenizer

ROWS = [{"text": text, "n": n} for n, text in enumerate(sentences(np.random.default_rng(0), 600))]


def fields_of(data, **options):
    return [record.fields for record in open_records(data, **options).read()]


def table(folder, content):
    (folder / "a.csv").write_text(content)
    return folder / "a.csv"


@pytest.mark.parametrize(
    "content",
    [
        "Export of March,\n,\n{0},note\na,b\n",
        "Report,\n{0},note\na,b\n",
        "\nExport of March\n\n\n{0},note\na,b\n",
        '"Export, March";\n;\n{0};note\na;b\n',
        "Export, March\n\n{0}\tnote\na\tb\n",
        "# Exported: 2025-04-15\n{0},note\na,b\n",
        "sep=;\nExport of March;\n{0};note\na;b\n",
    ],
)
@pytest.mark.parametrize("name", ["text", "Review body"])
def test_a_title_is_passed_over(tmp_path, content, name):
    content = content.format(name)
    (record,) = open_records(table(tmp_path, content)).read()
    assert record.fields == {name: "a", "note": "b"}
    assert record.number == content.count("\n")


def test_a_title_above_one_column_or_with_a_comma(tmp_path):
    assert fields_of(table(tmp_path, "Export of March\n\ntext\na, b\n")) == [{"text": "a, b"}]
    assert fields_of(table(tmp_path, "Export, March\n\nid,text\n1,a\n")) == [
        {"id": "1", "text": "a"}
    ]


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("review\ngood, thanks\nbad, sorry\n", {"review": "good, thanks"}),
        ("review\n\ngood, thanks\n\nbad, sorry\n", {"review": "good, thanks"}),
        (",body\nfoo,bar\nbaz,qux\n", {"": "foo", "body": "bar"}),
        ("word\ntext\nprompt\n", {"word": "text"}),
        ("text,\nhello,\n\nprompt,\n", {"text": "hello"}),
        ('body\n"A table:\n\nid,text\n1,a"\n', {"body": "A table:\n\nid,text\n1,a"}),
    ],
)
def test_a_header_is_not_taken_for_a_title(tmp_path, content, first):
    assert fields_of(table(tmp_path, content))[0] == first


def test_doubt_and_longer_titles_are_told(tmp_path):
    with pytest.warns(DataWarning, match="line 4 is taken for the header.*'Export,'"):
        assert len(fields_of(table(tmp_path, "Export,\nBy:,Ann\n,\nid,text\n1,a\n"))) == 1
    with pytest.warns(DataWarning, match="'Export', is taken for the header.*title"):
        assert len(fields_of(table(tmp_path, "Export\nkey,body\n1,a\n"))) == 2
    with pytest.raises(DataError, match="If line 1 is a title"):
        fields_of(table(tmp_path, "Made,today\nkey,body,more\n1,a,b\n"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    parts = {"train": ROWS, "test": ROWS[:3]}
    both = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    both.save_to_disk(folder, num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(folder / "train").map(lambda row: {"text": "cached"})
    return folder


def test_saved_rows_however_they_are_named(saved):
    for name in ("", "dataset_dict.json", "train", "train/*", "train/state.json", "tr*/*.json"):
        assert fields_of(saved / name) == ROWS
    assert fields_of(str(saved), split="test") == ROWS[:3]
    records, ordinals = open_records(saved), [0, 199, 200, 599]
    assert records.count == len(ROWS)
    assert [each.fields for each in records.pick(np.array(ordinals))] == [ROWS[i] for i in ordinals]
    with pytest.raises(DataError, match="Choose among: train, test"):
        open_records(saved, split="dev")
    with pytest.raises(DataError, match="split is also for a DatasetDict"):
        open_records(saved / "train", split="test")
    with pytest.raises(DataError, match="give the folder"):
        open_records(min(saved.rglob("*.arrow")))


def test_tokenize_and_calibration_read_a_saved_dataset_as_its_rows(saved, tmp_path):
    tokenizer = tiny_tokenizer()
    made = [tokens.tokenize(d, tmp_path / k, tokenizer) for k, d in {"a": saved, "b": ROWS}.items()]
    assert documents_of(tokens.load(made[0])) == documents_of(tokens.load(made[1]))
    sets = [calibration.build(d, tokenizer, num_samples=4, length=16) for d in (saved, ROWS)]
    assert_same(every_row(sets[0]), every_row(sets[1]))


def test_json_features_come_as_the_dataset_gives_them(tmp_path):
    turn = {"role": datasets.Value("string"), "content": datasets.Json()}
    features = datasets.Features({"messages": datasets.List(turn), "tools": datasets.Json()})
    turns = [{"role": "user", "content": "Hi"}, {"role": "tool", "content": [{"a": 1}]}]
    rows = [{"messages": turns, "tools": [{"name": "f"}]}]
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path)
    assert fields_of(tmp_path) == list(datasets.load_from_disk(tmp_path)) == rows


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("body,kind\r\r\nWhat is it,question\r\r\nThat,answer\r\r\n", 2),
        ("review text\nQuestion\nfoo\n", 2),
        ("word\nalpha\n\ntext\nbeta\n", 3),
    ],
)
def test_a_row_with_a_usual_word_is_no_header(tmp_path, content, rows):
    assert len(fields_of(table(tmp_path, content))) == rows
