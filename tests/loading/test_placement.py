import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, attach, loader
from tests.helpers import Numbers, assert_same, make_mesh

SPECS = [P(), P("data"), P("model"), P(("model", "data")), P("data", "model"), P(None, "data")]


@given(
    shape=st.sampled_from([(1, 1), (8, 1), (4, 2), (2, 4), (1, 8), (2, 2)]),
    axis_type=st.sampled_from([AxisType.Auto, AxisType.Explicit]),
    spec=st.sampled_from(SPECS),
    microbatches=st.sampled_from([None, 1, 2]),
    size=st.integers(1, 50),
)
def test_the_batch_is_the_same_on_any_mesh(shape, axis_type, spec, microbatches, size):
    mesh = make_mesh(shape, axis_type)
    options = {"seed": 1, "microbatches": microbatches}
    placed = list(loader(Numbers(size, 8), 16, sharding=NamedSharding(mesh, spec), **options))
    assert_same(placed, list(loader(Numbers(size, 8), 16, **options)))
    outer = (None,) if microbatches else ()
    for batch in placed:
        for key, rank in {"wide": 2, "index": 1, "valid": 1}.items():
            assert batch[key].sharding == NamedSharding(mesh, P(*outer, *tuple(spec)[:rank]))


@pytest.fixture
def by_row():
    return NamedSharding(make_mesh((4, 2)), P("data"))


def test_one_device_is_a_sharding_too():
    device = jax.devices()[3]
    batch = next(iter(loader(Numbers(4), 2, sharding=make_single_device_sharding(device))))
    assert batch["index"].devices() == {device}


def test_strings_stay_on_the_host(by_row):
    batch = next(iter(loader(attach(Numbers(4), name=list("abcd")), 4, sharding=by_row)))
    assert isinstance(batch["name"], np.ndarray)
    assert batch["name"].tolist() == list("abcd")


def test_a_step_may_consume_its_batch(by_row):
    step = jax.jit(lambda batch: jax.tree.map(lambda x: ~x, batch), donate_argnums=0)
    for batch in loader(Numbers(16), 4, sharding=by_row):
        assert not np.asarray(step(batch)["valid"]).any()


def test_an_integer_that_jax_would_wrap_is_refused(by_row):
    with pytest.raises(DataError, match="'id' holds 8589934592"):
        next(iter(loader([{"id": 2**33}], 4, sharding=by_row)))


def test_sizes_that_the_mesh_does_not_divide(by_row):
    with pytest.raises(DataError, match="batch_size=6 .* 4 shards of mesh axis 'data'.* such as 8"):
        loader(Numbers(9), 6, sharding=by_row)
    with pytest.raises(DataError, match="2 rows in each of 2 microbatches.* multiple of 8"):
        loader(Numbers(9), 4, sharding=by_row, microbatches=2)
    with pytest.raises(DataError, match="Axis 1 of 'wide' has length 3"):
        next(iter(loader(Numbers(9, 3), 4, sharding=by_row.update(spec=P("data", "model")))))


@pytest.mark.parametrize("spec", [P("data"), P(), P(None, "model")])
def test_batches_are_the_same_if_jax_moves_its_private_modules(monkeypatch, spec):
    sharding = NamedSharding(make_mesh((2, 2)), spec)
    usual = list(loader(Numbers(12), 4, sharding=sharding))
    monkeypatch.setitem(sys.modules, "jax._src.interpreters.pxla", None)
    for one, other in zip(usual, loader(Numbers(12), 4, sharding=sharding), strict=True):
        assert_same(one, other)
        assert one["wide"].sharding == other["wide"].sharding


def test_big_endian_values_arrive_as_they_are():
    rows = attach(Numbers(4), big=np.arange(4).astype(">i4"))
    sharding = NamedSharding(make_mesh((2, 2)), P("data"))
    assert next(iter(loader(rows, 4, sharding=sharding)))["big"].tolist() == [0, 1, 2, 3]


def test_each_key_may_have_its_own_sharding():
    mesh, data = (
        make_mesh((2, 2)),
        {"x": np.ones((4, 2)), "more": {"y": np.ones((4, 2))}, "id": range(4)},
    )
    given = {
        "x": NamedSharding(mesh, P("data", "model")),
        "more": NamedSharding(mesh, P()),
        "id": None,
    }
    batch = loader(data, 4, sharding=given).at(0)
    assert [each.sharding.spec for each in (batch["x"], batch["valid"])] == [
        P("data", "model"),
        P("data"),
    ]
    assert batch["more"]["y"].is_fully_replicated
    assert isinstance(batch["id"], np.ndarray)
    with pytest.raises(DataError, match="nothing for the key 'more.y'"):
        loader(data, 4, sharding={"x": given["x"]}).at(0)


def test_donating_a_batch_leaves_the_others_whole():
    batches = list(loader(Numbers(12), 4, sharding=NamedSharding(make_mesh((2, 1)), P("data"))))
    step = jax.jit(lambda batch: jax.tree.map(lambda x: ~x, batch), donate_argnums=0)
    assert [step(batch)["valid"].tolist() for batch in batches] == [[False] * 4] * 3


def test_prefetched_batches_follow_the_callers_64_bit_setting():
    batches = iter(loader(Numbers(99), 2, sharding=NamedSharding(make_mesh((2, 1)), P("data"))))
    found = [next(batches)]
    with jax.enable_x64():
        found += [next(batches), next(batches)]
    found.append(next(batches))
    assert [batch["index"].dtype.itemsize for batch in found] == [4, 8, 8, 4]
    assert [int(batch["index"].addressable_data(0)[0]) for batch in found[::3]] == [0, 6]
