"""Data sets of the Hugging Face hub, streamed shard by shard."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from jaxdata.errors import DataError, require
from jaxdata.storage.hub import promptly
from jaxdata.storage.records._pieces import StreamPiece
from jaxdata.storage.records._records import Records


def hub_records(name: str, config: str | None, split: str, revision: str | None) -> Records:
    name, _, named_revision = name.partition("@")
    revision = revision or named_revision or None
    datasets = require("datasets", "hf", f"Reading the hub data set {name}")
    with _explained(f"{name} is no file here, and cannot be opened as a hub data set"):
        options = {"split": split, "revision": revision, "streaming": True}
        stream = promptly(name, lambda: datasets.load_dataset(name, config, **options))
    count = stream.num_shards

    def read(index: int) -> Iterator[Any]:
        with _explained(f"{name}, shard {index} cannot be read"):
            yield from stream.shard(count, index)

    identity = name, config, split, revision
    pieces = [
        StreamPiece(f"{name}, shard {index}", functools.partial(read, index), identity, None)
        for index in range(count)
    ]
    # `datasets` pins the commit in the addresses of the files, and tells it in no other way.
    addresses = str(getattr(getattr(stream, "_ex_iterable", None), "kwargs", ""))
    commit = re.search(r"@([0-9a-f]{40})/", addresses)
    return Records(name, pieces, revision=commit[1] if commit else revision)


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # `datasets` lets through those of every library under it.
        raise DataError(
            f"{problem}: {str(error).strip() or type(error).__name__}\nCheck the name, config, "
            "split and connection. For a gated or private set, accept its terms and run "
            "`hf auth login`."
        ) from error
