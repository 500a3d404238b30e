import gc
import threading
import time

import pytest

from jaxdata import loader
from tests.helpers import Numbers, run_python

BATCH_BYTES = 10 * (8 + 8 * 999 + 1)


@pytest.mark.parametrize(("budget", "batches"), [(1, 1), (5 * BATCH_BYTES + 9, 5)])
def test_prefetch_stops_at_its_budget(budget, batches):
    source = Numbers(1000, 999)
    iterator = iter(loader(source, 10, prefetch_bytes=budget))
    iterator.start_prefetch()
    for _ in range(6000):
        if len(source.reads) >= batches:
            break
        time.sleep(0.01)
    time.sleep(0.1)  # Room to overshoot.
    assert len(source.reads) == batches
    assert iterator.get_state()["rows"] == 0


def test_the_thread_ends_with_its_iterator():
    before = set(threading.enumerate())
    iterator = iter(loader(Numbers(10), 2, epochs=None, prefetch_bytes=1000))
    next(iterator)
    (thread,) = set(threading.enumerate()) - before
    del iterator
    gc.collect()
    assert not thread.is_alive()


def test_a_program_exits_quietly_while_prefetching():
    code = """
import jax, jaxdata
sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
batches = iter(jaxdata.loader([{"x": 1}], 512, epochs=None, sharding=sharding))
next(batches)
"""
    assert run_python(code).stderr == ""
