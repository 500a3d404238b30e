from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, loader
from jaxdata._loading.order import Order
from tests.helpers import Numbers


@given(size=st.integers(1, 3000), block=st.integers(1, 40), epoch=st.integers(0, 10**9))
def test_every_epoch_of_a_block_shuffle_is_a_permutation(size, block, epoch):
    indices = Order(size, 1, block).indices(np.arange(epoch * size, (epoch + 2) * size))
    for one_epoch in indices.reshape(2, size):
        np.testing.assert_array_equal(np.sort(one_epoch), np.arange(size))


def test_a_window_is_a_few_blocks_from_all_over_and_well_mixed():
    order = Order(1_000_003, 0, 100)
    assert (order.window_end(0), order.window_end(3200)) == (3200, 6400)
    assert order.window_end(1_000_000) == 1_000_003
    window, next_epoch = (order.indices(np.arange(3200) + at) for at in (0, 1_000_003))
    assert np.count_nonzero(np.diff(np.sort(window)) > 1) <= 32
    assert np.ptp(window) > 500_000
    assert np.mean(np.abs(np.diff(window)) < 100) < 0.06  # By chance, 1 in 32.
    assert len(np.intersect1d(window, next_epoch)) < 320


@given(before=st.integers(1, 90), after=st.integers(1, 90), steps=st.integers(0, 30))
def test_a_block_shuffle_resumes_under_any_batch_size(before, after, steps):
    def make(batch_size):
        return iter(loader(Numbers(1000), batch_size, seed=0, epochs=2, shuffle_block=3))

    first, second = make(before), make(after)
    seen = list(islice(first, steps))
    second.set_state(first.get_state())
    indices = np.concatenate([batch["index"][batch["valid"]] for batch in [*seen, *second]])
    np.testing.assert_array_equal(indices, Order(1000, 0, 3).indices(np.arange(2000)))


def test_the_block_size_is_part_of_the_order():
    state = iter(loader(Numbers(9), 2, seed=0, shuffle_block=3)).get_state()
    for block in (None, 4):
        with pytest.raises(DataError, match="another order"):
            iter(loader(Numbers(9), 2, seed=0, shuffle_block=block)).set_state(state)
    with pytest.raises(DataError, match="needs a seed"):
        loader(Numbers(9), 2, shuffle_block=3)


@given(
    size=st.integers(1, 3000),
    block=st.integers(1, 40),
    interleave=st.integers(1, 20),
    epoch=st.integers(0, 10**9),
)
def test_every_epoch_of_interleaved_blocks_is_a_permutation(size, block, interleave, epoch):
    positions = np.arange(epoch * size, (epoch + 2) * size)
    for one_epoch in Order(size, 1, block, interleave).indices(positions).reshape(2, size):
        np.testing.assert_array_equal(np.sort(one_epoch), np.arange(size))


def test_each_slot_of_interleaved_batches_reads_a_block_of_its_own_in_random_order():
    steps = Order(1_000_003, 0, 100, 16).indices(np.arange(1600)).reshape(100, 16)
    assert (np.ptp(steps, axis=0) == 99).all()
    assert np.ptp(steps[0]) > 500_000
    assert np.mean(np.diff(steps, axis=0) == 1) < 0.05


@pytest.mark.parametrize("size", [1500, 2048, 3000, 4200, 7000])
def test_rows_that_fill_no_window_of_interleaved_blocks_are_shuffled(size):
    steps = np.diff(Order(size, 0, 256, 2048).indices(np.arange(size)))
    assert np.mean(abs(steps) <= 4) < 0.05


def test_each_slot_of_a_short_window_still_reads_rows_that_lie_together():
    turns = Order(16 * 50 + 5, 0, 1000, 16).indices(np.arange(16 * 50)).reshape(50, 16)
    assert np.count_nonzero(np.ptp(turns, axis=0) > 50) <= 1  # One block may wrap around the end.


def test_interleave_is_part_of_the_order_and_resumes_under_another_batch_size():
    def make(batch_size, **options):
        return iter(loader(Numbers(1000), batch_size, seed=0, shuffle_block=3, **options))

    first, second = make(8, interleave=8), make(5, interleave=8)
    seen = list(islice(first, 7))
    second.set_state(first.get_state())
    indices = np.concatenate([batch["index"][batch["valid"]] for batch in [*seen, *second]])
    np.testing.assert_array_equal(indices, Order(1000, 0, 3, 8).indices(np.arange(1000)))
    with pytest.raises(DataError, match="another order"):
        make(8).set_state(first.get_state())
    with pytest.raises(DataError, match="Give shuffle_block too"):
        loader(Numbers(9), 2, seed=0, interleave=2)
