"""WebDataset's tar files. A row is the members that follow each other and share a stem.

Only where each row starts is indexed. The row's own headers are parsed when it is read.
"""

import copy
import dataclasses
import functools
import io
import posixpath
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import DEFAULT_ACCESS
from jaxdata._files.cache import cached_integers
from jaxdata._files.decoding import decompressed, decompression_errors, parse_json
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import sampled_bytes
from jaxdata._loading.source import Arrays, BaseSource, Pending, Request, RowSource
from jaxdata._sources import images
from jaxdata._sources.options import SourceOptions
from jaxdata._sources.scratch import Scratch, scratch_file
from jaxdata._tensors.npy import read_npy
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.parsing import Unsupported, damage_on, expect, parsing
from jaxdata._util.ranges import Runs
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError

_CACHED_FROM = 1 << 24  # Bytes. A smaller file is indexed as quickly as the cache is read.
_KIND = "a tar file"
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")


class TarSource(RowSource):
    def __init__(self, files: Sequence[File], name: str, options: SourceOptions) -> None:
        self._originals, self._name, self._options = files, name, options
        self._scratch = Scratch()
        self._files = [self._unpacked(file) for file in files]
        self._bounds = map_waiting(self._indexed, range(len(files)), remote=files[0].is_remote)
        self._runs = Runs(np.zeros(len(files)), [len(each) - 1 for each in self._bounds])
        super().__init__(self._runs.total)
        if not len(self):
            raise DataError(f"{name} holds no files named like 0001.jpg and 0001.cls. Check it.")
        self._keys = options.chosen(list(self._members(0)), f"The first row of {name}")
        self._decoders = options.decoders(filter(_names_image, self._keys), name)

    def fetch(self, request: Request) -> list[Pending]:
        return [functools.partial(self._row, index) for index in request.indices.tolist()]

    def _row(self, index: int) -> Arrays:
        members = self._members(index)
        # One set often mixes .jpg and .png. The image goes by the first row's name for it.
        missing = [key for key in self._decoders if key not in members]
        others = [key for key in members if _names_image(key) and key not in self._keys]
        if len(missing) == len(others) == 1 and _role(missing[0]) == _role(others[0]):
            members[missing[0]] = members.pop(others[0])
        if absent := [key for key in self._keys if key not in members]:
            raise DataError(
                f"{members['__key__']} has no .{absent[0]}, which the first row has. Choose keys "
                "that all rows have with columns=. The loader's on_error='skip' passes over such "
                "rows."
            )
        keys = self._options.columns or [*self._keys, *(members.keys() - self._keys)]
        return {key: self._decoded(members, key) for key in keys}

    def _members(self, index: int) -> dict[str, Any]:
        """The bytes of each member of a row, keyed by what follows the first dot of its name."""
        number, row = self._place(index)
        start, stop = self._bounds[number][row : row + 2].tolist()
        data = bytes(self._files[number].read(start, stop - start))
        members: dict[str, Any] = {}
        with parsing(self._originals[number].path, _KIND):
            for member, stem, key in _sample_members(io.BytesIO(data)):
                members["__key__"] = stem
                expect(key not in members, f"it holds {member.name} twice")
                members[key] = data[member.offset_data : member.offset_data + member.size]
            expect(members, "it has changed since it was indexed")
        return members

    def _decoded(self, members: dict[str, Any], key: str) -> Any:
        data, suffix, name = members[key], key.rpartition(".")[2], f"{members['__key__']}.{key}"
        if key in self._decoders:
            return self._decoders[key](data, name)
        if suffix == "npy":
            return read_npy(File(name, 0, "", DEFAULT_ACCESS).holding(data)).copy()
        with parsing(name, f"a .{suffix} file"):
            if suffix == "json":
                return parse_json(data)
            with damage_on(ValueError):
                return (
                    int(data)
                    if suffix in _INTEGERS
                    else data.decode()
                    if suffix in _TEXTS
                    else data
                )

    def _place(self, index: int) -> tuple[int, int]:
        number = int(self._runs.run_of(np.array(index)))
        return number, index - int(self._runs.offsets[number])

    def _unpacked(self, file: File) -> File:
        refuse_lfs_pointer(file)
        if file.name.lower().endswith(".tar"):
            return file

        def unpack(out: Any) -> None:
            name = re.sub(r"(?i)\.tgz$", ".gz", file.name)
            with file.opened() as raw, decompressed(raw, name) as stream:
                while True:
                    with parsing(file.path, _KIND), damage_on(*decompression_errors()):
                        data = stream.read(1 << 20)
                    if not data:
                        return
                    out.write(data)

        return scratch_file(self._scratch.file(fingerprint(file.path), unpack))

    def _indexed(self, number: int) -> np.ndarray:
        file, original = self._files[number], self._originals[number]
        name = None
        if file.size >= _CACHED_FROM and original.stamp:
            name = "tar-" + fingerprint(original.path, original.size, original.stamp)
        with parsing(original.path, _KIND):
            return np.array(cached_integers(name, lambda: [_row_bounds(file)]))

    def only(self, key: str) -> BaseSource:
        wanted = [each for each in self._keys if f"{key}.".startswith(f"{each}.")]
        if not wanted:
            return self
        part = copy.copy(self)
        part._keys, part._options = (
            wanted,
            dataclasses.replace(self._options, columns=tuple(wanted)),
        )
        return part

    def origin(self, index: int) -> str:
        number, row = self._place(index)
        return f"sample {row} of {self._originals[number].path}"

    def _identity(self) -> tuple[object, ...]:
        return (
            "webdataset",
            self._runs.lengths,
            sampled_bytes(self._files),
            self._keys,
            *self._options.identity(),
        )


def _row_bounds(file: File) -> np.ndarray:
    """Where each row starts, and then where the last one ends."""
    starts, last, end = [], None, 0
    with file.stream() if file.is_remote else open(file.path, "rb") as stream:
        for member, stem, _ in _sample_members(stream):
            if stem != last:
                starts.append(member.offset)
            last, end = stem, member.offset_data + -(-member.size // 512) * 512
        # `tarfile` takes a cut or damaged header for the end of the archive.
        rest = file.read(max(stream.tell() - 512, end, 0), 1 << 16)
        expect(len(rest) >= 512 and not any(rest), "it has no proper end")
    return np.array([*starts, end], np.int64)


def _sample_members(stream: Any) -> Iterator[tuple[tarfile.TarInfo, str, str]]:
    """Each file that belongs to a row, with its stem and its key."""
    with (
        damage_on(tarfile.TarError, ValueError, OverflowError, RecursionError),
        tarfile.open(fileobj=stream, mode="r:") as archive,
    ):
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            folder, name = posixpath.split(member.name)
            stem, _, key = name.partition(".")
            if member.isdir() or not stem or not key or "__MACOSX" in folder:
                continue
            if not member.isreg() or member.issparse():
                fix = "Write it again with tar --dereference --hard-dereference."
                raise Unsupported(f"{member.name} as a link or a sparse file", fix)
            yield member, posixpath.join(folder, stem).removeprefix("./"), key.lower()


def _names_image(key: str) -> bool:
    return f".{key}".endswith(images.SUFFIXES)


def _role(key: str) -> str:
    return key.rpartition(".")[0]
