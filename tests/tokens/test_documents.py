"""Choosing documents, finding them in rows, and counting their targets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

import jaxdata
from jaxdata import DataError, tokens
from tests.helpers import assert_same, documents_of, every_row, random_documents, write_megatron


def numbered(lengths):
    """Each token is the number of its document."""
    return tokens.from_arrays([np.full(length, number) for number, length in enumerate(lengths)])


@given(chosen=st.lists(st.integers(-6, 5), max_size=20))
def test_a_selection_is_the_corpus_of_those_documents(tmp_path_factory, chosen):
    documents = [[7, *each] for each in random_documents(0, 6, 8)]
    corpus = tokens.load(write_megatron(tmp_path_factory.mktemp("c") / "c", documents))
    selected, expected = jaxdata.select(corpus, chosen), [documents[each] for each in chosen]
    assert documents_of(selected) == expected
    if selected.num_tokens > 9:
        for make in tokens.pack, lambda c, n: tokens.blocks(c, c.num_tokens - n, segments=True):
            assert_same(*(every_row(make(c, 5)) for c in (selected, tokens.from_arrays(expected))))


def test_a_mask_or_a_wrong_number_selects_nothing():
    for chosen in [True, False], [2]:
        with pytest.raises(DataError, match="Pass document numbers"):
            jaxdata.select(numbered([2, 3]), chosen)


@given(st.lists(st.integers(2, 12), min_size=5, max_size=20), st.integers(1, 9))
def test_documents_are_those_whose_tokens_are_in_the_row(lengths, length):
    corpus = numbered(lengths)
    packed = tokens.pack(corpus, length, pad_id=99)
    sources = [
        tokens.blocks(corpus, length, stride=3),
        tokens.pad(corpus, length, pad_id=99),
        jaxdata.select(packed, [-1, 0]),
        jaxdata.mix({"a": packed, "b": packed}, {"a": 1, "b": 2}, size=9),
    ]
    for rows in sources:
        for index in range(-1, len(rows)):
            ids = [*rows[index]["input_ids"], *rows[index]["target_ids"]]
            found = [each for each in dict.fromkeys(ids) if 0 <= each < 99]
            assert [*dict.fromkeys(rows.documents(index))] == found
        with pytest.raises(IndexError):
            rows.documents(len(rows))


def test_a_pair_keeps_its_number_when_others_are_dropped():
    sides = [{"chosen_input_ids": [1] * n, "rejected_input_ids": [2, 3]} for n in (9, 3, 9, 2)]
    with pytest.warns(jaxdata.DataWarning, match="dropped"):
        rows = tokens.pairs(tokens.from_arrays(sides), 4, overlong="drop")
    assert [rows.documents(index).tolist() for index in range(2)] == [[1], [3]]


@given(st.integers(2, 60), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_overlapping_rows_count_each_target_once(size, length, stride, segments):
    corpus, stride = tokens.from_arrays([np.arange(size)]), min(stride, length)
    options = {"stride": stride, "tail": "pad", "segments": segments}
    rows = every_row(tokens.blocks(corpus, length, count_once=True, **options))
    counted = rows["target_ids"] >= 0
    assert rows["target_ids"][counted].tolist() == [*range(1, size)]
    assert (rows.get("target_weights", counted) == counted).all()
    assert (
        rows["input_ids"] == every_row(tokens.blocks(corpus, length, **options))["input_ids"]
    ).all()


@pytest.mark.parametrize("count", [300, 40_000])  # Counted whole, and sampled.
def test_mixing_by_tokens_counts_targets_with_loss(count):
    answers = np.random.default_rng(0).integers(1, 6, count)
    chats = [{"input_ids": [1] * 9, "loss_mask": [0] * (9 - n) + [1] * n} for n in answers]
    sources = {
        "chats": tokens.pad(tokens.from_arrays(chats), 16),
        "web": tokens.blocks(numbered([500]), 16, segments=True),
    }
    stages = [(0, {"chats": 3, "web": 7}), (6000, {"chats": 1, "web": 1})]
    mixture = jaxdata.mix(sources, stages, size=12_000, by="tokens")
    for first, share in (0, 0.3), (6000, 0.5):
        rows = mixture.read(range(first, first + 6000))
        targets = np.bincount(rows["source_id"], rows["target_weights"].sum(axis=1))
        assert targets[0] / targets.sum() == pytest.approx(share, abs=0.005)


def test_rows_with_no_targets_cannot_be_mixed_by_tokens():
    for row in {"x": 1}, {"target_ids": [-100]}:
        with pytest.raises(DataError, match="'a' has no target"):
            jaxdata.mix({"a": [row]}, {"a": 1}, size=2, by="tokens")


def test_rows_of_different_tokenizers_are_not_mixed_in_silence(tmp_path):
    def corpus(*words):
        tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}))
        return tokens.load(
            tokens.tokenize(["a"] * 9, tmp_path / "".join(words), tokenizer, eos_id=0)
        )

    one, other = corpus("end", "a", "b"), corpus("end", "b", "a")
    sources = {"one": tokens.pack(one, 4), "other": jaxdata.select(tokens.pad(other, 4), [0])}
    with pytest.warns(jaxdata.DataWarning, match="'one' and 'other' .* different tokenizers"):
        jaxdata.mix(sources, {"one": 1, "other": 1}, size=2)
    with pytest.warns(jaxdata.DataWarning, match="different tokenizers"):
        tokens.megatron([one, other], 4, num_samples=None)
