"""datatrove's `.ds` files: raw tokens, with document ends, metadata and a loss mask beside them."""

import os
import re

import numpy as np

from jaxdata._files.columns import Extent, Part
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import find_sidecar
from jaxdata.tokens._formats.flat import raw_tokens
from jaxdata.tokens._formats.shard import EndsIndex, Shard, check_stored_dtype, damaged, mismatched

_SIDECARS = (".index", ".metadata", ".loss")
_DTYPES: dict[int, np.dtype] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


def data_path_of(path: str) -> str | None:
    stem, suffix = os.path.splitext(path)
    return stem if stem.endswith(".ds") and suffix in _SIDECARS else None


def open_file(file: File, head: bytes, dtype: np.dtype | None) -> Shard | None:
    if not file.name.endswith(".ds"):
        return None
    index_file, metadata, loss = (find_sidecar(file, file.path + suffix) for suffix in _SIDECARS)
    name, stored = _described_in(metadata) if metadata else ("", None)
    index = None
    if index_file:
        refuse_lfs_pointer(index_file)
        if index_file.size % 8:
            raise damaged(index_file, f"{index_file.size:,} bytes is not a whole number of entries")
        ends = Extent(index_file, 0, index_file.size // 8, np.dtype("<u8"))
        count = int(ends[-1:].sum())
        possible = [stored] if stored is not None else _DTYPES.values()
        stored = next((each for each in possible if count * each.itemsize == file.size), None)
        if stored is None:
            cause = f"it describes {count:,} tokens, and the data has {file.size:,} bytes"
            raise mismatched(index_file, file.path, cause)
        index = EndsIndex(ends)
    if stored is not None:
        check_stored_dtype(file, stored, dtype)
        dtype = stored
    if index and not file.size:  # Written by a worker that got no documents.
        tokens = Extent(file, 0, 0, _DTYPES[2] if dtype is None else dtype)
    else:
        tokens = raw_tokens(file, head, dtype)
    columns: dict[str, Part] = {"input_ids": tokens}
    if loss:
        columns["loss_mask"] = loss_mask(loss, tokens)
    tokenizer = None if name in ("", "Unknown Tokenizer") else {"name": name}
    return Shard(file.path, "datatrove", columns, index, tokenizer=tokenizer)


def loss_mask(file: File, tokens: Extent) -> Extent:
    """Opens a mask of one byte for each token, which is not 0 if the token gets loss."""
    refuse_lfs_pointer(file)
    if file.size != len(tokens):
        cause = f"it has {file.size:,} flags for {len(tokens):,} tokens"
        raise mismatched(file, tokens.file.path, cause)
    return Extent(file, 0, file.size, np.dtype("u1"))


def _described_in(metadata: File) -> tuple[str, np.dtype | None]:
    """The tokenizer's name and the dtype, from a first line of the form `name|bytes per token`.

    Early versions of datatrove wrote only the name.
    """
    text = metadata.head(4096).decode("utf-8-sig", "replace")
    match = re.match(r"\s*([^\r\n]*)\|\s*([0-9]{1,9})\s*?(?:[\r\n]|$)", text)
    if not match:
        return text.strip().partition("\n")[0].strip(), None
    if int(match[2]) not in _DTYPES:
        raise damaged(metadata, f"it gives {match[2]} bytes a token, not 2 or 4")
    return match[1].strip(), _DTYPES[int(match[2])]
