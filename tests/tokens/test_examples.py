import pickle

import numpy as np
import pytest

from jaxdata import DataError, tokens
from tests.helpers import DATA, assert_same, documents_of, run_python
from tests.optional import torch

joblib = pytest.importorskip("joblib")


@pytest.mark.parametrize("name", ["sft.alm", "dpo.alm", "packed.alm"])
def test_alm_files_hold_what_joblib_reads(name):
    corpus = tokens.load(DATA / "allamo" / name)
    expected = joblib.load(DATA / "allamo" / name)
    assert_same(list(corpus), expected)
    assert_same(list(tokens.from_arrays(expected)), expected)
    assert len(pickle.dumps(corpus)) < 500


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (torch.arange(9)[2:6], [[2, 3, 4, 5]]),
        (torch.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (torch.arange(4).reshape(2, 2).T, [[0, 2], [1, 3]]),
        (list(torch.arange(5).split(3)), [[0, 1, 2], [3, 4]]),
        ([{"input_ids": np.arange(2), "name": "a"}, {"input_ids": [5]}], [[0, 1], [5]]),
    ],
)
def test_the_shapes_of_a_pt_file(tmp_path, saved, expected):
    torch.save(saved, tmp_path / "a.pt")
    assert documents_of(tokens.load(tmp_path / "a.pt")) == expected


def test_reading_imports_neither_torch_nor_joblib():
    code = "import sys, jaxdata; [jaxdata.tokens.load(path) for path in sys.argv[1:]]\n"
    code += "assert not {'torch', 'joblib'} & set(sys.modules)"
    run_python(code, DATA / "allamo/list.pt", DATA / "allamo/sft.alm")


def test_trailing_ignored_targets_are_padding():
    example = {"input_ids": [1, 0, 3, 0, 0], "target_ids": [-100, 3, 0, -100, -100]}
    assert documents_of(tokens.from_arrays([example])) == [[1, 0, 3]]


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, -100, -100, 7, 8], "attention_mask": [0, 1, 1, 1, 1]},
        {"completion_mask": [0, 0, 0, 1, 1], "attention_mask": [0, 1, 1, 1, 1]},
    ],
)
def test_a_dataset_in_the_conventions_of_transformers(fields):
    datasets = pytest.importorskip("datasets")
    records = [{"input_ids": [0, 5, 6, 7, 8], "text": "unused", **fields}] * 3
    corpus = tokens.from_arrays(datasets.Dataset.from_list(records).select([2, 0]))
    assert_same(list(corpus), [{"input_ids": [5, 6, 7], "target_ids": [-100, 7, 8]}] * 2)


def test_a_transform_on_a_dataset_is_applied():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": [[1, 2]]})
    doubled = dataset.with_transform(lambda rows: {"input_ids": [r * 2 for r in rows["input_ids"]]})
    assert documents_of(tokens.from_arrays(doubled)) == [[1, 2, 1, 2]]


def test_a_prompt_stored_apart_goes_before_both_sides_once():
    apart = {"prompt_input_ids": [1, 2], "chosen_input_ids": [4, 5], "rejected_input_ids": [6]}
    joined = apart | {"chosen_input_ids": [1, 2, 4, 5], "chosen_labels": [-100, -100, 4, 5]}
    expected = {
        "chosen_input_ids": [1, 2, 4],
        "chosen_target_ids": [-100, 4, 5],
        "rejected_input_ids": [1, 2],
        "rejected_target_ids": [-100, 6],
    }
    assert_same(list(tokens.from_arrays([apart, joined])), [expected] * 2)


def test_a_mask_beside_shifted_targets_counts():
    example = {"input_ids": [1, 2, 3], "target_ids": [2, 3, 4], "loss_mask": [0.0, 1.0, 1.0]}
    assert tokens.from_arrays([example])[0]["target_ids"].tolist() == [-100, 3, 4]


@pytest.mark.parametrize("key", ["seq_lens", "seq_lengths"])
def test_unshifted_seq_lens_count_no_target_across_sequences(key):
    corpus = tokens.from_arrays([{"input_ids": [1, 2, 3, 4, 5], key: [2, 3]}])
    assert corpus[0]["target_ids"].tolist() == [2, -100, 4, 5]


def test_files_with_and_without_weights_join_and_unlike_ones_do_not():
    corpus = tokens.load([DATA / "allamo/sft.alm", DATA / "allamo/packed.alm"])
    rows = tokens.pad(corpus, 8)
    assert rows[2]["target_weights"].tolist() == [0, 0, 0.5, 0, 0, 0, 0, 0]
    assert rows[5]["target_weights"].tolist() == [0, 1, 1, 1, 0, 0, 0, 0]
    with pytest.raises(DataError, match="Load them separately"):
        tokens.load([DATA / "allamo/sft.alm", DATA / "allamo/stream.bin"])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"text": "a", "id": 1}, "no input_ids, only text, id"),
        ("text", "not a list of integers"),
        ([1.5], "not a list of integers"),
        ([1, -100], "holds -100"),
        ([2**31], "not a token id"),
        ({"input_ids": [1], "target_ids": [-15280]}, "int16"),
        ({"input_ids": [1, 2], "target_ids": [2]}, "target_ids has 1 values, and should have 2"),
        ({"input_ids": [1], "target_ids": [2], "target_weights": [np.nan]}, "NaN"),
        ({"input_ids": [1, 2], "target_ids": [2, 3], "seq_lens": [1]}, "should cover 2"),
        ({"chosen_input_ids": [1, 2], "rejected_input_ids": [1, 2]}, "differs from example 0"),
    ],
)
def test_a_bad_example_is_named(bad, message):
    with pytest.raises(DataError, match=f"example 1: .*{message}"):
        tokens.from_arrays([[1, 2], bad])


@pytest.mark.parametrize("saved", [{"weight": torch.ones(2)}, torch.ones(2), []])
def test_a_pt_file_of_something_else(tmp_path, saved):
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(DataError, match="a.pt holds"):
        tokens.load(tmp_path / "a.pt")
