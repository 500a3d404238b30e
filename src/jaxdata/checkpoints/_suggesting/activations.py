"""Looks a JAX activation up among all of those that torch recorded."""

import collections
import functools
import math
from collections.abc import Hashable

import numpy as np

from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._tracing.alignment import align, real_tokens, relative_error, tolerance_of
from jaxdata.checkpoints._tracing.trace import Trace

NEAR = 3e-2
"""Values that are further apart than this are not the same activation."""


class Activations:
    def __init__(self, trace: Trace) -> None:
        self.real = real_tokens(trace)
        self._by_size: dict[int, dict[Hashable, Lazy]] = collections.defaultdict(dict)
        self.takers: dict[Hashable, set[str]] = collections.defaultdict(set)
        """The modules that were given each activation."""
        for call in trace.calls:
            for tensor in *call.inputs.values(), *call.outputs.values():
                self._by_size[math.prod(tensor.shape)][tensor.identity] = tensor
            for tensor in call.inputs.values():
                self.takers[tensor.identity].add(call.path)
        self._summary = functools.cache(lambda tensor: _summary(tensor.read()))

    def distances(self, ours: np.ndarray) -> dict[Hashable, float]:
        """The error to each recorded activation that is close, in any order of values."""
        summary, found = _summary(ours), {}
        batch = ours.shape[0] if ours.ndim else 1
        sizes = [
            size
            for size in self._by_size
            if ours.size in (size, size * batch) or (size and size == ours.size * self._batch(size))
        ]
        # Padding may hold anything, so a summary of all values says little there.
        slack = 0.5 if self.real is not None and ours.shape[:2] == self.real.shape else NEAR
        for identity, tensor in (each for size in sizes for each in self._by_size[size].items()):
            if not np.allclose(
                theirs := self._summary(tensor), summary, rtol=0, atol=slack * summary[0]
            ):
                continue
            aligned = align(ours, values := tensor.read(), self.real)
            error, exact = (
                aligned.error if aligned else math.inf,
                tolerance_of(ours.dtype, tensor.dtype),
            )
            if (
                error > NEAR
                and values.size == ours.size
                and np.allclose(theirs, summary, rtol=0, atol=exact * summary[0])
            ):
                in_order = relative_error(
                    *(np.sort(each.astype(np.float32), axis=None) for each in (ours, values))
                )
                error = in_order if in_order < exact and ours.dtype.kind not in "iub" else error
            if error < NEAR:
                found[identity] = error
        return found

    def _batch(self, size: int) -> int:
        return next(iter(self._by_size[size].values())).shape[0] if size > 1 else 1


def _summary(values: np.ndarray) -> np.ndarray:
    """The root mean square, the mean and the mean magnitude. No order or repeat changes them."""
    with np.errstate(all="ignore"):
        flat = np.nan_to_num(values.astype(np.float32).ravel()).clip(-1e15, 1e15)
        size = max(flat.size, 1)
        return np.array(
            [math.sqrt(np.square(flat).sum() / size), flat.sum() / size, np.abs(flat).sum() / size]
        )
