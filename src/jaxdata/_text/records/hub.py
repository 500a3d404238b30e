"""Data sets of the Hugging Face hub, streamed shard by shard."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jaxdata._files.access import Access
from jaxdata._files.hub.client import dataset_commit
from jaxdata._text.records.pieces import StreamPiece
from jaxdata._text.records.records import Records
from jaxdata.errors import DataError, require


def hub_records(
    name: str, config: str | None, split: str, revision: str | None, access: Access
) -> Records:
    name, _, named_revision = name.partition("@")
    revision = revision or named_revision or None
    datasets = require("datasets", "hf", f"Reading the hub data set {name}")
    commit, token = dataset_commit(name, revision, access), access.storage_options.get("token")
    with _explained(f"{name} is not a local file, and cannot be opened as a hub data set"):
        stream = datasets.load_dataset(
            name, config, split=split, revision=commit, streaming=True, token=token
        )
    count = stream.num_shards

    def read(index: int) -> Iterator[Any]:
        with _explained(f"{name}, shard {index} cannot be read"):
            yield from stream.shard(count, index)

    identity = name, config, split, revision
    pieces = [
        StreamPiece(f"{name}, shard {index}", functools.partial(read, index), identity, None)
        for index in range(count)
    ]
    return Records(name, pieces, revision=commit)


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # `datasets` passes on the exceptions of every library that it uses.
        raise DataError(
            f"{problem}: {str(error).strip() or type(error).__name__}\nCheck the name, config, "
            "split and connection. For a gated or private set, accept its terms and run "
            "`hf auth login`."
        ) from error
