"""The finished rows, with their recipe and the texts that they were made of."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, NotRequired, SupportsIndex, TypedDict, overload

import msgspec
import numpy as np

from jaxdata._files.access import access_with, is_url
from jaxdata._files.decoding import parse_json, read_json
from jaxdata._files.destinations import new_file
from jaxdata._files.find import find_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._loading.source import Arrays, BaseSource, checked_indices
from jaxdata._util import limits
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.parsing import expect, parsing, validated
from jaxdata.calibration import _parts, _storage
from jaxdata.calibration._locating import best_folder, sample_of_files
from jaxdata.errors import DataError, require

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class _RecipePart(TypedDict):
    data: str | list[str] | None
    options: dict[str, Any]
    rows: _Count
    documents: int
    cut: int
    dropped: dict[str, int]
    padding: NotRequired[float]


class _SavedRecipe(TypedDict):
    """What a loaded set and its description rely on. `rebuild` checks the options for itself."""

    data: list[_RecipePart]
    tokenizer: str
    num_samples: int
    length: int
    seed: int | None
    strategy: str
    pad_id: _Count
    checksum: str
    text_checksum: str
    padding: NotRequired[float]
    selected: NotRequired[list[_Count]]
    folder: NotRequired[str]
    folder_from_file: NotRequired[str]
    sample_of_files: NotRequired[str]


class SampledTexts(NamedTuple):
    texts: list[str]
    of_rows: list[list[int]]
    """For each row, the indices of the texts that its tokens come from."""


class CalibrationSet(BaseSource):
    """Rows of tokens for calibrating a quantizer, as `build` and `load` return them.

    It is a source for `jaxdata.loader`, whose rows have int32 `input_ids` and `attention_mask`.
    `rows[3]` gives one row, and `rows["input_ids"]` gives that whole array. A slice, a list of row
    numbers or a boolean mask gives a smaller set, which can also be saved and rebuilt.

    Attributes:
        recipe: A dict of plain values that says how the rows were made. Cite it, or give it to
            `rebuild`.
    """

    def __init__(
        self, rows: Arrays, recipe: dict[str, Any], texts: SampledTexts | None = None
    ) -> None:
        zeros = np.zeros(rows["input_ids"].shape[1:], np.int32)
        blank = {"input_ids": zeros + np.int32(recipe["pad_id"]), "attention_mask": zeros}
        super().__init__(len(rows["input_ids"]), blank)
        self._rows = rows
        self._texts = texts
        self.recipe = recipe

    @property
    def input_ids(self) -> np.ndarray:
        """The tokens, as int32 `[rows, length]`. It is read-only, so the checksum stays valid."""
        return self["input_ids"]

    @property
    def attention_mask(self) -> np.ndarray:
        """A read-only int32 array of `[rows, length]`, which is 1 on tokens and 0 on padding."""
        return self["attention_mask"]

    @property
    def padding(self) -> float:
        """The share of all positions that are padding."""
        return padding_of(self.attention_mask)

    @property
    def parts(self) -> np.ndarray:
        """For each row, the index of its data set in the mixture and in `recipe["data"]`."""
        whole = np.array(_parts.interleaved([part["rows"] for part in self.recipe["data"]]))
        return whole[self.recipe.get("selected", slice(None))]

    @property
    def texts(self) -> list[str]:
        """The whole cleaned documents from which the rows were taken, in the order of the rows.

        A loaded set has them only if it was saved with `texts=True`.
        """
        texts, of_rows = self._sampled()
        return [texts[number] for number in dict.fromkeys(itertools.chain(*of_rows))]

    @functools.cached_property
    def checksum(self) -> str:
        """The SHA-256 of `input_ids` as little-endian int32, in hexadecimal."""
        return checksum_of(self._rows["input_ids"])

    @property
    def text_checksum(self) -> str:
        """The SHA-256 of the cleaned documents that were used, joined together.

        A slice keeps the checksum of the whole set.
        """
        return self.recipe["text_checksum"]

    @overload
    def __getitem__(self, index: str) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> "CalibrationSet": ...
    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            (view := self._rows[index].view()).flags.writeable = False
            return view
        if isinstance(index, tuple):
            raise IndexError("A set takes one index. For columns, index its input_ids.")
        if not isinstance(index, slice) and not np.ndim(index):
            return super().__getitem__(index)
        if isinstance(index, slice):
            return self._selection(np.arange(len(self))[index])
        if (index := np.asarray(index)).dtype == bool:
            index = np.arange(len(self))[index]
        return self._selection(checked_indices(index, len(self)))

    def _selection(self, indices: np.ndarray) -> "CalibrationSet":
        rows = {key: value[indices] for key, value in self._rows.items()}
        earlier = self.recipe.get("selected", range(len(self)))
        recipe = self.recipe | {
            "selected": [earlier[i] for i in indices.tolist()],
            "checksum": checksum_of(rows["input_ids"]),
            "padding": padding_of(rows["attention_mask"]),
        }
        texts = self._texts
        if texts is not None:  # Keep only these rows' texts, so a saved slice leaks no others.
            of_rows = [texts.of_rows[i] for i in indices.tolist()]
            new = {old: n for n, old in enumerate(dict.fromkeys(itertools.chain(*of_rows)))}
            of_rows = [[new[old] for old in row] for row in of_rows]
            texts = SampledTexts([texts.texts[old] for old in new], of_rows)
        return CalibrationSet(rows, recipe, texts)

    def to_dataset(self, *, padding: bool = True) -> Any:
        """Returns `input_ids` and `attention_mask` as a `datasets.Dataset`, for llm-compressor.

        Args:
            padding: Whether to keep the padding. With False, each row ends at its last real token,
                which suits a quantizer that ignores the mask.
        """
        datasets = require("datasets", "hf", "to_dataset")
        arrow = require("pyarrow", "hf", "to_dataset")
        kept = np.ones(self.input_ids.shape, bool) if padding else self.attention_mask != 0
        offsets = np.concatenate([[0], kept.sum(axis=1).cumsum()]).astype(np.int32)
        columns = {k: arrow.ListArray.from_arrays(offsets, v[kept]) for k, v in self._rows.items()}
        return datasets.Dataset(arrow.table(columns))

    def _sampled(self) -> SampledTexts:
        if self._texts is None:
            raise DataError(
                "This set was saved without its texts. calibration.rebuild(rows.recipe) draws them "
                "again, and save(path, texts=True) (--texts) keeps them."
            )
        return self._texts

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return ({key: rows[batch] for key, rows in self._rows.items()} for batch in indices)

    def _identity(self) -> tuple[object, ...]:
        return "calibration", self.checksum, self._rows["attention_mask"]

    def save(
        self,
        path: PathLike,
        *,
        texts: bool = False,
        overwrite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes the rows and the recipe to one file, which `load` opens.

        Args:
            path: The file to write. `.pt`, `.pth`, `.bin` and `.ckpt` give a torch file, `.npz`
                gives NumPy's, and any other name gives safetensors. The suffix of another format,
                such as `.json`, gives a warning.
            texts: Whether to save the sampled documents too. They are saved whole, including the
                parts that are in no row.
            overwrite: Whether to replace the file if it exists.
            storage_options: Options for fsspec, such as credentials, if `path` is a URL.
        """
        format = _storage.format_for(path := as_path(path))
        if not len(self):
            raise DataError(f"This slice has no rows, so {path} is not written. Check its bounds.")
        recipe = dict(self.recipe)
        # A saved set is shared, so it does not keep the absolute path, with the user's name in it.
        if (folder := recipe.pop("folder", None)) is not None:
            recipe["sample_of_files"] = sample_of_files(recipe, folder)
            if not is_url(path):
                recipe["folder_from_file"] = os.path.relpath(folder, _folder_of(path))
        notes = {"recipe": json.dumps(recipe)}
        notes["fingerprint"] = fingerprint(self.fingerprint, notes["recipe"])
        if texts:
            notes["texts"] = json.dumps(self._sampled())
            notes["texts_fingerprint"] = fingerprint(self.fingerprint, notes["texts"])
        with new_file(path, overwrite=overwrite, access=access_with(storage_options)) as stream:
            _storage.write(format, self._rows, notes, stream)


