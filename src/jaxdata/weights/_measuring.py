"""The statistics of each model's tensors, and the models that they show to be broken."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxdata._tensors.lazy import Lazy
from jaxdata.weights._grid import VARIANCE_SHIFT
from jaxdata.weights._models import Model
from jaxdata.weights._reader import CHUNK, Reader

_VALUES_FOR_THREADS = 1 << 25
_ONES = np.ones(CHUNK, np.float32)
_GAP = 10  # An outlier has a tensor that is this many times larger than in all the other models.
_ABOVE_USUAL = 3  # Biases start at zero, so a tensor must also be large beside the others.


class Architecture:
    """The tensors of floats that some models share.

    A model's statistics are `[tensors, 3]`: the mean, the standard deviation and, for a BatchNorm
    variance, the scale that it is divided by before its logarithm is measured.
    """

    def __init__(self, model: Model) -> None:
        self.shapes = {n: t.shape for n, t in model.tensors.items() if may_be_tokenized(n, t)}
        self.names = list(self.shapes)
        self.sizes = np.array([math.prod(shape) for shape in self.shapes.values()], np.int64)
        all_names = set(model.all_names)
        self.variances = {
            name
            for name, shape in self.shapes.items()
            if _is_variance(name, all_names) and math.prod(shape) > 1
        }
        # Indexing holds the interpreter's lock, so on small local models more threads only wait.
        is_remote = model.origin and model.origin.is_remote
        self.threads = 2 if is_remote or self.sizes.sum() >= _VALUES_FOR_THREADS else 1

    def measure(
        self, model: Model, where: str, scales: Mapping[str, float] | None = None
    ) -> np.ndarray:
        """With `scales`, only those variances are measured, each by its given scale."""
        shapes = {name: self.shapes[name] for name in scales or self.names}
        reader = Reader(where, [model.tensors[name] for name in shapes], model.origin)
        return _statistics(reader, shapes, self.variances, scales or {})

    def not_finite(self, found: Sequence[np.ndarray]) -> dict[int, str]:
        """Finds the models with NaN or infinity. Returns the problem by each one's index."""
        bad = np.asarray(~np.isfinite(found).all(axis=2))
        return {
            at: f"{self.names[bad[at].argmax()]!r} holds NaN, infinity or a negative variance"
            for at in np.flatnonzero(bad.any(axis=1)).tolist()
        }

    def outliers(self, found: Sequence[np.ndarray]) -> dict[int, str]:
        """Finds the minority of models that have a tensor far larger than the rest have.

        It returns the problem by each one's index. It looks for a gap between sorted sizes, and not
        for a distance from the median, since weights may grow steadily by any factor over a run.
        """
        if len(found) < 3 or not self.names:
            return {}
        means, stds, scales = np.transpose(found, (2, 0, 1))
        sizes = np.where(scales > 0, np.sqrt(scales), np.hypot(means, stds))  # [models, tensors]
        upper = np.sort(sizes, axis=0)[len(found) // 2 :]
        order = np.argsort(upper[0])
        counted = np.cumsum(self.sizes[order])
        usual = upper[0, order[counted.searchsorted(counted[-1] / 2)]]
        gaps = (upper[1:] > _GAP * upper[:-1]) & (upper[:-1] > 0)
        gaps &= upper[1:] > _ABOVE_USUAL * usual
        limits = np.where(gaps, upper[:-1], np.inf).min(axis=0)
        ratios = sizes / limits
        return {
            at: f"{self.names[ratios[at].argmax()]!r} is {ratios[at].max():.3g} times as large as "
            "in any usual model"
            for at in np.flatnonzero((ratios > 1).any(axis=1)).tolist()
        }


def may_be_tokenized(name: str, tensor: Lazy) -> bool:
    return "float" in tensor.dtype.name and all(tensor.shape) and "num_batches_tracked" not in name


def _is_variance(name: str, all_names: Collection[str]) -> bool:
    of_flax = name.rpartition(".")[2] == "var" and f"{name[:-3]}mean" in all_names
    return "running_var" in name or of_flax


def _statistics(
    reader: Reader,
    shapes: Mapping[str, tuple[int, ...]],
    variances: Collection[str],
    scales: Mapping[str, float],
) -> np.ndarray:
    result, buffer = np.zeros((len(shapes), 3)), np.empty(CHUNK, np.float32)

    def chunks(number: int, size: int) -> Iterator[np.ndarray]:
        for done in range(0, size, CHUNK):
            if number in mapped:
                yield mapped[number][done : min(done + CHUNK, size)]
            else:
                fill(number, done, values := buffer[: size - done], size)
                yield values

    with reader.opened() as fill, reader.mapped() as mapped, np.errstate(all="ignore"):
        for number, (name, shape) in enumerate(shapes.items()):
            size = math.prod(shape)
            if name in variances:
                fill(number, 0, values := np.empty(size, np.float32), size)
                scale = (1 - VARIANCE_SHIFT) * values.mean(dtype=np.float64) or 1.0
                scale = np.float64(scales.get(name, scale))
                logs = np.log(values / scale + VARIANCE_SHIFT, dtype=np.float64)
                result[number] = (
                    logs.mean(),
                    logs.std(ddof=1),
                    scale if values.min() >= 0 else np.nan,
                )
            else:
                result[number, :2] = _moments(chunks(number, size))
    return result


def _moments(chunks: Iterator[np.ndarray]) -> tuple[float, float]:
    """Float32 dot products for each chunk, joined in float64 (Chan et al.'s update)."""
    mean = squares = 0.0
    done = 0
    for values in chunks:
        count = len(values)
        own_mean, raw = float(values.dot(_ONES[:count])) / count, float(values.dot(values))
        own_squares = raw - count * own_mean**2
        if not raw / 2 < own_squares < math.inf or raw < 1e-20:  # Cancellation, or out of range.
            own_mean, own_squares = (
                float(values.mean(dtype="f8")),
                float(values.var(dtype="f8")) * count,
            )
        step = own_mean - mean
        mean += step * count / (done + count)
        squares += own_squares + step**2 * done * count / (done + count)
        done += count
    return mean, math.sqrt(squares / max(done - 1, 1))
