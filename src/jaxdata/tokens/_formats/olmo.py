"""OLMo's and open-instruct's fine-tuning files: tokens, and a loss mask in a file of its own."""

import os
import re

import numpy as np

from jaxdata._files.columns import Extent
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import find_sidecar
from jaxdata._text.records.lines import read_lines
from jaxdata.errors import DataError
from jaxdata.tokens._formats import flat
from jaxdata.tokens._formats.shard import EndsIndex, Shard, damaged, mismatched, sample

_FORMAT = "OLMo"
_TOKEN_WORDS = ("token_ids", "input_ids")
_MASK_WORDS = ("labels_mask", "label_mask", "loss_mask")
_BOUNDS = re.compile(r"([0-9]{1,18}),([0-9]{1,18})(,.*)?\n?")


def _renamed(path: str, words: tuple[str, ...], others: tuple[str, ...]) -> list[str]:
    folder, name = os.path.split(path)
    word = next((word for word in words if word in name and name.endswith((".npy", ".bin"))), None)
    return [os.path.join(folder, name.replace(word, other)) for other in others] if word else []


def token_paths_of(path: str) -> list[str]:
    """If `path` is named like a loss mask, the names that its token file may have."""
    return _renamed(path, _MASK_WORDS, _TOKEN_WORDS)


def open_file(file: File, head: bytes, dtype: np.dtype | None) -> Shard | None:
    found = (find_sidecar(file, path) for path in _renamed(file.path, _TOKEN_WORDS, _MASK_WORDS))
    if (mask_file := next(filter(None, found), None)) is None:
        return None
    mask = _flags(mask_file)
    if numpy := flat.open_npy(file, head, dtype):
        tokens, index = numpy.tokens, numpy.index
    else:
        if dtype is None and file.size in (4 * len(mask), 8 * len(mask)) and file.size:
            dtype = np.dtype(f"<u{file.size // len(mask)}")
        tokens, index = flat.raw_tokens(file, head, dtype), None
        if mask.count == mask_file.size == file.size:  # The flags are as wide as the ids.
            mask = Extent(mask_file, 0, len(tokens), tokens.dtype)
    if len(mask) != len(tokens):
        cause = f"it has {len(mask):,} flags for {len(tokens):,} {tokens.dtype.name} tokens"
        raise mismatched(mask_file, file.path, cause)
    if bounds := find_sidecar(file, os.path.splitext(file.path)[0] + ".csv.gz"):
        index = EndsIndex(_ends_in(bounds, file, len(tokens)))
    columns = {"input_ids": tokens, "loss_mask": mask}
    return Shard(file.path, _FORMAT, columns, index, origin=bounds)


def _flags(file: File) -> Extent:
    if file.head(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
        flags = flat.npy_values(file, "biuf", "flags")[0]
    else:
        flags = Extent(file, 0, file.size, np.dtype("u1"))
    if flags.dtype.kind == "b":
        flags = Extent(file, flags.offset, flags.count, np.dtype("u1"))
    if not np.isin(sample(flags), (0, 1)).all():
        raise damaged(file, "it is named as a loss mask, and holds more than 0 and 1")
    return flags


def _ends_in(bounds: File, data: File, size: int) -> np.ndarray:
    """Reads where examples end, from a file whose lines each begin with one's start and end.

    The end-of-text id would not do, since it may end every turn of a chat.
    """
    refuse_lfs_pointer(bounds)
    ends = [0]
    with bounds.opened() as raw:
        for number, line in enumerate(read_lines(raw, bounds.path, None, 1 << 16), 1):
            match = _BOUNDS.fullmatch(line)
            if not match or not ends[-1] == int(match[1]) < int(match[2]) <= size:
                cause = f"line {number} is not the start and end of the next example"
                raise mismatched(bounds, data.path, cause)
            ends.append(int(match[2]))
    if ends[-1] != size:
        cause = f"it describes {ends[-1]:,} tokens, and the data has {size:,}"
        raise mismatched(bounds, data.path, cause)
    return np.array(ends[1:], np.int64)


def refuse_lost_masks(shards: list[Shard]) -> None:
    """Refuses a series of numbered files in which some have a loss mask and others do not."""

    def series(shard: Shard) -> tuple[str, str]:
        folder, name = os.path.split(shard.name)
        return folder, re.sub("[0-9]+", "", name)

    masked = {series(shard): shard for shard in shards if shard.format == _FORMAT}
    for shard in shards:
        if shard.format != _FORMAT and (other := masked.get(series(shard))):
            raise DataError(
                f"{shard.name} has no loss mask beside it, though {other.name} has, so its "
                "prompts would be trained on. Copy its mask again."
            )
