"""`tokens.megatron` against megatron-core itself."""

import hashlib
import pickle
import types
import warnings

import numpy as np
import pytest

from jaxdata import DataError, DataWarning, loader, select, tokens
from jaxdata.tokens._megatron import blend
from tests.helpers import assert_same, every_row, random_documents, write_megatron

EOS, LENGTH, PARTS = 999, 16, ("train", "valid", "test")


@pytest.fixture(scope="module")
def core():
    with warnings.catch_warnings(action="ignore"):
        datasets = pytest.importorskip("megatron.core.datasets")
        for name in "blended_megatron_dataset_builder", "helpers":
            pytest.importorskip(f"megatron.core.datasets.{name}")
    return datasets


def written(folder, *counts):
    for seed, count in enumerate(counts):
        write_megatron(folder / f"c{seed}", random_documents(seed, count))
    return [str(folder / f"c{seed}") for seed in range(len(counts))]


def theirs(core, prefixes, size, split="100,0,0", weights=None, seed=1234, segments=False):
    tokenizer = types.SimpleNamespace(eod=EOS, vocab_size=1000, unique_identifiers={})
    config = core.gpt_dataset.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=LENGTH,
        blend=(prefixes, weights),
        split=split,
        tokenizer=tokenizer,
        reset_position_ids=segments,
        reset_attention_mask=segments,
        eod_mask_loss=segments,
    )
    builder = core.blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder
    return builder(core.gpt_dataset.GPTDataset, [size] * 3, lambda: True, config).build()


def assert_same_rows(ours, dataset):
    rows, expected = every_row(ours), [dataset[i] for i in range(len(dataset))]
    keys = {"input_ids": "tokens", "target_ids": "labels", "source_id": "dataset_id"}
    assert_same(
        rows, {k: [np.asarray(x[v]) for x in expected] for k, v in keys.items() if v in expected[0]}
    )


def test_rows_on_each_side_of_each_epochs_end(core, tmp_path):
    (prefix,) = written(tmp_path, 12)
    corpus = tokens.load(prefix)
    for size in None, *range(1, 3 * corpus.num_tokens // LENGTH + 3):
        ours = tokens.megatron(corpus, LENGTH, num_samples=size, seed=size or 0)
        assert_same_rows(ours, theirs(core, [prefix], size, seed=size or 0)[0])


@pytest.mark.parametrize(
    ("counts", "weights", "size", "split"),
    [
        ([2500], None, 50, "969,30,1"),
        ([50], [1.0], 70, "7/2/1"),
        ([1500, 2100], [0.3, 0.7], 90, "969,30,1"),
        ([30, 50, 70], [1.0, 1.0, 1.0], 200, "0.5, 0.25, 0.25"),
        ([30, 50, 70], None, None, "8,1,1"),
        ([30, 50, 70], None, 60, "80,20"),
    ],
)
def test_splits_and_blends(core, tmp_path, counts, weights, size, split):
    prefixes = written(tmp_path, *counts)
    corpora = [tokens.load(each) for each in prefixes]
    for part, dataset in zip(PARTS, theirs(core, prefixes, size, split, weights), strict=True):
        if dataset is not None:
            options = {"num_samples": size, "split": split, "part": part, "weights": weights}
            assert_same_rows(tokens.megatron(corpora, LENGTH, **options), dataset)


def test_sentences_are_shuffled_as_megatron_does(core, tmp_path):
    write_megatron(prefix := tmp_path / "c", random_documents(0, 30), firsts=[0, 4, 4, 21, 30])
    corpus = tokens.load(prefix)
    ours = tokens.megatron(corpus, LENGTH, num_samples=40, split="9,1")
    assert_same_rows(ours, theirs(core, [str(prefix)], 40, "9,1")[0])
    with pytest.raises(DataError, match="several sequences for a document"):
        tokens.megatron(select(corpus, [0, 2]), LENGTH, num_samples=40)


@pytest.mark.parametrize("seed", range(6))
def test_lanes_give_the_order_of_the_plain_loop(core, monkeypatch, seed):
    monkeypatch.setattr(blend, "LANE", 32)
    monkeypatch.setattr(blend, "_LANE_VALUES", 512)
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 2 + 4 * seed) ** rng.integers(1, 8, 2 + 4 * seed) + seed
    shares, size = sizes / sizes.sum(), int(sizes.sum())
    for limits in None, sizes.tolist():
        parts, draws = np.zeros(size, np.int16), np.zeros(size, np.int64)
        if limits:
            core.helpers.build_exhaustive_blending_indices(parts, draws, sizes, len(sizes))
        else:
            core.helpers.build_blending_indices(parts, draws, shares, len(sizes), size, False)
        ours = np.concatenate([*blend.blended(shares.tolist(), size, limits)])
        np.testing.assert_array_equal(ours[:size], draws * len(sizes) + parts)


