"""Data sets of the Hugging Face hub, streamed shard by shard."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jaxdata.errors import DataError, require
from jaxdata.storage.records._pieces import Piece, StreamPiece


def hub_pieces(name: str, config: str | None, split: str, revision: str | None) -> list[Piece]:
    datasets = require("datasets", "hf", f"Reading the hub data set {name}")
    with _explained(f"{name} is no file here, and cannot be opened as a hub data set"):
        stream = datasets.load_dataset(name, config, split=split, revision=revision, streaming=True)
    count = stream.num_shards

    def read(index: int) -> Iterator[Any]:
        with _explained(f"{name}, shard {index} cannot be read"):
            yield from stream.shard(count, index)

    identity = name, config, split, revision
    return [
        StreamPiece(f"{name}, shard {index}", functools.partial(read, index), identity, None)
        for index in range(count)
    ]


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` lets through those of every library under it.
        raise DataError(
            f"{problem}: {str(error).strip() or type(error).__name__}\nCheck the name, config, "
            "split and connection. For a gated or private set, accept its terms and run "
            "`hf auth login`."
        ) from error
