"""The options for reaching files. They do not change what is read, so no fingerprint has them."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxdata._files.lookups import Lookups
from jaxdata.errors import DataError

_URL = re.compile(r"(?!file://)[a-zA-Z][a-zA-Z0-9+.-]+://")


@dataclasses.dataclass(frozen=True)
class Access:
    mmap: bool = True
    cache_bytes: int = 0
    """The size of the local cache of remote files. 0 turns it off."""
    storage_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """For fsspec. They may hold secrets."""
    _lookups: Lookups | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def lookups(self) -> Lookups | None:
        """What servers have answered so far, within `remembering`. Otherwise None."""
        return self._lookups if self._lookups and self._lookups.is_active else None

    @contextlib.contextmanager
    def remembering(self) -> Iterator["Access"]:
        """Yields a copy that reuses listings and small reads until the block ends."""
        lookups = Lookups()
        try:
            yield dataclasses.replace(self, _lookups=lookups)
        finally:
            lookups.end()


DEFAULT_ACCESS = Access()


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def is_bucket(path: str) -> bool:
    """Whether it is on S3 or GCS, which have exact listings and conditional uploads."""
    return path.startswith(("s3://", "s3a://", "gs://", "gcs://"))


def access_with(storage_options: object, **options: Any) -> Access:
    if not isinstance(storage_options, Mapping | None):
        raise DataError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    return Access(storage_options=dict(storage_options or {}), **options)


def cache_folder() -> str:
    """`$JAXDATA_CACHE`, or else `jaxdata` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(os.environ.get("JAXDATA_CACHE") or os.path.join(home, "jaxdata"))