def checksum_of(input_ids: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(input_ids, "<i4").ravel().data).hexdigest()


def padding_of(mask: np.ndarray) -> float:
    return (mask.size - int(np.count_nonzero(mask))) / max(mask.size, 1)


def _folder_of(path: str) -> str:
    return os.path.dirname(os.path.realpath(path))


def is_saved_set(path: PathLike) -> bool:
    """Returns whether `path` is a file that `CalibrationSet.save` wrote."""
    file = find_file(as_path(path))
    return file is not None and _storage.recognizes(file)


def load(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> CalibrationSet:
    """Opens a saved calibration set. It needs neither the tokenizer nor the original data.

    Args:
        path: A file that `CalibrationSet.save` wrote, in any of its formats. A damaged file is an
            error.
        storage_options: Options for fsspec, such as credentials, if `path` is a URL.

    Returns:
        The `CalibrationSet`, with its recipe.
    """
    if (file := find_file(as_path(path), access_with(storage_options))) is None:
        raise DataError(f"{path} does not exist. Give the file that save or build wrote.")
    with parsing(file.path, _storage.KIND):
        rows, notes = _storage.read(file)
        expect(isinstance(notes.get("recipe"), str), "it has no recipe")
        recipe = parse_json(notes["recipe"])
        validated(recipe, _SavedRecipe)
        saved = CalibrationSet(rows, recipe)
        whole = fingerprint(saved.fingerprint, notes["recipe"]) == notes.get("fingerprint")
        expect(whole, "it does not match its checksum")
        total = sum(part["rows"] for part in recipe["data"])
        chosen = recipe.get("selected", range(total))
        fits = total <= limits.MOST_CALIBRATION_ROWS and len(chosen) == len(saved)
        expect(fits and max(chosen) < total, "its recipe is not that of its rows")
        if notes.keys() & {"texts", "texts_fingerprint"}:
            saved._texts = _stored_texts(notes, saved)
    relative, sample = recipe.pop("folder_from_file", None), recipe.pop("sample_of_files", None)
    # The set may have been moved, with its data or without it.
    folders = [recipe.get("folder"), sample and os.curdir]
    if relative is not None and not file.is_remote:
        folders.insert(0, os.path.join(_folder_of(file.path), relative))
    if folder := best_folder(recipe, list(filter(None, folders)), sample):
        recipe["folder"] = folder
    return saved


def read_recipe(path: PathLike) -> dict[str, Any]:
    """Reads a recipe, to give to `rebuild`.

    Args:
        path: A saved set, or a `.json` file with a recipe.

    Returns:
        The recipe as a dict. If it has relative paths, its `folder` is where they are found now.
    """
    path = as_path(path)
    if not (file := find_file(path)) or is_saved_set(path) or not path.lower().endswith(".json"):
        recipe = load(path).recipe
    else:
        with parsing(path, "a recipe"):
            recipe = read_json(file, dict[str, Any])
    # An older recipe has no folder, and one from another machine has one that is not here.
    folders = [recipe.get("folder"), os.curdir, None if is_url(path) else _folder_of(path)]
    folder = best_folder(recipe, [each for each in folders if isinstance(each, str)])
    return recipe | {"folder": folder} if folder else recipe


def _stored_texts(notes: dict[str, Any], saved: CalibrationSet) -> SampledTexts:
    whole = fingerprint(saved.fingerprint, notes.get("texts")) == notes.get("texts_fingerprint")
    expect(whole and isinstance(notes.get("texts"), str), "its texts do not match their checksum")
    texts, of_rows = parse_json(notes["texts"], tuple[list[str], list[list[_Count]]])
    fits = len(of_rows) == len(saved) and max(itertools.chain([0], *of_rows)) < len(texts)
    expect(fits, "its texts are not those of its rows")
    return SampledTexts(texts, of_rows)
