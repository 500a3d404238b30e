"""The data sets that a calibration set is made of, and their places in it."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxdata._files.hub.ids import is_hub_id
from jaxdata._text.records.opening import names_files
from jaxdata._text.records.records import Records
from jaxdata.calibration._data import Data
from jaxdata.calibration._locating import located
from jaxdata.calibration._registry import resolved
from jaxdata.errors import DataError


def shares_of(data: Data) -> list[tuple[Data, float]]:
    given = data.data
    # A `DatasetDict` is a dict too.
    if not isinstance(given, Mapping) or hasattr(given, "with_format"):
        return [(resolved(data), 1.0)]
    if not given or not all(
        isinstance(share, numbers.Real) and 0 < float(share) < math.inf for share in given.values()
    ):
        raise DataError(
            "A dict must give each data set a share above 0, as in {'wikitext': 1, 'c4': 3}. "
            "Give records as a list of dicts."
        )
    return [(resolved(Data(each, **data.options)), float(share)) for each, share in given.items()]


def owners(shares: Sequence[float], rows: int) -> list[int]:
    """Returns the data set of each row, interleaved so that any first rows keep the shares.

    >>> owners([2, 1], 6)
    [0, 1, 0, 0, 1, 0]
    """
    exact = [Fraction(str(share)) for share in shares]
    exact = [share * rows / sum(exact) for share in exact]
    counts = [int(share) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda part: counts[part] - exact[part])
    for part in by_remainder[: rows - sum(counts)]:
        counts[part] += 1
    if 0 in counts:
        raise DataError(
            f"Of {rows:,} rows, the shares {list(shares)} leave data set {counts.index(0) + 1} "
            "with no rows. Raise its share or num_samples, or leave it out."
        )
    return interleaved(counts)


def interleaved(counts: Sequence[int]) -> list[int]:
    places = [((row + 0.5) / n, part) for part, n in enumerate(counts) for row in range(n)]
    return [part for _, part in sorted(places)]


def described(data: Data, records: Records) -> dict[str, Any]:
    """Describes a data set for the recipe. Functions and data in memory are only named.

    They are not stored, since loading a file must never run code.
    """
    options = data.options
    if data.text is not None:
        options["text"] = getattr(data.text, "__qualname__", type(data.text).__name__)
    if data.fields is not None:
        options["fields"] = list(data.fields)
    options |= {name: int(options[name]) for name in ("limit", "min_length") if name in options}
    if records.revision:
        options["revision"] = records.revision
    if not names_files(data.data, data.document):
        return {"data": None, "in_memory": type(data.data).__name__, "options": options}
    several = isinstance(data.data, list | tuple)
    paths = list(map(os.fspath, data.data)) if several else os.fspath(data.data)
    if isinstance(data.data, os.PathLike) and os.sep not in paths:
        paths = os.path.join(os.curdir, str(paths))  # Or it could be taken for a registered name.
    return {"data": paths, "options": options}


def from_recipe(part: Mapping[str, Any], data: Any, text: Any, folder: str | None) -> Data:
    options = {**part["options"]}
    if data is None and part["data"] is None:
        raise DataError(
            f"The set was built from a {part['in_memory']} in memory, which its recipe does not "
            "hold. Give the data again."
        )
    if "text" in options:
        if text is None:
            raise DataError(
                f"The set was built with the function {options['text']}, which its recipe does "
                "not hold. Call calibration.rebuild with text=."
            )
        options["text"] = text
    if data is not None:
        stale = _stale_options(part["data"], resolved(Data(data)).data)
        return Data(data, **{k: v for k, v in options.items() if k not in stale})
    if not isinstance(data := part["data"], list):
        return Data(data if "revision" in options else located(data, folder), **options)
    # As strings, folders would be taken for texts.
    paths = (located(each, folder) for each in data)
    return Data([each if "://" in each else Path(each) for each in paths], **options)


def _stale_options(old: Any, new: Any) -> tuple[str, ...]:
    """Returns the options that applied only where the data used to be, such as a hub revision."""
    if isinstance(new, str) and is_hub_id(new):
        return () if new == old else ("revision",)
    return ("config", "revision") if isinstance(new, Mapping) else ("config", "revision", "split")


def functions_for(parts: Sequence[Mapping[str, Any]], text: Any) -> Sequence[Any]:
    """Returns each part's `text` function. One serves all, unless the recipe names several."""
    names = {part["options"].get("text") for part in parts} - {None}
    if not isinstance(text, list | tuple) and len(names) < 2:
        return [text] * len(parts)
    if not isinstance(text, list | tuple) or len(text) != len(parts):
        raise DataError(
            f"The recipe has {len(parts)} data sets, with the functions {sorted(names)}. Call "
            "calibration.rebuild with a list as text=, with an item for each data set."
        )
    return text
