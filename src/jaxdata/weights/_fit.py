"""The statistics of a zoo, in one pass."""

import fnmatch
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import access_with
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import Lazy, raw_bytes
from jaxdata._util.progress import Progress
from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError, warn
from jaxdata.weights._grid import VARIANCE_SHIFT, TensorStats
from jaxdata.weights._models import TensorFilter, check_alike, find_members, name_of, open_member
from jaxdata.weights._reader import CHUNK, Reader
from jaxdata.weights._tokenizer import Tokenizer, checked_options

_VALUES_FOR_THREADS = 1 << 25
_ONES = np.ones(CHUNK, np.float32)
_SMALLEST_STD = 1e-5  # Of the values' size. Below it, tokens would be rounding noise.


def fit(
    checkpoints: Any,
    *,
    token_size: int = 8192,
    granularity: str | int = "layer",
    fill_value: float = 0.0,
    variance_floor: float = 0.0,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] = (),
    key: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Tokenizer:
    """A tokenizer for models like those of a zoo.

    Args:
        checkpoints: A folder, a glob, or a list of paths or of NNX or Linen parameter trees.
        token_size: Values in a token.
        granularity: `flat` joins all values; `layer` gives each tensor whole tokens; `row` also
            keeps rows whole. RPG's 0, 1 and 2 work too.
        fill_value: The padding in tokens.
        variance_floor: The least that a BatchNorm variance decodes to, as a share of its mean.
        include, exclude: Globs that choose tensors by name.
        key: The part of each checkpoint to read, as for `checkpoints.read`.
        storage_options: For fsspec, where a path is a URL.
        progress: Is called with the models done and the total.

    >>> tokenizer = fit([{"w": np.arange(6.0)}], token_size=4)
    >>> tokenizer.encode({"w": np.arange(6.0)}).shape
    (2, 4)
    """
    options = checked_options(
        token_size=token_size,
        granularity=granularity,
        fill_value=fill_value,
        variance_floor=variance_floor,
    )
    access = access_with(storage_options)
    # The order of a sum decides its last bits, and so the fingerprint.
    members = find_members(checkpoints, access, runs_together=False)
    if key and not any(isinstance(member, str) for member in members):
        raise DataError(f"key chooses a part of a file. For trees, pass each one's [{key!r}].")
    selection = TensorFilter(_globs("include", include), _globs("exclude", exclude), key)
    model = open_member(members[0], selection, name_of(members[0], 0), access)
    first, all_names = model.tensors, set(model.all_names)
    for name, tensor in first.items():
        if tensor.dtype.name not in DTYPES:  # A tokenizer with it could not be loaded again.
            raise DataError(
                f"{name_of(members[0], 0)}: {name!r} is {tensor.dtype}, which a tokenizer cannot "
                "hold. If it is quantized, use the unquantized models. Otherwise exclude it."
            )
    shapes = {name: tensor.shape for name, tensor in first.items()}
    names = [name for name, tensor in first.items() if _may_be_tokenized(name, tensor)]
    variances = {n for n in names if _is_variance(n, all_names) and math.prod(shapes[n]) > 1}
    # Single integers are counters, which are expected to differ.
    watched = {
        name: raw_bytes(tensor.read())
        for name, tensor in first.items()
        if not _may_be_tokenized(name, tensor) and math.prod(tensor.shape) > 1
    }

    def measure(number: int) -> tuple[np.ndarray, list[str]]:
        where = name_of(members[number], number)
        own = open_member(members[number], selection, where, access) if number else model
        check_alike(where, own.tensors, shapes)
        reader = Reader(where, [own.tensors[name] for name in names], own.origin)
        return _statistics(reader, {name: shapes[name] for name in names}, variances), [
            f"{where}: {name!r}"
            for name, data in watched.items()
            if number and not np.array_equal(raw_bytes(own.tensors[name].read()), data)
        ]

    found: list[np.ndarray] = []
    lost: list[str] = []
    # Indexing holds the interpreter's lock, so on small local models a second thread only waits.
    large = sum(map(math.prod, shapes.values())) >= _VALUES_FOR_THREADS
    threads = 2 if large or (model.origin and model.origin.is_remote) else 1
    for statistics, differing in map_ahead(measure, range(len(members)), ahead=4, threads=threads):
        found.append(statistics)
        lost = lost or differing
        if progress:
            progress(len(found), len(members))

    entries = []
    for name, (means, stds, scales) in zip(names, np.transpose(found, (1, 2, 0)), strict=True):
        if math.prod(shapes[name]) == 1:
            if np.ptp(means) == 0:
                continue
            stds = np.std(means, ddof=1)
        scale = float(scales.mean()) if name in variances else None
        entries.append(
            tensor_stats(
                name, shapes[name], first[name].dtype.name, means.mean(), stds.mean(), scale
            )
        )
    tokenized = {entry.name for entry in entries}
    if not entries:
        raise DataError(
            f"{name_of(members[0], 0)} has no floats to tokenize among the {len(first)} tensors "
            "that include and exclude leave. Check those globs."
        )
    constants = {
        name: np.array(each.read()) for name, each in first.items() if name not in tokenized
    }
    tokenizer = Tokenizer(
        tuple(entries), constants, tuple(first), model.structure, selection, **options
    )
    _warn_of_idle_globs(selection, all_names)
    if lost:
        warn(
            f"{lost[0]} differs from the first model's. It holds no floats, so every model will "
            "decode with the first one's. Store it as floats, or exclude it."
        )
    if tokenizer.granularity == "row":
        _warn_of_waste(tokenizer)
    return tokenizer


