"""Reads pickles without running anything in them.

A pickle can only call what `find_class` hands it, and ours hands out nothing but the inert
stand-ins of an allow-list. Not even NumPy's classes are on it: `np.ndarray` and `np.dtype` can be
told to treat any bytes as pointers to objects.
"""

import bz2
import contextlib
import functools
import io
import lzma
import math
import pickle
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage import limits
from jaxdata.storage.files import File

AllowList: TypeAlias = Mapping[str, object]
"""What stands in for each `module.name`."""

_FLAT_KEYS = frozenset({str, int})


class Record:
    """A stand-in for an object: it only keeps the arguments, state and items that it is given."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.items = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> "Record":
        return Record(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self[len(self.items)] = value

    add = append


class _Unsupported(Exception):
    """A sound file holds something that is not read."""


class _Dtype(Record):
    def resolve(self) -> np.dtype:
        code, order = self.arguments[0], self.state[1]
        if not re.fullmatch(r"[<>|=][biufcSU][0-9]{1,6}", order + code):
            raise _Unsupported(f"an array of dtype {code[:20]!r}")
        return np.dtype(order + code)


class LazyArray:
    """An array in a pickle."""

    def array(self) -> np.ndarray:
        raise NotImplementedError


class _PickledArray(Record, LazyArray):
    def array(self) -> np.ndarray:
        shape, dtype, fortran_order, data = self.state[-4:]
        return _from_buffer(data, dtype, shape, "F" if fortran_order else "C")


class _JoblibArray(Record):
    """A header, which the array's bytes follow outside the pickle's own grammar."""


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.resolve()).reshape(shape, order=order)


def _scalar(dtype: _Dtype, data: bytes) -> object:
    try:
        return np.frombuffer(data, dtype.resolve(), 1)[0].item()
    except _Unsupported:  # A date, say.
        return Record()


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    """How the older protocols spell bytes."""
    return text.encode("latin1")


def checked_keys(keys: Sequence[Any]) -> Sequence[Any]:
    """Hashing or printing a tuple visits all within it: past the C stack's end, or for ever."""
    if not _FLAT_KEYS.issuperset(map(type, keys)):
        for key in keys:
            parts = [key]
            for part in parts:
                if isinstance(part, tuple | frozenset):
                    parts += part
                if len(parts) > limits.MOST_KEY_PARTS:
                    raise ValueError(f"a key has more than {limits.MOST_KEY_PARTS} parts")
    return keys


def _dict(items: Any = ()) -> dict[Any, Any]:
    if not items or isinstance(items, dict):
        return dict(items)
    checked_keys([key for key, _ in items])
    return dict(items)


NUMPY: AllowList = {
    "collections.OrderedDict": _dict,
    "_codecs.encode": _latin1,
    "builtins.bytes": _latin1,
    "builtins.set": lambda items=(): set(checked_keys(items)),
    "numpy.ndarray": Record,
    "numpy.dtype": _Dtype,
    "numpy._core.multiarray._reconstruct": _PickledArray,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _from_buffer,
}
_JOBLIB: AllowList = {**NUMPY, "joblib.numpy_pickle.NumpyArrayWrapper": _JoblibArray}
_lzma = functools.partial(lzma.LZMADecompressor, memlimit=limits.LARGEST_DICTIONARY)
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x78": zlib.decompressobj,
    b"\x1f\x8b": functools.partial(zlib.decompressobj, wbits=31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": _lzma,
    b"\x5d\0\0": _lzma,
}


def _unknown(_: object) -> None:
    raise ValueError("it has an unknown instruction")


def _hashing(code: bytes, keys: slice) -> Callable[[Any], None]:
    """The stock instruction, after a look at the part of the stack that it hashes."""
    stock = pickle._Unpickler.dispatch[code[0]]

    def instruction(unpickler: Any) -> None:
        checked_keys(unpickler.stack[keys])
        stock(unpickler)

    return instruction


class Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, because single instructions of it can be replaced."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(
        self, stream: Any, path: str, allowed: AllowList, *, tolerant: bool = False
    ) -> None:
        """A name that is not allowed is an error; or, if `tolerant`, an inert `Record`."""
        super().__init__(stream)
        self._stream = stream
        self._path = path
        self._allowed = allowed
        self._tolerant = tolerant

    def load(self) -> Any:
        """The stock loop, less its framing, which takes a third of the time and is only a hint."""
        read = self.read = self._stream.read
        self.readline, dispatch = self._stream.readline, self.dispatch
        self.stack, self.metastack, self.proto = [], [], 0
        self.append = self.stack.append
        while (code := read(1)) != pickle.STOP:
            if not code:
                raise EOFError
            dispatch.get(code[0], _unknown)(self)
        return self.stack.pop()

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        found = self._allowed.get(f"{module}.{name}")
        return self._stand_in_for(f"{module}.{name}") if found is None else found

    def _stand_in_for(self, name: str) -> Any:
        if self._tolerant:
            return type("Record", (Record,), {"name": name})
        raise DataError(
            f"{self._path} holds a {name[:200]}, and loading that could run code. Save it again "
            "with only arrays, numbers, strings, lists and dicts."
        )

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _JoblibArray):
            self.stack[-1] = self._read_joblib_array(state)
        elif isinstance(target, Record):
            target.state = state
        elif not isinstance(target, dict | set):  # A state dict's attributes are of no use here.
            raise ValueError("it sets attributes on something that has none")

    def _read_joblib_array(self, header: dict[str, Any]) -> np.ndarray:
        if header.get("numpy_array_alignment_bytes"):
            self._stream.read(self._stream.read(1)[0])
        shape, dtype = limits.checked_shape(header["shape"]), header["dtype"]
        data = self._stream.read(math.prod(shape) * dtype.resolve().itemsize)
        return _from_buffer(data, dtype, shape, header["order"])

    def _bytearray(self) -> None:
        # The stock instruction allocates whatever size the file claims.
        self.dispatch[pickle.BINBYTES8[0]](self)

    def _long(self) -> None:
        if (size := int.from_bytes(self.read(4), "little")) > limits.LONGEST_INTEGER:
            raise ValueError(f"an integer has more than {limits.LONGEST_INTEGER:,} bytes")
        self.append(int.from_bytes(self.read(size), "little", signed=True))

    dispatch[pickle.SETITEM[0]] = _hashing(pickle.SETITEM, slice(-2, -1))
    dispatch[pickle.SETITEMS[0]] = _hashing(pickle.SETITEMS, slice(0, None, 2))
    dispatch[pickle.DICT[0]] = _hashing(pickle.DICT, slice(0, None, 2))
    dispatch[pickle.ADDITEMS[0]] = _hashing(pickle.ADDITEMS, slice(None))
    dispatch[pickle.FROZENSET[0]] = _hashing(pickle.FROZENSET, slice(None))
    dispatch[pickle.LONG4[0]] = _long
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.FRAME[0]] = lambda self: self.read(8)
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


@contextlib.contextmanager
def parsing(path: str, kind: str) -> Iterator[None]:
    """A damaged pickle can make a stand-in raise anything. This makes it a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except _Unsupported as error:
        raise DataError(
            f"{path} holds {error}, and only arrays of numbers can be read. Save it without that."
        ) from None
    except Exception as error:
        cause = "it ends too soon" if isinstance(error, EOFError) else str(error)[:200]
        raise DataError(
            f"{path} is cut, damaged or not {kind}: {cause}. Copy or write it again."
        ) from error


def load_joblib(file: File) -> object:
    """What `joblib.dump` or `pickle.dump` wrote, if it is only plain values and NumPy arrays."""
    file.head(0)
    data = bytes(file.read())
    with parsing(file.path, "a joblib file"):
        for magic, decompressor in _DECOMPRESSORS.items():
            if data.startswith(magic):
                data = _unpacked(data, decompressor, file.path)
                break
        return Unpickler(io.BytesIO(data), file.path, _JOBLIB).load()


def _unpacked(data: bytes, decompressor: Callable[[], Any], path: str) -> bytes:
    most, unpacker = limits.most_bytes_from(len(data)), decompressor()
    if len(data := unpacker.decompress(data, most + 1)) > most:
        raise DataError(
            f"{path} unpacks to more than {limits.MOST_GROWTH:,} times its size. If it is sound, "
            "save it without compression."
        )
    if not unpacker.eof:
        raise EOFError
    return data
