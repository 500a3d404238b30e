"""A long text is tokenized in parts, and must get the ids of the whole."""

import functools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from jaxdata import tokens
from jaxdata._text.safe_cuts import SafeCuts
from tests.helpers import run_python
from tests.sizes import shrink
from tests.tiny_tokenizer import ids_in, tiny_tokenizer

LETTERS = ["a", "b", "s", "ll", "The", "I", "1", "2345", "中", "文", "た", "한", "\u03c3", "я", "ก"]
GAPS = [" ", " ", " ", " ", "\n", ",", ".", "。", "、", "\uff0c"]
NASTY = [
    *("  ", "\t", "\r\n", "\n\n", "\xa0", "\u3000", "\u2028", "\x85", "\u200b", "\u200d", "\0"),
    *("\u0301", "\u0323", "\u3099", "\u11a8", "\u1100", "\u0600", "\u037a", "é", "Σ", "İ", "ﬁ"),
    *("'", "'s", "''", "``", "/", "-", "_", "▁", "🙂", "<eos>", "<", "[X]"),
]
ATOMS = LETTERS * 5 + GAPS * 4 + NASTY
TEXTS = st.lists(st.sampled_from(ATOMS), min_size=10, max_size=60).map("".join).filter(str.strip)
SAMPLE = "".join(ATOMS[i] for i in np.random.default_rng(0).integers(len(ATOMS), size=20_000))

_END = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SHORT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UP, _LOW = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_FIRST = r"[^\r\n\p{L}\p{N}]?"
LLAMA3 = rf"{_SHORT}|{_FIRST}\p{{L}}+|\p{{N}}{{1,3}}{_END}"
QWEN = rf"{_SHORT}|{_FIRST}\p{{L}}+|\p{{N}}{_END}"
O200K = (
    rf"{_FIRST}{_UP}*{_LOW}+{_SHORT}?|{_FIRST}{_UP}+{_LOW}*{_SHORT}?|\p{{N}}{{1,3}}"
    + _END.replace(r"[\r\n]*", r"[\r\n/]*")
)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def split(*patterns):
    steps = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def trained(normalizer=None, pre_tokenizer=None, model="BPE", *, learns_with=None, added=()):
    unknown = {} if model == "Unigram" else {"unk_token": "<unk>"}
    backend = Tokenizer(getattr(models, model)(**unknown))
    backend.normalizer, backend.pre_tokenizer = normalizer, learns_with or pre_tokenizer
    trainer = getattr(trainers, f"{model.replace('BPE', 'Bpe')}Trainer")(
        vocab_size=900,
        special_tokens=["<eos>", "<unk>"],
        show_progress=False,
        **({"unk_token": "<unk>"} if model == "Unigram" else {}),
    )
    backend.train_from_iterator([SAMPLE[i : i + 200] for i in range(0, len(SAMPLE), 200)], trainer)
    backend.pre_tokenizer = pre_tokenizer
    backend.add_tokens(list(added))
    return backend


def unsplit_bytes():
    """Has merges across every gap, so that a cut where the pattern has none would show."""
    return pre.ByteLevel(add_prefix_space=False, use_regex=False)


def bytes_with(pre_tokenizer, normalizer=None, **options):
    return lambda: trained(normalizer, pre_tokenizer, learns_with=unsplit_bytes(), **options)


