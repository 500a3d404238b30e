"""`select`, `attach` and `split`."""

import numbers
from typing import Any, Protocol, Self, TypeVar, overload, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jaxdata._loading.permutation import keys_for, permute
from jaxdata._loading.rows.converting import as_array
from jaxdata._loading.rows.ragged import Ragged
from jaxdata._loading.rows.stacking import stack_values
from jaxdata._loading.rows.trees import dotted, leaves_of
from jaxdata._loading.source import BaseSource, Source, checked_indices, read_rows
from jaxdata._loading.views import Attached, SelectedRows
from jaxdata._sources.opening import as_source
from jaxdata._util.ranges import Runs, runs_of
from jaxdata.errors import DataError, warn, whole_number


@runtime_checkable
class Documents(Protocol):
    """Data that is split by document and not by row, such as a corpus."""

    def __len__(self) -> int: ...

    def keep_runs(self, runs: Runs) -> Self: ...


DocumentsT = TypeVar("DocumentsT", bound=Documents)


def rows_of_one_shape(data: Any, caller: str) -> BaseSource:
    """`as_source` for callers that rearrange rows. It refuses a source from `bucketed`."""
    source = as_source(data)
    if source.group is not None:
        raise DataError(f"{caller} would break up the buckets. Call it before bucketed.")
    return source


@overload
def select(source: DocumentsT, indices: ArrayLike) -> DocumentsT: ...
@overload
def select(source: Any, indices: ArrayLike) -> Source: ...
def select(source: Any, indices: ArrayLike) -> Any:
    """Picks rows of a source, or documents of a corpus, without copying them.

    Args:
        source: A source, a corpus, or any data that `as_source` takes.
        indices: The numbers of the rows or documents to keep, in the order that you want.

    Returns:
        A corpus if it was given one, and otherwise a source.

    >>> select([{"x": 10}, {"x": 11}, {"x": 12}], [2, 0]).read([0, 1])
    {'x': array([12, 10])}
    """
    parent = source if isinstance(source, Documents) else rows_of_one_shape(source, "select")
    try:
        chosen = checked_indices(indices, len(parent))
    except IndexError as error:
        unit = "document" if isinstance(parent, Documents) else "row"
        raise DataError(
            f"{str(error).replace('rows', f'{unit}s')} Pass {unit} numbers; np.flatnonzero turns a "
            "mask into them."
        ) from None
    if isinstance(parent, Documents):
        return parent.keep_runs(runs_of(chosen))
    return SelectedRows.at(parent, chosen)


def attach(source: Any, /, **columns: ArrayLike) -> Source:
    """Adds keys to the rows of a source.

    Args:
        source: A source, or any data that `as_source` takes.
        **columns: For each new key, an array or a list with one value, or one array, for each row.

    Returns:
        A source whose rows have both the old and the new keys.

    >>> attach([{"x": 10}, {"x": 11}], score=[0.5, 0.25]).read([1])
    {'x': array([11]), 'score': array([0.25])}
    """
    parent = as_source(source)
    taken = parent.read([]).keys() if len(parent) else ()
    arrays = {}
    for key, column in columns.items():
        if key in taken:
            raise DataError(f"The source already has the key {key!r}. Choose another name.")
        try:
            arrays[key] = as_array(column).copy()
        except ValueError:
            raise DataError(f"The rows of column {key!r} differ in shape. Pad them.") from None
        if arrays[key].shape[:1] != (len(parent),):
            raise DataError(
                f"Column {key!r} has the shape {arrays[key].shape}, but the source has "
                f"{len(parent):,} rows. Give one value for each row."
            )
    return Attached(parent, arrays)


