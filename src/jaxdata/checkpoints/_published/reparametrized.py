"""Folds `weight_norm`, `spectral_norm` and pruning into the weights that they stand for."""

import collections
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import InMemory, Lazy, box_shape, tiles
from jaxdata._tensors.views import Reshaped
from jaxdata.checkpoints._published.computed import (
    DerivedWeight,
    along,
    elementwise,
    is_numpy,
    norms,
    once,
    other_axes,
    summed,
    where,
    widened,
)
from jaxdata.errors import DataError

_Fold: TypeAlias = tuple[Lazy, Callable[[Lazy], Sequence[Lazy]]]
"""The plain weight, and a function that turns a new one back into the stored tensors."""

_PARAMETRIZED = re.compile(r"(.*\.|)parametrizations\.([^.]+)\.(.+)")
_HOOKED = re.compile(r"(.+)(_(?:g|v|u|orig|mask))")
_LARGEST_MISFIT = 0.05


def folded_weights(tensors: Mapping[str, Lazy], path: str) -> Iterator[tuple[str, DerivedWeight]]:
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in tensors:
        if "parametrizations." in name and (found := _PARAMETRIZED.fullmatch(name)):
            groups[found[1] + found[2]][found[3]] = name
        elif found := _HOOKED.fullmatch(name):
            groups[found[1]][found[2]] = name
    for name, parts in groups.items():
        # RWKV's `time_mix_g` and `time_mix_v`, of one shape, are for gates and values.
        is_pair = "_g" in parts and len({tensors[each].shape for each in parts.values()}) == 1
        if is_pair and not name.endswith(("weight", "bias")):
            continue
        for how, function, spelling in _SPELLINGS:
            if parts.keys() == set(spelling):  # With any other part, the function is another one.
                stored = {parts[each]: tensors[parts[each]] for each in spelling}
                if fold := function(f"{name!r} in {path}", *stored.values()):
                    yield name, _derived(fold, stored, how)


def _derived(fold: _Fold, stored: dict[str, Lazy], how: str) -> DerivedWeight:
    tensor, unfold = fold

    def store(new: Lazy) -> dict[str, Lazy]:
        if new.shape != tensor.shape:
            raise DataError(
                f"{next(iter(stored))!r} is part of a weight of shape {tensor.shape}, which cannot "
                f"become {new.shape}. Export without like, for a torch model with plain layers."
            )
        if _is_unchanged(tensor, new):
            return dict(stored)
        return dict(zip(stored, unfold(new), strict=True))

    return DerivedWeight(tensor, tuple(stored), f"{how} folded", store)


def _is_unchanged(old: Lazy, new: Lazy) -> bool:
    """Whether the values are equal, apart from rounding to the model's dtype."""
    return all(
        np.array_equal(old.read_box(box).astype(new.dtype), new.read_box(box))
        for box in tiles(old.shape, box_shape(old))
    )


def _weight_norm(_: str, g: Lazy, v: Lazy) -> _Fold | None:
    """`g * v / |v|`. The shape of `g` shows torch's `dim`."""
    axis = next((axis for axis, size in enumerate(g.shape) if size != 1), None)
    if len(g.shape) not in (0, len(v.shape)) or not (is_float(g.dtype) and is_float(v.dtype)):
        return None
    if axis is not None and g.shape != along(v, axis):
        return None

    def unfold(new: Lazy) -> Sequence[Lazy]:
        lengths = norms(new, axis)
        # torch would divide a slice of zeros by its norm. With g = 0, any direction will do.
        direction = elementwise(lambda w, length: where(length == 0, 1, w), new, lengths)
        return Reshaped(lengths, g.shape), direction

    return elementwise(lambda v, g, length: v * (g / length), v, g, norms(v, axis)), unfold


def _pruning(_: str, original: Lazy, mask: Lazy) -> _Fold | None:
    if original.shape != mask.shape or not is_float(original.dtype):
        return None

    def unfold(new: Lazy) -> Sequence[Lazy]:
        """A pruned value that training has brought back is no longer masked."""
        values = elementwise(lambda w, o, m: where(w == o * m, o, w), new, original, mask)
        kept = elementwise(
            lambda w, o, m: where(w == o * m, m, 1), new, original, mask, dtype=mask.dtype
        )
        return values, kept

    return elementwise(lambda o, m: o * m, original, mask, dtype=original.dtype), unfold


