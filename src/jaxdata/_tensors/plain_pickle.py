"""Indexes what `pickle.dump` wrote of tensors or arrays, by seeking past their bytes."""

import dataclasses
import functools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxdata._files.file import File, Range
from jaxdata._files.skimming import Skimmer, skimming
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.lazy import Box, Lazy, read_strided
from jaxdata._tensors.pickles.placeholders import (
    AllowList,
    Placeholder,
    array_state,
    call_pickled,
    latin1_bytes,
    numpy_dtype,
)
from jaxdata._tensors.pickles.unpickler import Unpickler
from jaxdata._tensors.storages import Storage
from jaxdata._tensors.torch.reader import LEGACY_START, TORCH, load_torch
from jaxdata._util import limits
from jaxdata._util.parsing import Damaged, Unsupported, damage_on, expect, parsing, validated

KIND = "a pickle of tensors"
_HEAD = 512  # Holds the header that torch writes before a storage's bytes.
_LONGEST_NAME = 1 << 12
_OF_JAX = {
    f"ml_dtypes.{name}": dtype
    for name, dtype in DTYPES.items()
    if "float" in name and dtype.isbuiltin != 1
}
"""The dtypes that NumPy pickles as a class, such as bfloat16."""


class _Payload(NamedTuple):
    """Bytes that were skipped. `first` has their start, which was read along with the header."""

    start: int
    size: int
    first: bytes


@dataclasses.dataclass(frozen=True)
class _PayloadFile(File):
    whole: File
    start: int
    first: bytes = dataclasses.field(repr=False)

    stream_buffer = _HEAD

    def read_into(self, ranges: Sequence[Range]) -> None:
        far = []
        for offset, buffer in ranges:
            if offset + buffer.nbytes <= len(self.first):
                buffer[:] = self.first[offset : offset + buffer.nbytes]
            else:
                far.append((self.start + offset, buffer))
        if far:
            self.whole.read_into(far)


@dataclasses.dataclass(frozen=True)
class _Text:
    """A long string that was skipped. Pickle protocol 2 stores bytes as such strings."""

    encoded: _Payload


@dataclasses.dataclass(frozen=True)
class _PickledStorage:
    """A whole torch file within the pickle, which holds one storage."""

    data: _Payload | _Text | bytes


class _Deferred(Lazy):
    """A tensor whose bytes, and the header within them, are looked at only when it is used."""

    def __init__(self, path: str, shape: Any, data: Any, make: Callable[[], Lazy]) -> None:
        self.shape = limits.checked_shape(shape)
        self._path = path
        # Text is decoded whole, so keeping its tensor would keep a whole run in memory.
        self._make = make if isinstance(data, _Text) else functools.cache(make)

    @property
    def _tensor(self) -> Lazy:
        with parsing(self._path, KIND):
            return self._make()

    @functools.cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._tensor.dtype

    def read_box(self, box: Box) -> np.ndarray:
        return self._tensor.read_box(box)


class _Array(Lazy):
    def __init__(self, data: File, dtype: np.dtype, shape: Sequence[int], order: str) -> None:
        self.shape, self.dtype = tuple(shape), dtype if dtype.isnative else dtype.newbyteorder("=")
        if dtype.kind not in "biufc" and dtype not in _OF_JAX.values():
            raise Unsupported(f"a NumPy array of {dtype}", "Save it with only arrays of numbers.")
        if self.nbytes != data.size:
            raise Damaged("an array's bytes do not fit its shape and dtype")
        inner = (shape[:i] if order == "F" else shape[i + 1 :] for i in range(len(shape)))
        self._read = functools.partial(read_strided, data, 0, dtype, list(map(math.prod, inner)))

    def read_box(self, box: Box) -> np.ndarray:
        return self._read(box).astype(self.dtype, copy=False)


