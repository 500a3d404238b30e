import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, tokens
from tests.helpers import every_row, make_mesh, random_documents, write_llmc, write_raw

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(4, 8, 6)).astype(np.float32)
TARGETS = np.where(RNG.random((4, 8)) < 0.3, -100, RNG.integers(6, size=(4, 8))).astype(np.int32)
WEIGHTS = RNG.random((4, 8)).astype(np.float32)
SEGMENTS = np.sort(RNG.integers(1, 4, (4, 8)), axis=1).astype(np.int32)
SEGMENTS[:2, 6:] = 0


@pytest.mark.parametrize("leading", [False, True])
def test_device_segments_equal_the_hosts(tmp_path, leading):
    write = write_llmc if leading else write_raw
    path = write(tmp_path / "a.bin", np.concatenate(random_documents(0, 60, longest=6)))
    rows = every_row(tokens.blocks(tokens.load(path, eos_id=999), 9, segments=True))
    segment_ids = tokens.segment_ids(rows["input_ids"], 999, leading=leading)
    np.testing.assert_array_equal(segment_ids, rows["segment_ids"], strict=True)
    np.testing.assert_array_equal(tokens.positions(segment_ids), rows["positions"], strict=True)


def test_the_mask_matches_a_naive_one():
    expected = [
        [[[k == q or (k < q and ids[k] == ids[q] != 0) for k in range(8)] for q in range(8)]]
        for ids in SEGMENTS
    ]
    np.testing.assert_array_equal(tokens.attention_mask(SEGMENTS), expected, strict=True)


def test_cross_entropy_and_its_gradient_match_torch():
    torch = pytest.importorskip("torch")
    logits = torch.tensor(LOGITS, requires_grad=True)
    arguments = logits.transpose(1, 2), torch.tensor(TARGETS).long()
    mean = torch.nn.functional.cross_entropy(*arguments)
    mean.backward()
    loss, gradient = jax.value_and_grad(tokens.cross_entropy)(LOGITS, TARGETS)
    np.testing.assert_allclose(loss, mean.item(), rtol=1e-6)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-7)

    each = (
        torch.nn.functional.cross_entropy(*arguments, reduction="none").detach().numpy() * WEIGHTS
    )
    total = WEIGHTS[TARGETS != -100].sum()
    expected = {"none": each, "row": each.sum(1), "sum": each.sum(), "mean": each.sum() / total}
    for reduce, value in expected.items():
        actual = tokens.cross_entropy(LOGITS, TARGETS, WEIGHTS, reduce=reduce)
        np.testing.assert_allclose(actual, value, rtol=1e-5)


def test_cross_entropy_at_the_edges():
    blank = np.full_like(TARGETS, -100)
    loss, gradient = jax.value_and_grad(tokens.cross_entropy)(LOGITS * np.nan, blank)
    assert loss == 0
    assert not np.asarray(gradient).any()
    assert np.isnan(tokens.cross_entropy(LOGITS, np.full_like(TARGETS, 6)))
    assert tokens.cross_entropy(jnp.array([[0, -jnp.inf]]), jnp.array([0])) == 0
    with jax.numpy_dtype_promotion("strict"):
        assert tokens.cross_entropy(LOGITS.astype(jnp.bfloat16), TARGETS).dtype == jnp.float32
    with pytest.raises(DataError, match="already shifted"):
        tokens.cross_entropy(LOGITS[:, :-1], TARGETS)


def all_transforms(ids, logits, targets):
    return (
        tokens.segment_ids(ids, 2),
        tokens.positions(ids),
        tokens.attention_mask(ids),
        tokens.cross_entropy(logits, targets, reduce="row"),
        jax.grad(tokens.cross_entropy)(logits, targets),
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize(
    "axes", [("data", None, "model"), ("data", "model", None), (None, "data", None)]
)
@pytest.mark.slow
def test_any_sharding_under_jit_and_vmap(axis_type, in_context, axes):
    mesh, inputs = make_mesh((4, 2), axis_type), (SEGMENTS, LOGITS, TARGETS)
    placed = [jax.device_put(x, NamedSharding(mesh, P(*axes[: x.ndim]))) for x in inputs]
    for function in (all_transforms, jax.vmap(all_transforms)):
        with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
            actual = jax.jit(function)(*placed)
        for one, other in zip(actual, function(*inputs), strict=True):
            np.testing.assert_allclose(one, other, atol=1e-5)


def test_inside_shard_map():
    mesh = make_mesh((4, 2), AxisType.Explicit)
    ids = jax.device_put(SEGMENTS, NamedSharding(mesh, P("data")))
    mapped = jax.shard_map(tokens.positions, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    np.testing.assert_array_equal(mapped(ids), tokens.positions(SEGMENTS))