@overload
def split(
    data: DocumentsT, held_out: float, *, seed: int = 0, groups: Any = None
) -> tuple[DocumentsT, DocumentsT]: ...
@overload
def split(
    data: Any, held_out: float, *, seed: int = 0, groups: Any = None
) -> tuple[Source, Source]: ...
def split(data: Any, held_out: float, *, seed: int = 0, groups: Any = None) -> tuple[Any, Any]:
    """Splits data at random into a training part and a held-out part.

    A source is split by row, and a corpus by document. For a zoo of models, `split` warns if one
    checkpoint ends up on both sides or, without `groups`, if one training run does.

    Args:
        data: A source, a corpus, or any data that `as_source` takes.
        held_out: How much to hold out: a number of rows or documents, or a share between 0 and 1.
        seed: The seed that decides which are held out.
        groups: Keeps related rows together, such as those of one patient. It is a key, or an array
            with a value for each row. No group is then on both sides, and the held-out part is as
            near to its size as whole groups allow.

    Returns:
        The pair (training part, held-out part). Both keep the data's order.

    >>> train, held = split([{"x": i} for i in range(10)], 0.2)
    >>> len(train), len(held)
    (8, 2)
    """
    by_document = isinstance(data, Documents)
    data = data if by_document else rows_of_one_shape(data, "split")
    size = len(data)
    count = _held_out_count(held_out, size, "documents" if by_document else "rows")
    keys = keys_for("split", whole_number("seed", seed, 0))
    if groups is None:
        held = runs_of(np.sort(permute(np.arange(count), size, keys)))
    else:
        held = runs_of(_rows_of_some_groups(_group_numbers(data, groups), count, keys))
    gap_starts = np.append(0, held.starts + held.lengths)
    gap_lengths = np.append(held.starts, size) - gap_starts
    rest = Runs(gap_starts[gap_lengths > 0], gap_lengths[gap_lengths > 0])
    if by_document:
        return data.keep_runs(rest), data.keep_runs(held)
    _warn_if_related_rows_are_split(data, held, has_groups=groups is not None)
    return SelectedRows(data, rest, data.is_shuffled), SelectedRows(data, held, data.is_shuffled)


def _warn_if_related_rows_are_split(data: BaseSource, held: Runs, has_groups: bool) -> None:
    kinships = [each for each in data.kinships() if each.is_strict or not has_groups]
    for kinship in kinships:
        sizes = np.bincount(kinship.numbers)
        taken = np.bincount(kinship.numbers[held.origin(np.arange(held.total))], None, len(sizes))
        if cut := np.count_nonzero((taken > 0) & (taken < sizes)):
            warn(
                f"{cut:,} of the {np.count_nonzero(taken):,} {kinship.noun}s with held-out rows "
                "have training rows too, so results on the held-out part will look too good. "
                f"Give split groups={kinships[-1].key!r}."
            )
            return


def _held_out_count(held_out: float, size: int, unit: str) -> int:
    if isinstance(held_out, numbers.Integral):
        count = whole_number("held_out", held_out)
    elif isinstance(held_out, numbers.Real) and 0 < held_out < 1:
        count = max(round(float(held_out) * size), 1)
    else:
        raise DataError(f"held_out must be a count or a share between 0 and 1, not {held_out!r}.")
    if count >= size:
        one_document = unit == "documents" and size == 1
        fix = "Hold out fewer."
        if one_document:
            fix = (
                "If its files have no index, load them with eos_id. Otherwise split its rows, as "
                "in split(tokens.blocks(corpus, length), held_out)."
            )
        raise DataError(f"Holding out {count:,} of {size:,} {unit} leaves none to train on. {fix}")
    return count


def _group_numbers(data: Any, groups: Any) -> np.ndarray:
    if isinstance(groups, str) and not isinstance(data, BaseSource):
        raise DataError(
            "A corpus has no keys. Give groups as an array, with a value for each document."
        )
    values = _column(data.only(groups), groups) if isinstance(groups, str) else as_array(groups)
    if values.shape != (len(data),):
        raise DataError(
            f"groups has the shape {values.shape}. Give one value for each of {len(data):,} rows."
        )
    try:
        if (values == values).all():
            return np.unique(values, return_inverse=True)[1]
    except TypeError:  # None cannot be sorted among text.
        pass
    raise DataError("groups has missing values, or mixes types. Give every row a group.")


def _column(source: BaseSource, key: str) -> np.ndarray:
    parts = []
    # The first row is read alone, so that a wrong key is refused at once.
    for indices in np.split(np.arange(len(source)), range(1, len(source), 1024)):
        if source.makes_rows:
            rows = [leaves_of(row) for row in read_rows(source, indices)]
        else:
            rows = [leaves_of(next(source.read_ragged(indices[None])))]
        paths = {dotted(path): path for path in rows[0]}
        if key not in paths:
            raise DataError(f"groups names {key!r}, but the keys are {list(paths)}.")
        values: list[Any] = [row.get(paths[key]) for row in rows]
        if type(values[0]) is Ragged:
            raise DataError(
                f"groups names {key!r}, which holds lists. Name a key of single values."
            )
        parts.append(
            stack_values(values, source.row_names(indices), paths[key])
            if source.makes_rows
            else values[0]
        )
    return np.concatenate(parts)


def _rows_of_some_groups(groups: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Takes groups in a seeded order, until their rows are nearest to `count`."""
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        raise DataError("All rows are in one group, so none can be held out. Check groups.")
    order = permute(np.arange(len(sizes)), len(sizes), keys)
    taken = np.abs(np.cumsum(sizes[order])[:-1] - count).argmin() + 1
    return np.flatnonzero(np.isin(groups, order[:taken]))
