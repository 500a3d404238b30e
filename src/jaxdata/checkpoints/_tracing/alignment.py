"""Measures a JAX activation against torch's, whichever way each has its axes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints._rules.recipes import only_splits
from jaxdata.checkpoints._tracing.trace import Trace

_SAMPLE = 512
_MOST_AXES = 5
_MASKED = -9e3


class Aligned(NamedTuple):
    values: np.ndarray
    """torch's values, arranged in the shape of ours."""
    error: float
    """The norm of the difference, as a share of the norm of torch's values."""


def tolerance_of(*dtypes: Any) -> float:
    """What rounding may add in one layer, at the coarsest of these dtypes."""
    epsilons = [
        float(ml_dtypes.finfo(each).eps) for each in map(np.dtype, dtypes) if is_float(each)
    ]
    return max(5e-5, 4 * max(epsilons, default=0))


def real_tokens(trace: Trace) -> np.ndarray | None:
    """A mask of the positions that are not padding, or None if there is no padding."""
    for key, is_real in ("attention_mask", True), ("src_key_padding_mask", False):
        mask = trace.kwargs.get(key)
        if isinstance(mask, np.ndarray) and mask.ndim == 2:
            real = (mask != 0) == is_real
            return real if real.any() and not real.all() else None
    return None


def align(ours: np.ndarray, theirs: np.ndarray, real: np.ndarray | None = None) -> Aligned | None:
    """The arrangement of torch's values that is nearest to ours; None if their sizes differ."""
    if not ours.size or not theirs.size:
        return None
    spots = np.unravel_index(
        np.linspace(0, ours.size - 1, min(_SAMPLE, ours.size)).astype(int), ours.shape or (1,)
    )
    sample = np.atleast_1d(ours)[spots].astype(np.float64)

    def distance(view: np.ndarray) -> float:
        # The median, so that padding does not decide.
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(np.atleast_1d(view)[spots].astype(np.float64) - sample))
        return float(np.median(gaps) + gaps.mean() / 100)

    best = min(_arrangements(theirs, ours.shape), key=distance, default=None)
    return None if best is None else measured(ours, best, real)


def measured(ours: np.ndarray, theirs: np.ndarray, real: np.ndarray | None) -> Aligned:
    masks = () if real is None else (real, real.T)  # The batch may be the second axis.
    rows: Any = next((each for each in masks if each.shape == ours.shape[:2]), ...)
    return Aligned(theirs, relative_error(ours[rows], theirs[rows]))


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    wide = np.result_type(np.float32, *(x.dtype for x in (ours, theirs) if x.dtype.itemsize > 2))
    ours, theirs = (np.asarray(each, wide).ravel() for each in (ours, theirs))
    with np.errstate(all="ignore"):
        # Masked logits must be masked alike, and would drown all other values.
        if (least := theirs.min(initial=0)) < _MASKED:
            usual = (theirs > 0.99 * least) | ~(ours < _MASKED)
            ours, theirs = ours[usual], theirs[usual]
        if np.isinf(theirs.max(initial=0)):
            usual = np.isfinite(theirs) | (ours != theirs)
            ours, theirs = ours[usual], theirs[usual]
        difference, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
        error = float(difference / size) if size else float(difference)
    return math.inf if math.isnan(error) else error


def permutations_of(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the array with its leading axes in every other order."""
    orders = itertools.permutations(range(min(array.ndim, _MOST_AXES)))
    for axes in itertools.islice(orders, 1, None):
        yield array.transpose(*axes, *range(len(axes), array.ndim))


def _arrangements(theirs: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Axes may be permuted, split and merged, and one side may repeat the other over a batch."""
    size, theirs = math.prod(shape), theirs.squeeze()
    if theirs.ndim and theirs.size == size * len(theirs) and (theirs == theirs[:1]).all():
        theirs = theirs[0]
    if theirs.size != size:
        if (
            len(shape) > 1
            and theirs.size * shape[0] == size
            and only_splits(theirs.shape, shape[1:])
        ):
            yield np.broadcast_to(theirs.reshape(shape[1:]), shape)
        return
    yield theirs.reshape(shape)
    own = tuple(size for size in shape if size > 1)
    for moved in permutations_of(theirs):
        if only_splits(moved.shape, own) or only_splits(own, moved.shape):
            yield moved.reshape(shape)
    if theirs.ndim < len(own) <= _MOST_AXES:  # Such as heads that only we have moved forward.
        for axes in itertools.permutations(range(len(own))):
            if only_splits(theirs.shape, split := tuple(own[axis] for axis in axes)):
                yield theirs.reshape(split).transpose(np.argsort(axes)).reshape(shape)
