import hashlib
import json
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.normalizers import Normalizer

from jaxdata import DataError, DataWarning, calibration
from jaxdata.calibration import Data, build
from jaxdata.calibration._encoder import DocumentEncoder
from tests.helpers import DATA, ROOT, assert_good_source, every_row, from_hub
from tests.tiny_tokenizer import BOS, EOS, sentences, tiny_tokenizer

TEXTS = sentences(np.random.default_rng(0), 300, longest=40)
DISTINCT = [f"{first} {second}" for first in TEXTS[:150] for second in TEXTS]
EXPECTED = json.loads((DATA / "calibration/expected.json").read_text())
PLAIN, FRAMED = tiny_tokenizer(), tiny_tokenizer("<bos> $A <eos>")


def ids_of(*arguments, **options):
    return every_row(build(*arguments, **options))["input_ids"].tolist()


def joined(texts, tokenizer=PLAIN, separator="\n"):
    cleaned = [text.rstrip() + separator for text in texts if text and text.strip()]
    return [id for text in cleaned for id in tokenizer(text).input_ids]


def text_of(data, **options):
    """The first document, through a strategy that keeps it whole."""
    row = build(data, PLAIN, num_samples=1, length=200, seed=None, strategy="documents", **options)
    return PLAIN.decode(row[0]["input_ids"][row[0]["attention_mask"] == 1])


@pytest.mark.hub
def test_the_originals_rows():
    gpt2 = from_hub(transformers.AutoTokenizer.from_pretrained, EXPECTED["tokenizer"])
    small, large = dict(EXPECTED["small"]), dict(EXPECTED["wikitext2_valid"])
    texts, rows, checksum = small.pop("texts"), small.pop("input_ids"), large.popitem()[1]
    assert ids_of(texts, EXPECTED["tokenizer"], seed=None, **small) == rows
    if (path := ROOT.parent / "shared/real/wikitext2_valid.txt").exists():
        assert build(path, gpt2, seed=None, **large).checksum == checksum


@given(
    texts=st.lists(st.none() | st.text("ab \n\té🙂", max_size=30), max_size=20),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 9)),
    tokenizer=st.sampled_from([PLAIN, FRAMED]),
    separator=st.sampled_from(["\n", "\n\n", "", "<eos>"]),
)
def test_concat_is_everything_tokenized_and_cut(texts, shape, tokenizer, separator):
    expected, needed = joined(texts, tokenizer, separator), shape[0] * shape[1]
    options = {"num_samples": shape[0], "length": shape[1], "seed": None, "separator": separator}
    if len(expected) < needed:
        with pytest.raises(DataError, match=f"{len(expected)} tokens, and .* need {needed}"):
            build(texts, tokenizer, **options)
    else:
        assert ids_of(texts, tokenizer, **options) == np.reshape(expected[:needed], shape).tolist()


def test_checksums():
    size = len(joined(["a", "b"]))
    one, two = (
        build(t, FRAMED, num_samples=1, length=size + 1, seed=None) for t in (["a\nb"], ["a ", "b"])
    )
    assert one.text_checksum == two.text_checksum == hashlib.sha256(b"a\nb\n").hexdigest()
    assert one.checksum == hashlib.sha256(one[0]["input_ids"].tobytes()).hexdigest() != two.checksum


@pytest.mark.parametrize("strategy", ["concat", "windows", "documents"])
def test_is_a_source_of_int32(strategy):
    rows = build(TEXTS, PLAIN, num_samples=7, length=16, strategy=strategy)
    assert_good_source(rows)
    assert {(each.shape, each.dtype.name) for each in every_row(rows).values()} == {
        ((7, 16), "int32")
    }
    assert not rows.blank["attention_mask"].any()
    assert (
        rows.checksum
        != build(TEXTS, PLAIN, num_samples=7, length=16, strategy=strategy, seed=1).checksum
    )


