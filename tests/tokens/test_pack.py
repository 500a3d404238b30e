import collections
import itertools
import pickle
import warnings

import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxdata
from jaxdata import DataError, DataWarning, tokens
from jaxdata.models import Decoder, DecoderConfig
from jaxdata.tokens._rows.best_fit import best_fit
from tests.helpers import (
    DATA,
    assert_good_source,
    assert_same,
    every_row,
    random_documents,
    write_megatron,
    write_raw,
)
from tests.sizes import shrink


def segments_of(rows, pad_id=0):
    """Each segment as a tuple of (input, target, weight). Checks all else on the way."""
    found = []
    for row in rows:
        ids = row["segment_ids"]
        used = np.count_nonzero(ids)
        assert set(np.diff(ids[:used], prepend=0)) <= {0, 1}
        for key, filler in {"input_ids": pad_id, "target_ids": -100}.items():
            assert (row[key][used:] == filler).all()
        assert not any(row[key][used:].any() for key in ("target_weights", "positions"))
        for number in range(1, ids.max() + 1):
            own = ids == number
            assert row["positions"][own].tolist() == list(range(own.sum()))
            columns = (
                row[key][own].tolist() for key in ("input_ids", "target_ids", "target_weights")
            )
            found.append(tuple(zip(*columns, strict=True)))
    return found


def naive_pieces(pairs, length, overlong):
    if overlong == "split":
        return [tuple(pairs[i : i + length]) for i in range(0, len(pairs), length)]
    return (
        [tuple(pairs[:length])]
        if pairs and (overlong == "truncate" or len(pairs) <= length)
        else []
    )


@given(st.integers(1, 40).flatmap(lambda c: st.tuples(st.just(c), st.lists(st.integers(1, c)))))
def test_best_fit_leaves_the_same_gaps_as_the_textbook_version(case):
    capacity, lengths = case
    free = []
    for size in sorted(lengths, reverse=True):
        free.append(capacity)
        free[free.index(min(space for space in free if space >= size))] -= size
    items, rows, _ = best_fit(np.array(lengths, np.int64), capacity)
    filled = np.bincount(rows, np.array(lengths)[items])
    assert sorted(capacity - filled) == sorted(space for space in free if space < capacity)


@given(
    documents=st.lists(st.lists(st.integers(0, 5), max_size=40), max_size=25),
    length=st.integers(1, 45) | st.sampled_from([255, 256, 257]),
    overlong=st.sampled_from(["split", "truncate", "drop"]),
    group_size=st.sampled_from([None, 1, 4, 2**20]),
    pad_id=st.sampled_from([0, 3, 70_000]),
    form=st.sampled_from(["plain", "masked", "shifted"]),
)
def test_each_pair_appears_exactly_once(
    tmp_path_factory, documents, length, overlong, group_size, pad_id, form
):
    documents = [[3, 0], *documents]
    pairs = [
        [
            (a, b, 1.0) if form == "plain" or b != 1 else (a, -100, 0.0)
            for a, b in itertools.pairwise(d)
        ]
        for d in documents
    ]
    if form == "plain":
        corpus = tokens.from_arrays(documents)
    elif form == "masked":
        path = write_raw(tmp_path_factory.mktemp("masked") / "a.ds", np.concatenate(documents))
        write_raw(f"{path}.index", np.cumsum([len(each) for each in documents]), "<u8")
        write_raw(f"{path}.loss", np.concatenate(documents) != 1, "u1")
        corpus = tokens.load(path)
    else:
        pairs = [[(a, b, weight * (a + 1) / 2) for a, b, weight in each] for each in pairs]
        keys = ("input_ids", "target_ids", "target_weights")
        corpus = tokens.from_arrays(
            [{k: [p[i] for p in each] for i, k in enumerate(keys)} for each in pairs]
        )
        for each in pairs:
            while each and each[-1][1] == -100:
                each.pop()

    with warnings.catch_warnings(record=True, action="always") as caught:
        options = {"overlong": overlong, "pad_id": pad_id}
        if group_size:
            rows = tokens.pack(corpus, length, group_size=group_size, **options)
        else:
            rows = tokens.pad(corpus, length, **options)
    pieces = [naive_pieces(each, length, overlong) for each in pairs]
    expected, actual = [p for each in pieces for p in each], segments_of(rows, pad_id)
    assert (sorted(actual) == sorted(expected)) if group_size else (actual == expected)

    stats, overlong_count = rows.stats, sum(len(each) > length for each in pairs)
    untargeted = sum(not any(w for piece in each for *_, w in piece) for each in pieces)
    assert stats.tokens == sum(map(len, expected)) == sum(map(len, pairs)) - stats.lost_tokens
    assert stats.fill == stats.tokens / (len(rows) * length)
    assert stats.split + stats.truncated + stats.dropped == overlong_count
    assert stats.without_targets == untargeted - stats.dropped
    assert len(caught) == bool(stats.lost_tokens) + bool(stats.without_targets)
    assert_good_source(rows)
    batches = list(jaxdata.loader(rows, 2, drop_remainder=False))
    joined = {key: np.concatenate([b[key] for b in batches])[: len(rows)] for key in rows[0]}
    assert_same(joined, every_row(rows))


