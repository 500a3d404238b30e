"""Detects that a checkpoint's folder was rewritten while its files were being read."""

from collections.abc import Sequence

from jaxdata._files.access import Access
from jaxdata._files.file import File, rewritten
from jaxdata._files.find import files_below, find_file
from jaxdata.errors import DataError


class FolderVersion:
    """The files of a folder, as they were when it was opened.

    Args:
        witnesses: Files that every save rewrites. If the folder cannot be listed, a change in these
            shows that the others have changed too.
        listed: Whether to list the folder.
    """

    def __init__(
        self, folder: str, access: Access, witnesses: Sequence[File] = (), *, listed: bool = True
    ) -> None:
        self.folder, self.access = folder, access
        self._witnesses = witnesses
        self._files = files_below(folder, access) if listed else None
        self._by_top: dict[str, dict[str, File]] = {}  # So that a check looks at only one array.
        for path, file in (self._files or {}).items():
            self._by_top.setdefault(path.partition("/")[0], {})[path] = file

    def file(self, name: str) -> File:
        if self._files is None:
            file = find_file(f"{self.folder}/{name}", self.access)
            self.check_witnesses()
        else:
            file = self._files.get(name)
        if file is None:
            raise DataError(
                f"{self.folder}/{name} is missing. Copy the checkpoint again, hidden files too."
            )
        return file

    def check_witnesses(self) -> None:
        for file in self._witnesses:
            file.read(0, 1)  # A file refuses to be read once it has changed.

    def check_array(self, name: str) -> None:
        """Raises if the array's files have changed. Call it after TensorStore has read them."""
        if self._files is None:
            self.check_witnesses()
            return
        now = files_below(f"{self.folder}/{name}", self.access) or {}
        then = {
            path.removeprefix(f"{name}/"): file
            for path, file in self._by_top.get(name.partition("/")[0], {}).items()
            if path.startswith(f"{name}/")
        }
        if now.keys() != then.keys() or any(now[each].stamp != then[each].stamp for each in now):
            raise rewritten(self.folder)
        for path, file in then.items():
            if now[path].inode != file.inode:  # Same time but a new inode: a read checks it.
                file.read(0, 1)
