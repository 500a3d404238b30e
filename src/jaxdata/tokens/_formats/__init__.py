"""One reader for each layout of token file, and the choice among them."""

import os

import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage.files import File
from jaxdata.tokens._formats import datatrove, flat, megatron, pickled
from jaxdata.tokens._shard import Shard

SUFFIXES = (".bin", ".npy", ".ds", *pickled.SUFFIXES)


def data_path_of(path: str) -> str | None:
    """The token file that `path` is a sidecar of, going by its name."""
    stem, suffix = os.path.splitext(path)
    if suffix == ".idx" or (suffix == ".loss" and not stem.endswith(".ds")):
        return stem + ".bin"
    return stem if stem.endswith(".ds") and suffix in datatrove.SIDECARS else None


def open_shard(file: File, dtype: np.dtype | None) -> Shard:
    """Reads headers and samples, and checks them against the sizes of the files."""
    head = file.head(flat.HEAD_BYTES)
    stem, suffix = os.path.splitext(file.path)
    if suffix == ".bin" and (index := file.sidecar(stem + ".idx")):
        shard = megatron.open_pair(file, index, dtype)
    elif suffix == ".ds":
        shard = datatrove.open_file(file, head, dtype)
    elif suffix in pickled.SUFFIXES:
        shard = pickled.open_file(file)
    elif flat.is_llmc(head):
        shard = flat.open_llmc(file, head, dtype)
    elif flat.is_npy(head):
        shard = flat.open_npy(file, dtype)
    elif suffix in SUFFIXES or dtype is not None:
        shard = Shard(file.path, "raw", {"input_ids": flat.raw_tokens(file, head, dtype)})
    else:
        raise DataError(
            f"{file.path} is not a token file: those end in {', '.join(SUFFIXES)}. Text needs "
            "`jaxdata tokenize` first; for raw tokens under another name, give their dtype."
        )
    _ = shard.stream_fingerprint  # Samples the ids now, so that a wrong dtype fails here.
    return shard
