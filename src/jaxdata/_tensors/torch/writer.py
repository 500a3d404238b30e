"""Writes a state dict as `torch.save` would, without torch."""

import math
import pickle
import struct
import zipfile
from collections.abc import Hashable, Mapping
from typing import BinaryIO

from jaxdata._tensors.dtypes import DTYPES, STORAGE_DTYPES
from jaxdata._tensors.lazy import Lazy, bytes_in_order
from jaxdata.errors import DataError

_ALIGNMENT = 64  # So that `torch.load(mmap=True)` gets aligned tensors.
_HEADER_BYTES = 30 + 20 + 4  # The entry's header, its zip64 field, and our field's own header.


def write(tensors: Mapping[str, Lazy], stream: BinaryIO) -> None:
    storages: dict[Hashable, tuple[str, Lazy]] = {}
    items = []
    for name, tensor in tensors.items():
        if tensor.dtype.name not in DTYPES:
            raise DataError(f"torch has no dtype {tensor.dtype}, which {name!r} has. Cast it.")
        key, _ = storages.setdefault(tensor.identity, (str(len(storages)), tensor))
        items.append(_text(name) + _tensor(tensor, key))
    state = b"\x80\x02" + pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS
    with zipfile.ZipFile(stream, "w") as archive:
        small = {"data.pkl": state + pickle.STOP, "byteorder": b"little", "version": b"3\n"}
        for name, data in small.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, tensor in storages.values():
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(stream.tell() + _HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                member.writelines(bytes_in_order(tensor))


def _tensor(tensor: Lazy, key: str) -> bytes:
    """The pickle instructions that rebuild a tensor from the storage `key`."""
    kinds = {name: kind for kind, name in STORAGE_DTYPES.items()}
    if kind := kinds.get(tensor.dtype.name):
        version, storage, count, extra = 2, f"torch.{kind}Storage", math.prod(tensor.shape), []
    else:
        version, storage, count = 3, "torch.storage.UntypedStorage", tensor.nbytes
        extra = [_global(f"torch.{tensor.dtype.name}")]
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
    reference = _tuple(_text("storage"), _global(storage), _text(key), _text("cpu"), _int(count))
    arguments = _tuple(
        reference + pickle.BINPERSID,
        _int(0),
        _tuple(*map(_int, tensor.shape)),
        _tuple(*map(_int, strides)),
        pickle.NEWFALSE,
        _global("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
        *extra,
    )
    return _global(f"torch._utils._rebuild_tensor_v{version}") + arguments + pickle.REDUCE


def _global(name: str) -> bytes:
    module, _, name = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _int(number: int) -> bytes:
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
