"""The finished rows, and the file that holds them with their recipe."""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np

from jaxdata._files.access import access_with
from jaxdata._files.decoding import parse_json
from jaxdata._files.destinations import new_file
from jaxdata._files.find import find_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata._tensors import safetensors
from jaxdata._tensors.lazy import InMemory
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.parsing import Damaged, check_version, expect, parsing, validated
from jaxdata.errors import DataError

FORMAT, VERSION = "jaxdata calibration set", 1


class _RecipePart(TypedDict):
    data: str | list[str] | None
    options: dict[str, Any]
    rows: int
    documents: int
    cut: int
    dropped: dict[str, int]


class _SavedRecipe(TypedDict):
    """What a loaded set and its description rely on. `rebuild` checks the options for itself."""

    data: list[_RecipePart]
    tokenizer: str
    num_samples: int
    length: int
    seed: int | None
    strategy: str
    pad_id: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    checksum: str
    text_checksum: str


class CalibrationSet(BaseSource):
    """A source of int32 `input_ids` and `attention_mask`.

    Attributes:
        recipe: Plain values that say how the rows were made, for citing and for `rebuild`.
    """

    def __init__(self, rows: Arrays, recipe: dict[str, Any]) -> None:
        zeros = np.zeros_like(rows["input_ids"][0])
        blank = {"input_ids": zeros + np.int32(recipe["pad_id"]), "attention_mask": zeros}
        super().__init__(len(rows["input_ids"]), blank)
        self._rows = rows
        self.recipe = recipe

    @functools.cached_property
    def checksum(self) -> str:
        """SHA-256 of `input_ids`, as little-endian int32."""
        return checksum_of(self._rows["input_ids"])

    @property
    def text_checksum(self) -> str:
        """SHA-256 of the cleaned documents that were used, joined."""
        return self.recipe["text_checksum"]

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        return ({key: rows[batch] for key, rows in self._rows.items()} for batch in indices)

    def _identity(self) -> tuple[object, ...]:
        return "calibration", self.checksum, self._rows["attention_mask"]

    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """One safetensors file, whatever its name, with the recipe in its header."""
        recipe = json.dumps(self.recipe)
        notes = {"content": FORMAT, "version": str(VERSION), "recipe": recipe}
        notes["fingerprint"] = fingerprint(self.fingerprint, recipe)
        access = access_with(storage_options)
        with new_file(as_path(path), overwrite=overwrite, access=access) as stream:
            safetensors.write({k: InMemory(v) for k, v in self._rows.items()}, stream, notes)


def checksum_of(input_ids: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(input_ids, "<i4").data).hexdigest()


def is_saved_set(path: PathLike) -> bool:
    """Whether `CalibrationSet.save` wrote this file."""
    file = find_file(as_path(path))
    return file is not None and f'"content": "{FORMAT}"'.encode() in file.head(128)


def load(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> CalibrationSet:
    """Opens a saved set, and checks that it is whole. Needs no network and no tokenizer."""
    if (file := find_file(as_path(path), access_with(storage_options))) is None:
        raise DataError(f"{path} does not exist. Give the file that save or build wrote.")
    with parsing(file.path, "a calibration set"):
        tensors, notes = safetensors.read_with_notes(file, "a calibration set")
        if notes.get("content") != FORMAT:
            raise Damaged("it holds other tensors")
        check_version(file.path, notes.get("version"), str(VERSION))
        expect(tensors.keys() >= {"input_ids", "attention_mask"}, "it lacks its rows")
        expect(isinstance(notes.get("recipe"), str), "it has no recipe")
        rows = {key: tensors[key].read() for key in ("input_ids", "attention_mask")}
        if any(each.dtype != np.int32 or each.ndim != 2 or not each.size for each in rows.values()):
            raise Damaged("it holds no rows of int32")
        recipe = parse_json(notes["recipe"])
        validated(recipe, _SavedRecipe)
        saved = CalibrationSet(rows, recipe)
        forms = {(each.dtype, each.shape) for each in rows.values()}
        whole = fingerprint(saved.fingerprint, notes["recipe"]) == notes.get("fingerprint")
        if not whole or len(forms) > 1:
            raise Damaged("it does not match its checksum")
    return saved
