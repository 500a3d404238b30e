"""The table of token formats. A new format is one module, and one line here."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxdata._files.file import File
from jaxdata.errors import DataError
from jaxdata.tokens._formats import datatrove, flat, litdata, litgpt, megatron, olmo, pickled
from jaxdata.tokens._formats.shard import Shard


class TokenFormat(NamedTuple):
    suffixes: tuple[str, ...]
    """The suffixes by which its files are found in a folder."""
    open: Callable[[File, bytes, np.dtype | None], Shard | None]
    """Takes a file, its first bytes and the user's dtype. Returns None for another format."""
    data_path_of: Callable[[str], str | None] = lambda _: None
    """Maps the path of a sidecar, such as an index, to the path of its token file."""


FORMATS = (
    TokenFormat((".bin",), megatron.open_file, megatron.data_path_of),
    TokenFormat((".ds",), datatrove.open_file, datatrove.data_path_of),
    TokenFormat(pickled.SUFFIXES, pickled.open_file),
    TokenFormat((".bin",), flat.open_llmc),
    TokenFormat((".bin",), litgpt.open_file),
    TokenFormat((".bin",), litdata.open_file),
    TokenFormat((".npy", ".bin"), olmo.open_file),
    TokenFormat((".npy",), flat.open_npy),
)
"""The formats, in the order in which they are tried. A file that none opens holds raw tokens."""

SUFFIXES = tuple(dict.fromkeys(suffix for each in FORMATS for suffix in each.suffixes))


def data_path_of(path: str) -> str | None:
    """The token file that `path` is a sidecar of, going by its name."""
    return next(filter(None, (each.data_path_of(path) for each in FORMATS)), None)


def open_shard(file: File, dtype: np.dtype | None) -> Shard:
    """Reads headers and samples, and checks them against the sizes of the files."""
    head = file.head(flat.HEAD_BYTES)
    shard = next(filter(None, (each.open(file, head, dtype) for each in FORMATS)), None)
    if shard is None:
        if not file.name.endswith(SUFFIXES) and dtype is None:
            raise DataError(
                f"{file.path} is not a token file: those end in {', '.join(SUFFIXES)}. Text needs "
                "`jaxdata tokenize` first; for raw tokens under another name, give their dtype."
            )
        shard = Shard(file.path, "raw", {"input_ids": flat.raw_tokens(file, head, dtype)})
    _ = shard.stream_fingerprint  # Samples the ids now, so that a wrong dtype fails here.
    return shard