@pytest.mark.parametrize("tokenizer", [PLAIN, FRAMED])
def test_documents_are_padded_and_cut_as_transformers_does(tokenizer):
    rows = build(TEXTS, tokenizer, num_samples=30, length=24, seed=None, strategy="documents")
    oracle = tiny_tokenizer("<bos> $A <eos>" if tokenizer is FRAMED else None)
    oracle.pad_token = "<eos>"
    texts = [text + "\n" for text in TEXTS[:30]]
    expected = oracle(texts, padding="max_length", truncation=True, max_length=24)
    for key, values in every_row(rows).items():
        assert values.tolist() == expected[key]
    cut = sum(len(tokenizer(text).input_ids) > 24 for text in texts)
    assert 0 < rows.recipe["data"][0]["cut"] == cut < 30
    # That call left the tokenizer set to pad and cut.
    assert ids_of(TEXTS, oracle, length=8) == ids_of(TEXTS, tokenizer, length=8)


@pytest.mark.parametrize("texts", [TEXTS, [" ".join(TEXTS)]], ids=["many", "one long"])
@pytest.mark.parametrize("tokenizer", [PLAIN, FRAMED])
def test_windows_are_spread_over_the_joined_text(texts, tokenizer):
    whole = np.lib.stride_tricks.sliding_window_view(joined(texts, tokenizer), 40)
    rows = ids_of(texts, tokenizer, num_samples=100, length=40, strategy="windows")
    starts = [np.flatnonzero((whole == row).all(1))[0] for row in rows]
    assert np.histogram(starts, 4, (0, len(whole)))[0].min() >= 12


@pytest.mark.parametrize("characters_a_token", [0.01, 3, 1000])
@pytest.mark.parametrize("min_length", [1, 12])
def test_windows_do_not_depend_on_what_is_tokenized_ahead(
    monkeypatch, characters_a_token, min_length
):
    def windows():
        options = {"num_samples": 60, "length": 200, "min_length": min_length}
        rows = build(TEXTS * 4, FRAMED, strategy="windows", **options)
        return rows.recipe, rows.texts

    monkeypatch.setattr(DocumentEncoder, "characters_a_token", characters_a_token)
    found = windows()
    monkeypatch.setattr(DocumentEncoder, "prepare", lambda *_: None)
    assert found == windows()


def test_windows_do_not_copy_a_long_document():
    text = " ".join(TEXTS).encode("ascii", "ignore").decode() * 200
    tracemalloc.start()
    try:
        build([text], PLAIN, num_samples=100, length=16, strategy="windows")
        assert tracemalloc.get_traced_memory()[1] < 10 * len(text)
    finally:
        tracemalloc.stop()


