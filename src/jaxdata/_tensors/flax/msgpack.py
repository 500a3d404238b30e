"""What `flax.serialization` writes: a msgpack tree, with an extension type for arrays.

The msgpack library would load every array. This parser notes where each lies, and seeks past it.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

import ml_dtypes
import numpy as np

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.flax.names import dotted_names
from jaxdata._tensors.lazy import Box, InFile, InMemory, Lazy, Pieced
from jaxdata._tensors.narrow import Unreadable
from jaxdata._tensors.state_dict import Saved
from jaxdata._tensors.views import Reshaped
from jaxdata._util import limits
from jaxdata._util.parsing import (
    Damaged,
    OverLimit,
    Truncated,
    Unsupported,
    damage_on,
    expect,
    parsing,
    validated,
)

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension types.
_CHUNKED = "__msgpack_chunked_array__"
_DTYPES = DTYPES | {
    name: np.dtype(getattr(ml_dtypes, name)) for name in ("int4", "uint4", "float4_e2m1fn")
}

# By the first byte of an item: its kind, and its size or the `struct` code of the size after it.
_TAGS: dict[int, tuple[str, int | str]] = {
    **{number & 0xFF: ("number", number) for number in range(-32, 128)},
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("text", size) for size in range(32)},
    0xC0: ("nil", 0),
    0xC2: ("number", False),
    0xC3: ("number", True),
    **{0xC4 + i: ("bytes", code) for i, code in enumerate("BHI")},
    **{0xC7 + i: ("extension", code) for i, code in enumerate("BHI")},
    **{0xCA + i: ("number", code) for i, code in enumerate("fdBHIQbhiq")},
    **{0xD4 + i: ("extension", 1 << i) for i in range(5)},
    **{0xD9 + i: ("text", code) for i, code in enumerate("BHI")},
    **{0xDC + i: ("list", code) for i, code in enumerate("HI")},
    **{0xDE + i: ("map", code) for i, code in enumerate("HI")},
}


def recognizes(file: File) -> bool:
    """Goes by the suffix, or by the first bytes, since `flax.training.checkpoints` wrote none."""
    if "." in file.name:
        return file.name.endswith(".msgpack")
    return [_TAGS.get(byte, "?")[0] for byte in file.head(2)] == ["map", "text"]


def read(file: File) -> Saved:
    refuse_lfs_pointer(file)
    # `file.part` has a smaller read-ahead, so less is wasted on the arrays that are skipped.
    with parsing(file.path, "a Flax msgpack file"), file.part(0, file.size).stream() as stream:
        tree = _MsgpackParser(file, stream).item(0)
        expect(stream.tell() == file.size, "more follows its tree")
        leaves = list(_leaves(tree, ()))
        names = dotted_names([path for path, _ in leaves])
    values = {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True) if leaf is not None}
    return Saved(values, "flax", default_key="")


def _leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if sum(map(len, path)) > limits.LONGEST_NAME:
        raise OverLimit(f"a name has more than {limits.LONGEST_NAME:,} characters")
    if isinstance(tree, dict) and _CHUNKED in tree:
        yield path, _joined(tree)
    elif isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(child, (*path, str(key)))
    elif isinstance(tree, int | float | complex):  # Such as a step, which Orbax stores as an array.
        yield path, InMemory(np.asarray(tree))
    else:
        yield path, tree


def _joined(chunked: dict[Any, Any]) -> Lazy:
    """An array of over 1 GiB is stored flat, in chunks."""

    def listed(key: str) -> list[Any]:
        numbered = validated(chunked.get(key), dict[str, Any])
        return [numbered.get(str(number)) for number in range(len(numbered))]

    shape, chunks, end = limits.checked_shape(listed("shape")), listed("chunks"), 0
    pieces: list[tuple[Box, Callable[[], Lazy]]] = []
    for chunk in chunks:
        is_flat = isinstance(chunk, Lazy) and len(chunk.shape) == 1
        expect(is_flat and chunk.dtype == chunks[0].dtype, "an array's chunks differ in kind")
        box = (slice(end, end := end + chunk.shape[0]),)
        pieces.append((box, functools.partial(lambda each: each, chunk)))
    expect(chunks and end == math.prod(shape), "an array's chunks do not fill it")
    return Reshaped(Pieced((end,), chunks[0].dtype, pieces), shape)


class _MsgpackParser:
    def __init__(self, file: File, stream: IO[bytes]) -> None:
        self._file = file
        self._stream = stream

    def item(self, depth: int) -> Any:
        if depth > limits.DEEPEST_CHECKPOINT:
            raise OverLimit(f"it is nested more than {limits.DEEPEST_CHECKPOINT} levels deep")
        kind, size = self._tag()
        match kind:
            case "number":
                return size
            case "map":
                return {self._key(depth + 1): self.item(depth + 1) for _ in range(size)}
            case "list":
                return [self.item(depth + 1) for _ in range(size)]
            case "text":
                with damage_on(UnicodeDecodeError):
                    return self._take(size).decode()
            case "bytes":
                self._skip(size)
                return b""
            case "extension":
                return self._extension(size, depth + 1)
        return None

    def _key(self, depth: int) -> str | int:
        expect(isinstance(key := self.item(depth), str | int), "a key is no text and no integer")
        return key

    def _extension(self, size: int, depth: int) -> Any:
        code, end = self._take(1)[0], self._stream.tell() + size
        if code in (_ARRAY, _SCALAR):
            value: Any = self._array(depth)
        elif code == _COMPLEX:
            value = complex(*validated(self.item(depth), tuple[float, float]))
        else:
            fix = "Save it with flax.serialization."
            raise Unsupported(f"a value of msgpack's extension type {code}", fix)
        expect(self._stream.tell() == end, "an array has the wrong length")
        return value

    def _array(self, depth: int) -> Lazy:
        expect(self._tag() == ("list", 3), "an array has no description")
        shape, name = limits.checked_shape(self.item(depth)), validated(self.item(depth), str)
        kind, size = self._tag()
        expect(kind == "bytes", "an array has no values")
        start = self._skip(size)
        if name not in _DTYPES:
            return Unreadable(self._file.path, shape, name)
        tensor = InFile(self._file, start, _DTYPES[name], shape)
        expect(tensor.nbytes == size, "an array's bytes do not fit its shape")
        return tensor

    def _tag(self) -> tuple[str, Any]:
        if (byte := self._take(1)[0]) not in _TAGS:
            raise Damaged("it has an item of no known type")
        kind, size = _TAGS[byte]
        if isinstance(size, str):
            (size,) = struct.unpack(f">{size}", self._take(struct.calcsize(f">{size}")))
        return kind, size

    def _take(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise Truncated
        return data

    def _skip(self, size: int) -> int:
        """Returns where the bytes start."""
        if (start := self._stream.tell()) + size > self._file.size:
            raise Truncated
        self._stream.seek(start + size)
        return start
