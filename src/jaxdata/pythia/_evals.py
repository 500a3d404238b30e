"""The evaluations of a training run."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata.errors import DataError, require
from jaxdata.loading.source import Arrays, BaseSource
from jaxdata.pythia._run import EVALS_ROOT, Run, Steps
from jaxdata.pythia._table import Table
from jaxdata.storage.paths import PathLike
from jaxdata.storage.pickles import parsing
from jaxdata.storage.threads import map_waiting

_LARGEST_FILE = 1 << 26


def evals(
    size: str,
    *,
    root: PathLike = EVALS_ROOT,
    steps: Steps = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Evals":
    """Reads each step's `evals.json`. The arguments are those of `metrics`."""
    run = Run(root, size, revision, storage_options, download=True)
    paths = run.paths("evals", steps)

    def read(path: str) -> dict[str, Any]:
        file = run.tree.file(path)
        file.head(0)
        with parsing(file.path, "a JSON object"):
            if file.size > _LARGEST_FILE:
                raise ValueError(f"it has more than {_LARGEST_FILE:,} bytes")
            return dict(json.loads(file.read()).items())

    found = map_waiting(read, list(paths.values()), remote=run.tree.is_remote)
    return Evals(size, [key.step for key in paths], found)


class Evals(BaseSource):
    """Records of `checkpoint_step` and every key of `evals.json`.

    Where a step lacks a key, a number is NaN and anything else None.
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
        """The keys that are numbers, by step."""
        names = [key for key, each in list(self._columns.items())[1:] if each.dtype != object]
        if not names:
            raise DataError(f"The evals of {self._model_size} hold no numbers. Check the files.")
        values = np.array([self._columns[name] for name in names], np.float64)
        return Table(f"Evals, {self._model_size}", None, names, self.steps, values)

    def to_dataset(self) -> Any:
        """A `datasets.Dataset` with the original columns."""
        columns = {key: each.tolist() for key, each in self._columns.items()}
        return require("datasets", "hf", "to_dataset").Dataset.from_dict(columns)


def _column(values: list[Any]) -> np.ndarray:
    if all(type(each) is int and abs(each) < 2**63 for each in values):
        return np.array(values, np.int64)
    if all(
        each is None or type(each) is float or (type(each) is int and abs(each) < 1e308)
        for each in values
    ):
        return np.array(values, np.float64)
    return np.fromiter(values, object, len(values))
