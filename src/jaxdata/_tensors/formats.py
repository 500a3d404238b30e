"""The table of checkpoint formats. A new format is one module, and one entry here."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import BinaryIO

from jaxdata._files.file import File
from jaxdata._tensors import distributed, npz, safetensors
from jaxdata._tensors.flax import msgpack as flax_msgpack
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.orbax import reader as orbax_reader
from jaxdata._tensors.state_dict import Saved
from jaxdata._tensors.torch import reader as torch_reader
from jaxdata._tensors.torch import writer as torch_writer
from jaxdata._util.parsing import Unsupported, parsing


@dataclasses.dataclass(frozen=True)
class CheckpointFormat:
    """A format is a folder with a `marker`, or else a single file."""

    name: str
    """The name that `Checkpoint.format` reports."""
    read: Callable[[File], Saved]
    marker: str | None = None
    """The file that a folder of this format always has, and at which reading starts."""
    parts: re.Pattern[str] | None = None
    """Matches the files at which reading can start, in a folder with no marker."""
    suffixes: tuple[str, ...] = ()
    """Used to find its files in a folder, and to choose the format of a new file."""
    recognizes: Callable[[File], bool] = lambda _: False
    """Whether a file has this format, whatever its name."""
    write: Callable[[Mapping[str, Lazy], BinaryIO], None] | None = None
    is_shared: bool = False
    """Whether data sets use this suffix too, so that a name does not prove it is a checkpoint."""
    hub_globs: tuple[str, ...] = ()
    """The files to prefer if a hub repository has several, and none has a standard name."""


FORMATS = (
    CheckpointFormat(
        "orbax",
        orbax_reader.read,
        marker=orbax_reader.MARKER,
        parts=re.compile(orbax_reader.STEP_MARKER),
    ),
    CheckpointFormat(
        "torch.distributed", distributed.read, marker=".metadata", parts=distributed.PARTS
    ),
    CheckpointFormat(
        "safetensors",
        safetensors.read,
        suffixes=(".safetensors",),
        recognizes=safetensors.recognizes,
        write=safetensors.write,
        hub_globs=("*.safetensors*",),
    ),
    CheckpointFormat(
        "npz",
        npz.read,
        suffixes=(".npz",),
        recognizes=npz.recognizes,
        write=npz.write,
        is_shared=True,
    ),
    CheckpointFormat(
        "torch",
        torch_reader.read,
        suffixes=(".pt", ".pth", ".bin", ".ckpt"),
        recognizes=torch_reader.recognizes,
        write=torch_writer.write,
        hub_globs=("*.pt*",),
    ),
    CheckpointFormat(
        "msgpack",
        flax_msgpack.read,
        suffixes=(".msgpack",),
        recognizes=flax_msgpack.recognizes,
        is_shared=True,
    ),
)
"""If a file's suffix does not settle its format, these are tried in this order."""

FILE_SUFFIXES = tuple(suffix for each in FORMATS if not each.is_shared for suffix in each.suffixes)
"""The suffixes of single-file checkpoints: `.safetensors`, `.pt`, `.pth`, `.bin` and `.ckpt`.

`.npz` and `.msgpack` are not included, because data sets use those too.
"""
SHARED_SUFFIXES = tuple(suffix for each in FORMATS if each.is_shared for suffix in each.suffixes)
MARKERS = tuple(each.marker for each in FORMATS if each.marker)
INDEX_SUFFIX = ".index.json"

_OTHER_FORMATS: dict[bytes | str, str] = {
    b"GGUF": "a GGUF model",
    b"\x89HDF": "HDF5, such as Keras weights",
    b"\x93NUMPY": "a single NumPy array",
    b"\x1f\x8b": "gzip-compressed data",
    b"\x28\xb5\x2f\xfd": "zstd-compressed data",
    **{bytes([0x80, protocol]): "a plain pickle" for protocol in (2, 3, 4, 5)},
    ".onnx": "an ONNX model",
    ".tflite": "a TensorFlow Lite model",
}
"""Formats that we do not read, by first bytes or suffix, so that an error can name them."""


def format_of(file: File) -> CheckpointFormat:
    if whole := format_of_parts(file.name):
        return whole
    named = format_named_by(file.name)
    for each in sorted(FORMATS, key=lambda each: each is not named):
        if file.name == each.marker or each.recognizes(file):
            return each
    head, names = file.head(8), ", ".join(each.name for each in FORMATS)
    with parsing(file.path, "a checkpoint"):
        for sign, other in _OTHER_FORMATS.items():
            if head.startswith(sign) if isinstance(sign, bytes) else file.name.endswith(sign):
                raise Unsupported(other, f"Unpack or convert it to one of: {names}.")
    # torch's files have all kinds of names. The reader will say what is wrong with this one.
    return named or next(each for each in FORMATS if each.name == "torch")


def format_of_parts(name: str) -> CheckpointFormat | None:
    return next((each for each in FORMATS if each.parts and each.parts.fullmatch(name)), None)


def format_named_by(path: str) -> CheckpointFormat | None:
    return next((each for each in FORMATS if path.endswith(each.suffixes)), None)
