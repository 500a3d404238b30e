"""Where each tensor's values lie among the tokens. Host and device code both follow it.

It is the layout of Recurrent Parameter Generation (Wang et al., 2025), and may never change.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from jaxdata._util import limits
from jaxdata.errors import DataError, check_choice, whole_number

GRANULARITIES = ("flat", "layer", "row")
VARIANCE_SHIFT = 0.05


@dataclasses.dataclass(frozen=True)
class TensorStats:
    """A tokenized tensor. A value x becomes (x - mean) / std."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    mean: float
    std: float
    variance_scale: float | None = None
    """Set for a BatchNorm variance, whose x first becomes log(x / variance_scale + 0.05)."""

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)


def granularity_named(granularity: str | int) -> str:
    if type(granularity) is int and 0 <= granularity < len(GRANULARITIES):
        return GRANULARITIES[granularity]
    check_choice("granularity", granularity, GRANULARITIES)
    return str(granularity)


class TokenGrid:
    """Value i of tensor t is at `starts[t] + i // fills[t] * token_size + i % fills[t]`."""

    def __init__(self, entries: Sequence[TensorStats], token_size: int, granularity: str) -> None:
        self.token_size = size = whole_number("token_size", token_size)
        if size > limits.LARGEST_WEIGHT_TOKEN:
            raise DataError(
                f"token_size is {size:,}. Give at most {limits.LARGEST_WEIGHT_TOKEN:,}."
            )
        self.fills = [_row_fill(e.shape, size) if granularity == "row" else size for e in entries]
        self.starts: list[int] = []
        self.stops: list[int] = []
        """Where each tensor's room ends, padding included."""
        for entry, fill in zip(entries, self.fills, strict=True):
            self.starts.append(self.stops[-1] if self.stops else 0)
            room = entry.size if granularity == "flat" else -(-entry.size // fill) * size
            self.stops.append(self.starts[-1] + room)
        self.num_tokens = -(-self.stops[-1] // size)
        if self.num_tokens > limits.MOST_WEIGHT_TOKENS:
            raise DataError(
                f"The tensors make {self.num_tokens:,} tokens, and {limits.MOST_WEIGHT_TOKENS:,} "
                "is the most. Give a larger token_size."
            )
        self.stops[-1] = self.num_tokens * size
        self._sizes = [entry.size for entry in entries]
        self._is_flat = granularity == "flat"

    @functools.cached_property
    def coordinates(self) -> np.ndarray:
        """A token belongs to the tensor of its first value."""
        tensors = np.searchsorted(self.stops, np.arange(self.num_tokens) * self.token_size, "right")
        within = np.arange(self.num_tokens) - np.searchsorted(tensors, tensors)
        return _frozen(np.stack([tensors, within], axis=1).astype(np.int32))

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How many values of each token are not padding. They are at its front."""
        if self._is_flat:
            left = sum(self._sizes) - np.arange(self.num_tokens) * self.token_size
            return np.minimum(left, self.token_size)
        tensors, within = self.coordinates.astype(np.int64).T
        fills = np.array(self.fills)[tensors]
        return np.minimum(np.array(self._sizes)[tensors] - within * fills, fills)

    @functools.cached_property
    def mask(self) -> np.ndarray:
        return _frozen(self.mask_of(self.counts))

    def mask_of(self, counts: np.ndarray) -> np.ndarray:
        mask = np.ones((*counts.shape, self.token_size), bool)
        short = counts < self.token_size
        mask[short] = np.arange(self.token_size) < counts[short][:, None]
        return mask


def _row_fill(shape: tuple[int, ...], token_size: int) -> int:
    """How many values each token holds under `granularity="row"`.

    That is the most whole rows that fit in a token and divide the tensor evenly. A row that is
    longer than a token is cut up by the same rule.
    """
    while math.prod(shape[1:]) > token_size:
        shape = shape[1:]
    rows, row = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    most = token_size // row
    small = np.arange(1, min(math.isqrt(rows), most) + 1)  # Each larger divisor pairs with one.
    small = small[rows % small == 0]
    divisors = np.append(small, rows // small)
    return row * int(divisors[divisors <= most].max())


def _frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


class Encoding(Protocol):
    """What encoding and decoding need of a `Tokenizer`."""

    @property
    def entries(self) -> tuple[TensorStats, ...]: ...
    @property
    def grid(self) -> TokenGrid: ...
    @property
    def fill_value(self) -> float: ...
    @property
    def variance_floor(self) -> float: ...
