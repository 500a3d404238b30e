"""One seeded mutation test, for every reader."""

import contextlib
import json
import signal
import tracemalloc
import warnings

import numpy as np
import pytest

from jaxdata import DataError

LARGEST_HEAP = 64 << 20
MOST_CPU_SECONDS = 20
HUGE = [
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    b"\0\0\0\0\x01\0\0\0",
    b"\0\0\0\x40",
    b"99999999999",
    b"-1",
]
ODD = [None, True, -1, 0, 1.0, 0.5, 10**6, 10**11, 10**400, float("inf"), "", "\0", "\ud800", {}]
ODD += [[], [[]], [10**11], {"a": 1}, json.loads("[" * 400 + "]" * 400)]


def mutants(original, trials, seed=0):
    """Cut, flipped, and with an oversized number; half of them near an end, where headers are."""
    rng = np.random.default_rng(seed)
    for trial in range(trials):
        reach = len(original) if trial % 2 else min(len(original), 256)
        place = int(rng.integers(reach))
        place = len(original) - 1 - place if trial % 8 == 2 else place
        new = (
            HUGE[rng.integers(len(HUGE))]
            if trial % 3
            else bytes([original[place] ^ 1 << rng.integers(8)])
        )
        yield original[:place] + (new + original[place + len(new) :] if trial % 5 else b"")


def json_mutants(original, trials, seed=0):
    """Few changes to the bytes get past the parser, so most are JSON with one odd value."""
    yield from mutants(original, trials // 2, seed)
    rng = np.random.default_rng(seed)
    for _ in range(trials):
        holders, places = [top := [json.loads(original)]], []
        for holder in holders:
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                places.append((holder, key))
                if isinstance(holder[key], dict | list):
                    holders.append(holder[key])
        holder, key = places[rng.integers(len(places))]
        holder[key] = ODD[rng.integers(len(ODD))]
        yield json.dumps(top[0]).encode()


@contextlib.contextmanager
def watched(what, heap=LARGEST_HEAP):
    """Fails on a hang or a huge allocation. CPU time is counted, since machines may be busy."""
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"{what} hangs."))
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert peak <= heap, f"{what} took {peak:,} bytes."


def assert_only_data_errors(
    original, read, trials=300, least_refused=0.15, *, seed=0, mutate=mutants
):
    """`read` takes a file's bytes. It must accept the original."""
    refused = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read(original)
        for trial, content in enumerate(mutate(original, trials, seed)):
            with watched(f"Mutant {trial}"):
                try:
                    read(content)
                except DataError as error:
                    # With more memory, it would have been a huge allocation.
                    assert not isinstance(error.__cause__, MemoryError)  # noqa: PT017
                    refused += 1
    assert refused >= least_refused * trials
