"""The evaluations of a training run."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata._files.decoding import read_json
from jaxdata._files.paths import PathLike
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata._util.parsing import parsing
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, require, warn
from jaxdata.pythia._runs.choosing import Key, Steps, listed
from jaxdata.pythia._runs.published import EVALS_ROOT, open_size
from jaxdata.pythia._tables.table import Table


def evals(
    size: str,
    *,
    root: PathLike = EVALS_ROOT,
    steps: Steps = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Evals":
    """Reads the loss and perplexity of a published Pythia model, from each step's `evals.json`.

    Args:
        size: The model's size, such as `"70m"`. It names a folder in `models/`.
        root: The hub id, folder or URL that holds `models/`.
        steps: The steps to read, each of which must exist. By default, all are read.
        revision: A branch, tag or commit, if `root` is on the hub.
        storage_options: Options for fsspec, such as credentials, or `{"token": ...}` for the hub.

    Returns:
        An `Evals`, with a row for each step.
    """
    run = open_size(root, size, revision, storage_options, download=True)
    keys = run.keys("evals", steps)

    def read(key: Key) -> dict[str, Any]:
        file = run.file("evals", key)
        with parsing(file.path, "a JSON object"):
            return read_json(file, dict[str, Any])

    found = map_waiting(read, keys, remote=run.is_remote)
    return Evals(size, [key.step for key in keys], found)


class Evals(BaseSource):
    """A source with a row for each step, which has `checkpoint_step` and the keys of `evals.json`.

    If a step lacks a key, its value is NaN in a column of numbers, and None in any other.

    Attributes:
        steps: The step of each row.
    """

    def __init__(self, size: str, steps: list[int], results: list[dict[str, Any]]) -> None:
        super().__init__(len(steps))
        self.steps = steps
        self._model_size = size
        keys = dict.fromkeys(key for each in results for key in each if key != "checkpoint_step")
        self._columns = {"checkpoint_step": np.array(steps, np.int64)}
        self._columns |= {key: _column([each.get(key) for each in results]) for key in keys}

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return ({key: each[batch] for key, each in self._columns.items()} for batch in indices)

    def _identity(self) -> tuple[object, ...]:
        return "pythia evals", self._columns

    def table(self) -> Table:
        """Returns a `Table` with a row for each key that holds numbers.

        Any value that is not a number is left out or becomes NaN, with a warning.
        """
        rows, odd = {}, []
        for key, column in list(self._columns.items())[1:]:
            cells = column.tolist()
            if any(map(_is_number, cells)):
                rows[key] = [each if _is_number(each) else np.nan for each in cells]
            odd += [
                f"{key!r} is {each!r:.40} at step {step}"
                for step, each in zip(self.steps, cells, strict=True)
                if each is not None and not _is_number(each)
            ][:1]
        if not rows:
            cause = f": {listed(odd, 6)}" if odd else ""
            raise DataError(
                f"The evals of {self._model_size} hold no numbers{cause}. Check the files."
            )
        if odd:
            warn(f"The table of evals leaves out values that are not numbers: {listed(odd, 6)}.")
        names, values = list(rows), np.array(list(rows.values()), np.float64)
        return Table(f"Evals, {self._model_size}", None, names, self.steps, values)

    def to_dataset(self) -> Any:
        """Returns the rows as a `datasets.Dataset`, with the columns of the published data set."""
        datasets, arrow = (require(name, "hf", "to_dataset") for name in ("datasets", "pyarrow"))
        columns = {}
        for key, column in self._columns.items():
            try:
                columns[key] = arrow.array(column.tolist())
            except (arrow.ArrowException, OverflowError, UnicodeError) as error:
                raise DataError(
                    f"{key!r} in the evals of {self._model_size} does not fit a column: {error}. "
                    "Give it one type in every evals.json."
                ) from error
        return datasets.Dataset(arrow.table(columns))


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 1e308)


def _column(values: list[Any]) -> np.ndarray:
    if all(type(each) is int and abs(each) < 2**63 for each in values):
        return np.array(values, np.int64)
    if all(each is None or _is_number(each) for each in values):
        return np.array(values, np.float64)
    return np.fromiter(values, object, len(values))
