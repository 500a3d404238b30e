"""The packed `.bin` files of lit-gpt, lit-llama and TinyLlama: a header, and a stream of tokens."""

import dataclasses
import re
import struct

import numpy as np

from jaxdata._files.columns import CHUNK, Part
from jaxdata._files.file import File
from jaxdata._files.find import find_sidecar
from jaxdata._util.threads import map_waiting
from jaxdata.errors import warn
from jaxdata.tokens._formats.flat import whole_extent
from jaxdata.tokens._formats.shard import Shard, check_stored_dtype, damaged

_FORMAT = "lit-gpt"
_MAGIC = b"LITPKDS"
_HEADER = struct.Struct("<7sQBQ")  # Magic, version, dtype code, tokens.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONG_RUN = 256


def open_file(file: File, head: bytes, dtype: np.dtype | None) -> Shard | None:
    if not head.startswith(_MAGIC):
        return None
    if len(head) < _HEADER.size:
        raise damaged(file, f"it ends {len(head)} bytes into its lit-gpt header")
    _, version, code, count = _HEADER.unpack_from(head)
    if version != 1 or code not in _DTYPES:
        raise damaged(file, f"version {version} with dtype code {code} is not a known header")
    check_stored_dtype(file, stored := np.dtype(_DTYPES[code]), dtype)
    return Shard(file.path, _FORMAT, {"input_ids": whole_extent(file, _HEADER.size, count, stored)})


def with_separator(shards: list[Shard], separator: int | None) -> list[Shard]:
    """Removes the padding of lit-gpt's last files, and notes if the separator starts a document.

    The writer pads its last file with `separator`, the id between documents. It records neither
    that id nor how much padding there is.
    """
    packed = [shard for shard in shards if shard.format == _FORMAT]
    if not packed:
        return shards
    leads = separator is not None and _begins_with(packed[0], separator)

    def trimmed(shard: Shard) -> Shard:
        if shard.format != _FORMAT or separator is None:
            return shard
        # A separator that follows its document belongs to it, so one of the run stays.
        count = min(_before_run(shard.tokens, separator) + (not leads), len(shard.tokens))
        if count < len(shard.tokens) and _has_successor(shard.files[0]):
            count = len(shard.tokens)  # That is the next document's separator, and not padding.
        tokens = dataclasses.replace(shard.tokens, count=count)  # type: ignore[type-var]
        return dataclasses.replace(shard, columns={"input_ids": tokens}, eos_leads=leads)

    remote = packed[0].files[0].is_remote
    shards = map_waiting(trimmed, shards, remote=remote)
    if filled := next(filter(None, map_waiting(_padding_warning, shards, remote=remote)), None):
        warn(filled)
    return shards


def _has_successor(file: File) -> bool:
    following = re.sub(r"[0-9]{10}(?=\.bin$)", lambda found: f"{int(found[0]) + 1:010}", file.path)
    return following != file.path and find_sidecar(file, following) is not None


def _begins_with(shard: Shard, separator: int) -> bool:
    """Whether the separator starts each document, as in TinyLlama. Only the first file shows it."""
    file = shard.files[0]
    file = find_sidecar(file, re.sub(r"_[0-9]{10}\.bin$", f"_{0:010}.bin", file.path)) or file
    first = open_file(file, file.head(_HEADER.size), None) or shard
    return first.tokens[:1].tolist() == [separator]


def _before_run(tokens: Part, repeated: int) -> int:
    """How many tokens stand before the copies of `repeated` at the end."""
    stop, step = len(tokens), _LONG_RUN
    while stop:
        start = max(stop - step, 0)
        if (others := np.flatnonzero(tokens[start:stop] != repeated)).size:
            return start + int(others[-1]) + 1
        stop, step = start, CHUNK
    return 0


def _padding_warning(shard: Shard) -> str | None:
    """A warning if the shard still seems to end in padding, and otherwise None."""
    if shard.format != _FORMAT or len(shard.tokens) < _LONG_RUN:
        return None
    tail = shard.tokens[-_LONG_RUN:]
    if (tail != tail[0]).any():
        return None
    count = len(shard.tokens) - _before_run(shard.tokens, int(tail[0]))
    return (
        f"{shard.name} ends in {count:,} copies of the id {tail[0]}, which would be trained on. "
        f"lit-gpt fills up its last files in this way. Give eos_id={tail[0]} (--eos-id), and that "
        "fill is left out."
    )