def tensor_stats(
    name: str, shape: tuple[int, ...], dtype: str, mean: float, std: float, scale: float | None
) -> TensorStats:
    size = abs(mean) if scale is None else max(abs(mean), 1)
    std = max(float(std), _SMALLEST_STD * float(size))
    return TensorStats(name, shape, dtype, float(mean), std if std > 1e-30 else 1.0, scale)


def _globs(option: str, globs: str | Sequence[str]) -> tuple[str, ...]:
    listed = (
        tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    )
    if not all(isinstance(each, str) for each in listed):
        raise DataError(f"{option} must be a glob or a list of globs, not {globs!r}.")
    return tuple(map(str, listed))


def _may_be_tokenized(name: str, tensor: Lazy) -> bool:
    return "float" in tensor.dtype.name and all(tensor.shape) and "num_batches_tracked" not in name


def _is_variance(name: str, all_names: Collection[str]) -> bool:
    of_flax = name.rpartition(".")[2] == "var" and f"{name[:-3]}mean" in all_names
    return "running_var" in name or of_flax


def _statistics(
    reader: Reader, shapes: Mapping[str, tuple[int, ...]], variances: set[str]
) -> np.ndarray:
    """Each tensor's mean, standard deviation and variance scale."""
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
                logs = np.log(values / scale + VARIANCE_SHIFT, dtype=np.float64)
                result[number] = (
                    logs.mean(),
                    logs.std(ddof=1),
                    scale if values.min() >= 0 else np.nan,
                )
            else:
                result[number, :2] = _moments(chunks(number, size))
    if bad := [
        name for name, row in zip(shapes, np.isfinite(result), strict=True) if not row.all()
    ]:
        raise DataError(
            f"{reader.where}: {bad[0]!r} holds NaN, infinity or a negative variance. Leave it out."
        )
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


def _warn_of_idle_globs(selection: TensorFilter, names: Collection[str]) -> None:
    for option, globs in (("include", selection.include), ("exclude", selection.exclude)):
        for glob in globs:
            if not any(fnmatch.fnmatchcase(name, glob) for name in names):
                warn(
                    f"{option} has {glob!r}, which matches no tensor. A glob must match a whole "
                    f"name, such as {min(names)!r}."
                )


def _warn_of_waste(tokenizer: Tokenizer) -> None:
    for entry, fill in zip(tokenizer.entries, tokenizer.grid.fills, strict=True):
        if entry.size > tokenizer.token_size and fill < tokenizer.token_size / 8:
            warn(
                f"{entry.name} {entry.shape} fills {fill:,} of {tokenizer.token_size:,} values in "
                f"each of {entry.size // fill:,} tokens. granularity='layer' wastes less."
            )
