import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxdata import DataError, loader
from jaxdata._loading.batches import Batches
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


def test_a_program_exits_quietly_while_reading_ahead(tmp_path):
    """The imports and the function decide in which order Python clears the modules."""
    code = """import itertools, sys, grain, jaxdata
from jaxdata import tokens
def take(batches):
    for batch in itertools.islice(batches, 600): pass
batches = iter(jaxdata.loader(tokens.blocks(tokens.load(sys.argv[1]), 2048), 32, seed=0, epochs=None))
take(batches)
"""  # noqa: E501
    np.ones(50_000_000, np.uint16).tofile(path := tmp_path / "a.bin")
    assert run_python(code, path).stderr == ""
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0, 1000])
def test_ctrl_c_at_any_moment_leaves_the_state_true(budget):
    code = f"""
import random, signal, numpy as np, jaxdata
def interrupt(*_):
    global is_due  # The timer itself may read 0 well before its signal is handled.
    is_due = False
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
batches = iter(jaxdata.loader({{"n": np.arange(1000)}}, 4, epochs=None, prefetch_bytes={budget}))
next(batches)
random.seed(0)
for _ in range(200):
    try:
        is_due = True
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 2e-3))
        while is_due:
            next(batches)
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


def interrupted_at(moment, call):
    """Whether Ctrl-C ended the call, at that one of its returns from a function."""
    moments = itertools.count()

    def profile(frame, event, _):
        is_ours = "jaxdata/_loading/" in frame.f_code.co_filename
        is_ours &= frame.f_code.co_name != "__next__" or event == "c_return"
        if is_ours and event.endswith("return") and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def assert_all_end(threads):
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("budget", [0, 1000])
@pytest.mark.parametrize("taken", [0, 1])
def test_ctrl_c_counts_no_batch_that_the_caller_never_got(budget, taken):
    before, batches = set(threading.enumerate()), loader(Numbers(99), 2, prefetch_bytes=budget)
    for moment in itertools.count():
        iterator = iter(batches)
        list(itertools.islice(iterator, taken))
        if not interrupted_at(moment, iterator.__next__):
            break
        assert iterator.get_state()["rows"] == 2 * taken == next(iterator)["index"][0]
    iterator.close()
    assert moment > 3
    assert_all_end(set(threading.enumerate()) - before)


@pytest.mark.parametrize("begin", ["__next__", "start_prefetch"])
def test_ctrl_c_while_the_thread_starts(monkeypatch, begin):
    stalled, start, threads = Stalled(1000), threading.Thread.start, []

    def start_and_interrupt(thread):
        start(thread)
        threads.append(thread)
        assert stalled.has_stalled.wait(10)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            getattr(stalled.iterator, begin)()
    stalled.may_go_on.set()
    assert_all_end(threads)
    assert next(stalled.iterator)["n"][0] == 0


class Stalled:
    """An iterator of single rows, whose transform waits to be told to go on."""

    def __init__(self, budget):
        self.has_stalled, self.may_go_on = has_stalled, may_go_on = [
            threading.Event() for _ in range(2)
        ]

        def stall(row, _):
            has_stalled.set()
            may_go_on.wait(20)
            return row

        rows = {"n": np.arange(99)}
        self.iterator = iter(loader(rows, 1, transform=stall, prefetch_bytes=budget))


@pytest.mark.parametrize("budget", [0, 1000])
def test_seeking_from_another_thread_waits_for_the_batch_that_is_being_taken(budget):
    stalled = Stalled(budget)
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(next, stalled.iterator)
        assert stalled.has_stalled.wait(10)
        seeking = pool.submit(stalled.iterator.seek, 50)
        time.sleep(0.1)  # Room for it to go first.
        stalled.may_go_on.set()
    assert (taking.result()["n"][0], seeking.result()) == (0, None)
    assert stalled.iterator.get_state()["rows"] == 50 == next(stalled.iterator)["n"][0]


@pytest.mark.parametrize("budget", [0, 1000])
def test_closing_during_a_stalled_next_neither_waits_nor_passes_for_the_end(budget):
    stalled = Stalled(budget)
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(next, stalled.iterator)
        try:
            assert stalled.has_stalled.wait(10)
            pool.submit(stalled.iterator.close).result(10)
            if budget:
                with pytest.raises(ValueError, match="closed"):
                    taking.result(10)
        finally:
            stalled.may_go_on.set()
    assert stalled.iterator.get_state()["rows"] == (0 if budget else len(taking.result()["n"]))
    with pytest.raises(ValueError, match="closed"):
        next(stalled.iterator)


@pytest.mark.parametrize("budget", [0, 1000])
def test_closing_from_the_thread_that_next_waits_for(budget):
    """As the garbage collector or a signal handler may."""

    def close(row, _):
        iterator.close()
        return row

    iterator = iter(loader(Numbers(99), 1, transform=close, prefetch_bytes=budget))
    with pytest.raises(ValueError, match="closed"):
        list(iterator)


def test_threads_that_both_start_the_prefetch_start_one(monkeypatch):
    iterator, calls = iter(loader(Numbers(99), 1, prefetch_bytes=1000)), []
    starting_at = Batches.starting_at

    def slowly(*arguments):
        calls.append(time.sleep(0.1))  # Room for the other thread.
        return starting_at(*arguments)

    monkeypatch.setattr(Batches, "starting_at", slowly)
    with ThreadPoolExecutor() as pool:
        pool.submit(iterator.start_prefetch)
        assert next(iterator)["index"][0] == 0
    assert len(calls) == 1


def test_an_iterator_closes_after_python_has_cleared_our_globals_at_exit(monkeypatch):
    monkeypatch.setattr("sys.is_finalizing", lambda: True)
    next(batches := iter(loader({"x": np.arange(20)}, 2)))
    monkeypatch.setattr("jaxdata._loading.prefetch.threading", None)
    batches.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)