def test_windows_of_very_long_tokens():
    words = [letter * 50 for letter in "abcdefg"]
    vocabulary = {word: number for number, word in enumerate([*words, "?"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    rows = ids_of([" ".join(words * 1500)], backend, num_samples=4, length=1000, strategy="windows")
    assert (np.diff(rows) % 7 == 1).all()


def test_a_bad_document_outside_the_windows_is_no_error(monkeypatch):
    monkeypatch.setattr(DocumentEncoder, "characters_a_token", 1000)  # All that follows is tried.
    options = {"num_samples": 1, "length": 10, "strategy": "windows"}
    expected = ids_of([*TEXTS, "a"], PLAIN, **options)
    assert ids_of([*TEXTS, "\ud83d"], PLAIN, **options) == expected


def test_windows_of_barely_enough_text():
    whole = joined(TEXTS[:3])
    assert ids_of(TEXTS[:3], PLAIN, num_samples=1, length=len(whole), strategy="windows") == [whole]
    with pytest.raises(DataError, match=f"{len(whole)} tokens in a row, .* needs {len(whole) + 1}"):
        build(TEXTS[:3], PLAIN, length=len(whole) + 1, strategy="windows")
    for texts in TEXTS[:3], [" ".join(TEXTS[:3])]:
        with pytest.warns(DataWarning, match="mostly repeat each other"):
            build(texts, PLAIN, length=10, strategy="windows")


@pytest.mark.parametrize("strategy", ["concat", "windows", "documents"])
@pytest.mark.parametrize("min_length", [5, 10])
@pytest.mark.filterwarnings("ignore:.*rows differ")
def test_short_documents_are_passed_over(strategy, min_length):
    texts = ["no", "cat " * 30] * 50
    rows = ids_of(texts, PLAIN, num_samples=20, length=10, strategy=strategy, min_length=min_length)
    assert not any("no" in PLAIN.decode(row) for row in rows)


def test_windows_within_one_document():
    rows = ids_of(TEXTS, PLAIN, num_samples=40, length=20, strategy="windows", min_length=20)
    documents = [str(joined([text]))[1:-1] for text in TEXTS]
    places = [max(document.find(str(row)[1:-1]) for document in documents) for row in rows]
    assert min(places) >= 0
    assert len(set(places)) > 10


@pytest.mark.parametrize("strategy", ["concat", "windows", "documents"])
@pytest.mark.parametrize("tokenizer", [PLAIN, tiny_tokenizer("<bos> $A")])
def test_bos_once_a_row(strategy, tokenizer):
    options = {"num_samples": 9, "strategy": strategy}
    rows = ids_of(TEXTS, tokenizer, length=33, bos="row", **options)
    assert rows == [[BOS, *row] for row in ids_of(TEXTS, PLAIN, length=32, **options)]


@pytest.mark.parametrize("strategy", ["concat", "windows", "documents"])
@pytest.mark.parametrize("texts", [DISTINCT, [" ".join(TEXTS * 10)] * 30], ids=["many", "long"])
@pytest.mark.filterwarnings("ignore:.*(padding|rows differ)")
def test_tokenizes_little_more_than_it_needs(strategy, texts):
    seen = []

    class Watcher:
        def normalize(self, text):
            seen.append(text.normalized)

    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = Normalizer.custom(Watcher())
    rows = build(texts, tokenizer, num_samples=8, length=4096, strategy=strategy)
    tokenized = sum(map(len, PLAIN.backend_tokenizer.encode_batch_fast(seen)))
    most = 1.1 if len(texts) > 30 and strategy == "concat" else 3
    assert 1 <= tokenized / every_row(rows)["attention_mask"].sum() < most


def test_fields_templates_and_functions():
    data = [{"q": "{a}", "a.b": 7, "text": "plain", "body": "other"}]
    assert text_of(data) == "plain\n"
    assert text_of(data, field="body") == "other\n"
    assert text_of(data, template="{{{q}}}: {a.b}") == "{{a}}: 7\n"
    assert text_of(data, fields=["body", "q"]) == "other {a}\n"
    assert text_of(data, fields=["body", "q"], template="{field2}/{field1}") == "{a}/other\n"
    assert text_of(data, text=lambda record: record["body"].upper()) == "OTHER\n"


def test_a_null_field_is_never_the_word_none():
    data = [{"q": None, "a": None}, {"q": "cat", "a": None}]
    with pytest.warns(DataWarning, match="record 2: the field 'a' is null"):
        assert text_of(data, template="{q}={a}") == "cat=\n"
    with pytest.raises(DataError, match="0 tokens.* 2 because the field 'a' is null"):
        build(data, PLAIN, field="a")


def test_chats_go_through_the_template_with_one_bos():
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dogs"}]
    expected = FRAMED.apply_chat_template(chat, return_dict=False)
    shared = [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "dogs"}]
    for record in {"messages": chat}, {"conversations": shared}, {"messages": json.dumps(chat)}:
        for bos in "document", "row":
            assert ids_of([record], FRAMED, num_samples=1, length=len(expected), bos=bos) == [
                expected
            ]
    assert text_of(["x"], text=lambda _: chat, chat_template="{{ messages[1].content }}") == "dogs"
    with pytest.raises(DataError, match="record 1: .*no default chat template"):
        build([{"messages": chat}], tiny_tokenizer(template=None))


def test_a_bos_that_opens_each_turn_stays():
    tokenizer = tiny_tokenizer(template="{% for m in messages %}<bos>{{ m.content }}{% endfor %}")
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dogs"}]
    turns = tokenizer.apply_chat_template(chat, return_dict=False)
    data, options = [{"messages": chat}] * 2, {"num_samples": 1, "bos": "row"}
    assert ids_of(data, tokenizer, length=2 * len(turns) + 1, **options) == [[BOS, *turns * 2]]
    assert ids_of(data, tokenizer, length=len(turns), strategy="documents", **options) == [turns]


@pytest.mark.parametrize("field", [None, "messages"])
def test_a_table_keeps_chats_beside_texts_and_their_tools(tmp_path, field):
    chat = [{"role": "user", "content": "cat"}]
    record = {"text": None, "messages": chat, "tools": '[{"name": "mat"}]'}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    template = "{{ messages[0].content }} {{ tools[0].name }}"
    assert text_of(tmp_path / "a.parquet", field=field, chat_template=template) == "cat mat"


def test_several_data_sets_keep_their_shares_in_every_prefix():
    data = {Data(["cat " * 9] * 99): 3, Data([{"x": "dogs " * 9}] * 99, field="x"): 1}
    rows = build(data, PLAIN, num_samples=21, length=8)
    is_cat = ["cat" in PLAIN.decode(row) for row in every_row(rows)["input_ids"]]
    assert np.abs(np.cumsum(is_cat) - 0.75 * np.arange(1, 22)).max() <= 1
    assert [part["rows"] for part in rows.recipe["data"]] == [16, 5]


def test_the_registry_takes_new_entries(monkeypatch):
    monkeypatch.setattr(calibration._registry, "_entries", calibration.registered())
    assert [(e.data.data, e.data.options) for e in calibration.registered().values()] == [
        ("Salesforce/wikitext", {"config": "wikitext-103-raw-v1"}),
        ("allenai/c4", {"config": "en"}),
        ("bigcode/the-stack", {"field": "content"}),
    ]
    calibration.register("mine", [{"a": "cat", "b": "mat"}], field="a", title="Mine")
    assert (text_of("mine"), text_of("mine", template="{b}")) == ("cat\n", "mat\n")
    with pytest.raises(DataError, match="registered already"):
        calibration.register("mine", "c4")


def test_pad_id():
    rows = build(["a"], PLAIN, num_samples=1, length=4, strategy="documents", pad_id=9)
    assert rows[0]["input_ids"].tolist() == [*joined(["a"]), 9, 9]
    assert ids_of(["a"], PLAIN, num_samples=1, length=3, strategy="documents")[0][-1] == EOS


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("wikitxt", {}, r"'wikitxt' is not a registered data set \(wikitext, c4, code\)"),
        ([{"a": "x"}], {}, "record 1: there is no field 'text'.*'a'"),
        ([{"a": "x"}], {"template": "{a} {b}"}, "there is no field 'b'.*'a'"),
        ([{"a": "x"}], {"template": "{a.__class__}"}, "there is no field 'a.__class__'"),
        ([{"a": "x"}], {"template": "{a:>999999999}"}, "must name fields"),
        ([{"a": "x"}], {"template": "{a"}, "not valid"),
        ([{"a": "x"}], {"template": "{field2}", "fields": ["a"]}, "fields lists 1"),
        ([{"a": ["x"]}], {"template": "{a}"}, "'a' holds list"),
        ([{"text": 7}], {}, "the field 'text' gives int"),
        ([{"text": [1, 2]}], {}, "the field 'text' gives list"),
        ([{"messages": "[{'role': 'user'}]"}], {}, "record 1: .* is not valid JSON"),
        (["a"], {"field": ""}, "there is no field ''"),
        (["a"], {"fields": {"a", "b"}}, "fields must be a list"),
        (["a"], {"fields": 5}, "fields must be a list"),
        (["a"], {"quoting": "no"}, "quoting must be"),
        ("a.txt", {"encoding": 5}, "no text encoding"),
        (["a"], {"chat_template": ROOT}, "the text of a template"),
        (["a"], {"limit": 10**30}, "too little text"),
        (["a\ud83d"], {}, "half of a character"),
        (["a"], {"text": lambda record: record["b"]}, "the function fails .KeyError"),
        (["a"], {"field": "a", "template": "{a}"}, "Give only one"),
        (["a"], {"strategy": "windows", "seed": None}, "Give a seed"),
        (["a"], {"strategy": "best"}, "must be one of"),
        (["a"], {"bos": "row", "length": 1}, "at least 2"),
        (["a"], {"strategy": "documents"}, "1 documents that give 2 tokens.* need 128 documents"),
        (["a"], {"min_length": 9}, "1 because it has fewer than 9 tokens"),
        (TEXTS, {"limit": 2, "num_samples": 1, "length": 999}, "limit allows 2 documents"),
        ([], {}, "0 tokens"),
        ([], {"strategy": "windows"}, "0 tokens"),
        ({"text": ["a"]}, {}, "a share above 0"),
        ({Data(["a"]): 1, Data(["b"]): 999}, {}, "leave data set 1 with no rows"),
    ],
)
def test_errors_name_their_cause(data, options, message):
    with pytest.raises(DataError, match=message):
        build(data, PLAIN, **options)
