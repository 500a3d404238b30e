import json

import numpy as np
import pytest

from jaxdata import DataError, DataWarning, tokens
from tests.helpers import DATA, assert_good_source, every_row, write_llmc, write_raw

joblib = pytest.importorskip("joblib")
CASES = json.loads((DATA / "allamo/expected.json").read_text())


@pytest.mark.filterwarnings("ignore:.*1 were truncated")
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['file']}-{case['world_size']}")
def test_every_sample_of_every_rank(case):
    world = case["world_size"]
    rows = tokens.allamo(
        DATA / "allamo" / case["file"],
        case["block_size"],
        world_size=world,
        weighted_loss=case.get("weighted_loss", False),
    )
    assert len(rows) == sum(map(len, case["ranks"]))
    assert_good_source(rows)
    for rank, samples in enumerate(case["ranks"]):
        for number, sample in enumerate(samples):
            row = rows[number * world + rank]
            if "target_ids" in row and "target_weights" not in sample:
                sample["target_weights"] = row["target_ids"] != -100
            for key, expected in sample.items():
                if key == "attn_mask":
                    assert tokens.attention_mask(row["segment_ids"])[0].tolist() == expected
                elif key == "input_pos":
                    np.testing.assert_array_equal(
                        row["positions"], expected * (row["segment_ids"] > 0)
                    )
                else:
                    np.testing.assert_array_equal(row[key], expected, err_msg=key)


@pytest.fixture
def first_row(tmp_path):
    def read(example, **options):
        arrays = {key: np.array(value, np.int16) for key, value in example.items()}
        joblib.dump([arrays], tmp_path / "train.alm")
        return {k: v.tolist() for k, v in tokens.allamo(tmp_path, 4, **options)[0].items()}

    return read


@pytest.mark.parametrize("write", [write_raw, write_llmc])
def test_high_ids_and_headers(tmp_path, write):
    row = tokens.allamo(write(tmp_path / "a.bin", [32768, 50256, 65436]), 2)[0]
    assert (row["input_ids"].tolist(), row["target_ids"].tolist()) == (
        [32768, 50256],
        [50256, 65436],
    )


def test_uint32_is_asked_for():
    with pytest.raises(DataError, match="uint32"):
        tokens.allamo(DATA / "tokens/large.raw.bin", 2)
    rows = tokens.allamo(DATA / "tokens/large.raw.bin", 2, dtype="uint32")
    assert rows[1]["input_ids"].tolist() == [107903, 80115]


def test_inputs_pad_with_the_pad_id(tmp_path):
    torch = pytest.importorskip("torch")
    example = {"input_ids": torch.tensor([1, 2]), "target_ids": torch.tensor([2, 3])}
    torch.save([example], tmp_path / "a.pt")
    assert tokens.allamo(tmp_path / "a.pt", 4)[0]["input_ids"].tolist() == [1, 2, 0, 0]


def test_a_dict_without_targets_is_shifted(first_row):
    row = first_row({"input_ids": [1, 2, 3]}, pad_id=9)
    assert (row["input_ids"], row["target_ids"]) == ([1, 2, 9, 9], [2, 3, -100, -100])


@pytest.mark.parametrize("prefixes", [[""], ["chosen_", "rejected_"]])
def test_long_samples_are_cut_and_counted(first_row, prefixes):
    example = {p + key: range(6) for p in prefixes for key in ("input_ids", "target_ids")}
    with pytest.warns(DataWarning, match=f"{len(prefixes)} were truncated"):
        assert first_row(example)[prefixes[-1] + "target_ids"] == [0, 1, 2, 3]


def test_seq_lens_are_clipped_and_may_not_be_empty(first_row):
    example = {"input_ids": [1, 2, 3, 4], "target_ids": [2, 3, 4, 5]}
    assert first_row(example | {"seq_lens": [3, 2]})["segment_ids"] == [1, 1, 1, 2]
    with pytest.raises(DataError, match=r"train.alm, example 0: seq_lens is \[\]"):
        first_row(example | {"seq_lens": []})


def test_uint16_is_widened_before_it_is_padded(tmp_path):
    ids = np.array([65436, 7], np.uint16)
    joblib.dump([{"input_ids": ids, "target_ids": ids}], tmp_path / "a.alm")
    assert tokens.allamo(tmp_path / "a.alm", 3)[0]["target_ids"].tolist() == [65436, 7, -100]


def test_another_ignore_index(first_row):
    row = first_row({"input_ids": [1, 2], "target_ids": [-1, 3]}, ignore_index=-1)
    assert (row["target_ids"], row["target_weights"]) == ([-1, 3, -1, -1], [0, 1, 0, 0])


def test_files_are_sorted_as_text_taken_once_and_skipped(tmp_path):
    for name, first in {"train.10.bin": 100, "train.2.bin": 20, "val.0.bin": 50}.items():
        write_raw(tmp_path / name, range(first, first + 4))

    def firsts(paths, **options):
        return every_row(tokens.allamo(paths, 1, **options))["input_ids"][:, 0].tolist()

    assert firsts(tmp_path) == [100, 102, 20, 22]
    assert firsts(tmp_path, prefix="val.") == [50, 52]
    assert firsts(tmp_path, skip_files=1) == [20, 22]
    assert firsts(",".join(f"{tmp_path}/train.{n}.bin" for n in (2, 10, 2))) == firsts(tmp_path)
    joblib.dump([np.arange(2)], tmp_path / "train.3.alm")
    with pytest.warns(DataWarning) as caught:
        assert firsts(tmp_path, world_size=2) == [100, 102, 20, 22]
    assert "train.3.alm has too few samples" in str(caught[0].message)
    with pytest.raises(DataError, match="no other file has enough"):
        firsts(tmp_path, world_size=3)
