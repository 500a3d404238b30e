"""A zoo of models as a source of tokens."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdata._files.access import Access, access_with
from jaxdata._files.find import find_file
from jaxdata._files.paths import natural_order
from jaxdata._loading.source import Arrays, BaseSource, Kinship
from jaxdata._loading.views import OneColumn
from jaxdata._util import buffers
from jaxdata._util.fingerprint import fingerprint, spread
from jaxdata._util.path_numbers import number_in
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn, whole_number
from jaxdata.weights._host import encode_into
from jaxdata.weights._models import TensorFilter, find_members, kept_numbers, name_of
from jaxdata.weights._reader import Reader
from jaxdata.weights._runs import runs_among
from jaxdata.weights._table import Results, is_table, read_table
from jaxdata.weights._tokenizer import Tokenizer

_KEYS = ("tokens", "mask", "coordinates", "token_index", "checkpoint_id")
_FLOAT32 = np.dtype(np.float32)
_SAMPLES, _SAMPLE_BYTES, _SAMPLE_VALUES = 8, 2048, 64


def zoo(
    checkpoints: Any,
    tokenizer: Tokenizer,
    *,
    window: int | None = None,
    condition: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    columns: Sequence[str] | None = None,
    leave_out: Iterable[Any] = (),
    only: Iterable[Any] | None = None,
    runs_together: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> "Zoo":
    """Makes a source of models' tokens, which `jaxdata.loader` can shuffle and batch.

    Args:
        checkpoints: The models, in any form that `fit` takes. They need not be those that the
            tokenizer was fitted on. A table is a CSV, JSON Lines or Parquet file, or a data frame,
            with a `path` column. Its other columns become keys of the rows.
        tokenizer: A tokenizer from `fit` or `load_tokenizer`.
        window: Cuts each model into rows of this many consecutive tokens, and masks the last row
            past the model's end. Each row reads only its own part of the file. By default, a row is
            a whole model.
        condition: Values for the extra key `condition`. It is an array with a row for each model,
            or a function of a model's path (or tree), which is called once for each.
        columns: The columns of a table to keep. By default, all are kept.
        leave_out: Models to leave out, as for `fit`.
        only: The only models to use, as for `fit`.
        runs_together: Give False to resume a loader state that an earlier release saved. That
            restores the earlier order of files, which differs only where the digits in two names
            read as the same numbers, as in `lr0.01` and `lr0.001`.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.

    Returns:
        A `Zoo`, whose rows have `tokens`, `mask`, `coordinates`, `token_index` and `checkpoint_id`.

    >>> from jaxdata import weights
    >>> models = [{"w": np.arange(8.0) * scale} for scale in (1, 2, 3)]
    >>> rows = zoo(models, weights.fit(models, token_size=4))
    >>> len(rows), rows[0]["tokens"].shape
    (3, (2, 4))
    """
    if not isinstance(tokenizer, Tokenizer):
        raise DataError("zoo needs a tokenizer from weights.fit or weights.load_tokenizer.")
    access = access_with(storage_options)
    length = tokenizer.num_tokens if window is None else whole_number("window", window)
    table = read_table(checkpoints, access) if is_table(checkpoints) else None
    members = (
        table.paths if table else find_members(checkpoints, access, runs_together=runs_together)
    )
    was_found = not table and isinstance(checkpoints, str | os.PathLike)
    kept = kept_numbers(members, leave_out, only)
    taken = _KEYS + ("condition",) * (condition is not None)
    values = {name: each[kept] for name, each in _columns(table, columns, taken).items()}
    conditions = None
    if callable(condition):
        conditions = _conditions([condition(members[at]) for at in kept], len(kept))
    elif condition is not None:
        conditions = _conditions(condition, len(members))[kept]
        if was_found:
            _warn_of_unsure_order(members)
    made = Zoo([members[at] for at in kept], tokenizer, length, conditions, access, values)
    if was_found:
        made.state_hint = _hint_for_earlier_states(members)
    return made


def _hint_for_earlier_states(paths: list[str]) -> str:
    if paths != natural_order(paths):
        return (
            "If an earlier release saved the state, give weights.zoo runs_together=False, for the "
            "order that it had."
        )
    if len(set(map(os.path.dirname, paths))) > 1:
        return (
            "Earlier releases missed checkpoints in nested folders. If one saved the state, give "
            "weights.fit and weights.zoo the list of paths that it found."
        )
    return ""


def _columns(table: Results | None, chosen: Any, taken: tuple[str, ...]) -> dict[str, np.ndarray]:
    if table is None:
        if chosen is not None:
            raise DataError("columns needs a table. Give the zoo as a table, or leave columns out.")
        return {}
    names = list(table.cells if chosen is None else [chosen] if isinstance(chosen, str) else chosen)
    for name in names:
        if name in taken:
            raise DataError(
                f"The table has the column {name!r}, and a zoo has that key already. Rename the "
                "column, or choose the others with columns=."
            )
        if name not in table.cells and name != "path":
            raise DataError(f"columns names {name!r}, but the table has {list(table.cells)}.")
    return {name: table.column(name) for name in names if name in table.cells}


def _conditions(given: Any, count: int) -> np.ndarray:
    try:
        conditions = np.array(given)
    except ValueError:
        raise DataError("The conditions differ in shape. Give each model the same.") from None
    if conditions.shape[:1] != (count,) or conditions.dtype.kind not in "biuf":
        raise DataError(
            f"condition is {conditions.dtype} of shape {conditions.shape}. Give numbers, with "
            f"a row for each of the {count:,} models."
        )
    return conditions


def _warn_of_unsure_order(paths: list[str]) -> None:
    """Warns unless the files' order is obvious: one folder, in which all ways to sort agree."""
    in_one_folder = len(set(map(os.path.dirname, paths))) == 1
    if not (in_one_folder and paths == sorted(paths) == natural_order(paths)):
        warn(
            "condition is joined to the checkpoints by position, and they were found in an order "
            f"that may not be yours: {', '.join(paths[:3])}, ... Give a table with a path column, "
            "or the list of paths in the order of the conditions."
        )


