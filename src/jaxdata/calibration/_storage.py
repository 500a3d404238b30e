"""The file of a saved set: two arrays and some notes, in the format that its suffix names."""

import contextlib
import io
import json
import os
import zipfile
from typing import Any, BinaryIO

import numpy as np

from jaxdata._files.decoding import COMPRESSIONS, parse_json
from jaxdata._files.file import File
from jaxdata._tensors import npz, safetensors
from jaxdata._tensors.formats import format_named_by
from jaxdata._tensors.lazy import InMemory, Lazy
from jaxdata._tensors.torch import reader as torch_reader
from jaxdata._tensors.torch import writer as torch_writer
from jaxdata._text.records.formats.table import format_of, is_source
from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, check_version, damage_on, expect, validated
from jaxdata.errors import DataError, warn

FORMAT, VERSION = "jaxdata calibration set", 1
KIND = "a calibration set"

_KEYS = "input_ids", "attention_mask"
_ZIP_START = b"PK\x03\x04"
_NPZ_NOTES = "jaxdata"
_TORCH_NOTES = "archive/jaxdata.json"  # torch passes over it, so `torch.load` gives just the rows.
_OTHER_SUFFIXES = {
    *COMPRESSIONS,
    *(".npy", ".msgpack", ".pkl", ".pickle", ".arrow", ".feather", ".h5", ".hdf5", ".gguf"),
    *(".zip", ".tar", ".tfrecord"),
}


def format_for(path: str) -> str:
    """The format for a new file: torch's or npz if its suffix says so, and else safetensors."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _OTHER_SUFFIXES or format_of(path) or is_source(path):
        warn(
            f"{path} is written as safetensors, though it is named as a {suffix} file, so other "
            "programs may not open it. End the name in .safetensors, .pt or .npz. For Parquet or "
            "JSON, write the set's to_dataset()."
        )
        return "safetensors"
    named = format_named_by(suffix)
    return named.name if named else "safetensors"


def write(
    format: str, rows: dict[str, np.ndarray], notes: dict[str, str], stream: BinaryIO
) -> None:
    notes = {"content": FORMAT, "version": str(VERSION), **notes}
    arrays = {key: InMemory(value) for key, value in rows.items()}
    text = json.dumps(notes).encode()
    # The same limit holds for every format, with room for the header's other entries.
    if len(text) > (most := limits.LARGEST_SAFETENSORS_HEADER - 1024):
        raise DataError(
            f"The recipe and the texts take {len(text):,} bytes, and a file holds {most:,}. Save "
            "the set without its texts."
        )
    if format == "safetensors":
        safetensors.write(arrays, stream, notes)
    elif format == "npz":
        npz.write(arrays | {_NPZ_NOTES: InMemory(np.frombuffer(text, np.uint8))}, stream)
    else:
        torch_writer.write(arrays, held := io.BytesIO())
        with zipfile.ZipFile(held, "a") as archive:
            archive.writestr(zipfile.ZipInfo(_TORCH_NOTES), text)
        stream.write(held.getbuffer())


def recognizes(file: File) -> bool:
    if not (head := file.head(128)).startswith(_ZIP_START):
        return f'"content": "{FORMAT}"'.encode() in head
    with contextlib.suppress(OSError, *npz.ZIP_ERRORS), file.stream() as stream:
        names = set(zipfile.ZipFile(stream).namelist())
        return _TORCH_NOTES in names or names == {f"{key}.npy" for key in (*_KEYS, _NPZ_NOTES)}
    return False


def read(file: File) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The rows and the notes, for use inside `parsing`. The content tells the format."""
    if file.head(4) != _ZIP_START:
        tensors, notes = safetensors.read_with_notes(file, KIND)
    elif npz.recognizes(file):
        tensors, notes = _read_npz(file)
    else:
        tensors, notes = _read_torch(file)
    if notes.get("content") != FORMAT:
        raise Damaged("it holds other tensors")
    check_version(file.path, notes.get("version"), str(VERSION))
    expect(all(isinstance(tensors.get(key), Lazy) for key in _KEYS), "it lacks its rows")
    rows = {key: tensors[key].read() for key in _KEYS}
    if any(each.dtype != np.int32 or each.ndim != 2 or not each.size for each in rows.values()):
        raise Damaged("it holds no rows of int32")
    expect(len({each.shape for each in rows.values()}) == 1, "it does not match its checksum")
    return rows, notes


def _read_npz(file: File) -> tuple[dict[str, Any], dict[str, Any]]:
    tensors = npz.read(file).tree
    if (text := tensors.get(_NPZ_NOTES)) is None:
        return tensors, {}
    return tensors, parse_json(text.read().tobytes(), dict[str, Any])


def _read_torch(file: File) -> tuple[dict[str, Any], dict[str, Any]]:
    with damage_on(OSError, *npz.ZIP_ERRORS), file.stream() as stream:
        archive = zipfile.ZipFile(stream)
        if _TORCH_NOTES not in archive.namelist():
            return {}, {}
        entry = archive.getinfo(_TORCH_NOTES)
        expect(entry.compress_type == zipfile.ZIP_STORED, "its notes are compressed")
        text = archive.read(entry)
    return validated(torch_reader.load_torch(file), dict[str, Any]), parse_json(
        text, dict[str, Any]
    )
