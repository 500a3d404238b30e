"""Values by layer and step, and their forms as text."""

import abc
import csv
import dataclasses
import io
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.destinations import check_new_file, new_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._util.fingerprint import spread
from jaxdata.errors import DataError, require
from jaxdata.pythia._runs.choosing import listed
from jaxdata.pythia._tables.plot import drawn

SUFFIXES = (".csv", ".json", ".png", ".svg", ".pdf")


class _Result(abc.ABC):
    @abc.abstractmethod
    def records(self) -> list[dict[str, Any]]: ...

    @abc.abstractmethod
    def plot(self) -> Any: ...

    def to_csv(self) -> str:
        """Returns `records()` as CSV text with a header.

        A name that starts like a spreadsheet formula gets a `'` before it.
        """
        text, records = io.StringIO(), self.records()
        header = list(dict.fromkeys(key for record in records for key in record))
        rows = [header, *([record.get(key, "") for key in header] for record in records)]
        csv.writer(text).writerows(map(_as_cell, row) for row in rows)
        return text.getvalue().replace("\r\n", "\n")

    def to_json(self) -> str:
        """Returns `records()` as JSON text. NaN and infinity become null, since JSON lacks them."""
        records = [{key: _finite(value) for key, value in each.items()} for each in self.records()]
        return json.dumps(records, indent=1) + "\n"

    @staticmethod
    def check_path(path: str, *, overwrite: bool) -> str:
        """Returns the suffix, or raises what `save` would, so a command can fail early."""
        if (suffix := os.path.splitext(path)[1].lower()) not in SUFFIXES:
            raise DataError(f"{path} must end in one of {', '.join(SUFFIXES)}.")
        if suffix not in SUFFIXES[:2]:
            require("matplotlib", "plot", "Plotting")
        check_new_file(as_path(path), overwrite=overwrite)
        return suffix

    def save(self, path: PathLike, *, overwrite: bool = True) -> None:
        """Writes the values or their plot to a file.

        Args:
            path: The file to write. `.csv` and `.json` get the values. `.png`, `.svg` and `.pdf`
                get the plot, which needs the `plot` extra.
            overwrite: Whether to replace the file if it exists.
        """
        suffix = self.check_path(path := as_path(path), overwrite=overwrite)
        with new_file(path, overwrite=overwrite) as stream:
            if suffix in SUFFIXES[:2]:
                text = self.to_csv() if suffix == ".csv" else self.to_json()
                stream.write(text.encode(errors="backslashreplace"))
            else:
                self.plot().savefig(stream, format=suffix[1:])


@dataclasses.dataclass(frozen=True, eq=False)
class Table(_Result):
    """The values of one metric, with a row for each layer and a column for each step.

    `table[name]` gives one layer's row. Printing a table shows up to 20 layers and 7 steps.

    Attributes:
        title: What was measured, and in which run. It heads the plot.
        metric: The name of the metric. It is None for a table of evals.
        names: The name of each row. Rows are layers, or in a table of evals, keys such as `loss`.
        steps: The training step of each column.
        values: A float64 array of `[names, steps]`.
    """

    title: str
    metric: str | None
    names: list[str]
    steps: list[int]
    values: np.ndarray

    def __getitem__(self, name: str) -> np.ndarray:
        """Returns the values of one layer, with one for each of `steps`."""
        if name not in self.names:
            raise DataError(f"The table has no row {name!r}. It has: {listed(self.names, 6)}.")
        return self.values[self.names.index(name)]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __repr__(self) -> str:
        """A grid of a few layers and steps, spread over the whole table."""
        rows, columns = spread(len(self.names), 20), spread(len(self.steps), 7)
        width = max((len(self.names[row]) for row in rows), default=0)
        lines = [
            f"{self.title}: {self.metric or 'values'}, {len(rows)} of {len(self.names):,} rows "
            f"and {len(columns)} of {len(self.steps):,} steps",
            " " * width + "".join(f" {self.steps[column]:>10}" for column in columns),
        ]
        for row in rows:
            cells = "".join(f" {self.values[row, column]:>10.4g}" for column in columns)
            lines.append(self.names[row].ljust(width) + cells)
        return "\n".join(lines)

    def records(self) -> list[dict[str, Any]]:
        """Returns a list of dicts, as `pandas.DataFrame` takes it.

        There is one for each step and layer, with `checkpoint_step`, `layer_name` and the metric's
        name as keys. For evals there is one for each step, with a key for each of `names`.
        """
        rows = []
        for step, column in zip(self.steps, self.values.T.tolist(), strict=True):
            pairs = zip(self.names, column, strict=True)
            if self.metric is None:
                rows.append({"checkpoint_step": step, **dict(pairs)})
            else:
                rows += [
                    {"checkpoint_step": step, "layer_name": n, self.metric: v} for n, v in pairs
                ]
        return rows

    def plot(self) -> Any:
        """Returns a Matplotlib `Figure` of the values over the steps.

        It has a panel for each type of layer, with a line for each depth. The axis of steps is
        linear if they are evenly spaced, and otherwise logarithmic.
        """
        return drawn(self.title, self.metric, {"": (self.names, self.steps, self.values)})


@dataclasses.dataclass(frozen=True, eq=False)
class SideBySide(_Result):
    """The tables of one metric for several runs, as `side_by_side` returns them.

    Attributes:
        tables: A dict from each run's label to its `Table`.
    """

    tables: dict[str, Table]

    def records(self) -> list[dict[str, Any]]:
        """Returns the records of all the tables, each with its run's label under the key `run`."""
        return [{"run": run, **each} for run, t in self.tables.items() for each in t.records()]

    def plot(self) -> Any:
        """Returns a Matplotlib `Figure` with a column per run and a row per type of layer."""
        subjects = {table.title.rpartition(", ")[0] for table in self.tables.values()}
        runs = {run: (each.names, each.steps, each.values) for run, each in self.tables.items()}
        metric = next(iter(self.tables.values())).metric
        return drawn(subjects.pop() if len(subjects) == 1 else "", metric, runs)


def side_by_side(tables: Mapping[str, Table] | Sequence[Table]) -> SideBySide:
    """Joins the tables of several runs, to plot or save them together.

    Args:
        tables: A dict from labels to tables, or a list of tables, which are then labelled with the
            names of their runs. All must hold the same metric, but their steps and layers may
            differ.

    Returns:
        A `SideBySide`, which is saved and plotted like a `Table`.
    """
    is_dict = isinstance(tables, Mapping)
    found = tables.values() if isinstance(tables, Mapping) else tables
    given = list(found) if isinstance(found, Iterable) else []
    if not given or not all(isinstance(each, Table) for each in given):
        raise DataError("side_by_side takes a dict or a list of the tables that analyze returns.")
    if len(metrics := {each.metric or "evals" for each in given}) > 1:
        raise DataError(f"These tables hold {' and '.join(sorted(metrics))}. Give only one metric.")
    labels = [*map(str, tables)] if is_dict else [t.title.rpartition(", ")[2] for t in given]
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({number})" for number, label in enumerate(labels, 1)]
    return SideBySide(dict(zip(labels, given, strict=True)))


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_cell(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