class _Skipping(Unpickler):
    dispatch: ClassVar[dict[int, Any]] = dict(Unpickler.dispatch)

    def __init__(self, file: File, skimmer: Skimmer) -> None:
        self._file = file
        self._skimmer = skimmer
        super().__init__(self._skimmer, file.path, self._allow_list())

    def _allow_list(self) -> AllowList:
        rebuilders = {name: each for name, each in TORCH.items() if "._rebuild_tensor" in name}
        return {
            **TORCH,
            **{name: functools.partial(self._tensor, each) for name, each in rebuilders.items()},
            # torch's own function would unpickle its argument with no restriction at all.
            "torch.storage._load_from_bytes": self._storage,
            "_codecs.encode": self._latin1,
            "numpy._core.multiarray._reconstruct": _Reconstructed,
            "numpy._core.numeric._frombuffer": self._array,
            "jax._src.array._reconstruct_array": self._jax_array,
            **_OF_JAX,
        }

    def _jax_array(self, _make: Any, _arguments: Any, state: Any, _type: Any) -> Lazy:
        """JAX pickles the parts of a NumPy array."""
        return self._array(*array_state(state))

    def _storage(self, data: Any) -> _PickledStorage:
        """A storage with torch's usual start is parsed when it is used, and any other at once."""
        expect(isinstance(data, _Payload | _Text | bytes), "a storage has no bytes")
        first = data.first if isinstance(data, _Payload) else data
        if not isinstance(data, _Text) and first[:4] != LEGACY_START:
            load_torch(_as_file(self._file, data))
        return _PickledStorage(data)

    def _latin1(self, text: Any, _encoding: str) -> object:
        return text if isinstance(text, _Text) else latin1_bytes(text)

    def _tensor(self, rebuild: Any, payload: Any, first: int, shape: Any, *rest: Any) -> Lazy:
        expect(isinstance(payload, _PickledStorage), "a tensor has no storage")
        file = self._file

        def make() -> Lazy:
            storage = load_torch(_as_file(file, payload.data))
            if not isinstance(storage, Storage):
                raise Damaged("a tensor has no storage")
            return call_pickled(rebuild, (storage, first, shape, *rest))

        return _Deferred(file.path, shape, payload.data, make)

    def _array(self, data: Any, dtype: Any, shape: Any, order: str) -> Lazy:
        file = self._file
        return _Deferred(
            file.path,
            shape,
            data,
            lambda: _Array(
                _as_file(file, data),
                _dtype(dtype),
                limits.checked_shape(shape),
                validated(order, str),
            ),
        )

    def with_state(self, target: Any, state: Any) -> Any:
        if not isinstance(target, _Reconstructed):
            return super().with_state(target, state)
        target.array = self._array(*array_state(state))
        return target

    def _skipped(self, size: int) -> _Payload:
        start = self._skimmer.position
        first = self._skimmer.read(min(size, _HEAD))
        self._skimmer.skip(size - len(first))
        return _Payload(start, size, first)

    def _size(self, width: int) -> int:
        return int.from_bytes(self._skimmer.read(width), "little")

    def _bytes(self, width: int) -> None:
        self.stack.append(self._skipped(self._size(width)))

    def _text(self, width: int) -> None:
        if (size := self._size(width)) > _LONGEST_NAME:
            self.stack.append(_Text(self._skipped(size)))
        else:
            with damage_on(UnicodeDecodeError):
                self.stack.append(self._skimmer.read(size).decode(errors="surrogatepass"))

    dispatch[pickle.BINBYTES[0]] = functools.partial(_bytes, width=4)
    dispatch[pickle.BINBYTES8[0]] = functools.partial(_bytes, width=8)
    dispatch[pickle.BYTEARRAY8[0]] = functools.partial(_bytes, width=8)
    dispatch[pickle.BINUNICODE[0]] = functools.partial(_text, width=4)
    dispatch[pickle.BINUNICODE8[0]] = functools.partial(_text, width=8)


class _Reconstructed(Placeholder):
    """NumPy makes an empty array first, and fills it by a later instruction."""

    array: Lazy | None = None


def _dtype(pickled: Any) -> np.dtype:
    named = next(iter(pickled.arguments), None) if isinstance(pickled, Placeholder) else None
    return named if isinstance(named, np.dtype) else numpy_dtype(pickled)


def _as_file(file: File, data: Any) -> File:
    if isinstance(data, _Text):
        with damage_on(UnicodeError):
            data = _as_file(file, data.encoded).read().decode().encode("latin1")
    if isinstance(data, _Payload):
        return _PayloadFile(
            file.path, data.size, file.stamp, file.access, file, data.start, data.first
        )
    expect(isinstance(data, bytes), "an array has no bytes")
    return file.holding(data)


def load_pickle(file: File) -> Any:
    """The saved object. `as_tensor` gives each tensor or array in it."""
    with parsing(file.path, KIND), skimming(file) as skimmer:
        return _Skipping(file, skimmer).load()


def as_tensor(value: object) -> Lazy | None:
    value = value.array if isinstance(value, _Reconstructed) else value
    return value if isinstance(value, Lazy) else None
