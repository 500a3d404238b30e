"""`fit`, which measures a zoo's tensors and makes a tokenizer from their statistics."""

import fnmatch
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import access_with
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import raw_bytes
from jaxdata._util.progress import Progress
from jaxdata._util.threads import map_ahead
from jaxdata.errors import DataError, check_choice, warn
from jaxdata.weights._grid import TensorStats
from jaxdata.weights._measuring import Architecture, may_be_tokenized
from jaxdata.weights._models import (
    Model,
    TensorFilter,
    check_alike,
    find_members,
    kept_numbers,
    name_of,
    open_member,
    tensor_filter,
)
from jaxdata.weights._tokenizer import Tokenizer, checked_options

_SMALLEST_STD = 1e-5  # Relative to the mean. Below it, tokens would be rounding noise.
_MOST_NAMED = 5


def fit(
    checkpoints: Any,
    *,
    token_size: int = 8192,
    granularity: str | int = "layer",
    fill_value: float = 0.0,
    variance_floor: float = 0.0,
    scaling: str = "model",
    leave_out: Iterable[Any] = (),
    only: Iterable[Any] | None = None,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] = (),
    key: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Tokenizer:
    """Measures a zoo of models, and makes a tokenizer for models of that architecture.

    The tokenizer normalises each tensor by its mean and standard deviation in the zoo. Its tokens
    are those of Recurrent Parameter Generation (RPG).

    Args:
        checkpoints: The models: a folder, a glob, a table with a `path` column, or a list. A list
            holds paths, or parameter trees such as NNX modules, Linen variables and
            `state_dict()`s.
        token_size: The number of values in a token.
        granularity: How values are cut into tokens. `"flat"` joins all tensors before cutting.
            `"layer"` starts each tensor in a new token. `"row"` also keeps each of a tensor's rows
            within one token, if it fits. RPG's numbers for these, 0, 1 and 2, work too.
        fill_value: The value with which tokens are padded.
        variance_floor: The smallest value that a BatchNorm variance decodes to, as a share of
            its mean.
        scaling: Which standard deviation a tensor is divided by. `"model"`, as in RPG, measures it
            within each model, and averages over the zoo. `"zoo"` measures it over the values of all
            models together, so the spread between models counts too.
        leave_out: Models to leave out, such as `survey(...).problems`. Name each by its path or
            that of a folder around it, or name a tree by its position in the list.
        only: The only models to use, named in the same way, such as one of
            `survey(...).architectures`.
        include: Globs for the names of the tensors to tokenize.
        exclude: Globs for the names of the tensors to leave out.
        key: The part of each checkpoint to read, as for `checkpoints.read`.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.
        progress: A function that is called with the number of models done, and the total.

    Returns:
        A `Tokenizer`.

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
    check_choice("scaling", scaling, ("model", "zoo"))
    access = access_with(storage_options)
    # The order of a sum decides its last bits, and so the fingerprint.
    members = find_members(checkpoints, access, runs_together=False)
    kept = kept_numbers(members, leave_out, only)
    members, labels = [members[at] for at in kept], [name_of(members[at], at) for at in kept]
    selection = tensor_filter(include, exclude, key, members)
    model = open_member(members[0], selection, labels[0], access)
    first, architecture = model.tensors, Architecture(model)
    for name, tensor in first.items():
        if tensor.dtype.name not in DTYPES:  # A tokenizer with it could not be loaded again.
            raise DataError(
                f"{labels[0]}: {name!r} is {tensor.dtype}, which a tokenizer cannot "
                "hold. If it is quantized, use the unquantized models. Otherwise exclude it."
            )
    shapes = {name: tensor.shape for name, tensor in first.items()}
    # Single integers are counters, which are expected to differ.
    watched = {
        name: raw_bytes(tensor.read())
        for name, tensor in first.items()
        if not may_be_tokenized(name, tensor) and math.prod(tensor.shape) > 1
    }

    def opened(number: int) -> Model:
        own = open_member(members[number], selection, labels[number], access) if number else model
        check_alike(labels[number], own.tensors, shapes)
        return own

    def measure(number: int) -> tuple[np.ndarray, list[str]]:
        return architecture.measure(own := opened(number), labels[number]), [
            f"{labels[number]}: {name!r}"
            for name, data in watched.items()
            if number and not np.array_equal(raw_bytes(own.tensors[name].read()), data)
        ]

    found: list[np.ndarray] = []
    lost: list[str] = []
    numbers, threads = range(len(members)), architecture.threads
    for statistics, differing in map_ahead(measure, numbers, ahead=4, threads=threads):
        found.append(statistics)
        lost = lost or differing
        if progress:
            progress(len(found), len(members))
    if broken := architecture.not_finite(found):
        raise DataError(_describe_problems(broken, labels))
    if outliers := architecture.outliers(found):
        warn(
            "Outliers will flatten the tokens of all other models. "
            + _describe_problems(outliers, labels)
        )

    by_name = dict(zip(architecture.names, np.transpose(found, (1, 2, 0)), strict=True))
    scales = {name: float(by_name[name][2].mean()) for name in sorted(architecture.variances)}
    if scaling == "zoo" and scales:
        # Tokens are made with the zoo's one scale, which is known only now.
        again = map_ahead(
            lambda number: architecture.measure(opened(number), labels[number], scales),
            numbers,
            ahead=4,
            threads=threads,
        )
        by_name.update(zip(scales, np.transpose(list(again), (1, 2, 0)), strict=True))
    entries = []
    for name, (means, stds, _) in by_name.items():
        size, std = math.prod(shapes[name]), stds.mean()
        if size == 1:
            if np.ptp(means) == 0:
                continue
            std = np.std(means, ddof=1)
        elif scaling == "zoo":
            squares = (size - 1) * np.square(stds).sum() + size * len(means) * means.var()
            std = np.sqrt(squares / (size * len(means) - 1))
        dtype = first[name].dtype.name
        entries.append(tensor_stats(name, shapes[name], dtype, means.mean(), std, scales.get(name)))
    tokenized = {entry.name for entry in entries}
    if not entries:
        raise DataError(
            f"{labels[0]} has no floats to tokenize among the {len(first)} tensors "
            "that include and exclude leave. Check those globs."
        )
    constants = {
        name: np.array(each.read()) for name, each in first.items() if name not in tokenized
    }
    tokenizer = Tokenizer(
        tuple(entries), constants, tuple(first), model.structure, selection, **options
    )
    _warn_of_unmatched_globs(selection, model.all_names)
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


def _describe_problems(problems: dict[int, str], labels: list[str]) -> str:
    """Names the first few broken models, and says how to leave them out."""
    named = " ".join(f"{labels[at]}: {why}." for at, why in list(problems.items())[:_MOST_NAMED])
    return (
        f"{named} Leave out such models ({len(problems):,} of {len(labels):,}): give "
        "leave_out=weights.survey(...).problems to fit and to zoo, or --leave-out-problems."
    )


def _warn_of_unmatched_globs(selection: TensorFilter, names: Collection[str]) -> None:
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
