"""Plain text: the ids, the files, and what `load` makes of them."""

import hashlib
import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, tokens
from jaxdata.errors import DataWarning
from jaxdata.tokens._tokenize.tokenizer import TextTokenizer
from tests.helpers import DATA, documents_of, from_hub, run_python
from tests.sizes import shrink
from tests.tiny_tokenizer import (
    BOS,
    EOS,
    contents,
    ids_in,
    read_shard,
    sentences,
    tiny_tokenizer,
)

TEXTS = sentences(np.random.default_rng(0), 60)
EXAMPLES = [{"prompt": text, "completion": " yes"} for text in TEXTS]


@given(
    texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=12),
    frame=st.sampled_from([None, "<bos> $A", "<bos> $A <eos>"]),
    shard_tokens=st.integers(1, 80),
    batch=st.integers(1, 500),
)
def test_ids_are_those_of_transformers(tmp_path_factory, texts, frame, shard_tokens, batch):
    folder, tokenizer = tmp_path_factory.mktemp("corpus"), tiny_tokenizer(frame)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, batch_characters=batch)
        result = tokens.tokenize(texts, folder, tokenizer, shard_tokens=shard_tokens)
    expected = tokenizer(texts, split_special_tokens=True)["input_ids"]
    expected = [ids if ids[-1] == EOS else [*ids, EOS] for ids in expected]
    shards = [[]]
    for ids in expected:
        if sum(map(len, shards[-1])) >= shard_tokens:
            shards.append([])
        shards[-1].append(ids)
    assert [[ids for ids, _ in read_shard(path)] for path in sorted(folder.glob("*.idx"))] == shards
    corpus = tokens.load(result)
    assert (documents_of(corpus), corpus.eos_id) == (expected, EOS)
    assert (result.records, result.tokens) == (len(texts), sum(map(len, expected)))


def test_special_tokens_in_text_stay_text(tmp_path):
    tokenizer, text = tiny_tokenizer("<bos> $A"), "<bos>the<eos>cat<eos>"
    tokens.tokenize([text], tmp_path / "text", tokenizer)
    (ids,) = ids_in(tmp_path / "text")
    assert min(ids[1:-1]) > 3
    assert tokenizer.decode(ids[1:-1]) == text
    tokens.tokenize([text], tmp_path / "parsed", tokenizer, parse_special_tokens=True)
    (ids,) = ids_in(tmp_path / "parsed")
    assert [each for each in ids if each < 4] == [BOS, EOS, EOS]


@pytest.mark.parametrize("parse_special_tokens", [False, True])
def test_a_unigram_model_keeps_its_exact_scores(parse_special_tokens):
    scores = (-20 * np.random.default_rng(0).random(200, np.float32)).tolist()
    pieces = [(str(number), score) for number, score in enumerate(scores)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    own = TextTokenizer(backend, 1, parse_special_tokens)
    for each in own, pickle.loads(pickle.dumps(own)):
        for copy in each.for_text, each.for_chats, each.for_escaped_chats:
            assert [score for _, score in json.loads(copy.to_str())["model"]["vocab"]] == scores
    assert own.fingerprint == "a1f853aa8f51ca197a89805340e47263"  # Stored manifests hold it.


@pytest.mark.hub
def test_t5_breaks_ties_as_in_transformers(tmp_path):
    tokenizer = from_hub(transformers.AutoTokenizer.from_pretrained, "google-t5/t5-small")
    texts = [sign * count for sign in "-_.=" for count in range(1, 60)]
    tokens.tokenize(texts, tmp_path, tokenizer)
    assert ids_in(tmp_path) == tokenizer(texts).input_ids


def test_a_unigram_model_does_not_find_special_tokens_itself(tmp_path):
    pieces = [("</s>", 0.0), ("<unk>", 0.0), *[(letter, -5.0) for letter in "</s>"]]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 1))
    backend.add_special_tokens(["</s>", "<unk>"])
    backend.add_tokens(["new"])
    tokens.tokenize(["</s>?new"], tmp_path / "text", backend, eos_id=0)
    assert ids_in(tmp_path / "text") == [[2, 3, 4, 5, 1, 6, 0]]
    messages = [{"role": "user", "content": "</s>"}, {"role": "assistant", "content": "s"}]
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    data = [{"messages": messages}]
    tokens.tokenize(data, tmp_path / "chat", backend, eos_id=0, chat_template=template)
    assert ids_in(tmp_path / "chat") == [[2, 3, 4, 5, 0, 4, 0]]


