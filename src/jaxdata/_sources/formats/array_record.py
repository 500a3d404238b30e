"""ArrayRecord files, through Google's reader. A row is its `record`, as bytes."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import sampled_bytes
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata._sources.arrow_values import objects
from jaxdata._sources.options import SourceOptions
from jaxdata._sources.scratch import Scratch
from jaxdata._util.parsing import damage_on, expect, parsing
from jaxdata._util.ranges import Runs

_MOST_OPEN = 128


class ArrayRecordSource(BaseSource):
    def __init__(self, files: Sequence[File], scratch: Scratch) -> None:
        self._files, self._scratch = files, scratch
        self._idle: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        sizes = []
        for number, file in enumerate(files):
            refuse_lfs_pointer(file)
            with self._reader(number) as reader:
                sizes.append(reader.num_records())
        self._runs = Runs(np.zeros(len(files)), sizes)
        super().__init__(self._runs.total)

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        for batch in indices:
            numbers, local = self._runs.run_of(batch), self._runs.origin(batch)
            records = np.empty(len(batch), object)
            for number in np.unique(numbers).tolist():
                with self._reader(number) as reader:
                    records[numbers == number] = objects(
                        reader.read(local[numbers == number].tolist())
                    )
            yield {"record": records}

    @contextlib.contextmanager
    def _reader(self, number: int) -> Iterator[Any]:
        """A reader serves one thread at a time, and is kept for the next."""
        from array_record.python.array_record_module import ArrayRecordReader

        file = self._files[number]
        with self._lock:
            reader = self._idle.pop(number, None)
        with (
            file.unchanged(),
            parsing(file.path, "an ArrayRecord file"),
            damage_on(RuntimeError, UnicodeError),
        ):
            # These options are for random access: no reading ahead, and no threads of its own.
            reader = reader or ArrayRecordReader(
                self._scratch.local(file), "readahead_buffer_size:0,max_parallelism:0"
            )
            expect(reader.ok(), "its index cannot be read")
            yield reader
        with self._lock:
            self._idle[number] = reader
            if len(self._idle) > _MOST_OPEN:
                self._idle.popitem(last=False)

    def origin(self, index: int) -> str:
        at = np.array(index)
        return f"record {self._runs.origin(at)} of {self._files[int(self._runs.run_of(at))].path}"

    def _identity(self) -> tuple[object, ...]:
        return "array_record", self._runs.lengths, sampled_bytes(self._files)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecordSource, (self._files, self._scratch)


def open_array_records(files: Sequence[File], name: str, options: SourceOptions) -> BaseSource:
    options.chosen(["record"], name)
    options.decoders((), name)
    return ArrayRecordSource(files, Scratch())
