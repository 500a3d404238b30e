from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxdata
from jaxdata import DataError, attach, loader, mix, tokens
from jaxdata._loading.schedule import _scale
from tests.helpers import Numbers, assert_good_source, assert_same, every_row, random_documents

WEIGHTS = st.lists(st.integers(0, 1000) | st.floats(0, 1), min_size=1, max_size=30).filter(any)


def named(values):
    return {str(place): value for place, value in enumerate(values)}


def worst_error(mixture, shares):
    ids = every_row(mixture)["source_id"]
    return np.abs(np.cumsum(np.eye(shares.shape[-1])[ids] - shares, axis=0)).max()


@given(WEIGHTS)
@example([1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233])
@example([1000, *[1] * 29])
def test_every_prefix_is_within_two_rows_of_the_weights(weights):
    mixture = mix(named([Numbers(7)] * len(weights)), named(weights), size=3000)
    exact = np.array(
        [float(Fraction(str(w)) / sum(map(Fraction, map(str, weights)))) for w in weights]
    )
    assert worst_error(mixture, exact) < 1.7


@given(seed=st.integers(0, 10**6), parts=st.integers(2, 12))
def test_stages_neither_drift_nor_repeat_data(seed, parts):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 80, 30)
    weights = rng.random((30, parts)) ** 3 * (rng.random((30, parts)) < 0.8)
    weights[:, 0] += 0.01
    stages = list(zip(np.cumsum(lengths) - lengths, map(named, weights), strict=True))
    mixture = mix(named(Numbers(5 + part) for part in range(parts)), stages, size=lengths.sum())
    shares = np.repeat(weights / weights.sum(1, keepdims=True), lengths, axis=0)
    assert worst_error(mixture, shares) < 2

    rows = every_row(mixture)
    assert shares[np.arange(len(shares)), rows["source_id"]].all()
    for part in range(parts):
        drawn, size = rows["index"][rows["source_id"] == part].tolist(), 5 + part
        epochs = [drawn[start : start + size] for start in range(0, len(drawn), size)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


@given(*[st.integers(0, 2**64 - 1)] * 3)
def test_wide_multiplication_is_exact(value, factor, offset):
    high, low = _scale(np.array([value], np.uint64), factor, offset)
    assert (int(high[0]), int(low[0])) == divmod(value * factor + offset, 2**64)


def test_row_ten_to_the_twelve_reads_only_itself():
    parts = {"a": Numbers(10), "b": Numbers(10)}
    mixture = mix(parts, {"a": 0.7, "b": 0.3}, size=10**13)
    rows = mixture.read(10**12 + np.arange(100))
    assert sum(len(read) for part in parts.values() for read in part.reads) == 100
    assert np.bincount(rows["index"][rows["source_id"] == 0]).tolist() == [7] * 10
    assert mixture.fingerprint == mix(parts, {"a": 7, "b": 3}, size=10**13).fingerprint


def test_parts_and_epochs_are_shuffled_differently():
    rows = every_row(mix({"a": Numbers(20), "b": Numbers(20)}, {"a": 1, "b": 1}, size=80))
    orders = [rows["index"][rows["source_id"] == part].reshape(2, 20) for part in (0, 1)]
    assert len({tuple(order) for order in [*np.concatenate(orders), range(20)]}) == 5


def test_a_packed_mixture_is_a_plain_source():
    corpus = tokens.from_arrays([[1, *each] for each in random_documents(0, 50)])
    parts = {"packed": tokens.pack(corpus, 16), "blocks": tokens.blocks(corpus, 16, segments=True)}
    mixture = mix(parts, {"packed": 2, "blocks": 1}, size=100)
    assert_good_source(mixture, seed=None)
    batches = list(loader(mixture, 7))
    joined = {key: np.concatenate([batch[key] for batch in batches]) for key in mixture[0]}
    assert_same({key: value[:100] for key, value in joined.items()}, every_row(mixture))
    assert joined["source_id"][100:].tolist() == [-1] * 5
    assert not joined["target_weights"][100:].any()


def test_a_resumed_run_may_change_only_its_future():
    parts, first = {"a": Numbers(50), "b": Numbers(60)}, (0, {"a": 1, "b": 2})
    batches = iter(loader(mix(parts, [first], size=40), 8))
    seen = list(islice(batches, 3))

    def resumed(parts, stages, **options):
        dataset = loader(mix(parts, stages, **{"size": 80} | options), 8)
        iterator = iter(dataset)
        iterator.set_state(batches.get_state())
        assert_same([*seen, *iterator], list(dataset))

    resumed(parts, [first])
    resumed(parts, [first, (24, {"a": 1})])
    resumed(parts | {"c": Numbers(3)}, [first, (30, {"a": 1, "c": 1})])
    for stages, options in [
        ([first, (23, {"a": 1})], {}),
        ([first], {"seed": 1}),
        ([first], {"size": 20}),
    ]:
        with pytest.raises(DataError, match="other data"):
            resumed(parts, stages, **options)
    with pytest.raises(DataError, match="other data"):
        resumed(parts | {"b": Numbers(61)}, [first])


def test_a_mixture_takes_no_second_seed():
    mixture = mix({"a": Numbers(5)}, {"a": 1}, size=2)
    for source in (mixture, attach(mixture, extra=[1, 2])):
        with pytest.raises(DataError, match="already shuffled"):
            loader(source, 2, seed=0)


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (Numbers(3, width=5), {"a": 1, "b": 1}, r"'wide' is int64\[5\] in source 'b'"),
        ([{"index": 1}], {"a": 1, "b": 1}, "'wide' is missing in source 'b'"),
        (Numbers(0), {"a": 1, "b": 1}, "no rows"),
        (Numbers(3), {"a": 1}, r"No weight is given for \['b'\]"),
        (Numbers(3), {"a": 1, "b": 1, "c": 1}, "weight for 'c'"),
        (Numbers(3), {"a": 1, "b": -1}, "number of at least 0"),
        (Numbers(3), {"a": 1, "b": np.nan}, "number of at least 0"),
        (Numbers(3), {"a": 0, "b": 0}, "all 0"),
        (Numbers(3), [1, 2], "dict by name"),
        (Numbers(3), [(5, {"a": 1, "b": 1})], "Begin at 0"),
    ],
)
def test_bad_input_names_its_cause(other, weights, message):
    with pytest.raises(DataError, match=message):
        mix({"a": Numbers(3), "b": other}, weights, size=5)


def test_a_mixture_and_its_parts_are_not_shuffled_again_or_replayed_silently():
    mixture = jaxdata.mix({"a": Numbers(5), "b": Numbers(7)}, {"a": 1, "b": 1}, size=20)
    for source in mixture, *jaxdata.split(mixture, 4):
        with pytest.raises(DataError, match="already shuffled"):
            jaxdata.loader(source, 2, seed=0)
        with pytest.warns(jaxdata.DataWarning, match="replays the mixture"):
            jaxdata.loader(source, 2, epochs=2)
        with pytest.warns(jaxdata.DataWarning, match="replays the mixture"):
            jaxdata.loader(source, 2).epoch(1)


def test_nested_rows_mix():
    parts = {name: {"x": {"y": np.full((3, 2), n)}} for n, name in enumerate("ab")}
    rows = jaxdata.mix(parts, {"a": 1, "b": 1}, size=6).read(range(6))
    assert rows["x"]["y"][:, 0].tolist() == rows["source_id"].tolist()