def _spectral_norm(label: str, weight: Lazy, u: Lazy, v: Lazy) -> _Fold | None:
    """`W / (u @ W @ v)`, as in eval mode. The rows of `W` lie along torch's `dim`."""
    if len(u.shape) != 1 or len(v.shape) != 1 or not is_float(weight.dtype):
        return None
    axes = [axis for axis, size in enumerate(weight.shape) if (size,) == u.shape]
    is_square = axes[:2] == [0, 1] and u.shape != (1,)
    if not axes or u.shape[0] * v.shape[0] != math.prod(weight.shape):
        return None

    def for_dim(value: Callable[[int], Any]) -> Any:
        return _by_fit(label, weight, u, v, value) if is_square else value(axes[0])

    def sigma(axis: int) -> Any:
        return (_times_v(weight, v, axis) * widened(u.read())).sum()

    def unfold(new: Lazy) -> Sequence[Lazy]:
        """Chooses the `u` with which torch divides by 1."""
        image = _times_v(new, v, int(for_dim(lambda axis: axis)))
        if not 0 < (square := (image**2).sum()) < np.inf:
            raise DataError(
                f"{label} is under spectral_norm, which cannot give a weight that is zero or not "
                "finite. Export without like, for a torch model with plain layers."
            )
        return new, InMemory((image / square).astype(np.float32)), v

    divisor = once(lambda: for_dim(sigma), [weight, u, v], along(weight, -1))
    return elementwise(lambda w, divisor: w / divisor, weight, divisor), unfold


def _by_fit(label: str, weight: Lazy, u: Lazy, v: Lazy, value: Callable[[int], Any]) -> Any:
    """`value(dim)`, where the shapes allow both a convolution's 0 and a transposed one's 1.

    torch does not store `dim`. But `u` and `v` are close to singular vectors along that axis only.
    There is no branch on values here, since they may be tracers.
    """
    first, second = (_misfit(weight, u, v, axis) for axis in (0, 1))
    is_first = (first < _LARGEST_MISFIT) & (2 * first <= second + 1e-6)
    is_second = (second < _LARGEST_MISFIT) & (2 * second + 1e-6 < first)
    is_matrix = len(weight.shape) == 2  # No such layer has dim=1 by default.
    result = where(is_second, value(1), where(is_first | is_matrix, value(0), np.nan))
    if is_numpy(result) and np.isnan(result):
        raise DataError(
            f"{label} is under spectral_norm, and its values do not show along which axis. In "
            "torch, call remove_spectral_norm or remove_parametrizations on the layer in eval "
            "mode, and save the model again."
        )
    return result


def _misfit(weight: Lazy, u: Lazy, v: Lazy, axis: int) -> Any:
    """How far `u` and `v` are from being singular vectors along `axis`, as one minus a cosine.

    Power iteration ends by computing either `u` from `W @ v`, or `v` from `u @ W`.
    """
    scaled_rows = elementwise(lambda w, u: w * u, weight, Reshaped(u, along(weight, axis)))
    one = _cosine(_times_v(weight, v, axis), widened(u.read()))
    other = _cosine(summed(scaled_rows, (axis,)).reshape(-1), widened(v.read()))
    return abs(1 - where(one > other, one, other))


def _times_v(weight: Lazy, v: Lazy, axis: int) -> Any:
    shape = [1 if each == axis else size for each, size in enumerate(weight.shape)]
    products = elementwise(lambda w, v: w * v, weight, Reshaped(v, shape))
    return summed(products, other_axes(weight, axis)).reshape(-1)


def _cosine(one: Any, other: Any) -> Any:
    return (one * other).sum() / ((one**2).sum() * (other**2).sum()) ** 0.5


_SPELLINGS: list[tuple[str, Callable[..., _Fold | None], tuple[str, ...]]] = [
    ("weight_norm", _weight_norm, ("_g", "_v")),
    ("weight_norm", _weight_norm, ("original0", "original1")),
    ("spectral_norm", _spectral_norm, ("_orig", "_u", "_v")),
    ("spectral_norm", _spectral_norm, ("original", "0._u", "0._v")),
    ("pruning", _pruning, ("_orig", "_mask")),
]
