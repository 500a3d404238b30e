"""`padded` and `bucketed`."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._api.views import rows_of_one_shape
from jaxdata._loading.batches import NEVER
from jaxdata._loading.bucketing import Bucketed
from jaxdata._loading.lengths import ListColumn, measure, sample_columns
from jaxdata._loading.padding import Padded, too_long
from jaxdata._loading.rows.trees import Path, dotted
from jaxdata._loading.source import BaseSource, Source, name_the_row
from jaxdata._loading.views import SelectedRows
from jaxdata._util.ranges import runs_of
from jaxdata.errors import DataError, check_choice, warn, whole_number


def padded(
    data: Any, length: int | Mapping[str, int], *, fill: Any = 0, overlong: str = "error"
) -> Source:
    """Pads each column whose rows differ in length, so that the rows can be stacked into batches.

    The padding goes at the end. Nothing else changes: no targets are shifted, and no key is
    dropped.

    Args:
        data: A source, or any data that `as_source` takes.
        length: The length to pad to. A number applies to each column whose length varies in a
            sample of the rows. If none varies, it applies to all columns of lists, provided that
            they have the same length. A dict names the columns to pad and gives each its length,
            with dots in the names of nested columns.
        fill: The value to pad with. A single value is used for all columns except `attention_mask`
            and `token_type_ids`, which get 0. With a dict, such as `{"labels": -100}`, the columns
            that it does not name get 0.
        overlong: What to do with a longer row: `"error"`, `"truncate"`, or `"drop"`, which gives a
            warning.

    Returns:
        A source of the padded rows.

    >>> padded({"ids": [[5, 6, 7], [8]], "label": [1, 0]}, 4).read([1])
    {'ids': array([[8, 0, 0, 0]]), 'label': array([0])}
    """
    source, given, fills = _prepared(data, "padded", length, fill, overlong)
    lengths = {path: whole_number("length", each) for path, each in given.items()}
    if overlong == "drop":
        source, _ = _without_overlong(source, measure(source, lengths), lengths)
    return Padded(source, lengths, fills, overlong == "truncate")


def bucketed(
    data: Any,
    lengths: Sequence[int] | Mapping[str, Sequence[int]],
    *,
    group: int,
    seed: int = 0,
    epochs: int | None = 1,
    fill: Any = 0,
    overlong: str = "error",
) -> Source:
    """Shuffles rows into groups of similar length, and pads each group only as far as it needs.

    This wastes less on padding than `padded`, and a training step compiles once for each of
    `lengths`. Every row is read once, to measure it.

    Args:
        data: A source, or any data that `as_source` takes.
        lengths: The lengths to pad to, such as `[32, 64, 128]`. Each group gets the shortest that
            holds its rows, in all the columns that vary in length. With a dict of such lists, each
            column that it names gets a length of its own.
        group: The number of rows in a group. It must be a multiple of the batch size, and of any
            batch size that the run may resume with.
        seed: Shuffles each epoch differently.
        epochs: The number of passes over the data; None never ends.
        fill: The value to pad with, as for `padded`.
        overlong: What to do with a row that exceeds the greatest length, as for `padded`.

    Returns:
        A source that is already shuffled and holds all its epochs, so give the loader no seed and
        no epochs.

    >>> rows = bucketed({"ids": [[1], [2, 2, 2], [3], [4, 4, 4]]}, [2, 4], group=2)
    >>> sorted(rows.read([i, i + 1])["ids"].shape for i in (0, 2))
    [(2, 2), (2, 4)]
    """
    group, seed = whole_number("group", group), whole_number("seed", seed, 0)
    source, given, fills = _prepared(data, "bucketed", lengths, fill, overlong)
    if source.is_shuffled:
        raise DataError(
            "Bucketing would undo a mixture's order. Use padded on the mixture instead."
        )
    if not given:
        source.read([0])  # If no row can be read, this says why.
        raise DataError("bucketed found no column of lists. Tokenize the text first.")
    choices = {path: _checked_lengths(each) for path, each in given.items()}
    measured, most = measure(source, choices), {path: each[-1] for path, each in choices.items()}
    if overlong == "drop":
        source, measured = _without_overlong(source, measured, most)
    for path, each in measured.items():
        if overlong == "error" and each.max() > most[path]:
            error = too_long(path, each.max(), most[path])
            name_the_row(error, source.row_name(int(each.argmax())))
            raise error
    if not isinstance(lengths, Mapping):
        measured = dict.fromkeys(measured, np.max(list(measured.values()), axis=0))
    buckets = {
        path: np.searchsorted(each[:-1], measured[path]).astype(np.min_scalar_type(len(each)))
        for path, each in choices.items()
    }
    passes = NEVER // len(source) if epochs is None else whole_number("epochs", epochs)
    return Bucketed(source, choices, fills, overlong == "truncate", buckets, group, seed, passes)


def _prepared(
    data: Any, caller: str, length: Any, fill: Any, overlong: str
) -> tuple[BaseSource, dict[Path, Any], dict[Path, np.ndarray]]:
    """The source, and the length and the fill of each column to pad."""
    check_choice("overlong", overlong, ("error", "truncate", "drop"))
    source = rows_of_one_shape(data, caller)
    if not len(source):
        raise DataError("The source has no rows. Check the files and the selection behind it.")
    columns = sample_columns(source)
    if isinstance(length, Mapping):
        lengths = _by_path("length", length, columns)
    else:
        lengths = dict.fromkeys(_ragged_columns(columns), length)
    fills = _fills(fill, lengths, columns)
    return source, lengths, {p: _checked_fill(p, fills[p], columns[p].no_values) for p in lengths}


def _ragged_columns(columns: Mapping[Path, ListColumn]) -> list[Path]:
    # Images are left out: those of different sizes should be resized, and not padded with black.
    lists = {
        path: each.lengths
        for path, each in columns.items()
        if (each.no_values.ndim, each.no_values.dtype.name) != (3, "uint8")
    }
    if ragged := [path for path, lengths in lists.items() if len(lengths) > 1]:
        return ragged
    sizes = {dotted(path): min(lengths) for path, lengths in lists.items()}
    if len(set(sizes.values())) > 1:
        raise DataError(
            f"No column varies in length in a sample of the rows: {sizes}. Name those to pad, "
            "with a dict from key to length."
        )
    return list(lists)


def _fills(fill: Any, padded: Iterable[Path], columns: Mapping[Path, Any]) -> dict[Path, Any]:
    is_by_key = isinstance(fill, Mapping)
    named = _by_path("fill", fill, columns) if is_by_key else {}
    fills = {}
    for path in padded:
        # A single fill is usually a padding id. In a mask, that id would unmask the padding.
        takes_zero = is_by_key or str(path[-1]).endswith(("attention_mask", "token_type_ids"))
        fills[path] = named.get(path, 0 if takes_zero else fill)
        if path[-1] == "labels" and path not in named and not np.array_equal(fills[path], -100):
            warn(
                f"{dotted(path)!r} is padded with {fills[path]}, which a loss would take for a "
                f"real label. Give its fill by name, as in fill={{{dotted(path)!r}: -100}}."
            )
    return fills


def _by_path(option: str, given: Mapping[str, Any], columns: Mapping[Path, Any]) -> dict[Path, Any]:
    paths = {dotted(path): path for path in columns}
    for key in given:
        if str(key) not in paths:
            raise DataError(f"{option} names {key!r}, but the columns of lists are {list(paths)}.")
    return {paths[str(key)]: value for key, value in given.items()}


def _checked_fill(path: Path, fill: Any, no_values: np.ndarray) -> np.ndarray:
    dtype, shape = no_values.dtype, (1, *no_values.shape[1:])
    if dtype.hasobject:
        return np.full(shape, "" if fill == 0 else fill, object)
    is_exact = dtype.kind in "biu"
    with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        if np.ndim(fill) == 0 and (not is_exact or np.array(fill).astype(dtype) == fill):
            return np.full(shape, fill, dtype)
    raise DataError(
        f"{dotted(path)!r} is {dtype}, which cannot hold the fill {fill!r}. Give fill as a dict, "
        "with a value for each key."
    )


def _checked_lengths(lengths: Any) -> list[int]:
    if not isinstance(lengths, Iterable) or not (listed := list(lengths)):
        raise DataError(f"lengths must be a list, such as [32, 64, 128], not {lengths!r}.")
    return sorted({whole_number("Each of lengths", each) for each in listed})


def _without_overlong(
    source: BaseSource, measured: dict[Path, np.ndarray], most: Mapping[Path, int]
) -> tuple[BaseSource, dict[Path, np.ndarray]]:
    fits = np.ones(len(source), bool)
    for path, each in measured.items():
        fits &= each <= most[path]
    if not fits.any():
        raise DataError(f"All {len(fits):,} rows are too long. Give a greater length.")
    if not fits.all():
        warn(f"{np.count_nonzero(~fits):,} of {len(fits):,} rows are too long, and are dropped.")
    kept = SelectedRows(source, runs_of(np.flatnonzero(fits)), source.is_shuffled)
    return kept, {path: each[fits] for path, each in measured.items()}
