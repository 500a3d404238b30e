"""Arrow's files and streams, and the folders of them that `Dataset.save_to_disk` writes."""

import contextlib
import functools
import gc
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata._files.file import File
from jaxdata._files.mapping import Watch
from jaxdata._files.mapping_budget import most_mappings, reserve_mappings
from jaxdata._loading.source import BaseSource
from jaxdata._sources.arrow_values import arrow
from jaxdata._sources.chunks import Chunk, Chunks, mapped_buffer
from jaxdata._sources.options import SourceOptions
from jaxdata._sources.scratch import Scratch
from jaxdata._sources.tables import TableSource, check_same_columns
from jaxdata._text.records.formats.saved_dataset import saved_files
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.parsing import damage_on, expect, parsing
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError


class ArrowChunks(Chunks):
    """Record batches of mapped files. Remote or compressed ones are first copied to the disk."""

    def __init__(self, files: Sequence[File], name: str, scratch: Scratch) -> None:
        self._files, self.name, self._scratch = files, name, scratch
        self._batches: list[Any] = []
        self._starts: list[tuple[File, int]] = []
        self._checked: dict[int, Chunk] = {}
        self.watches: list[list[Watch]] = []
        self._reserve_mappings()
        for file in files:
            with file.unchanged():
                schema, batches = _mapped(file, scratch)
            self.watches += [[] if file.is_remote else [Watch([file])]] * len(batches)
            self.schema = getattr(self, "schema", schema)
            check_same_columns(schema, file, self.schema, files[0])
            self._batches += batches
            self._starts += [(file, at) for at in offsets_of(list(map(len, batches)))[:-1].tolist()]
        self.sizes = list(map(len, self._batches))

    def _reserve_mappings(self) -> None:
        count = len(self._files)
        if reserve_mappings(self, count, are_needed=True):
            return
        gc.collect()  # Sources that are no longer in use may still hold theirs.
        if not reserve_mappings(self, count, are_needed=True):
            raise DataError(
                f"{self.name} needs {count:,} memory mappings, one for each Arrow file, and this "
                f"process would then have over {most_mappings():,} for its data. Join the files "
                "into fewer, open fewer sources at once, or raise vm.max_map_count."
            )

    def get(self, numbers: list[int], columns: list[str]) -> Iterator[Chunk]:
        for number in numbers:
            batch = self._batches[number]
            if number not in self._checked:
                with self.watching([number]), _reading(self._starts[number][0]):
                    batch.validate(full=True)  # Arrow trusts offsets, and bad ones would crash it.
                self._checked[number] = Chunk(batch, is_mapped=True)
            yield self._checked[number]

    def origin(self, number: int, row: int) -> str:
        file, start = self._starts[number]
        return f"row {start + row} of {file.path}"

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowChunks, (self._files, self.name, self._scratch)


def open_arrow(files: Sequence[File], name: str, options: SourceOptions) -> BaseSource:
    return TableSource(ArrowChunks(files, name, Scratch()), options)


def open_saved_dataset(state: File, options: SourceOptions) -> BaseSource:
    return open_arrow(saved_files(state), os.path.dirname(state.path), options)


def _mapped(file: File, scratch: Scratch) -> tuple[Any, list[Any]]:
    pa, path = arrow(), scratch.local(file)
    is_stream = file.head(6) != b"ARROW1"
    with _reading(file):
        mapped = mapped_buffer(path)
        # A stream that is cut between two batches would otherwise just end early.
        expect(not is_stream or file.read(max(file.size - 4, 0)) == bytes(4), "it ends too soon")
        reader = pa.ipc.open_stream(mapped) if is_stream else pa.ipc.open_file(mapped)
        batches = (
            iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        )
        kept: list[Any] = []
        for batch in batches:
            kept.append(batch)
            if not _lies_within(batch, mapped.address, mapped.size):  # The file is compressed.
                copy = functools.partial(_copy, itertools.chain(kept, batches), reader.schema)
                plain = mapped_buffer(scratch.file(fingerprint("unpacked", file.path), copy))
                return reader.schema, list(pa.ipc.open_stream(plain))
        return reader.schema, kept


def _lies_within(batch: Any, start: int, size: int) -> bool:
    buffers = (each for column in batch.columns for each in column.buffers() if each and each.size)
    return all(start <= each.address < start + size for each in itertools.islice(buffers, 1))


def _copy(batches: Iterator[Any], schema: Any, stream: Any) -> None:
    with arrow().ipc.new_stream(stream, schema) as writer:
        while True:
            with damage_on(OSError):  # Otherwise it would be reported as a failed write.
                batch = next(batches, None)
            if batch is None:
                return
            batch.validate(full=True)
            writer.write(batch)


@contextlib.contextmanager
def _reading(file: File) -> Iterator[None]:
    with (
        parsing(file.path, "an Arrow file"),
        damage_on(arrow().ArrowException, OSError, UnicodeError),
    ):
        yield
