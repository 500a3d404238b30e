"""litData's token chunks, `chunk-0-0.bin` and so on, and the `index.json` that describes them.

A chunk begins with its count of items, the offset of each item and the offset of its end, all as
uint32. The items follow.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from jaxdata._files.access import Access
from jaxdata._files.columns import CHUNK, Extent
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_file, find_sidecar
from jaxdata._util.parsing import Unsupported, expect, parsing
from jaxdata.errors import DataError
from jaxdata.tokens._formats.shard import Index, Shard, check_stored_dtype, mismatched, sample

INDEX_NAME = "index.json"
_CHUNK_NAME = re.compile(r"chunk-[0-9]+-[0-9]+(?P<compression>\.zstd[^.]*)?\.bin")
_UINT32 = np.dtype("<u4")
_TORCH = {11: "u1", 12: "i1", 13: "i2", 14: "i2", 15: "i4", 16: "i4", 17: "i8", 18: "i8", 20: "u2"}
_NUMPY = dict(enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
_DTYPES = {
    f"no_header_{library}:{code}": np.dtype(f"<{name}")
    for library, codes in {"tensor": _TORCH, "numpy": _NUMPY}.items()
    for code, name in codes.items()
}
_REWRITE = (
    "Write each document as one 1-D array of ids, by litdata.optimize with "
    "item_loader=TokensLoader() and no compression; or read the items with litData, and give them "
    "to tokens.from_arrays."
)


class _ListedChunk(TypedDict):
    filename: str
    chunk_size: int
    """The number of items."""
    dim: NotRequired[int | None]
    """The number of tokens. It is absent for other kinds of items, which each have a header."""


class _ChunkConfig(TypedDict):
    data_format: list[str]
    compression: NotRequired[Any]
    encryption: NotRequired[Any]


class _StoredIndex(TypedDict):
    chunks: list[_ListedChunk]
    config: _ChunkConfig


class _Contents(NamedTuple):
    dtype: np.dtype
    chunks: dict[str, _ListedChunk]


@functools.lru_cache(4)  # Every one of a folder's thousands of chunks needs the index.
def _read_index(file: File) -> _Contents:
    with parsing(file.path, "litData's index"):
        stored = read_json(file, _StoredIndex)
        config, chunks = stored["config"], stored["chunks"]
        expect(chunks and config["data_format"], "it lists no chunks")
        if config.get("compression") or config.get("encryption"):
            raise Unsupported("compressed or encrypted chunks", _REWRITE)
        dtype = _DTYPES.get(config["data_format"][0])
        if dtype is None or not any(chunk.get("dim") for chunk in chunks):
            kinds = ", ".join(config["data_format"])[:200]
            raise Unsupported(f"items ({kinds}) that are not stored as a run of tokens", _REWRITE)
    return _Contents(dtype, {os.path.basename(chunk["filename"]): chunk for chunk in chunks})


def listed_chunks(paths: list[str], access: Access) -> list[str] | None:
    """The chunks among a folder's files, in the index's order. None if it is not litData's."""
    names = {os.path.basename(path): path for path in paths}
    if INDEX_NAME not in names or not any(map(_CHUNK_NAME.fullmatch, names)):
        return None
    index = find_file(names[INDEX_NAME], access)
    folder = os.path.dirname(names[INDEX_NAME])
    return [os.path.join(folder, name) for name in _read_index(index).chunks] if index else None


def open_file(file: File, head: bytes, dtype: np.dtype | None) -> Shard | None:
    named = _CHUNK_NAME.fullmatch(file.name)
    count, start = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    has_header = count > 0 and start == 4 * (count + 2)
    is_whole = has_header and int.from_bytes(file.read(start - 4, 4), "little") == file.size
    if not named and not is_whole:
        return None
    index = find_sidecar(file, os.path.join(os.path.dirname(file.path), INDEX_NAME))
    if index is None and named and not named["compression"] and not has_header:
        return None
    if index is None or file.name not in (contents := _read_index(index)).chunks:
        raise DataError(
            f"{file.path} is a litData chunk, but no {INDEX_NAME} beside it lists it. Copy "
            "the whole folder, keep the files' names, and load the folder."
        )
    listed, stored = contents.chunks[file.name], contents.dtype
    check_stored_dtype(file, stored, dtype)
    size = listed.get("dim")
    if size is None:  # litData records none where a chunk's first document is empty.
        size = (file.size - start) // stored.itemsize
    if not is_whole or count != listed["chunk_size"] or start + size * stored.itemsize != file.size:
        cause = f"the chunk does not hold {listed['chunk_size']} items of {size} tokens in all"
        raise mismatched(index, file.path, cause)
    tokens = Extent(file, start, size, stored)
    offsets = OffsetsIndex(Extent(file, 8, count, _UINT32), tokens)
    return Shard(file.path, "litData", {"input_ids": tokens}, offsets, origin=index)


class OffsetsIndex(Index):
    """Where each document ends, in bytes from the start of the file."""

    def __init__(self, offsets: Extent, tokens: Extent) -> None:
        self._offsets = offsets
        self._tokens = tokens
        self.count = len(offsets)
        self.files = (offsets.file,)

    def ends(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, CHUNK):
            offsets = self._offsets[start : start + CHUNK].astype(np.int64) - self._tokens.offset
            ends, within = np.divmod(offsets, self._tokens.dtype.itemsize)
            with parsing(self._tokens.file.path, "a chunk of tokens"):
                expect(not within.any(), "a document ends within a token")
            yield ends

    def identity(self) -> object:
        return sample(self._offsets).astype(np.int64)