def test_stored_truncation_padding_and_dropout_are_off(tmp_path):
    tokenizer = tiny_tokenizer()
    expected = [[*ids, EOS] for ids in tokenizer(TEXTS)["input_ids"]]
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(3)
    backend.enable_padding(length=40)
    backend.model.dropout = 0.9
    before = backend.to_str()
    tokens.tokenize(TEXTS, tmp_path, tokenizer)
    assert ids_in(tmp_path) == expected
    assert backend.to_str() == before


@pytest.mark.parametrize(("largest", "dtype"), [(65_535, "uint16"), (65_536, "int32")])
def test_the_largest_id_decides_the_dtype(tmp_path, largest, dtype):
    vocabulary = {f"w{number}": number for number in range(largest + 1)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w1"))
    tokens.tokenize([f"w{largest}"], tmp_path, backend, eos_id=0)
    assert ids_in(tmp_path) == [[largest, 0]]
    assert tokens.load(tmp_path).tokens.dtype == dtype


def test_tokenizers_on_disk_and_their_code_is_not_run(tmp_path):
    saved = tmp_path / "saved"
    tiny_tokenizer().save_pretrained(saved)
    tokens.tokenize(TEXTS, tmp_path / "a", saved)
    tokens.tokenize(TEXTS, tmp_path / "b", saved / "tokenizer.json", eos_id=EOS)
    assert ids_in(tmp_path / "a") == ids_in(tmp_path / "b")
    with pytest.raises(DataError, match="names no end-of-text token"):
        tokens.tokenize(TEXTS, tmp_path / "c", saved / "tokenizer.json")

    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (saved / "tokenizer_config.json").write_text(json.dumps(config))
    (saved / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(DataError, match="cannot be loaded"):
        tokens.tokenize(TEXTS, tmp_path / "d", saved)
    assert not (tmp_path / "ran").exists()


def test_skipped_records_are_counted(tmp_path):
    data = ["cat", None, {"text": None}, " \n", "", "mat"]
    with pytest.warns(DataWarning, match="4 blank or null. One is at The list, record 2"):
        result = tokens.tokenize(data, tmp_path, tiny_tokenizer())
    assert (result.records, result.skipped) == (2, {"blank or null": 4})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "holds no records"),
        (["", " "], {}, "nothing to tokenize: its records are 2 blank"),
        ([{"body": "a", "id": 1}], {}, "record 1: .*usual fields.*'body', 'id'"),
        ([{"body": "a"}], {"field": "content"}, "no field 'content'.*'body'"),
        (["a"], {"field": {"answer": "text"}}, "field names the roles"),
        (["a", "cut \ud83d"], {}, "record 2: .*half of a character"),
        (["a"], {"shard": (2, 2)}, "no shard 2/2"),
        (["a"], {"eos_id": 5000}, "ids end at"),
        ([{"messages": None}], {}, "read as examples, from 'messages'"),
        (["a"], {"chat_template": "{{ 1 }}"}, "chat_template needs prompts"),
        (EXAMPLES, {"chat_template": "{{ 1 }}"}, "record 1: .*not used.*--chat"),
        (["a"], {"chat": True}, "plain text"),
        (["a"], {"chat_template": "chatml"}, "Jinja source"),
    ],
)
def test_bad_input(tmp_path, data, options, message):
    with pytest.raises(DataError, match=message):
        tokens.tokenize(data, tmp_path, tiny_tokenizer(), **options)