def test_targets_are_found_across_the_steps_of_a_scan(monkeypatch):
    shrink(monkeypatch, document_chunk=3)
    weights = [[0] * 7, [0, 0, 0, 0, 1], [1, 0, 0, 0], [0]]
    examples = [
        {"input_ids": [1] * len(w), "target_ids": [2] * len(w), "target_weights": w}
        for w in weights
    ]
    with pytest.warns(DataWarning, match="2 of 4 documents are left with no counted target"):
        tokens.pack(tokens.from_arrays(examples), 8)


def test_stored_seq_lens_stay_separate_segments():
    rows = tokens.pack(tokens.load(DATA / "allamo/packed.alm"), 16)
    assert sorted(map(len, segments_of(rows))) == [1, 2, 2, 2, 3, 3, 4, 5]


def test_rows_are_scattered_within_their_group():
    documents = [[1000 + number // 100] * (2 + number % 50) for number in range(200)]
    rows = every_row(tokens.pack(tokens.from_arrays(documents), 50, group_size=100))
    groups = rows["input_ids"][:, 0].tolist()
    longest = (rows["segment_ids"] == 1).sum(1)[: groups.count(1000)].tolist()
    assert groups == sorted(groups)
    assert longest != sorted(longest, reverse=True)


def test_the_loss_on_a_packed_row_is_the_loss_on_its_documents():
    documents = [each for each in random_documents(1, 12, longest=15) if len(each) > 1]
    model = Decoder(DecoderConfig(vocab_size=1000, width=16, num_heads=2), rngs=nnx.Rngs(0))

    @nnx.jit
    def losses(model, ids, targets, *segments):
        return tokens.cross_entropy(model(ids, *segments), targets, reduce="none")

    rows = every_row(tokens.pack(tokens.from_arrays(documents), 32))
    packed = np.asarray(
        losses(model, *(rows[k] for k in ("input_ids", "target_ids", "segment_ids", "positions")))
    )
    assert rows["segment_ids"].max() > 2
    for document in documents:
        (row,), (start,) = np.nonzero((rows["input_ids"] == document[0]) & (rows["positions"] == 0))
        alone = np.array([document + [0] * (17 - len(document))])  # Causal: the rest is unseen.
        expected = losses(model, alone[:, :-1], alone[:, 1:])[0, : len(document) - 1]
        np.testing.assert_allclose(packed[row, start : start + len(expected)], expected, atol=1e-5)


def test_a_plan_is_made_once_and_its_warnings_are_not(tmp_path, cache):
    path = write_megatron(tmp_path / "a", random_documents(0, 500))

    def make():
        with pytest.warns(DataWarning):
            return tokens.pack(tokens.load(path), 20, overlong="truncate", group_size=64)

    first = make()
    written = {path: path.stat().st_ino for path in cache.rglob("*")}
    second = make()
    assert any("plan" in str(path.relative_to(cache)) for path in written)
    assert {path: path.stat().st_ino for path in cache.rglob("*")} == written
    assert second.stats == first.stats
    assert_same(every_row(second), every_row(first))
    assert len(pickle.dumps(second)) < 1000


def test_pairs_keep_their_sides_and_references_together():
    corpus = tokens.load(DATA / "allamo/dpo.alm")
    with pytest.raises(
        DataError, match="example 0 needs a length of 8.*'truncate'.*'drop'"
    ) as error:
        tokens.pairs(corpus, 6)
    assert "split" not in str(error.value)
    with pytest.warns(DataWarning, match="4 dropped"):
        rows = tokens.pairs(corpus, 6, overlong="drop")
    assert_good_source(rows)
    for row, index in zip(rows, (1, 2), strict=True):
        for key, value in corpus[index].items():
            np.testing.assert_array_equal(row[key][: len(value)] if value.ndim else row[key], value)
    with pytest.warns(DataWarning) as caught:
        tokens.pairs(corpus, 6, overlong="truncate")
    assert "uncut examples" in str(caught[-1].message)

    def by_reference(parts):
        rows = [row for part in parts for row in tokens.pairs(part, 8)]
        return sorted(rows, key=lambda row: row["reference_chosen_logps"])

    assert_same(by_reference(jaxdata.split(corpus, 1)), by_reference([corpus]))


def test_options_change_the_fingerprint():
    corpus = tokens.from_arrays([[1, 2, 3], [4, 5], [6, 7]])
    sources = [
        tokens.pack(corpus, 2),
        tokens.pack(corpus, 3),
        tokens.pack(corpus, 2, pad_id=1),
        tokens.pack(corpus, 2, group_size=1),
        tokens.pad(corpus, 2),
        tokens.pack(tokens.from_arrays([[1, 2], [3, 4, 5], [6, 7]]), 2),
    ]
    assert max(collections.Counter(source.fingerprint for source in sources).values()) == 1


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (tokens.pack, "sft.alm", "example 0 needs a length of 8.*'split'.*'truncate'.*'drop'"),
        (tokens.blocks, "sft.alm", "Use tokens.pack or tokens.pad"),
        (tokens.pairs, "sft.alm", "no chosen and rejected"),
        (tokens.pad, "dpo.alm", "Use tokens.pairs"),
        (lambda corpus, _: tokens.pad(corpus, 1, overlong="drop"), "sft.alm", "leaves nothing"),
        (lambda corpus, _: tokens.pad(corpus, 1, overlong="cut"), "sft.alm", "overlong must"),
    ],
)
def test_bad_input_names_its_cause(make, name, message):
    with pytest.raises(DataError, match=message):
        make(tokens.load(DATA / "allamo" / name), 4)


def test_batches_that_are_read_ahead_equal_rows_read_alone(monkeypatch):
    shrink(monkeypatch, read_ahead_bytes=50_000)
    rng = np.random.default_rng(0)
    documents = [
        rng.integers(999, size=size, dtype=np.uint16) for size in rng.integers(2, 40, 9000)
    ]
    rows = tokens.pack(tokens.from_arrays(documents), 256)
    batches = list(jaxdata.loader(rows, 8, drop_remainder=True))
    for number in range(0, 8 * len(batches), 7):
        batch = batches[number // 8]
        assert_same({key: batch[key][number % 8] for key in rows.blank}, rows[number])


def test_rows_are_the_same_in_groups_of_any_size(monkeypatch):
    corpus = tokens.from_arrays([[n] * (n % 9 + 2) for n in range(99)])
    sources = tokens.pack(corpus, 8), tokens.megatron(corpus, 8, num_samples=50)
    indices = np.arange(21).reshape(7, 3)
    expected = [list(each.read_batches(indices)) for each in sources]
    monkeypatch.setattr("jaxdata.tokens._rows.keys._PLACES_AT_ONCE", 50)
    assert_same([list(each.read_batches(indices)) for each in sources], expected)
