"""Parquet files, whose rows can only be decoded a whole row group at a time.

A shuffle needs a few rows of every group for each batch. So groups are kept once they are decoded:
in memory if all fit in a small budget, and otherwise as Arrow files on the local disk, which are
mapped. Reading in order keeps only the last few.
"""

import collections
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxdata._files.access import cache_folder
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.mapping_budget import reserve_mappings
from jaxdata._loading.source import BaseSource
from jaxdata._sources.arrow_values import arrow
from jaxdata._sources.chunks import Chunk, Chunks, mapped_buffer
from jaxdata._sources.options import SourceOptions
from jaxdata._sources.scratch import Scratch
from jaxdata._sources.tables import TableSource, check_same_columns
from jaxdata._text.records.formats.parquet_file import opened_parquet
from jaxdata._util.fingerprint import fingerprint, spread
from jaxdata._util.parsing import Unsupported, expect
from jaxdata._util.ranges import offsets_of
from jaxdata._util.threads import map_ahead, map_waiting
from jaxdata.errors import warn

_MEMORY_BYTES = 1 << 25
_FEWEST_KEPT, _MOST_MAPPED = 3, 8192


class _RowGroup(NamedTuple):
    file: File
    number: int
    first_row: int


class ParquetChunks(Chunks):
    def __init__(self, files: Sequence[File], name: str) -> None:
        footers = map_waiting(_footer, files, remote=files[0].is_remote)
        self.name, self.schema = name, footers[0][0]
        self.sizes = [size for _, sizes, _ in footers for size in sizes]
        self._digests = [digest for *_, digest in footers]
        self._groups = []
        for file, (schema, sizes, _) in zip(files, footers, strict=True):
            check_same_columns(schema, file, self.schema, files[0])
            self._groups += [
                _RowGroup(file, *each) for each in enumerate(offsets_of(sizes)[:-1].tolist())
            ]
        self._scratch = Scratch()
        self._reset()

    def _reset(self) -> None:
        self._loaded: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._mapped: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._locks: dict[Any, threading.Lock] = {}
        self._lock = threading.Lock()
        self._last = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(["_loaded", "_mapped", "_locks", "_lock"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._reset()

    def get(self, numbers: list[int], columns: list[str]) -> Iterator[Chunk]:
        if not numbers:
            return iter(())
        # A read in order continues near the last one. A scattered one will need its groups again.
        scattered = (
            numbers[-1] - numbers[0] >= len(numbers)
            or abs(numbers[0] - self._last) >= _FEWEST_KEPT
            or len(numbers) == len(self.sizes)
        )
        self._last = numbers[-1]
        keys = [(number, *columns) for number in numbers]
        if all(key in self._mapped or key in self._loaded for key in keys):
            return (self._chunk(key, scattered) for key in keys)
        return map_ahead(lambda key: self._chunk(key, scattered), keys, ahead=2, threads=2)

    def _chunk(self, key: tuple[Any, ...], scattered: bool) -> Chunk:
        with self._locks.setdefault(key, threading.Lock()):  # So that threads decode it only once.
            chunk = self._mapped.get(key, self._loaded.get(key))
            if chunk is not None:
                return chunk
            name = fingerprint(*key)
            if not (path := self._scratch.find(name)):
                batch = self._decoded(self._groups[key[0]], list(key[1:]), self.sizes[key[0]])
                all_fit = batch.nbytes * sum(self.sizes) <= _MEMORY_BYTES * len(batch)
                if all_fit or not scattered or not self._has_room(batch.nbytes):
                    return self._keep(self._loaded, key, Chunk(batch, all_fit))
                path = self._scratch.file(name, lambda stream: _write_arrow(batch, stream))
            chunk = Chunk(_first_batch(buffer := mapped_buffer(path)), is_mapped=True)
            if reserve_mappings(chunk, 1, are_needed=True):
                return self._keep(self._mapped, key, chunk)
            warn(
                f"This process has no memory mappings left for the row groups of {self.name}, so "
                "shuffling will be slow. Open fewer files at once, or raise vm.max_map_count."
            )
            return self._keep(self._loaded, key, Chunk(_first_batch(buffer.to_pybytes()), False))

    def _keep(self, kept: collections.OrderedDict[Any, Any], key: Any, chunk: Chunk) -> Chunk:
        with self._lock:
            kept[key] = chunk
            most = (
                _MOST_MAPPED
                if kept is self._mapped
                else 2 * _MEMORY_BYTES // (chunk.batch.nbytes + 1)
            )
            while len(kept) > max(most, _FEWEST_KEPT):
                kept.popitem(last=False)
        return chunk

    def _has_room(self, size: int) -> bool:
        if not (has_room := self._scratch.has_room(size)):
            warn(
                f"{cache_folder()} has no room for decoded row groups of {self.name}, so shuffling "
                "will be very slow. Set JAXDATA_CACHE to a folder with room for the data."
            )
        return has_room

    def _decoded(self, group: _RowGroup, columns: list[str], size: int) -> Any:
        with group.file.opened() as raw, opened_parquet(raw, group.file.path) as file:
            table = file.read_row_group(group.number, columns, use_threads=False).select(columns)
            expect(len(table) == size, "its counts of rows disagree")
            table.validate(full=True)
            batches = table.combine_chunks().to_batches()
            if len(batches) > 1:
                raise Unsupported("over 2 GB of a column in a row group", "Write smaller groups.")
            return batches[0].cast(arrow().schema(map(self.schema.field, columns)))

    def origin(self, number: int, row: int) -> str:
        group = self._groups[number]
        return f"row {group.first_row + row} of {group.file.path}"

    def identity(self) -> object:
        return self._digests


def open_parquet(files: Sequence[File], name: str, options: SourceOptions) -> BaseSource:
    if keys := {
        key
        for file in files
        for key in re.findall(r"/(\w+)=[^/]*(?=/)", file.path.removeprefix(name))
    }:
        warn(
            f"{name} is partitioned by {sorted(keys)}. Those columns are only in the folders' "
            "names, so the rows lack them."
        )
    return TableSource(ParquetChunks(files, name), options)


def _footer(file: File) -> tuple[Any, list[int], str]:
    """The schema, the rows in each group, and a digest of the footer with its statistics."""
    refuse_lfs_pointer(file)
    with file.opened() as raw, opened_parquet(raw, file.path) as opened:
        about = opened.metadata
        sizes = [about.row_group(number).num_rows for number in range(about.num_row_groups)]
        samples = [file.read(start, 1024) for start in spread(file.size, 4).tolist()]
        footer = file.read(max(file.size - about.serialized_size - 8, 0))
        return opened.schema_arrow, sizes, fingerprint(footer, samples)


def _first_batch(data: Any) -> Any:
    return arrow().ipc.open_stream(data).read_next_batch()


def _write_arrow(batch: Any, stream: Any) -> None:
    with arrow().ipc.new_stream(stream, batch.schema) as writer:
        writer.write(batch)
