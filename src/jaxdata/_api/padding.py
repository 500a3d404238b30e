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
    """Pads each ragged column at its end. Nothing else changes: no shift, and no key is dropped.

    Args:
        data: What `as_source` takes.
        length: For each column whose rows differ in length, going by a sample; if none does, for
            all columns of lists, if they have one length. A dict names the columns to pad, with
            dots for nested ones.
        fill: One value, or a dict by key with 0 for the rest, such as `{"labels": -100}`.
            One value leaves 0 in `attention_mask` and `token_type_ids`.
        overlong: What happens to a longer row: `error`, `truncate`, or `drop` with a warning.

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
    """Shuffled rows, in which each run of `group` is padded to the shortest length that holds it.

    So a step compiles once for each length, and wastes little on padding. This reads every row
    once, to measure it. Give the loader no seed and no epochs, and a batch size that divides
    `group`.

    Args:
        data, fill, overlong: As for `padded`.
        lengths: Such as `[32, 64, 128]`, which all ragged columns share; or a dict of such lists,
            by which each named column gets a length of its own.
        group: Rows in a run: the batch size, or a multiple of all that a run may be resumed with.
        seed: Gives each epoch its own order.
        epochs: Passes over the data; None never ends.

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
    # Images of several sizes want resizing, and not rows of black.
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
        # One fill is a tokenizer's padding id, and a mask that held it would unmask the padding.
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
