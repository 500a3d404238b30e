"""`as_source`, which tells what kind of data it was given."""

import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from jaxdata._files.access import access_with
from jaxdata._loading.rows.converting import as_array
from jaxdata._loading.source import BaseSource, Source, checked_indices
from jaxdata._loading.views import ChosenColumns, SelectedRows
from jaxdata._sources.arrays import TensorSource, open_arrays
from jaxdata._sources.frames import is_frame, open_dataset, open_frame
from jaxdata._sources.objects import BatchedSource, ObjectSource
from jaxdata._sources.options import SourceOptions
from jaxdata._sources.paths import names_data_files, open_paths
from jaxdata._tensors.given import is_tensor
from jaxdata.errors import DataError


def as_source(
    data: Any,
    *,
    columns: Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    mode: str | Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> BaseSource:
    """Opens the data that you already have as a source: numbered rows, each a dict of arrays.

    `loader` and the other functions call this on their input. Call it yourself to look at a row, or
    to pass these options.

    Args:
        data: Data in memory, or the name of files. In memory, it may be a dict or a tuple of
            arrays, a list of rows, a `datasets.Dataset`, an Arrow table, a data frame, a map-style
            torch `Dataset` or a Grain source. Files may be Parquet, Arrow, `.npz`, ArrayRecord or
            WebDataset, named by a path, a folder, a glob or a list. A `save_to_disk` folder opens
            too, as does a folder of images with a subfolder for each class.
        columns: The keys to keep or, if the rows are tuples, a name for each item. The items of a
            pair are named `input` and `target` by default.
        size: Resizes encoded images while decoding them, to `(height, width)` or to a square.
        mode: How to decode images: as `"RGB"` (the default), `"L"` or `"RGBA"`. `"stored"` keeps
            the file's values, as a segmentation mask needs, and `"bytes"` does not decode. A dict
            gives each column its own mode.
        classes: For a folder of images, the class names in the order of their labels. Give a
            validation folder the `classes` of the training source.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.

    Returns:
        A `Source` of the data's rows.

    >>> as_source((np.eye(3), [7, 8, 9]))[1]
    {'input': array([0., 1., 0.]), 'target': array(8)}
    """
    options = SourceOptions.checked(columns, size, mode, classes, access_with(storage_options))
    if names_data_files(data):
        return open_paths(data, options)
    if classes is not None:
        raise DataError("classes is for a folder of images. Give its path as the data.")
    return _open(data, options)


def _open(data: Any, options: SourceOptions) -> BaseSource:
    if isinstance(data, BaseSource):
        if options.size or options.mode:
            raise DataError("The data is a source already. Give size and mode where it is opened.")
        return (
            data
            if options.columns is None
            else ChosenColumns(data, options.chosen(list(data.read([])), "The source"))
        )
    if hint := getattr(data, "not_a_source", None):
        raise DataError(hint)
    # Whoever holds an object of these libraries has imported them.
    datasets, torch = sys.modules.get("datasets"), sys.modules.get("torch.utils.data")
    if datasets and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise DataError(f"The data has the splits {list(data)}. Give one, as in data['train'].")
    if datasets and isinstance(data, datasets.Dataset):
        return open_dataset(data, options)
    if torch and isinstance(data, torch.DataLoader):
        raise DataError(
            "A DataLoader is not a source. Give its dataset, and its collate_fn as collate."
        )
    if torch and (tensors := _open_tensors(data, options, torch)) is not None:
        return tensors
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.Series):
        data = data.tolist() if data.dtype == object else data.to_numpy()  # By place, not by label.
    if is_frame(data):
        return open_frame(data, options)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return open_arrays({name: data[name] for name in data.dtype.names}, options)
    if _is_one_array(data):
        return open_arrays((data,), options)
    if isinstance(data, Mapping) or (
        isinstance(data, tuple) and data and not isinstance(data[0], Mapping)
    ):
        return open_arrays(data, options)
    is_stream = (torch and isinstance(data, torch.IterableDataset)) or (
        datasets and isinstance(data, datasets.IterableDataset)
    )
    if (
        is_stream
        or not (hasattr(data, "__len__") and hasattr(data, "__getitem__"))
        or isinstance(data, bytes)
    ):
        raise _no_source(data)
    return BatchedSource(data, options) if isinstance(data, Source) else ObjectSource(data, options)


def _is_one_array(data: Any) -> bool:
    jax = sys.modules.get("jax")
    is_numeric = isinstance(data, np.ndarray) and not data.dtype.hasobject
    return is_numeric or is_tensor(data) or bool(jax and isinstance(data, jax.Array))


def _open_tensors(data: Any, options: SourceOptions, torch: Any) -> BaseSource | None:
    """A `TensorDataset`, or a `Subset` of one as `random_split` makes, is read as arrays."""
    if type(data) is torch.TensorDataset:
        is_named = options.columns or len(data.tensors) <= 2
        return TensorSource(data, options) if is_named else ObjectSource(data, options)
    if (
        type(data) is torch.Subset
        and (whole := _open_tensors(data.dataset, options, torch)) is not None
    ):
        return SelectedRows.at(whole, checked_indices(as_array(data.indices), len(whole)))
    return None


def _no_source(data: Any) -> DataError:
    kind = type(data).__name__
    if not isinstance(data, Iterable) or isinstance(data, bytes | Set):
        return DataError(
            f"A {kind} is not a source. Give numbered rows, as `as_source` lists them."
        )
    return DataError(
        f"A {kind} is a stream, and not a source: it has no row numbers to shuffle by or to resume "
        "at. Store its rows, as dicts, and then give the folder:\n"
        'datasets.Dataset.from_list(list(stream)).save_to_disk("rows")\n'
        "For more than fits in memory, use datasets.Dataset.from_generator in place of from_list."
    )
