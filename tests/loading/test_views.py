import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, attach, loader, select, split, tokens
from tests.helpers import (
    Numbers,
    assert_good_source,
    documents_of,
    every_row,
    random_documents,
    write_raw,
)


@given(st.lists(st.integers(-20, 19), min_size=1))
def test_select_is_fancy_indexing(indices):
    chosen = select(Numbers(20), indices)
    assert every_row(chosen)["index"].tolist() == np.arange(20)[indices].tolist()
    assert_good_source(chosen)


def test_attached_columns_follow_their_rows_and_blank_the_filler(tmp_path):
    rows = tokens.blocks(tokens.load(write_raw(tmp_path / "a.bin", range(100, 107))), 2)
    source = attach(rows, first=[100, 102, 104], source=["a", "b", "c"])
    assert_good_source(source)
    (batch,) = loader(source, 4, seed=1)
    assert batch["first"].tolist() == batch["input_ids"][:, 0].tolist()
    assert batch["source"][-1] == ""
    assert source.fingerprint != attach(rows, first=[1, 2, 3], source=["a", "b", "c"]).fingerprint


@given(size=st.integers(2, 200), data=st.data())
def test_split_parts_are_disjoint_whole_and_in_order(size, data):
    count = data.draw(st.integers(1, size - 1))
    train, held = (every_row(part)["index"].tolist() for part in split(Numbers(size), count))
    assert len(held) == count
    assert train == [index for index in range(size) if index not in held]
    assert held == sorted(set(held))


def test_split_of_a_huge_source_is_small():
    train, held = split(Numbers(10**15), 5, seed=1)
    assert (len(train), len(held)) == (10**15 - 5, 5)
    assert train[-1]["index"] == 10**15 - 1
    assert held.fingerprint != split(Numbers(10**15), 5, seed=2)[1].fingerprint


def test_a_corpus_splits_by_document(tmp_path):
    documents = [[1000 + i, *each] for i, each in enumerate(random_documents(0, 40))]
    corpus = tokens.load(write_raw(tmp_path / "a.bin", np.concatenate(documents)), eos_id=999)
    train, held = split(corpus, 0.25)
    assert len(held) == 10
    assert documents_of(train) == [each for each in documents if each not in documents_of(held)]
    assert sorted(documents_of(train) + documents_of(held)) == documents
    for part in (train, held, *split(train, 3)):
        stream = np.concatenate(documents_of(part))
        rows = tokens.blocks(part, 7, segments=True)
        assert part.num_tokens == len(stream)
        assert every_row(rows)["input_ids"].ravel().tolist() == stream[: 7 * len(rows)].tolist()
        assert_good_source(rows)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: select(Numbers(3), [3]), "out of range for 3 rows"),
        (lambda: select(Numbers(3), [True, False, True]), "flatnonzero"),
        (lambda: attach(Numbers(3), index=[1, 2, 3]), "already has the key 'index'"),
        (lambda: attach(Numbers(3), x=[1, 2]), "one value for each row"),
        (lambda: attach(Numbers(2), x=[[1], [1, 2]]), "differ in shape"),
        (lambda: split(Numbers(3), 3), "leaves none"),
        (lambda: split(Numbers(3), 1, groups="who"), "groups names 'who', but the keys are"),
        (lambda: split(Numbers(3), 1, groups=[1, 1, 1]), "one group"),
        (lambda: split(Numbers(3), 1, groups=[1, 2, np.nan]), "missing values"),
        (lambda: split(Numbers(3), 1.5), "count or a share"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(DataError, match=message):
        make()


@given(
    groups=st.lists(st.sampled_from("abcdefgh"), min_size=2).filter(
        lambda each: len(set(each)) > 1
    ),
    seed=st.integers(0, 9),
)
def test_no_group_is_on_both_sides(groups, seed):
    data = {"n": np.arange(len(groups)), "patient": {"id": groups}}
    rows = [{"n": n, "patient": {"id": each}} for n, each in enumerate(groups)]
    train, held = map(every_row, split(data, 0.3, seed=seed, groups="patient.id"))
    assert not set(train["patient"]["id"]) & set(held["patient"]["id"])
    assert sorted([*train["n"], *held["n"]]) == list(range(len(groups)))
    assert abs(len(held["n"]) - 0.3 * len(groups)) <= max(map(groups.count, groups))
    for other, given_as in (data, groups), (rows, "patient.id"):
        assert (
            every_row(split(other, 0.3, seed=seed, groups=given_as)[1])["n"].tolist()
            == held["n"].tolist()
        )


def test_a_corpus_splits_by_groups_of_documents():
    _, held = split(tokens.from_arrays([[1], [2], [3], [4]]), 2, groups=[0, 1, 0, 1])
    assert documents_of(held) in ([[1], [3]], [[2], [4]])
