"""Stacks rows into a batch, and checks that all batches have the same keys, shapes and dtypes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata._loading.rows.converting import SCALARS
from jaxdata._loading.rows.trees import Path, dotted, leaves_of, tree_of
from jaxdata._util import buffers
from jaxdata.errors import DataError

RowName: TypeAlias = Callable[[int], str]
"""Names the n-th of some rows in a message, as "row 7 (cats/1.jpg)"."""

PAD = (
    "Pad the rows to one shape with jaxdata.padded or jaxdata.bucketed, whose length must name "
    "this key if it is a dict; or give the loader a transform or a collate."
)


def stack(rows: Sequence[dict[Any, Any]], name: RowName, above: Path = ()) -> dict[Any, Any]:
    """Stacks rows that `as_arrays` returned. The result shares no memory with them."""
    keys = rows[0].keys()
    for number, row in enumerate(rows):
        if type(row) is not dict or row.keys() != keys:
            found = [dotted((*above, key)) for key in row] if type(row) is dict else [dotted(above)]
            raise DataError(
                f"The keys are {found} in {name(number)}, but "
                f"{[dotted((*above, key)) for key in keys]} in {name(0)}. Give every row the same "
                "keys with a transform, or choose among the outermost ones with "
                "as_source(data, columns=...)."
            )
    return {key: stack_values([row[key] for row in rows], name, (*above, key)) for key in keys}


def stack_values(values: Sequence[Any], name: RowName, path: Path) -> Any:
    if type(values[0]) is dict:
        return stack(values, name, path)
    if len(kinds := set(map(type, values))) == 1 and kinds <= SCALARS:
        stacked = np.array(values)
        if stacked.dtype.kind != "O" and (stacked.dtype.kind == "f") == (float in kinds):
            return stacked
    arrays = list(map(np.asarray, values))
    first = arrays[0]
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1 or len({d.hasobject for d in dtypes}) > 1:
        raise _mismatch_error(arrays, name, path)
    if len(dtypes) == 1 and first.ndim:
        stacked = buffers.empty((len(arrays), *first.shape), first.dtype)
        np.concatenate(arrays, out=stacked.reshape(len(arrays) * len(first), *first.shape[1:]))
        return stacked
    stacked = np.stack(arrays)
    if stacked.dtype.kind == "f" and all(dtype.kind in "iu" for dtype in dtypes):
        raise DataError(
            f"{dotted(path)!r} mixes uint64 and signed integers in the batch of {name(0)}, and no "
            "dtype holds both. Give it one dtype, such as np.uint64."
        )
    return stacked


def _mismatch_error(arrays: list[np.ndarray], name: RowName, path: Path) -> DataError:
    forms = [(array.shape, array.dtype.hasobject) for array in arrays]
    odd = next(number for number, form in enumerate(forms) if form != forms[0])
    fix = PAD
    if forms[odd][1] != forms[0][1]:
        fix = "Give it one type in every row, and fill in missing values, with a transform."
    elif arrays[0].dtype == np.uint8 and arrays[0].ndim in (2, 3):
        fix = "Give images one size= and mode= in as_source, or crop them in a transform."
    return DataError(
        f"{dotted(path)!r} is {arrays[odd].dtype} of shape {arrays[odd].shape} in {name(odd)}, but "
        f"{arrays[0].dtype} of shape {arrays[0].shape} in {name(0)}. {fix}"
    )


def unstack(batch: dict[Any, Any], count: int) -> list[dict[Any, Any]]:
    columns = [unstack(each, count) if type(each) is dict else each for each in batch.values()]
    rows = zip(*columns, strict=True) if columns else [()] * count
    return [dict(zip(batch, row, strict=True)) for row in rows]


def with_filler(rows: dict[Any, Any], present: np.ndarray, blank: Any) -> dict[Any, Any]:
    """Spreads stacked rows over the places that are `present`. The rest are `blank`, or zeros."""
    blanks, filled = None if blank is None else leaves_of(blank), {}
    for path, value in leaves_of(rows).items():
        if blanks is not None and (path not in blanks or np.shape(blanks[path]) != value.shape[1:]):
            raise DataError(
                f"The source's blank row needs {dotted(path)!r} with the shape {value.shape[1:]}, "
                "like its other rows."
            )
        filled[path] = np.zeros((len(present), *value.shape[1:]), value.dtype)
        filled[path][present] = value
        if blanks is not None or value.dtype.hasobject:
            filled[path][~present] = "" if blanks is None else blanks[path]
    return tree_of(filled)


class SameForm:
    """Checks that batches have the first one's keys, shapes and dtypes, or JAX would recompile."""

    def __init__(self, check_shapes: bool = True) -> None:
        self._check_shapes = check_shapes
        self._first: dict[Path, tuple[tuple[int, ...], np.dtype]] | None = None

    def __call__(self, batch: dict[Any, Any], name: RowName) -> dict[Any, Any]:
        leaves = leaves_of(batch)
        form = {
            path: (value.shape[1:] if self._check_shapes else (), value.dtype)
            for path, value in leaves.items()
        }
        if self._first is None:
            self._first = form
        if form == self._first:
            return batch
        now, before = (
            {dotted(p): shape for p, (shape, _) in f.items()} for f in (form, self._first)
        )
        if now != before:
            raise DataError(
                f"The batch of {name(0)} has the keys and shapes {now}, and earlier ones had "
                f"{before}. Give every row the same keys. {PAD}"
            )
        for path, (_, dtype) in self._first.items():
            leaves[path] = _as_dtype(leaves[path], dtype, path, name)
        return tree_of(leaves)


def _as_dtype(values: np.ndarray, dtype: np.dtype, path: Path, name: RowName) -> np.ndarray:
    """Casts to the first batch's dtype if that is safe, as when floats were written as ints."""
    if values.dtype == dtype:
        return values
    if not (values.dtype.hasobject or dtype.hasobject) and np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    raise DataError(
        f"{dotted(path)!r} is {values.dtype} in the batch of {name(0)}, and was {dtype} in earlier "
        "ones. Give it one dtype in every row, and fill in missing values, with a transform if "
        "need be."
    )
