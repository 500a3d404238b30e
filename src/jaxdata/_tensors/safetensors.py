"""safetensors: a header's length, the header in JSON, and the tensors' bytes."""

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any, BinaryIO, TypedDict

from jaxdata._files.decoding import parse_json
from jaxdata._files.file import File
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import InFile, Lazy, bytes_in_order
from jaxdata._tensors.narrow import Float4, Unreadable
from jaxdata._tensors.state_dict import Saved
from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, Truncated, Unsupported, parsing, validated
from jaxdata.errors import DataError

_CODES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_NARROW_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_ORDER_NOTE = "jaxdata.order"
"""Marks a file whose bytes we reordered for alignment. Its header has the original order."""


class _TensorHeader(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def recognizes(file: File) -> bool:
    return file.name.endswith(".safetensors") or file.head(10)[8:] == b'{"'


def read(file: File) -> Saved:
    return Saved(read_with_notes(file, "a safetensors file")[0])


def read_with_notes(file: File, kind: str) -> tuple[dict[str, Lazy], dict[str, Any]]:
    """The tensors, and the header's metadata. `kind` is what an error says the file should be."""
    length = int.from_bytes(file.head(8), "little")
    with parsing(file.path, kind):
        if length > min(limits.LARGEST_SAFETENSORS_HEADER, file.size - 8):
            raise Truncated
        header = parse_json(file.read(8, length), dict[str, Any])
        notes = validated(header.pop("__metadata__", None), dict[str, Any] | None) or {}
        entries = validated(header, dict[str, _TensorHeader])
        tensors: dict[str, Lazy] = {}
        position = 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            tensors[name], size = _tensor(file, 8 + length + position, name, entry)
            if entry["data_offsets"] != (position, position := position + size):
                raise Damaged(f"the bytes of {name!r} do not fit its shape")
        if 8 + length + position != file.size:
            raise Damaged(f"it should have {8 + length + position:,} bytes, not {file.size:,}")
    if notes.pop(_ORDER_NOTE, None) == "header":
        tensors = {name: tensors[name] for name in entries}
    return tensors, notes


def _tensor(file: File, start: int, name: str, entry: _TensorHeader) -> tuple[Lazy, int]:
    """The tensor, and how many bytes it has in the file."""
    code, shape = entry["dtype"], limits.checked_shape(entry["shape"])
    if code in _CODES:
        tensor = InFile(file, start, DTYPES[_CODES[code]], shape)
        return tensor, tensor.nbytes
    if code not in _NARROW_BITS:
        raise Unsupported(f"{name!r} of dtype {code[:20]!r}", "Save it in another dtype.")
    size = math.prod(shape) * _NARROW_BITS[code] // 8
    if code == "F4" and shape and shape[-1] % 2 == 0:
        return Float4(InFile(file, start, DTYPES["uint8"], (*shape[:-1], shape[-1] // 2))), size
    return Unreadable(file.path, shape, code), size


def write(
    tensors: Mapping[str, Lazy], stream: BinaryIO, notes: Mapping[str, str] | None = None
) -> None:
    codes = {name: code for code, name in _CODES.items()}
    starts, metadata = _starts(tensors), {"format": "pt", **(notes or {})}
    if any(starts[name] % tensor.dtype.itemsize for name, tensor in tensors.items()):
        # The format allows no gaps, so only the order can align them: the widest go first.
        starts = _starts(dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)))
        metadata[_ORDER_NOTE] = "header"
    header: dict[str, object] = {"__metadata__": metadata}
    for name, tensor in tensors.items():
        if tensor.dtype.name not in codes or name in header:
            raise DataError(f"safetensors cannot hold {name!r} as {tensor.dtype}. Write a .pt.")
        offsets = [starts[name], starts[name] + tensor.nbytes]
        code = codes[tensor.dtype.name]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in starts:
        stream.writelines(bytes_in_order(tensors[name]))


def _starts(tensors: Mapping[str, Lazy]) -> dict[str, int]:
    ends = itertools.accumulate((tensor.nbytes for tensor in tensors.values()), initial=0)
    return dict(zip(tensors, ends, strict=False))
