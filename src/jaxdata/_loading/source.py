"""The one abstraction: numbered rows.

The loader reads a source in one of two ways. `read_batches` gives stacked batches, and is the fast
way. `fetch` gives single rows, for a transform, for workers, and for rows that take work to make.
"""

import abc
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, SupportsIndex, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jaxdata._files.file import ChangedError
from jaxdata._loading.rows.converting import as_arrays
from jaxdata._loading.rows.stacking import RowName, stack, unstack
from jaxdata._loading.rows.trees import map_leaves
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.tokenizer_identity import TokenizerNote
from jaxdata.errors import DataError

Arrays: TypeAlias = dict[str, Any]
"""One row, or rows stacked on a leading axis: NumPy arrays by key, perhaps in nested dicts."""

Pending: TypeAlias = Callable[[], Any]
"""Finishes one row and returns it. A bad row raises here, so that the loader can name it."""


class Request(NamedTuple):
    """Some rows that the loader wants one by one."""

    indices: np.ndarray
    epochs: np.ndarray
    """For each row, how many passes over the source came before."""
    use: Literal["stack", "transform", "collate"] = "stack"
    """What gets the rows first. A collate gets lists as lists, as it would in torch."""
    seeded: bool = False
    """Whether global generators are seeded for each row. If so, a user's code may run only in that
    row's `Pending`."""

    @classmethod
    def of(cls, indices: np.ndarray) -> "Request":
        return cls(indices, np.zeros_like(indices))


class Kinship(NamedTuple):
    """A way of grouping related rows, which a split should keep on one side."""

    noun: str
    key: str
    """What to give `split` as `groups`."""
    numbers: np.ndarray
    """The number of each row's group."""
    is_strict: bool = True
    """Whether to warn of splitting a group even if the user gave `split` other groups."""


class RandomAccess(Protocol):
    """What Grain asks of a source."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@runtime_checkable
class Source(Protocol):
    """A data set with numbered rows, each of which is a dict of NumPy arrays.

    This is a protocol. Any object with `len` and indexing can be loaded, and one that also has
    `read` and `fingerprint` is read a whole batch at a time. `source[i]` returns one row, and
    raises `IndexError` out of range. A source may also have a `blank` attribute: the row with which
    to fill up a short last batch. Every source is a valid Grain source too.
    """

    @property
    def fingerprint(self) -> str:
        """A hash of the content and the options, by which a resumed run recognises its data.

        It never depends on paths or on the times of files.
        """

    def __len__(self) -> int: ...

    def __getitem__(self, index: SupportsIndex, /) -> Arrays:
        """One row. Raises `IndexError` out of range."""

    def read(self, indices: ArrayLike, /) -> Arrays:
        """Reads several rows in one go.

        Args:
            indices: The numbers of the rows.

        Returns:
            A dict of new arrays, in which the rows are stacked along the first axis.
        """


class BaseSource(abc.ABC):
    """What our sources share: they check indices here and implement only the batched read."""

    is_shuffled = False
    """Whether the source has an order of its own, which a loader's seed would spoil."""
    seed = 0
    """The seed of that order."""
    makes_rows = False
    """Whether its rows are made one by one, as by decoding. The loader then always uses `fetch`."""
    may_be_ragged = False
    """Whether its rows may differ in length, so that only `read_ragged` can read them together."""
    runs_users_code = False
    """Whether reading it calls an object that the user gave us."""
    repeats_its_randomness = False
    """Whether it has random augmentation of its own, which is the same in every epoch."""
    is_random = False
    """Whether a row differs each time that it is read. Known once the fingerprint is."""
    group: int | None = None
    """Set by `bucketed`: rows have the same shape only within each group of this many."""
    tokenizer: TokenizerNote | None = None
    """What is known of the tokenizer behind its ids."""
    state_hint = ""
    """A likely cause, for the error that a saved state has another fingerprint."""
    parents: Sequence["BaseSource"] = ()
    """The sources that it is made from."""

    def __init__(self, size: int, blank: Arrays | None = None) -> None:
        self._size = size
        self.blank = blank

    @abc.abstractmethod
    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        """Reads each line of int64 `[batches, rows]` indices, which are known to be in range.

        Seeing many batches at once, a source can do its index arithmetic for all of them.
        """

    def read_ragged(self, indices: np.ndarray) -> Iterator[Arrays]:
        """Like `read_batches`, with a `Ragged` for each column whose rows may differ in length."""
        return self.read_batches(indices)

    def fetch(self, request: Request) -> list[Pending]:
        """Does the reading that rows share now, and leaves each row's own work for later."""
        return pending_rows(
            lambda indices: unstack(next(self.read_ragged(indices[None])), len(indices)),
            request.indices,
        )

    def origin(self, index: int) -> str | None:
        """Where a row is stored, such as its file."""
        return None

    def documents(self, index: SupportsIndex) -> np.ndarray:
        """The numbers of the documents in a row of tokens, in the row's order."""
        raise DataError(
            "Only the rows of tokens.blocks, pack, pad, pairs and megatron have documents."
        )

    def only(self, key: str) -> "BaseSource":
        """A source that has this key, and may leave out the others to be quicker to read."""
        return self

    def kinships(self) -> list[Kinship]:
        """The known ways of grouping its related rows, with the smallest groups first."""
        return []

    def lineage(self) -> Iterator["BaseSource"]:
        """This source, and all those that it is made from."""
        yield self
        for parent in self.parents:
            yield from parent.lineage()

    def row_name(self, index: int) -> str:
        origin = self.origin(index)
        return f"row {index}" if origin is None else f"row {index} ({origin})"

    def row_names(self, indices: np.ndarray) -> RowName:
        return lambda number: self.row_name(int(indices[number]))

    @abc.abstractmethod
    def _identity(self) -> tuple[object, ...]:
        """Everything that decides the rows, for the fingerprint."""

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(*self._identity())

    def fingerprint_before(self, position: int) -> str:
        """A fingerprint of everything that decides a run's first `position` rows."""
        return self.fingerprint

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: SupportsIndex) -> Arrays:
        rows = self.read([operator.index(index)])
        return map_leaves(lambda value: value[0, ...], rows)

    def read(self, indices: ArrayLike) -> Arrays:
        if (
            not np.size(indices)
            and self._size
            and any(each.may_be_ragged for each in self.lineage())
        ):
            return map_leaves(lambda value: value[:0], self._a_good_row())  # Only a row has shapes.
        return next(self.read_batches(checked_indices(indices, self._size)[None]))

    def _a_good_row(self) -> Arrays:
        for index in range(min(self._size, 16)):
            with contextlib.suppress(Exception):  # The loader will name or skip a bad row.
                return self.read([index])
        return self.read([0])

    def __repr__(self) -> str:
        # Grain's DataLoader compares this text when it restores a checkpoint.
        return f"{type(self).__name__}({self._size:,} rows, fingerprint {self.fingerprint})"


