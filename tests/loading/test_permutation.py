import collections
import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxdata._loading.order import Order
from jaxdata._loading.permutation import keys_for, permute


@given(size=st.integers(1, 5000), seed=st.integers(0, 2**70), epoch=st.integers(0, 10**9))
@example(size=1, seed=0, epoch=0)
@example(size=2, seed=0, epoch=0)
@example(size=65_537, seed=0, epoch=0)
@example(size=262_145, seed=1, epoch=3)
def test_every_epoch_is_a_permutation(size, seed, epoch):
    indices = Order(size, seed).indices(np.arange(epoch * size, (epoch + 2) * size))
    for one_epoch in indices.reshape(2, size):
        np.testing.assert_array_equal(np.sort(one_epoch), np.arange(size))


@pytest.mark.parametrize("size", [2**32 + 1, 10**15, 2**63 - 1])
def test_huge_sizes_spread_over_their_range(size):
    indices = permute(np.arange(10_000), size, keys_for("test", 0))
    assert len(set(indices.tolist())) == 10_000
    assert 0 <= indices.min() < size // 100
    assert size // 100 * 99 < indices.max() < size


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_small_sizes_reach_all_orders_evenly(size):
    orders = math.factorial(size)
    epochs = Order(size, 0).indices(np.arange(size * orders * 200)).reshape(-1, size)
    counts = collections.Counter(map(tuple, epochs.tolist()))
    assert len(counts) == orders
    assert 140 < min(counts.values()) <= max(counts.values()) < 260


@pytest.mark.parametrize("size", [4097, 100_000])
def test_neighbours_epochs_and_seeds_are_unrelated(size):
    first, second = Order(size, 0).indices(np.arange(2 * size)).reshape(2, size)
    other_seed = Order(size, 1).indices(np.arange(size))
    pairs = [
        (first, np.arange(size)),
        (first[1:], first[:-1]),
        (first, second),
        (second, other_seed),
    ]
    for one, other in pairs:
        assert abs(np.corrcoef(one, other)[0, 1]) < 4 / math.sqrt(size)
