"""Formats that are one array in one file: raw tokens, llm.c and NumPy."""

import math
import struct

import numpy as np

from jaxdata._files.columns import Extent
from jaxdata._files.file import File
from jaxdata._tensors.npy import npy_header
from jaxdata._util.parsing import Damaged
from jaxdata.errors import DataError
from jaxdata.tokens._formats.shard import RowsIndex, Shard, check_stored_dtype, damaged, sample

HEAD_BYTES = 1024

_LLMC_HEADER_BYTES = 1024
_LLMC_FORMATS: dict[int, tuple[int, np.dtype]] = {
    20240520: (1, np.dtype("<u2")),
    20240801: (7, np.dtype("<u4")),
}
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_INDEXES = {b"MMIDIDX\0": "a Megatron index", b"TNTIDX\0\0": "a fairseq index"}
_ZIP_END = b"PK\x05\x06"
_NEVER_RAW = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".md", ".yaml", ".yml", ".gz", ".zst")


def open_llmc(file: File, head: bytes, dtype: np.dtype | None) -> Shard | None:
    if int.from_bytes(head[:4], "little") not in _LLMC_FORMATS:
        return None
    if len(head) < _LLMC_HEADER_BYTES:
        raise damaged(file, f"it ends {len(head)} bytes into its llm.c header")
    magic, version, count = struct.unpack_from("<iiI", head)
    known_version, stored = _LLMC_FORMATS[magic]
    if version != known_version:
        raise damaged(file, f"its llm.c header has version {version}, not {known_version}")
    check_stored_dtype(file, stored, dtype)
    tokens = whole_extent(file, _LLMC_HEADER_BYTES, count, stored)
    return Shard(file.path, "llm.c", {"input_ids": tokens}, eos_leads=True)


def open_npy(file: File, head: bytes, dtype: np.dtype | None) -> Shard | None:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    tokens, shape = npy_values(file, "iu", "tokens")
    check_stored_dtype(file, tokens.dtype, dtype)
    index = RowsIndex(*shape) if len(shape) == 2 and len(tokens) else None
    return Shard(file.path, "npy", {"input_ids": tokens}, index)


def npy_values(file: File, kinds: str, content: str) -> tuple[Extent, tuple[int, ...]]:
    """The values of a NumPy file, row by row, and their shape."""
    try:
        shape, fortran_order, stored, start = npy_header(file)
    except Damaged as error:
        raise damaged(file, str(error)) from error
    if stored.kind not in kinds or len(shape) not in (1, 2):
        raise DataError(
            f"{file.path} holds {stored} of shape {shape}, which are not {content}. "
            "Save a 1-D or 2-D array of integers."
        )
    if fortran_order and len(shape) == 2 and min(shape) > 1:
        raise DataError(
            f"{file.path} is stored column by column. Save np.ascontiguousarray({content}) instead."
        )
    return whole_extent(file, start, math.prod(shape), stored), shape


def whole_extent(file: File, offset: int, count: int, dtype: np.dtype) -> Extent:
    expected = offset + count * dtype.itemsize
    if file.size != expected:
        raise damaged(
            file,
            f"its header promises {count:,} tokens in {expected:,} bytes, and it has {file.size:,}",
        )
    return Extent(file, offset, count, dtype)


def raw_tokens(file: File, head: bytes, dtype: np.dtype | None) -> Extent:
    """Opens a file with no header. A given `dtype` is trusted. The default, uint16, is checked."""
    if not file.size:
        raise DataError(f"{file.path} is empty. Write it again, or remove it.")
    stored = np.dtype("<u2") if dtype is None else dtype
    if stored.itemsize > 1 and (kind := _surely_other_file(file, head)):
        raise DataError(
            f"{file.path} does not look like tokens: it is {kind}. Leave it out, and give the "
            "token files themselves."
        )
    if dtype is None:
        _refuse_other_files(file, head)
    count, remainder = divmod(file.size, stored.itemsize)
    if remainder:
        raise DataError(
            f"{file.path} has {file.size:,} bytes, which is not a whole number of {stored.name} "
            "tokens. If it is cut, copy it again; otherwise give the dtype it was written with."
        )
    tokens = Extent(file, 0, count, stored)
    if dtype is None and (wider := _wider_dtype(sample(tokens))):
        raise DataError(
            f"{file.path} looks like {wider} tokens: read as uint16, every second value is tiny. "
            f"Give the dtype: dtype='{wider}', or --dtype {wider} (or uint16, if it is that)."
        )
    return tokens


def _surely_other_file(file: File, head: bytes) -> str | None:
    """What else the file is, if it shows a sign that tokens of no dtype would give by chance."""
    if file.name.lower().endswith(_NEVER_RAW):
        return "text or a compressed file, going by its name"
    if head.startswith(b"PK\x03\x04") and file.read(file.size - 22, 4) == _ZIP_END:
        return _OTHER_FILES[head[:4]]
    # llm.c's magic numbers are dates.
    if int.from_bytes(head[:4], "little") // 10_000 == 2024 and head[64:] == bytes(HEAD_BYTES - 64):
        return "a model, a tokenizer or an evaluation set from llm.c"
    if len(head) >= 16 and max(head) <= 1:
        flags = sample(Extent(file, 0, file.size, np.dtype("u1")))
        if flags.max() == 1 and b"\1\1" in flags.tobytes():
            return "a mask, since every byte is 0 or 1"
    return _INDEXES.get(head[:8])


def _refuse_other_files(file: File, head: bytes) -> None:
    kind = next((kind for magic, kind in _OTHER_FILES.items() if head.startswith(magic)), None)
    if len(head) >= 32 and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head):
        kind = "text, such as the error page of a failed download"
    if kind:
        raise DataError(
            f"{file.path} does not look like tokens: it is {kind}. Unpack it or fetch it again; "
            "if it does hold raw tokens, give their dtype."
        )


def _wider_dtype(values: np.ndarray) -> str | None:
    """The dtype that these uint16 values were written with, if they look like halves of ids."""
    low, high = values[0::2], values[1::2]
    if len(high) < 2:
        return None
    # A negative value, such as -100 for padding, has all of its high half set.
    tiny = np.mean((high < 16) | (high == 0xFFFF)) > 0.98
    vocabulary_sized = tiny and np.mean(low >= 256) > 0.1 and len(high) >= 3
    all_small = not high.any() and low.any() and (len(high) >= 16 or low.max() >= 256)
    if not (vocabulary_sized or all_small):
        return None
    return "uint32" if low[1::2].any() or len(low) < 8 else "int64"
