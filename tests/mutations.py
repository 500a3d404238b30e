"""One seeded mutation test, for every reader."""

import tracemalloc
import warnings

import numpy as np
import pytest

from jaxdata import DataError

LARGEST_HEAP = 64 << 20
HUGE = [
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    b"\0\0\0\0\x01\0\0\0",
    b"\0\0\0\x40",
    b"99999999999",
    b"-1",
]


def mutants(original, trials):
    """Cut, flipped, and with an oversized number; half of them near an end, where headers are."""
    rng = np.random.default_rng(0)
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


def assert_only_data_errors(original, read, trials=300, least_refused=0.15):
    """`read` takes a file's bytes. It must accept the original."""
    refused = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read(original)
        tracemalloc.start()
        try:
            for trial, content in enumerate(mutants(original, trials)):
                try:
                    read(content)
                except DataError:
                    refused += 1
                if (peak := tracemalloc.get_traced_memory()[1]) > LARGEST_HEAP:
                    pytest.fail(f"Mutant {trial} took {peak:,} bytes.")
        finally:
            tracemalloc.stop()
    assert refused > least_refused * trials
