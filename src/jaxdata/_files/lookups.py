"""Remembers a server's answers while data is being opened, so that nothing is asked twice.

Telling a file's format takes many look-ups and tiny reads, which cost nothing on a disk and a
request each at a URL. Everything is forgotten once the data is open, so later reads see changes.
"""

from collections.abc import Callable, Iterable
from typing import Any

_PAGE_BYTES = 1 << 12
_WHOLE_FILE_BYTES = 1 << 18
_MOST_FILES = 128  # 32 threads each open a file and its few sidecars.


class Lookups:
    """Threads share it without a lock. At worst, two of them make the same request."""

    def __init__(self) -> None:
        self.is_active = True
        self._folders: dict[str, dict[str, dict[str, Any]]] = {}
        self._reads: dict[tuple[str, str], list[tuple[int, bytes]]] = {}

    def end(self) -> None:
        self.is_active = False
        self._folders, self._reads = {}, {}

    def add_folder(self, url: str, entries: Iterable[dict[str, Any]]) -> None:
        """`entries` is a complete listing of the folder, in fsspec's form."""
        files = (each for each in entries if each["type"] == "file")
        self._folders[url.rstrip("/")] = {each["name"].rpartition("/")[2]: each for each in files}

    def files_in(self, url: str) -> dict[str, dict[str, Any]] | None:
        """The files of a folder by name, or None if it has not been listed."""
        return self._folders.get(url.rstrip("/"))

    def read(
        self,
        version: tuple[str, str],
        size: int,
        start: int,
        stop: int,
        fetch: Callable[[int, int], bytes],
    ) -> bytes:
        """A range of a file of `size` bytes, whose `version` is its URL and its stamp.

        A small file is fetched whole, and a small range as whole pages, since the reads that
        follow are often close by.
        """
        if stop - start > _WHOLE_FILE_BYTES:
            return fetch(start, stop)
        for first, data in self._reads.get(version, ()):
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        first, end = start - start % _PAGE_BYTES, min(stop + -stop % _PAGE_BYTES, size)
        if size <= _WHOLE_FILE_BYTES:
            first, end = 0, size
        data = fetch(first, end)
        self._reads.setdefault(version, []).append((first, data))
        for oldest in list(self._reads)[:-_MOST_FILES]:
            self._reads.pop(oldest, None)
        return data[start - first : stop - first]