@pytest.mark.parametrize("eos_id", [None, EOS])
def test_segments_are_megatrons_three_flags(core, tmp_path, eos_id):
    (prefix,) = written(tmp_path, 40)
    ours = tokens.megatron(tokens.load(prefix, eos_id=eos_id), LENGTH, num_samples=9, segments=True)
    dataset = theirs(core, [prefix], 9, segments=True)[0]
    for index in range(len(ours)):
        row, expected = ours[index], dataset[index]
        assert row["positions"].tolist() == expected["position_ids"].tolist()
        assert row["target_weights"].tolist() == expected["loss_mask"].tolist()
        mask = tokens.attention_mask(row["segment_ids"][None])[0]
        assert mask.tolist() == (~expected["attention_mask"]).tolist()
        _, documents = dataset._query_document_sample_shuffle_indices(index)
        assert ours.documents(index).tolist() == documents.tolist()


def test_a_run_goes_on_at_any_sample(tmp_path, cache):
    corpora = [tokens.load(each) for each in written(tmp_path, 30, 50)]
    rows = tokens.megatron(corpora, LENGTH, num_samples=200, weights=[1, 3])
    batches = iter(loader(pickle.loads(pickle.dumps(rows)), 8))
    batches.seek(77)
    assert_same(next(batches), rows.read(range(77, 85)) | {"valid": [True] * 8})
    assert batches.get_state()["rows"] == 85
    with pytest.raises(DataError, match="seed to mix.* or tokens.megatron"):
        loader(rows, 8, seed=0)


def test_a_split_of_a_selection_is_not_that_of_the_run():
    some = select(tokens.from_arrays(random_documents(0)), range(3, 20))
    tokens.megatron(some, 8, num_samples=5)
    with pytest.warns(DataWarning, match="holds out other documents"):
        tokens.megatron(some, 8, num_samples=5, split="9,1")


def test_the_order_never_changes():
    corpora = [tokens.from_arrays(np.split(np.arange(n * 50), 50)) for n in (7, 11)]
    rows = tokens.megatron(corpora, LENGTH, num_samples=100, weights=[2, 1], split="9,1")
    digest = hashlib.sha256(every_row(rows)["input_ids"].tobytes()).hexdigest()
    assert (digest[:16], rows.fingerprint) == (
        "bc45ae874c61ea9f",
        "ed77c9d2b6e61b41dbb613b6cf4eb1e6",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "all"}, "up to three sizes"),
        ({"split": "90,-10"}, "up to three sizes"),
        ({"part": "test"}, "leaves nothing for 'test'"),
        ({"split": "969,30,1", "part": "test"}, "0 tokens in documents 20 to 20"),
        ({"weights": [1, 2]}, "list of 1 numbers"),
        ({"weights": [1], "num_samples": None}, "needs num_samples"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(DataError, match=message):
        tokens.megatron(tokens.from_arrays(random_documents(0)), 8, **{"num_samples": 5} | options)
