"""Values by layer and step, and their forms as text."""

import csv
import dataclasses
import io
import json
import math
import os
from typing import Any

import numpy as np

from jaxdata._files.destinations import check_new_file, new_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata.errors import DataError, require
from jaxdata.pythia._plot import drawn

SUFFIXES = (".csv", ".json", ".png", ".svg", ".pdf")


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A metric by layer and step.

    Attributes:
        metric: None for evals, whose `names` are metrics.
        names: The layers.
        values: float64 `[names, steps]`.
    """

    title: str
    metric: str | None
    names: list[str]
    steps: list[int]
    values: np.ndarray

    def records(self) -> list[dict[str, Any]]:
        """One for each step and layer, as `pandas.DataFrame` takes them; for evals, one a step."""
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

    def to_csv(self) -> str:
        text, records = io.StringIO(), self.records()
        rows = [list(records[0]), *(list(record.values()) for record in records)]
        csv.writer(text).writerows(map(_as_cell, row) for row in rows)
        return text.getvalue().replace("\r\n", "\n")

    def to_json(self) -> str:
        """JSON has no NaN or infinity, so those are null."""
        records = [{key: _finite(value) for key, value in each.items()} for each in self.records()]
        return json.dumps(records, indent=1) + "\n"

    def plot(self) -> Any:
        """A Matplotlib `Figure`: a panel for each type of layer, with a line for each depth."""
        return drawn(self.title, self.metric, self.names, self.steps, self.values)

    @staticmethod
    def check_path(path: str, *, overwrite: bool) -> str:
        """Gives the suffix, or raises what `save` would: before hours of reading, not after."""
        if (suffix := os.path.splitext(path)[1].lower()) not in SUFFIXES:
            raise DataError(f"{path} must end in one of {', '.join(SUFFIXES)}.")
        if suffix not in SUFFIXES[:2]:
            require("matplotlib", "plot", "Plotting")
        check_new_file(as_path(path), overwrite=overwrite)
        return suffix

    def save(self, path: PathLike, *, overwrite: bool = True) -> None:
        """As `.csv` or `.json`, or the plot as `.png`, `.svg` or `.pdf`."""
        suffix = self.check_path(path := as_path(path), overwrite=overwrite)
        with new_file(path, overwrite=overwrite) as stream:
            if suffix in SUFFIXES[:2]:
                text = self.to_csv() if suffix == ".csv" else self.to_json()
                stream.write(text.encode(errors="backslashreplace"))
            else:
                self.plot().savefig(stream, format=suffix[1:])


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_cell(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
