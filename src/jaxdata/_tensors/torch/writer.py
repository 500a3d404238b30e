"""Writes a state dict as `torch.save` would, without torch."""

import itertools
import math
import pickle
import struct
import zipfile
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import BinaryIO, TypeAlias

from jaxdata._tensors.dtypes import DTYPES, STORAGE_DTYPES
from jaxdata._tensors.lazy import Lazy, bytes_in_order
from jaxdata.errors import DataError

_ALIGNMENT = 64  # So that `torch.load(mmap=True)` gets aligned tensors.
_HEADER_BYTES = 30 + 20 + 4  # The entry's header, its zip64 field, and our field's own header.


Contents: TypeAlias = dict[str, Iterable[bytes | bytearray | memoryview]]
"""The bytes of each storage, by its key."""


def write(tensors: Mapping[str, Lazy], stream: BinaryIO) -> None:
    state, storages = pickled_tensors(tensors)
    write_archive(b"\x80\x02" + state + pickle.STOP, storages, stream)


def pickled_tensors(
    tensors: Mapping[str, Lazy], taken: Container[str] = ()
) -> tuple[bytes, Contents]:
    """The instructions that build a dict of the tensors, and storages with keys not `taken`."""
    free = (key for key in map(str, itertools.count()) if key not in taken)
    keys: dict[Hashable, str] = {}
    storages: Contents = {}
    items = []
    for name, tensor in tensors.items():
        if tensor.dtype.name not in DTYPES:
            raise DataError(f"torch has no dtype {tensor.dtype}, which {name!r} has. Cast it.")
        if tensor.identity not in keys:
            keys[tensor.identity] = key = next(free)
            storages[key] = bytes_in_order(tensor)
        items.append(_text(name) + _tensor(tensor, keys[tensor.identity]))
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS, storages


def write_archive(pickled: bytes, storages: Contents, stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, content in storages.items():
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(stream.tell() + _HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                member.writelines(content)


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
