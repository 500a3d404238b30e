import datasets
import numpy as np
import pyarrow as pa
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import jaxdata
from jaxdata import DataError, DataWarning, bucketed, loader, padded, tokens
from tests.helpers import assert_good_source, assert_same, every_row
from tests.optional import torch
from tests.sizes import shrink
from tests.tiny_tokenizer import tiny_tokenizer

FORMS = {
    "dict": lambda columns: columns,
    "rows": lambda columns: pa.table(columns).to_pylist(),
    "table": pa.table,
    "Dataset": datasets.Dataset.from_dict,
}


def sentences(count, longest=16, seed=0):
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count).tolist()
    return {"ids": [[n + 1] * length for n, length in enumerate(lengths)], "n": list(range(count))}


@pytest.mark.parametrize("form", FORMS)
@given(
    lists=st.lists(st.lists(st.integers(1, 99), max_size=6), min_size=2), length=st.integers(1, 8)
)
def test_padding_is_the_naive_one_and_changes_nothing_else(form, lists, length):
    lists = [[7], [7, 7], *lists]
    columns = {
        "ids": lists,
        "both": {"labels": lists},
        "vector": [[0.5] * 3] * len(lists),
        "text": ["a"] * len(lists),
    }
    data = FORMS[form](
        columns if form == "dict" else columns | {"both": [{"labels": each} for each in lists]}
    )
    source = padded(data, length, fill={"both.labels": -100}, overlong="truncate")
    expected = columns | {
        "ids": [(each + [0] * length)[:length] for each in lists],
        "both": {"labels": [(each + [-100] * length)[:length] for each in lists]},
    }
    assert_same(every_row(source), expected)
    assert every_row(source)["ids"].dtype.kind == "i"
    assert_same(list(loader(source, 3, transform=lambda row, _: row)), list(loader(source, 3)))
    assert_good_source(source)


def test_lengths_by_key_further_axes_and_rows_that_all_have_one_length():
    data = {
        "ids": [[1, 2]] * 2,
        "boxes": [np.ones((1, 4), "f2"), np.ones((2, 4), "f2")],
        "words": [["a"], []],
    }
    row = padded(data, {"ids": 3, "boxes": 2, "words": 2})[0]
    assert_same(row, {"ids": [1, 2, 0], "boxes": [[1] * 4, [0] * 4], "words": ["a", ""]})
    assert row["boxes"].dtype == np.float16
    assert padded({"ids": data["ids"]}, 3)[0]["ids"].tolist() == [1, 2, 0]


@pytest.mark.parametrize("form", FORMS)
def test_an_overlong_row_is_named_or_dropped_aloud(form):
    data = FORMS[form]({"ids": [[1], [2, 2, 2], [3]]})
    with pytest.raises(DataError, match="In row 1: 'ids' has the length 3, and the limit is 2"):
        list(loader(padded(data, 2), 3))
    with pytest.raises(DataError, match="In row 1: 'ids' has the length 3, and the limit is 2"):
        bucketed(data, [1, 2], group=1)
    with pytest.warns(DataWarning, match="1 of 3 rows are too long"):
        assert every_row(padded(data, 2, overlong="drop"))["ids"].tolist() == [[1, 0], [3, 0]]
    with pytest.raises(DataError, match="jaxdata.padded"):
        list(loader(data, 3))


def test_a_mixture_of_ragged_sources_can_be_padded():
    parts = {"a": pa.table({"ids": [[1], [1, 1]]}), "b": {"ids": [[2, 2, 2]]}}
    batch = loader(padded(jaxdata.mix(parts, {"a": 1, "b": 1}, size=4), 3), 4).at(0)
    assert sorted(batch["ids"].tolist()) == [[1, 0, 0], [1, 1, 0], [2, 2, 2], [2, 2, 2]]


