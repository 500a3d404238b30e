"""Image files, labelled by the folder that they are in."""

import functools
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from jaxdata._files.access import is_url
from jaxdata._files.file import File
from jaxdata._files.find import read_whole
from jaxdata._files.paths import names_a_split
from jaxdata._loading.source import Arrays, BaseSource, Pending, Request, RowSource
from jaxdata._sources.arrays import ArraySource
from jaxdata._sources.options import SourceOptions
from jaxdata._util.fingerprint import spread
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn

_VERSION = np.dtype([("size", "i8"), ("written", "i8"), ("number", "u8"), ("changed", "i8")])


class ImageFolder(RowSource):
    """Rows of `image` and `label`, in torchvision's order.

    Attributes:
        classes: The name of each label. Empty, and with no `label`, if the images are in one
            folder.
    """

    def __init__(
        self, root: str, names: Sequence[str], classes: list[str], options: SourceOptions
    ) -> None:
        """`names` are the files' paths below `root`."""
        super().__init__(len(names))
        numbers = {name: number for number, name in enumerate(classes)}
        self.classes = classes
        self._root, self._options = root, options
        self._names = np.array([os.fsencode(name) for name in names])
        self._labels = np.array(
            [numbers.get(name.partition("/")[0], 0) for name in names], np.int32
        )
        self._keys = options.chosen(["image", "label"] if classes else ["image"], root)
        self._decode = options.decoders(["image"], root).get("image")
        self._versions = None
        if not is_url(root) and "image" in self._keys:  # `File` objects would take more memory.
            paths = (f"{root}/{name}" for name in names)
            self._versions = np.fromiter(map(_version, paths), _VERSION, len(names))

    def fetch(self, request: Request) -> list[Pending]:
        return [functools.partial(self._row, index) for index in request.indices.tolist()]

    def _row(self, index: int) -> Arrays:
        row: Arrays = {"label": self._labels[index]}
        if "image" in self._keys:
            data = self._bytes(index)
            row["image"] = self._decode(data, self.origin(index)) if self._decode else data
        return {key: row[key] for key in self._keys}

    def _bytes(self, index: int) -> bytes:
        path, access = self.origin(index), self._options.access
        if self._versions is None:
            return read_whole(path, access)
        size, written, number, changed = self._versions[index].item()
        if not changed and not os.path.exists(path):  # It was missing from the start.
            return read_whole(path, access)
        with File(path, size, str(written), access, inode=(number, changed)).opened() as stream:
            return stream.read(size)

    def origin(self, index: int) -> str:
        return f"{self._root}/{os.fsdecode(self._names[index])}"

    def only(self, key: str) -> BaseSource:
        return ArraySource({("label",): self._labels}) if key == "label" and self.classes else self

    def _identity(self) -> tuple[object, ...]:
        def content(index: int) -> bytes:
            try:
                return read_whole(self.origin(index), self._options.access)
            except DataError:
                if is_url(self._root):  # The network may be at fault, and not the file.
                    raise
                return b""

        samples = map_waiting(content, spread(len(self), 8).tolist(), remote=is_url(self._root))
        names = hashlib.sha256(self._names.data).digest()
        return "images", names, self._labels, samples, self._keys, *self._options.identity()


def open_images(
    root: str, names: list[str], empty_folders: list[str], options: SourceOptions
) -> BaseSource:
    """Opens the images. `empty_folders` count as classes, or a missing one would shift labels."""
    folders = sorted({name.partition("/")[0] for name in names if "/" in name})
    if folders and (loose := [name for name in names if "/" not in name]):
        warn(
            f"{root} has {len(loose):,} images outside its class folders, such as {loose[0]}. "
            "They are left out."
        )
        names = [name for name in names if "/" in name]
    if options.classes is None and len(folders) > 1 and all(map(names_a_split, folders)):
        raise DataError(
            f"{root} holds the splits {folders}, which are not classes. Give one of them, such as "
            f"{root}/{folders[0]}; or if they are classes, list them as classes=."
        )
    if options.classes is None and folders and empty_folders:
        warn(f"{root} has no images of the classes {empty_folders}, whose folders are empty.")
    classes = list(options.classes or (folders and sorted([*folders, *empty_folders])))
    if set(folders) - set(classes) or (classes and not folders):
        raise DataError(
            f"{root} has the class folders {folders!s:.300}, which are not all in classes."
        )
    return ImageFolder(root, sorted(names, key=_order), classes, options)


def _version(path: str) -> tuple[int, int, int, int]:
    try:
        status = os.stat(path)
    except OSError:  # Reading its row will say why, and the loader may then skip it.
        return 0, 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def _order(name: str) -> tuple[str, ...]:
    folder, _, file = name.rpartition("/")
    return folder.partition("/")[0], folder, file
