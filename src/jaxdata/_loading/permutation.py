"""A keyed, stateless, vectorised permutation of any range.

It is a Feistel network on the two digits of an index in a base near the square root of the
size, with cycle walking for the few results past the end (Black and Rogaway's construction).
Saved loader states depend on its output, so no constant here may change.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxdata._util.fingerprint import fingerprint

_STEP = 0x9E3779B97F4A7C15


def keys_for(purpose: str, seed: int, counters: ArrayLike = 0) -> np.ndarray:
    """An independent uint64 key for each counter, such as the epoch."""
    base = np.uint64(int(fingerprint(purpose, seed)[:16], 16))
    return _scramble(np.atleast_1d(counters).astype(np.uint64) * np.uint64(_STEP) + base)


def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each index goes in the permutation of `range(size)` that its key selects.

    >>> sorted(permute(np.arange(5), 5, keys_for("example", 0)).tolist())
    [0, 1, 2, 3, 4]
    """
    result = _feistel(indices.astype(np.uint64), size, keys)
    keys = np.broadcast_to(keys, indices.shape)
    outside = np.flatnonzero(result >= size)
    while outside.size:
        result[outside] = _feistel(result[outside], size, keys[outside])
        outside = outside[result[outside] >= size]
    return result.view(np.int64)


def _feistel(values: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    high_base = math.isqrt(max(size - 1, 0)) + 1
    low_base = max(-(-size // high_base), 1)
    high, low = np.divmod(values, np.uint64(low_base))
    # Digits with few values carry little randomness in each round.
    for round_number in range(1, 1 + (6 if size > 4096 else 24)):
        noise = _scramble(low + (keys + np.uint64(round_number * _STEP % 2**64)))
        noise >>= 32
        noise *= high_base
        noise >>= 32
        noise += high
        # Modulo the base: below it, the unsigned subtraction wraps to a huge value.
        high, low = low, np.minimum(noise, noise - np.uint64(high_base))
        high_base, low_base = low_base, high_base
    return high * np.uint64(low_base) + low


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, in place."""
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values
