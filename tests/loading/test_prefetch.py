import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxdata import DataError, loader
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


def test_a_program_exits_quietly_while_reading_ahead():
    code = """
import itertools, numpy as np, jaxdata
rows = jaxdata.tokens.blocks(jaxdata.tokens.from_arrays([np.ones(10**7, "u2")]), 2048)
batches = iter(jaxdata.loader(rows, 32, seed=0, epochs=None))
assert len(list(itertools.islice(batches, 200))) == 200
"""
    assert run_python(code).stderr == ""


@pytest.mark.parametrize("budget", [0, 1000])
def test_ctrl_c_at_any_moment_leaves_the_state_true(budget):
    code = f"""
import random, signal, numpy as np, jaxdata
signal.signal(signal.SIGALRM, signal.default_int_handler)
batches = iter(jaxdata.loader({{"n": np.arange(1000)}}, 4, epochs=None, prefetch_bytes={budget}))
next(batches)
random.seed(0)
for _ in range(200):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 2e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            next(batches)
        signal.getsignal(signal.SIGALRM)  # A Python call, where a late signal is handled.
    except KeyboardInterrupt:
        pass
    assert batches.get_state()["rows"] % 1000 == next(batches)["n"][0]
"""
    run_python(code)


def test_threads_share_an_iterator():
    iterator = iter(loader({"n": np.arange(4000)}, 2))
    with ThreadPoolExecutor(3) as pool:
        taken = pool.map(lambda _: [n for batch in iterator for n in batch["n"]], range(3))
    assert sorted(n for each in taken for n in each) == list(range(4000))


def test_an_iterator_from_before_a_fork_raises(monkeypatch):
    iterator = iter(loader(Numbers(10), 2))
    next(iterator)
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(DataError, match="before a fork"):
        next(iterator)
