import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, tokens
from jaxdata.tokens._rows.best_fit import best_fit
from tests.helpers import every_row, make_mesh, random_documents

IDS = np.arange(1, 81, dtype=np.int32).reshape(8, 10)
LENGTHS = np.array([3, 9, 1, 0, 5, 5, 2, 7], np.int32)


@given(lengths=st.lists(st.integers(-1, 11), min_size=8, max_size=8), rows=st.sampled_from([2, 8]))
def test_sequences_come_back_whole_or_are_reported(lengths, rows):
    lengths = np.array(lengths)
    packed = tokens.pack_batch(IDS, lengths, rows=rows, length=9, pad_id=99)
    batch, fits = jax.device_get((packed.batch, packed.fits))
    real = fits[:, None] & (np.arange(10) < lengths[:, None])
    np.testing.assert_array_equal(packed.unpack(batch["input_ids"], -1), np.where(real, IDS, -1))
    np.testing.assert_array_equal(packed.unpack(batch["positions"]), real * np.arange(10))
    np.testing.assert_array_equal(packed.pack(IDS, 99), batch["input_ids"])
    has_next = real & (np.arange(10) + 1 < lengths[:, None])
    targets = packed.unpack(batch["target_ids"], -100)
    np.testing.assert_array_equal(targets, np.where(has_next, IDS + 1, -100))
    assert batch["target_weights"].sum() == has_next.sum()

    filled = (batch["segment_ids"] > 0).sum(1)
    assert filled.sum() == real.sum()
    assert batch["segment_ids"].max(1).sum() == real.any(1).sum()
    assert all(size < 0 or size > 9 - filled.min() for size in lengths[~fits])
    if rows == 8:  # Room for all, so the host's packer must agree.
        sizes = lengths[real.any(1)]
        items, host_rows, _ = best_fit(sizes, 9)
        assert sorted(filled) == sorted(np.bincount(host_rows, sizes[items], 8))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("rows", [4, 3])
@pytest.mark.slow
def test_any_sharding_with_gradients(axis_type, rows):
    @jax.jit
    def run(ids, lengths):
        packed = tokens.pack_batch(ids, lengths, rows=rows, length=12)
        values = jnp.stack([ids, ids], -1).astype(jnp.float32)
        gradient = jax.grad(lambda x: (packed.unpack(packed.pack(x)) ** 2).sum())(values)
        return packed, gradient

    mesh = make_mesh((4, 2), axis_type)
    with jax.set_mesh(mesh):
        ids = jax.device_put(IDS, NamedSharding(mesh, P("data", "model")))
        actual = run(ids, jax.device_put(LENGTHS, NamedSharding(mesh, P("data"))))
    jax.tree.map(np.testing.assert_array_equal, actual, run(IDS, LENGTHS))
    np.testing.assert_array_equal(actual[1][..., 0], 2 * IDS * (np.arange(10) < LENGTHS[:, None]))


def test_under_vmap():
    def pack(lengths):
        return tokens.pack_batch(IDS, lengths, rows=3, length=12).batch["input_ids"]

    both = np.stack([LENGTHS, LENGTHS[::-1]])
    np.testing.assert_array_equal(jax.vmap(pack)(both), [pack(each) for each in both])


def test_wrong_shapes():
    with pytest.raises(DataError, match="lengths"):
        tokens.pack_batch(IDS, LENGTHS[:3], rows=2, length=9)
    with pytest.raises(DataError, match=r"begin with the shape \(2, 9\)"):
        tokens.pack_batch(IDS, LENGTHS, rows=2, length=9).unpack(IDS)


@pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
def test_splash_attention_agrees_with_our_mask():
    documents = [each for each in random_documents(0, 9, longest=50) if len(each) > 1]
    ids = every_row(tokens.pack(tokens.from_arrays(documents), 256))["segment_ids"][0]
    query, key, value = jax.random.normal(jax.random.key(0), (3, 2, 256, 128))
    mask = splash.MultiHeadMask([splash.CausalMask((256, 256))] * 2)
    kernel = splash.make_splash_mha_single_device(mask, interpret=True)
    actual = kernel(query / 128**0.5, key, value, splash.SegmentIds(ids, ids))
    by_token = (each.swapaxes(0, 1)[None] for each in (query, key, value))
    expected = jax.nn.dot_product_attention(*by_token, mask=tokens.attention_mask(ids[None]))
    assert ids.max() > 3
    np.testing.assert_allclose(actual.swapaxes(0, 1)[ids > 0], expected[0][ids > 0], atol=1e-4)