class RowSource(BaseSource):
    """A source that implements `fetch`, and whose batches are those rows stacked."""

    makes_rows = may_be_ragged = True

    @abc.abstractmethod
    def fetch(self, request: Request) -> list[Pending]: ...

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return (read_by_rows(self, batch) for batch in indices)


def read_by_rows(source: BaseSource, indices: np.ndarray) -> Arrays:
    return stack(read_rows(source, indices), source.row_names(indices)) if len(indices) else {}


def read_rows(source: BaseSource, indices: np.ndarray) -> list[Arrays]:
    rows = []
    for index, pending in zip(indices.tolist(), source.fetch(Request.of(indices)), strict=True):
        try:
            rows.append(as_arrays(pending()))
        except Exception as error:
            name_the_row(error, source.row_name(index))
            raise
    return rows


def name_the_row(error: Exception, name: str) -> None:
    """Adds the row's name to an error. A user's own exception keeps its text, and gets a note."""
    if type(error) in (DataError, ChangedError) and error.args:
        error.args = (f"In {name}: {error}",)
    else:
        error.add_note(f"jaxdata: this happened in {name}.")


def pending_rows(read: Callable[[np.ndarray], Sequence[Any]], indices: np.ndarray) -> list[Pending]:
    """Reads rows together. If that fails they are read singly, to tell which one is at fault."""
    try:
        rows = read(indices)
    except Exception:
        return [functools.partial(_read_one, read, index) for index in indices[:, None]]
    return [functools.partial(operator.getitem, rows, number) for number in range(len(indices))]


def _read_one(read: Callable[[np.ndarray], Sequence[Any]], index: np.ndarray) -> Any:
    return read(index)[0]


def then(pending: Pending, step: Callable[..., Any], *arguments: Any) -> Pending:
    """A pending row that, when called, finishes `pending` and returns `step(row, *arguments)`."""
    return lambda: step(pending(), *arguments)


def checked_index(index: SupportsIndex, size: int) -> int:
    return int(checked_indices([operator.index(index)], size)[0])


def checked_indices(indices: ArrayLike, size: int) -> np.ndarray:
    """Returns int64 indices from 0. Negative ones count from the end, as in a list."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise IndexError(
            f"Indices must be a list of integers, not {array.dtype} of shape {array.shape}."
        )
    outside = array[(array < -size) | (array >= size)]
    if outside.size:
        raise IndexError(f"Index {outside[0]} is out of range for {size:,} rows.")
    array = array.astype(np.int64)
    array[array < 0] += size
    return array