@given(
    count=st.integers(1, 90),
    batch=st.integers(1, 4),
    batches=st.integers(1, 4),
    epochs=st.integers(1, 4),
    form=st.sampled_from(["dict", "rows"]),
    window=st.integers(1, 99),
)
def test_each_epoch_has_each_row_once_and_each_group_its_shortest_length(
    count, batch, batches, epochs, form, window
):
    data, group = sentences(count), batch * batches
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, bucket_window=window)
        source = bucketed(FORMS[form](data), [4, 8, 16], group=group, seed=1, epochs=epochs)
    found = list(loader(source, batch))
    rows = [(n, ids) for b in found for n, ids in zip(b["n"][b["valid"]], b["ids"], strict=False)]
    for epoch in np.reshape([n for n, _ in rows], (epochs, count)):
        assert sorted(epoch) == list(range(count))
    for start in range(0, len(rows), group):
        longest = max(len(data["ids"][n]) for n, _ in rows[start : start + group])
        width = next(each for each in (4, 8, 16) if each >= longest)
        for n, ids in rows[start : start + group]:
            assert ids.tolist() == (data["ids"][n] + [0] * width)[:width]


def test_buckets_save_padding_and_are_shuffled_anew_in_each_epoch():
    data = sentences(2000, 64)
    batches = list(loader(bucketed(data, [16, 32, 48, 64], group=20, epochs=2), 20))
    least = sum(-(-len(ids) // 16) * 16 for ids in data["ids"])
    assert sum(batch["ids"].size for batch in batches) < 2 * 1.02 * least
    widths = [batch["ids"].shape[1] for batch in batches]
    assert np.count_nonzero(np.diff(widths)) > 100
    assert not {frozenset(b["n"]) for b in batches[:100]} & {
        frozenset(b["n"]) for b in batches[100:]
    }


def test_buckets_resume_with_more_epochs_and_another_batch_size():
    def make(batch_size, epochs):
        return iter(
            loader(
                bucketed(sentences(50), [8, 16], group=12, epochs=epochs),
                batch_size,
                transform=lambda row, rng: row | {"noise": rng.random()},
            )
        )

    first, second, whole = make(6, 1), make(3, None), make(3, 3)
    next(first)
    second.set_state(first.get_state())
    assert_same([next(second) for _ in range(40)], list(whole)[2:42])
    with pytest.raises(DataError, match="cross the ends of buckets"):
        make(4, 1).set_state(first.get_state())


def test_each_key_may_have_its_own_buckets():
    data = {"ids": sentences(200)["ids"], "labels": sentences(200, 4, seed=1)["ids"]}
    source = bucketed(data, {"ids": [8, 16], "labels": [2, 4]}, group=4, fill={"labels": -100})
    assert {(b["ids"].shape[1], b["labels"].shape[1]) for b in loader(source, 4)} == {
        (8, 2),
        (8, 4),
        (16, 2),
        (16, 4),
    }


SOURCE = bucketed(sentences(9), [16], group=4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loader(SOURCE, 3), "does not divide"),
        (lambda: loader(SOURCE, 4, seed=0), "already shuffled"),
        (lambda: loader(SOURCE, 4, epochs=2), "Give epochs to bucketed"),
        (lambda: jaxdata.split(SOURCE, 2), "before bucketed"),
        (lambda: padded(sentences(9), {"idz": 4}), r"names 'idz'.*\['ids'\]"),
        (lambda: padded(sentences(9), 16, fill=0.5), "cannot hold the fill 0.5"),
        (
            lambda: padded({"mask": np.ones((2, 2), "u1")}, 4, fill=-100),
            "cannot hold the fill -100",
        ),
        (lambda: bucketed({"text": ["a"]}, [4], group=1), "no column of lists"),
        (lambda: bucketed(sentences(9), 16, group=1), "must be a list"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(DataError, match=message):
        make()


IDS = [[5, 6, 7], [8], [9, 9], [4, 5, 6, 7]]
COLLATORS = {
    "DataCollatorWithPadding": {"label": [1, 0, 1, 0]},
    "DataCollatorForSeq2Seq": {"labels": IDS[::-1]},
    "DataCollatorForTokenClassification": {"labels": IDS},
    "DataCollatorForLanguageModeling": {},
}


@pytest.mark.parametrize("tensors", ["np", "pt"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", COLLATORS)
def test_transformers_collators_give_what_they_give_by_themselves(name, form, tensors):
    tokenizer, columns = tiny_tokenizer(), {"input_ids": IDS, **COLLATORS[name]}
    tokenizer.pad_token = "<eos>"
    options = {"mlm": False} if "Language" in name else {}
    if tensors == "pt":
        pytest.importorskip("torch")
    collator = getattr(transformers, name)(tokenizer, return_tensors=tensors, **options)
    expected = {key: np.asarray(each) for key, each in collator(FORMS["rows"](columns)).items()}
    batch = loader(FORMS[form](columns), 4, collate=collator).at(0)
    assert_same(batch, expected | {"valid": [True] * 4})
    assert all(batch[key].dtype == each.dtype for key, each in expected.items())


def test_the_default_collator_keeps_integer_labels_of_arrays():
    data = {"x": torch.ones(2, 3), "label": np.array([1, 0])}
    assert (
        loader(data, 2, collate=transformers.default_data_collator).at(0)["labels"].dtype
        == np.int64
    )


@pytest.mark.parametrize(
    "example",
    [
        {"input_ids": [101, 7, 102], "label": 1},
        {"input_ids": [2, 7, 3], "token_type_ids": [0, 0, 0], "label": 1},
        {"input_ids": [5, 7, 6], "labels": 1},
        {"input_ids": [5, 7, 1], "labels": [9, 1]},
        {"input_ids": [5, 1], "labels": [9, 1], "decoder_input_ids": [0, 9]},
    ],
)
def test_from_arrays_points_encoder_data_to_padded(example):
    for data in [example], datasets.Dataset.from_list([example]):
        with pytest.raises(DataError, match="jaxdata.padded"):
            tokens.from_arrays(data)


def test_from_arrays_says_that_it_drops_the_label_of_plain_text():
    with pytest.warns(DataWarning, match="has a label.*jaxdata.padded"):
        assert tokens.from_arrays([{"input_ids": [5, 6], "label": 1}]).num_tokens == 2


def test_a_padding_id_stays_out_of_the_mask():
    rows = padded({"ids": [[5, 6], [7]], "attention_mask": [[1, 1], [1]]}, 3, fill=1)
    assert (rows[1]["ids"].tolist(), rows[1]["attention_mask"].tolist()) == ([7, 1, 1], [1, 0, 0])


def test_labels_that_are_padded_with_a_class_warn():
    with pytest.warns(DataWarning, match="'labels' is padded with 0"):
        padded({"labels": [[5, 6], [7]]}, 3)
    assert padded({"labels": [[5, 6], [7]]}, 2, fill={"labels": 0})[1]["labels"][1] == 0


def test_a_feature_vector_is_not_taken_for_text():
    data = {"ids": [[1, 2, 3, 4]] * 3, "features": np.ones((3, 6))}
    with pytest.raises(DataError, match="No column varies.*'features': 6"):
        padded(data, 4, overlong="truncate")


def test_a_transform_fills_in_what_padded_rows_lack():
    rows = padded(pa.table({"ids": [[1], [2, 3]], "y": [1, None]}), 4)
    (batch,) = loader(rows, 2, transform=lambda row, _: row | {"y": row["y"] or -1})
    assert batch["y"].tolist() == [1, -1]


def test_a_padded_mixture_resumes_at_a_larger_size():
    def batches(size):
        mixture = jaxdata.mix({"a": {"ids": [[1], [2, 3], [4]]}}, {"a": 1}, size=size)
        return iter(loader(padded(mixture, 2), 4))

    short, long = batches(8), batches(16)
    next(short)
    long.set_state(short.get_state())
    np.testing.assert_array_equal(next(long)["ids"], next(short)["ids"])


def test_epochs_among_buckets():
    data = {"ids": [[n] * (1 + n % 4) for n in range(1, 11)]}
    whole = loader(bucketed(data, [2, 4], group=4, epochs=3), 4)
    batches = iter(whole)
    epochs, expected = zip(
        *((batches.epoch, next(batches)["ids"].tolist()) for _ in range(8)), strict=True
    )
    assert (whole.steps_per_epoch, epochs) == (3, (0, 0, 0, 1, 1, 2, 2, 2))
    found = [(e, batch["ids"].tolist()) for e in range(3) for batch in whole.epoch(e)]
    assert found == list(zip(epochs, expected, strict=True))
    with pytest.raises(DataError, match="no epoch 3"):
        whole.epoch(3)


def test_the_seed_of_buckets_reaches_the_transform():
    def draws(seed):
        rows = bucketed({"ids": [[1], [2, 3]]}, [2], group=2, seed=seed)
        return loader(rows, 2, transform=lambda _, rng: {"x": rng.random()}).at(0)["x"]

    assert (draws(0) != draws(1)).all()