def from_name(*fields: str) -> Callable[[str], np.ndarray]:
    """Makes a `condition` for `zoo` that reads numbers from a checkpoint's path.

    The field `"epoch"` matches `epoch3`, `epoch_3`, `epoch=3` and `epoch-3`. It is looked for in
    the file's name, and then in those of its folders, from the nearest.

    Args:
        *fields: The words that come before the numbers.

    Returns:
        A function from a path to its number, or to an array of numbers for several fields.

    >>> from_name("class")("zoo/0012_acc0.9310_class0314_vit.pth").item()
    314
    """

    def condition(path: str) -> np.ndarray:
        numbers = [number_in(str(path), field) for field in fields]
        if None in numbers:
            field = fields[numbers.index(None)]
            raise DataError(
                f"{path} has no part such as _{field}12, {field}_12 or {field}=12 in its name or "
                "its folders. Check the field, or give the zoo as a table."
            )
        return np.array(numbers[0] if len(fields) == 1 else numbers)

    return condition


class Zoo(BaseSource):
    """A source whose rows are the tokens of models. `zoo` returns one.

    Attributes:
        paths: A list with the file of each `checkpoint_id`, or None where the model is a tree.
        columns: A dict of the table's columns. Each is an array, indexed by `checkpoint_id`.
    """

    def __init__(
        self,
        members: list[Any],
        tokenizer: Tokenizer,
        length: int,
        conditions: np.ndarray | None,
        access: Access,
        columns: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.columns = columns or {}
        self._members = members
        self.paths = [each if isinstance(each, str) else None for each in members]
        self._tokenizer = tokenizer
        self._length = length
        self._conditions = conditions
        self._access = access
        self._windows = -(-tokenizer.num_tokens // length)
        self._readers: dict[int, Reader] = {}
        super().__init__(len(members) * self._windows)
        self.blank = self._blank()

    def _blank(self) -> Arrays:
        return {
            key: np.broadcast_to(
                np.full((), "" if value.dtype == object else 0, value.dtype), value.shape[1:]
            )
            for key, value in self.read([]).items()
        }

    @functools.cached_property
    def runs(self) -> np.ndarray | None:
        """An array that numbers each checkpoint's training run, indexed by `checkpoint_id`.

        It is None if neither a column of the table nor the paths show which runs there are.
        """
        return runs_among(self.paths, self.columns)

    def _labels(self) -> dict[str, np.ndarray]:
        """The keys that have one value for each model."""
        conditions = {} if self._conditions is None else {"condition": self._conditions}
        return (
            {"checkpoint_id": np.arange(len(self.paths), dtype=np.int32)}
            | conditions
            | self.columns
        )

    def only(self, key: str) -> BaseSource:
        labels = ({} if self.runs is None else {"run": self.runs}) | self._labels()
        return OneColumn(key, self._for_rows(labels[key])) if key in labels else self

    def kinships(self) -> list[Kinship]:
        found = [Kinship("checkpoint", "checkpoint_id", self._for_rows(np.arange(len(self.paths))))]
        if self.runs is not None and self.runs.any():  # One run alone cannot be split by run.
            found.append(Kinship("run", "run", self._for_rows(self.runs), is_strict=False))
        return found

    def _for_rows(self, values: np.ndarray) -> np.ndarray:
        return values[np.arange(len(self)) // self._windows]

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return (self._rows(batch, self._reader) for batch in indices)

    def _rows(self, batch: np.ndarray, reader_of: Callable[[int], Reader]) -> Arrays:
        tokenizer, grid, labels = self._tokenizer, self._tokenizer.grid, self._labels()
        models, windows = np.divmod(batch, self._windows)
        tokens = buffers.empty((len(batch), self._length, tokenizer.token_size), _FLOAT32)
        for model, window, out in zip(models.tolist(), windows.tolist(), tokens, strict=True):
            encode_into(tokenizer, reader_of(model), window * self._length, out)
        places = windows[:, None] * self._length + np.arange(self._length)
        real = places < grid.num_tokens
        places *= real
        whole = self._length == grid.num_tokens
        rows = {
            "tokens": tokens,
            # Whole models share one read-only mask, which is a quarter of their size.
            "mask": np.broadcast_to(grid.mask, tokens.shape)
            if whole
            else grid.mask_of(grid.counts[places] * real),
            "coordinates": grid.coordinates[places] * real[..., None],
            "token_index": places.astype(np.int32),
        }
        return rows | {key: values[models] for key, values in labels.items()}

    def _reader(self, model: int) -> Reader:
        """Every value of a model is read through this."""
        if model not in self._readers:
            member = self._members[model]
            self._readers[model] = self._tokenizer.reader(
                member, name_of(member, model), self._access
            )
        return self._readers[model]

    def _identity(self) -> tuple[object, ...]:
        remote = any(isinstance(member, str) and "://" in member for member in self._members)
        samples = map_waiting(self._sample, range(len(self._members)), remote=remote)
        table = [self.columns] if self.columns else []
        return "zoo", self._tokenizer.fingerprint, self._length, self._conditions, samples, *table

    def _sample(self, model: int) -> str:
        member = self._members[model]
        # Blocks from all over a file would miss a few chosen tensors, such as adapters.
        whole = self._tokenizer.selection == TensorFilter() and isinstance(member, str)
        if whole and not member.endswith(".json") and (file := find_file(member, self._access)):
            starts = spread(max(file.size - _SAMPLE_BYTES, 0) + 1, _SAMPLES).tolist()
            return fingerprint(file.size, [file.read(start, _SAMPLE_BYTES) for start in starts])
        entries = self._tokenizer.entries
        values = [np.empty(min(entry.size, _SAMPLE_VALUES), np.float32) for entry in entries]
        with self._reader(model).opened() as fill:
            for number in (sampled := spread(len(entries), _SAMPLES).tolist()):
                fill(number, 0, values[number], len(values[number]))
        return fingerprint([values[number] for number in sampled])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_readers": {}, "blank": None}  # A pickle would fill the blank in.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.blank = self._blank()
