"""NumPy's `.npz`: a zip archive with an `.npy` file for each column."""

import shutil
import struct
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._loading.source import BaseSource
from jaxdata._sources.arrays import ArraySource, FileArray
from jaxdata._sources.options import SourceOptions
from jaxdata._sources.scratch import Scratch, scratch_file
from jaxdata._tensors.npz import KIND, ZIP_ERRORS, member_header, open_archive
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.parsing import Unsupported, damage_on, parsing
from jaxdata.errors import DataError


class _Member(NamedTuple):
    """Where an array's `.npy` bytes are."""

    file: File
    start: int
    size: int


def open_npz(files: Sequence[File], name: str, options: SourceOptions) -> BaseSource:
    """Arrays are mapped where they lie. A compressed one is first unpacked to the local disk."""
    if len(files) > 1:
        raise DataError(f"{name} is {len(files):,} .npz files. Give one, or join their arrays.")
    (file,), scratch = files, Scratch()
    refuse_lfs_pointer(file)
    options.decoders((), file.path)
    with parsing(file.path, KIND), file.stream() as stream:
        archive, entries = open_archive(stream)
        columns = {
            key: _array(_member(file, archive, entries[key], scratch), key)
            for key in options.chosen(list(entries), file.path)
        }
    sizes = {key: len(each) if each.shape else None for key, each in columns.items()}
    if len(set(sizes.values())) > 1 or None in sizes.values():
        raise DataError(
            f"The arrays of {file.path} differ in their numbers of rows: {sizes}. Choose those "
            "that belong together with columns=."
        )
    return ArraySource({(key,): each for key, each in columns.items()}, file.path, scratch)


def _member(
    file: File, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, scratch: Scratch
) -> _Member:
    with damage_on(*ZIP_ERRORS), archive.open(entry) as member:
        if entry.compress_type == zipfile.ZIP_STORED:
            lengths = struct.unpack("<HH", file.read(entry.header_offset + 26, 4))
            return _Member(file, entry.header_offset + 30 + sum(lengths), entry.file_size)
        path = scratch.file(
            fingerprint(entry.filename), lambda out: shutil.copyfileobj(member, out)
        )
    return _Member(scratch_file(path), 0, entry.file_size)


def _array(member: _Member, key: str) -> Any:
    part = member.file.part(member.start, member.size)
    shape, fortran_order, dtype, start = member_header(part, member.size, key)
    if dtype.hasobject:
        raise Unsupported(
            f"Python objects in {key!r}", "Leave it out with columns=, or save numbers."
        )
    if shape and dtype.kind not in "SU" and not (fortran_order and len(shape) > 1):
        return FileArray(member.file, member.start + start, shape, dtype)
    with damage_on(ValueError):
        values = np.frombuffer(member.file.read(member.start + start, member.size - start), dtype)
        values = values.reshape(shape, order="F" if fortran_order else "C")
        return values.astype(object) if dtype.kind in "SU" else np.array(values, order="C")
