import json
import sys

import numpy as np
import pytest

from jaxdata import DataError, checkpoints
from jaxdata._demo.hosts import join_hosts
from jaxdata._loading.hosts import compare
from tests.helpers import random_documents, run_python, write_megatron
from tests.hosts.launch import run
from tests.hosts.program import BATCH, LAYOUTS, SOURCES, digests, layouts_for, write_data_sets

DOCUMENTS = [[1, *document] for document in random_documents(0, 130)]


@pytest.mark.parametrize("hosts", [2, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 4))])
@pytest.mark.slow
def test_real_processes(tmp_path, hosts):
    write_data_sets(tmp_path)
    write_megatron(tmp_path / "tokens", DOCUMENTS)
    weight = np.arange(64 * 2048, dtype=np.float32).reshape(64, 2048)
    checkpoints.write({"weight": weight}, tmp_path / "linear.safetensors")
    run(hosts, [sys.executable, "-m", "tests.hosts.program", tmp_path])
    np.testing.assert_array_equal(
        checkpoints.read(tmp_path / "exported.safetensors")["weight"], weight
    )
    for host in range(hosts):
        report = json.loads((tmp_path / f"{host}.json").read_text())
        check_batches_and_states_are_the_unsharded_ones(report["batches"], tmp_path)
        assert report["by key"] == [True] * (8 // hosts)
        check_only_own_rows_are_read(report["rows read"], host, hosts)
        check_evaluation_counts_every_token_once(report["evaluation"])
        assert 1 <= report["restored bytes"] / (weight.nbytes // hosts) < 1.2
        if hosts > 1:
            check_the_odd_host_is_named(report["disagreements"], host, hosts - 1)


def check_batches_and_states_are_the_unsharded_ones(found, folder):
    assert found == {
        name: dict.fromkeys(layouts_for(name), digests(folder, name)) for name in SOURCES
    }


def check_only_own_rows_are_read(found, host, hosts):
    for layout, (order, _) in LAYOUTS.items():
        holds = (np.array(order) // (4 // hosts) == host).any(axis=1)
        own = np.tile(holds.repeat(BATCH // len(order)), 2)
        assert found[layout] == np.flatnonzero(own).tolist(), layout


def check_evaluation_counts_every_token_once(found):
    targets = np.concatenate(DOCUMENTS)[1:]
    expected = [-(-len(targets) // (64 * 16)), len(targets), targets.sum()]
    assert len(targets) % (64 * 16) < 16 * 16  # So that some hosts end on nothing but filler.
    assert found == dict.fromkeys(LAYOUTS, expected)


def check_the_odd_host_is_named(messages, host, odd):
    for case in ("data", "seed", "batch size", "position"):
        assert messages[case].startswith(f"Host {odd} would load other batches: the {case}")
    if host != odd:
        assert f"{odd} did not start this loader" in messages["absent"]


def test_the_first_host_can_be_the_odd_one():
    with pytest.raises(DataError, match="Host 0 would .* 5 on host 0, but 1 on hosts 1, 2"):
        compare({0: {"seed": 5}, 1: {"seed": 1}, 2: {"seed": 1}})


def test_a_job_that_is_half_described(monkeypatch):
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(DataError, match="Set all of JAX_COORDINATOR_ADDRESS"):
        join_hosts()


def test_if_jax_moves_its_key_value_store_loaders_work_and_the_host_check_warns():
    code = """
import sys, jax, pytest
sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
import grain
sys.modules["jax._src.distributed"] = None
del jax._src.distributed
import jaxdata
from jaxdata._loading.hosts import HostCheck
assert next(iter(jaxdata.loader([{"x": 7}], 1, sharding=sharding)))["x"] == 7
with pytest.warns(jaxdata.DataWarning, match="cannot compare their loaders"):
    assert HostCheck((0, 1), 1).gather({"a": 1}) == {0: {"a": 1}}
"""
    run_python(code)