SPACES = norm.Replace(" ", "▁")
GPT2 = pre.ByteLevel(add_prefix_space=False)
ADDED = [
    AddedToken("a b"),
    AddedToken("ll", rstrip=True),
    AddedToken("[X]", lstrip=True, rstrip=True),
    AddedToken("The", single_word=True),
    AddedToken(".a"),
    AddedToken("  "),
]
CUT = {
    "gpt2": bytes_with(GPT2),
    "prefix space": bytes_with(pre.ByteLevel(add_prefix_space=True), norm.NFKD()),
    "added tokens": bytes_with(pre.ByteLevel(), norm.Lowercase(), added=ADDED),
    "digits": bytes_with(pre.Sequence([pre.Punctuation("contiguous"), pre.Digits(True), GPT2])),
    "padded characters": bytes_with(GPT2, norm.BertNormalizer()),
    "llama 3": bytes_with(split(LLAMA3)),
    "qwen": bytes_with(split(QWEN), norm.NFC()),
    "o200k": bytes_with(split(O200K)),
    "deepseek": bytes_with(split(*DEEPSEEK)),
    "bert": lambda: trained(norm.BertNormalizer(), pre.BertPreTokenizer(), "WordPiece"),
    "words": lambda: trained(norm.NFD(), pre.Whitespace(), "WordLevel"),
    "t5": lambda: trained(
        norm.Sequence([norm.NFKC(), norm.Strip(), norm.Replace(Regex(" {2,}"), "▁")]),
        pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()]),
        "Unigram",
    ),
    "xlm-r": lambda: trained(norm.Nmt(), pre.Metaspace(), "Unigram", added=ADDED),
    "llama 2": lambda: trained(
        norm.Sequence([norm.Prepend("▁"), SPACES]), learns_with=pre.Metaspace(), added=ADDED
    ),
    "mistral": lambda: trained(
        None, pre.Metaspace(prepend_scheme="first", split=False), learns_with=pre.Metaspace()
    ),
    "gemma": lambda: trained(
        SPACES, pre.Split(" ", "merged_with_previous"), learns_with=pre.Metaspace()
    ),
}
WHOLE = {
    "unknown pattern": bytes_with(split(r"\S+\s?|\s+")),
    "pattern that joins": bytes_with(
        pre.Sequence([pre.Split(Regex(QWEN), "contiguous"), unsplit_bytes()])
    ),
    "no pattern": bytes_with(unsplit_bytes()),
    "fixed length": bytes_with(pre.Sequence([pre.FixedLength(5), GPT2])),
    "replacement of words": bytes_with(GPT2, norm.Replace("a b", "s")),
    "unigram without words": lambda: trained(None, pre.Metaspace(split=False), "Unigram"),
}


@functools.cache
def backend_of(name):
    return (CUT | WHOLE)[name]()


def in_parts(backend, text, size):
    parts, dropped = zip(*SafeCuts(backend).parts(text, size), strict=True)
    encodings = backend.encode_batch_fast(parts, add_special_tokens=False)
    return [each.ids[count:] for each, count in zip(encodings, dropped, strict=True)]


def assert_same_ids(backend, text, size=1):
    parts = in_parts(backend, text, size)
    whole = backend.encode(text, add_special_tokens=False).ids
    assert [each for part in parts for each in part] == whole
    return len(parts)


@pytest.mark.parametrize("name", [*CUT, *WHOLE])
def test_only_safe_tokenizers_are_cut(name):
    count = assert_same_ids(backend_of(name), SAMPLE)
    assert count > 100 if name in CUT else count == 1


@pytest.mark.parametrize("name", CUT)
@given(text=TEXTS, size=st.integers(1, 9))
def test_parts_give_the_ids_of_the_whole(name, text, size):
    assert_same_ids(backend_of(name), text, size)


@pytest.mark.long
@pytest.mark.parametrize("name", CUT)
@settings(max_examples=1000)
@given(st.lists(st.sampled_from(ATOMS) | st.characters(codec="utf-8"), min_size=30).map("".join))
def test_parts_of_any_characters_give_the_ids_of_the_whole(name, text):
    assert_same_ids(backend_of(name), text)


@pytest.mark.parametrize("name", ["gpt2", "qwen", "bert"])
def test_chinese_is_cut_too(name):
    assert assert_same_ids(backend_of(name), "中文中。文中、" * 50, 20) > 10


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_published_tokenizers(name):
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    assert assert_same_ids(Tokenizer.from_file(path), SAMPLE) > 100


@pytest.mark.parametrize("frame", [None, "<bos> $A <eos>"])
def test_a_corpus_of_long_and_short_texts(tmp_path, monkeypatch, frame):
    shrink(monkeypatch, text_part=50, batch_characters=300)
    tokenizer, texts = tiny_tokenizer(frame), ["cat", SAMPLE[:3000], "a", SAMPLE[3000:4000]]
    tokens.tokenize(texts, tmp_path, tokenizer)
    expected = tokenizer(texts, split_special_tokens=True)["input_ids"]
    assert ids_in(tmp_path) == [ids if frame else [*ids, 0] for ids in expected]


def test_a_long_text_takes_little_memory(tmp_path):
    backend_of("gpt2").save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": "The 1 ball. " * 300_000}))
    code = """
import os, re, sys, tokenizers
from jaxdata import tokens
from jaxdata.tokens._tokenize import batches
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
os.chdir(sys.argv[1])
batches.CHARACTERS, before = 1 << 17, peak()
tokens.tokenize("long.jsonl", "out", tokenizers.Tokenizer.from_file("tokenizer.json"), eos_id=0)
print(peak() - before)
"""
    assert int(run_python(code, tmp_path, RAYON_NUM_THREADS="2").stdout) < 150  # Uncut, 500 MB.
