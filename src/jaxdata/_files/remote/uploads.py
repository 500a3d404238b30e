"""Uploads and deletes files. An upload can refuse to replace another writer's file."""

import contextlib
import errno
from collections.abc import Callable
from typing import Any, TypeVar

from jaxdata._files.access import Access, is_bucket
from jaxdata._files.hub.file_system import forget_commits, is_in_repository
from jaxdata._files.remote.clients import change, s3_code_of

T = TypeVar("T")

# s3fs gives `FileExistsError` only if the answer names the condition, as Amazon's does.
_S3_CONFLICTS = "PreconditionFailed", "412", "ConditionalRequestConflict"


def upload(url: str, access: Access, content: bytes | str, *, overwrite: bool) -> bool:
    """`content` is the bytes, or a local path. Returns False if a file was in the way."""

    def send(system: Any, **options: str) -> bool:
        if isinstance(content, str):
            system.put_file(content, url, **options)
        else:
            system.pipe_file(url, content, **options)
        return True

    def create(system: Any) -> bool:
        if is_bucket(url):
            try:
                return send(system, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or s3_code_of(error) in _S3_CONFLICTS:
                    return False
                if error.errno != errno.ENOSYS:  # Not every store that speaks S3 has conditions.
                    raise
        system.invalidate_cache(system._strip_protocol(url))
        return not system.isfile(url) and send(system)

    return _change(url, access, send if overwrite else create, "written")


def delete(url: str, access: Access) -> None:
    """Deletes a file. It is no error if another writer has deleted it already."""

    def request(system: Any) -> None:
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(url)

    _change(url, access, request, "deleted")


def _change(url: str, access: Access, request: Callable[[Any], T], done: str) -> T:
    result = change(url, access, request, done)
    if is_in_repository(url):
        forget_commits()
    return result
