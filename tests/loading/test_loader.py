import itertools
import json
from itertools import islice

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, loader, tokens
from tests.helpers import Numbers, assert_same, run_python, write_raw


def real_indices(batches):
    return [int(i) for batch in batches for i in batch["index"][batch["valid"]]]


@given(size=st.integers(1, 300), batch=st.integers(1, 400), epochs=st.integers(1, 4))
def test_rows_run_across_epochs_and_only_the_last_batch_is_filled(size, batch, epochs):
    batches = list(loader(Numbers(size), batch, seed=3, epochs=epochs))
    assert len(batches) == -(-size * epochs // batch)
    assert all(each["wide"].shape == (batch, 4) for each in batches)
    assert all(each["valid"].all() for each in batches[:-1])
    for epoch in np.reshape(real_indices(batches), (epochs, size)):
        assert sorted(epoch) == list(range(size))


def test_no_seed_keeps_the_order_and_drop_remainder_drops():
    assert real_indices(loader(Numbers(5), 3, epochs=2)) == [0, 1, 2, 3, 4] * 2
    assert real_indices(loader(Numbers(5), 3, drop_remainder=True)) == [0, 1, 2]


def test_filler_is_the_blank_row():
    source = Numbers(4, width=2)
    source.blank = {"index": -1, "wide": [7, 7]}
    last = list(loader(source, 3))[-1]
    expected = {"index": [3, -1, -1], "wide": [[300, 301], [7, 7], [7, 7]], "valid": [1, 0, 0]}
    assert_same(last, expected)
    source.blank = {"index": -1}
    with pytest.raises(DataError, match="blank row needs 'wide'"):
        list(loader(source, 3))


def test_microbatches_fold_the_same_rows():
    flat = list(loader(Numbers(20), 6, seed=0))
    folded = [{k: v.reshape(2, 3, *v.shape[1:]) for k, v in each.items()} for each in flat]
    assert_same(list(loader(Numbers(20), 6, seed=0, microbatches=2)), folded)


@given(
    size=st.integers(1, 200),
    before=st.integers(1, 50),
    after=st.integers(1, 50),
    steps=st.integers(0, 20),
    seed=st.none() | st.integers(0, 9),
    prefetch=st.sampled_from([0, 4096]),
)
def test_resume_at_any_point_under_any_batch_size(size, before, after, steps, seed, prefetch):
    def make(batch_size, epochs):
        return iter(
            loader(Numbers(size), batch_size, seed=seed, epochs=epochs, prefetch_bytes=prefetch)
        )

    first, second = make(before, epochs=2), make(after, epochs=3)
    seen = real_indices(islice(first, steps))
    next(second)
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert seen + real_indices(second) == real_indices(make(7, epochs=3))


def test_resume_reads_nothing_of_the_past():
    source = Numbers(1000)
    batches = iter(loader(source, 4, seed=0, epochs=None))
    batches.set_state(batches.get_state() | {"rows": 10**15})
    next(batches)
    assert [len(read) for read in source.reads] == [4]
    assert batches.get_state()["rows"] == 10**15 + 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fingerprint": "other"}, "other data"),
        ({"order": {"seed": 1}}, "another order"),
        ({"order": {"seed": None}}, "another order"),
        ({"version": 2}, "Upgrade jaxdata"),
        ({"rows": 11}, "more epochs"),
        ({"rows": -1}, "whole number"),
        ({"rows": "3"}, "whole number"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(change, message):
    batches = iter(loader(Numbers(10), 2, seed=0))
    next(batches)
    state = batches.get_state()
    with pytest.raises(DataError, match=message):
        batches.set_state(state | change)
    assert batches.get_state() == state


@pytest.mark.parametrize("state", [None, {}, {"next_index": 3}, "state"])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(DataError, match="not a loader state"):
        iter(loader(Numbers(10), 2)).set_state(state)


def test_state_holds_through_map_filter_and_thread_prefetch():
    def make(batch_size):
        dataset = loader(Numbers(60), batch_size, seed=0)
        dataset = dataset.map(lambda batch: batch | {"double": 2 * batch["index"]})
        dataset = dataset.filter(lambda batch: batch["index"][0] % 3 != 0)
        return iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=4))

    batches, resumed = make(4), make(4)
    list(islice(batches, 3))
    resumed.set_state(batches.get_state())
    rest = list(batches)
    assert len(rest) > 2
    assert_same(list(resumed), rest)


@pytest.mark.slow
def test_worker_processes_give_the_same_batches_and_start_no_backend(tmp_path):
    code = """
import sys, grain, jaxdata
from absl import flags
from jax._src import xla_bridge
flags.FLAGS.mark_as_parsed()
rows = jaxdata.tokens.blocks(jaxdata.tokens.load(sys.argv[1]), 4)
make = lambda: jaxdata.loader(rows, 5, seed=0, epochs=2).map(lambda b: b["input_ids"].tolist())
assert list(make().mp_prefetch(grain.MultiprocessingOptions(num_workers=2))) == list(make())
assert not xla_bridge.backends_are_initialized() and "torch" not in sys.modules
"""
    run_python(code, write_raw(tmp_path / "a.bin", range(100, 190)))


