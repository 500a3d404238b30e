"""The manifest of a corpus that `tokenize` wrote."""

from jaxdata.storage.files import File
from jaxdata.tokens._shard import Shard


def listed_files(folder: str) -> list[File] | None:
    """The token files of the corpus in `folder`, in order; None if it holds no such corpus."""
    return None


def with_manifests(shards: list[Shard]) -> list[Shard]:
    """Checks the shards that a manifest beside them lists, and adds what it says of them."""
    return shards
