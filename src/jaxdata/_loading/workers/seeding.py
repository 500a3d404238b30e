"""The randomness of a row, which depends only on the seed and the row's position in the run."""

# ruff: noqa: NPY002

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

_TRANSFORM, _GLOBALS = 0, 1


def rng_at(seed: int, position: int) -> np.random.Generator:
    entropy = np.random.SeedSequence(seed, spawn_key=(_TRANSFORM, position))
    return np.random.Generator(np.random.PCG64(entropy))


def seed_globals(seed: int, *position: int) -> None:
    """Seeds `random`, NumPy and torch, each differently, since all three use the same algorithm."""
    words = np.random.SeedSequence(seed, spawn_key=(_GLOBALS, *position)).generate_state(6)
    random.seed(words[:2].tobytes())
    np.random.seed(words[2:4])
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` also queues work for accelerators, and takes far longer.
        torch.default_generator.manual_seed(int.from_bytes(words[4:].tobytes(), "little"))


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