def test_a_failed_read_is_raised_in_its_turn_and_can_be_retried():
    class Flaky(Numbers):
        failures = 1

        def read(self, indices):
            if 4 in indices and self.failures:
                self.failures -= 1
                raise OSError("disk")
            return super().read(indices)

    batches = iter(loader(Flaky(8), 2, prefetch_bytes=1 << 20))
    seen = real_indices(islice(batches, 2))
    with pytest.raises(OSError, match="disk"):
        next(batches)
    assert seen + real_indices(batches) == list(range(8))


def test_a_source_cannot_end_the_run_early():
    rows = grain.MapDataset.range(8).map(lambda i: {"x": next(iter(range(i, 5)))})
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader(rows, 2))


def test_plain_grain_sources_work_and_are_told_apart():
    def make(offset):
        rows = grain.MapDataset.range(5).map(lambda i: {"x": i + offset, "raw": b"a\0"})
        return iter(loader(rows, 2))

    batch = next(make(10))
    assert (batch["x"].tolist(), batch["raw"].tolist()) == ([10, 11], [b"a\0"] * 2)
    make(10).set_state(make(10).get_state())
    with pytest.raises(DataError, match="other data"):
        make(10).set_state(make(11).get_state())


def test_our_sources_work_in_plain_grain(tmp_path):
    rows = tokens.blocks(tokens.load(write_raw(tmp_path / "a.bin", range(100, 117))), 4)
    assert_same(grain.MapDataset.source(rows).batch(2)[1], rows.read([2, 3]))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "no rows"),
        ("train.bin", {}, "not a source"),
        ([1, 2], {}, "In row 0: The row is a int, not a dict"),
        ([{"a": 1}, {"b": 1}], {}, "same keys"),
        ([{"a": [1]}, {"a": [1, 2]}], {}, r"shape \(2,\) in row 1"),
        ([{"a": 1}, {"a": None}], {}, "fill in missing values"),
        ([{"a": {"b": 1}}, {"a": {"c": 1}}], {}, r"\['a.c'\] in row 1"),
        ([{"a": 1}, {"a": 1}, {"a": 0.5}], {}, "float64 in the batch of row 2, and was int64"),
        ([(1, 2, 3)], {}, "columns="),
        ([{"a": 1}], {"transform": lambda row: row}, r"transform\(row, rng\)"),
        ([{"a": 1}], {"transform": lambda row, rng: None}, "returned None"),
        ([{"a": 1}], {"threads": 1, "processes": 1}, "not both"),
        ([{"a": 1}], {"on_error": "ignore"}, "on_error must"),
        ([{"a": [1]}, {"a": [1]}, {"a": [1, 2]}], {}, "earlier ones had"),
        ([{"a": [[1], [1, 2]]}], {}, "ragged"),
        ([{"a": 2**63 + 1}, {"a": 1}], {}, "mixes uint64"),
        ([{"valid": 1}], {}, "Rename it"),
        ([{"valid": 1}] * 2, {}, "Rename it"),
        ([{"a": 1}], {"drop_remainder": True}, "make no batch"),
        ([{"a": 1}], {"microbatches": 3}, "multiple of 3"),
        ([{"a": 1}], {"epochs": 0}, "epochs must"),
        ([{"a": 1}], {"seed": 0.5}, "seed must"),
        ([{"a": 1}], {"sharding": "data"}, "NamedSharding"),
    ],
)
def test_bad_input_names_its_cause(source, options, message):
    with pytest.raises(DataError, match=message):
        list(loader(source, 2, **options))


@given(
    size=st.integers(1, 40), batch=st.integers(1, 12), epochs=st.integers(1, 3), drop=st.booleans()
)
def test_len_at_indices_and_epochs_agree_with_iterating(size, batch, epochs, drop):
    options = {"seed": 2, "epochs": epochs, "drop_remainder": drop and size >= batch}
    dataset = loader(
        Numbers(size), batch, transform=lambda row, rng: row | {"noise": rng.random()}, **options
    )
    batches = list(dataset)
    assert len(dataset) == len(batches)
    assert_same([dataset.at(step) for step in range(len(dataset))], batches)
    assert_same(dataset.at(-1), batches[-1])
    assert [dataset.indices(step).tolist() for step in range(len(dataset))] == [
        real_indices([each]) for each in batches
    ]
    with pytest.raises(IndexError, match="no step"):
        dataset.at(len(dataset))
    each = [list(dataset.epoch(epoch)) for epoch in range(epochs)]
    assert {len(epoch) for epoch in each} == {dataset.steps_per_epoch} == {len(dataset.epoch(7))}
    if not options["drop_remainder"]:
        noises = [
            np.concatenate([b["noise"][b["valid"]] for b in run])
            for run in (batches, itertools.chain(*each))
        ]
        np.testing.assert_array_equal(*noises)


def test_a_loop_over_epochs_resumes():
    dataset = loader(Numbers(10), 4, seed=0)
    batches = iter(dataset.epoch(3))
    next(batches)
    finder = iter(loader(Numbers(10), 4, seed=0, epochs=None))
    finder.set_state(state := batches.get_state())
    resumed = iter(dataset.epoch(finder.epoch))
    resumed.set_state(state)
    assert_same(list(resumed), list(batches))
    assert (finder.epoch, resumed.epoch) == (3, 4)
    with pytest.raises(DataError, match="is in epoch 3, and this loader is for epoch 4"):
        iter(dataset.epoch(4)).set_state(state)


def test_an_endless_loader_has_no_length_but_any_step():
    dataset = loader(Numbers(10), 4, epochs=None)
    assert dataset
    assert dataset.indices(10**12).tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(dataset)
