"""safetensors: a header's length, the header in JSON, and the tensors' bytes."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO, TypedDict

from jaxdata._files.decoding import parse_json
from jaxdata._files.file import File
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import InFile, Lazy, bytes_in_order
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
            if entry["dtype"] not in _CODES:
                feature = f"{name!r} of dtype {entry['dtype'][:20]!r}"
                raise Unsupported(feature, "Save it in a dtype of at least 8 bits.")
            dtype, shape = DTYPES[_CODES[entry["dtype"]]], limits.checked_shape(entry["shape"])
            tensors[name] = InFile(file, 8 + length + position, dtype, shape)
            if entry["data_offsets"] != (position, position := position + tensors[name].nbytes):
                raise Damaged(f"the bytes of {name!r} do not fit its shape")
        if 8 + length + position != file.size:
            raise Damaged(f"it should have {8 + length + position:,} bytes, not {file.size:,}")
    return tensors, notes


def write(
    tensors: Mapping[str, Lazy], stream: BinaryIO, notes: Mapping[str, str] | None = None
) -> None:
    codes = {name: code for code, name in _CODES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(notes or {})}}
    position = 0
    for name, tensor in tensors.items():
        if tensor.dtype.name not in codes or name in header:
            raise DataError(f"safetensors cannot hold {name!r} as {tensor.dtype}. Write a .pt.")
        offsets = [position, position := position + tensor.nbytes]
        code = codes[tensor.dtype.name]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for tensor in tensors.values():
        stream.writelines(bytes_in_order(tensor))