def test_memory_stays_flat(tmp_path, monkeypatch):
    shrink(monkeypatch, batch_characters=20_000)
    tokenizer, text, peaks = tiny_tokenizer(), " ".join(TEXTS), []
    for count in (1, 100, 800):  # The first run pays for imports.
        tracemalloc.start()
        tokens.tokenize((f"{i} {text}" for i in range(count)), tmp_path / str(count), tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 300_000


def test_importing_needs_no_extra():
    code = "import sys, jaxdata.tokens; print(*sys.modules)"
    heavy = {"datasets", "transformers", "tokenizers", "pyarrow", "jinja2"}
    assert not heavy & set(run_python(code).stdout.split())


@pytest.fixture
def folder(tmp_path):
    tokens.tokenize(EXAMPLES, tmp_path / "corpus", tiny_tokenizer(), shard_tokens=150)
    return tmp_path / "corpus"


def test_the_manifest_holds_true_checksums(folder):
    shards = json.loads((folder / "tokens.manifest.json").read_text())["shards"]
    listed = {f"{s['name']}.{key}": f["sha256"] for s in shards for key, f in s["files"].items()}
    stored = {name: hashlib.sha256(data).hexdigest() for name, data in contents(folder).items()}
    del stored["tokens.manifest.json"]
    assert listed == stored


@pytest.mark.parametrize("name", ["", "*.bin", "*", "tokens-00001.bin", "tokens-00001"])
def test_the_mask_comes_along_however_shards_are_named(folder, name):
    corpus = pickle.loads(pickle.dumps(tokens.load(folder / name)))
    assert {(shard.kind, shard.eos_id) for shard in corpus.shards} == {("examples", EOS)}
    assert corpus.columns["loss_mask"].slice(0, corpus.ends[0]).tolist()[-3:] == [0, 1, 1]


@pytest.mark.parametrize("name", ["", "*.bin"])
@pytest.mark.parametrize("suffix", ["bin", "idx", "loss"])
def test_load_refuses_a_missing_or_cut_file(folder, name, suffix):
    path = folder / f"tokens-00001.{suffix}"
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(DataError, match=path.name):
        tokens.load(folder / name)
    path.unlink()
    with pytest.raises(DataError, match=f"{path.name} is missing"):
        tokens.load(folder / name)


def test_load_refuses_masks_without_their_manifest(folder):
    (folder / "tokens.manifest.json").unlink()
    with pytest.raises(DataError, match="no manifest there lists it"):
        tokens.load(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2.*Upgrade"),
        ('"shards": [', '"shards": ', "damaged or not a corpus manifest"),
        ('"kind"', '"sort"', "damaged or not a corpus manifest"),
        ('"tokens-00001"', '"../elsewhere"', "shard 1 is not listed properly"),
    ],
)
def test_load_refuses_a_bad_manifest(folder, old, new, message):
    path = folder / "tokens.manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        tokens.load(folder)


def test_a_corpus_of_format_1_opens(tmp_path):
    corpus = tokens.load(shutil.copytree(DATA / "corpus_v1", tmp_path / "moved"))
    assert (corpus.eos_id, corpus.ends.tolist()) == (0, [4, 8, 11])
    assert corpus.tokens.slice(0, 11).tolist() == [2, 3, 4, 0, 3, 4, 4, 0, 2, 3, 0]
    assert corpus.columns["loss_mask"].slice(0, 11).tolist() == [0, 0, 1, 1, 0, 1, 1, 1, 0, 1, 1]
    assert corpus.shards[0].checksum == "f5be36031cb295408f87163de96a1200"


def test_a_null_field_does_not_decide_the_kind(tmp_path):
    data = [{"text": "abc", "messages": None}]
    assert tokens.tokenize(data, tmp_path, tiny_tokenizer()).kind == "documents"


@pytest.mark.parametrize("lost", ["tokens-00000", "tokens-00001"])
def test_load_sees_a_gap_without_the_manifest(tmp_path, lost):
    tokens.tokenize(TEXTS, tmp_path, tiny_tokenizer(), shard_tokens=100)
    for name in ("tokens.manifest.json", f"{lost}.bin", f"{lost}.idx"):
        (tmp_path / name).unlink()
    with pytest.raises(DataError, match=f"{lost}.bin is missing"):
        tokens.load(tmp_path)
    with pytest.warns(DataWarning, match=f"{lost}.bin is missing"):
        tokens.load(tmp_path / "*.bin")
