"""What comes from the disk, for files that are not in the page cache."""

import gc
import os
import pickle
import sys

import numpy as np
import pyarrow as pa
import pytest

import jaxdata
from jaxdata._files.find import find_file
from jaxdata._files.skimming import Skimmer
from jaxdata._sources import arrow_paging
from jaxdata._tensors.plain_pickle import _Skipping

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts the bytes.")
ROWS, WIDTH = 4096, 2048
VALUES = np.arange(ROWS * WIDTH, dtype=np.int32).reshape(ROWS, WIDTH)


def read_bytes():
    with open("/proc/self/io") as stream:
        return int(dict(line.split(": ") for line in stream)["read_bytes"])


def evict(path):
    with path.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(autouse=True)
def _needs_a_disk(tmp_path):
    (path := tmp_path / "trial").write_bytes(b"a" * 9999)
    evict(path)
    before = read_bytes()
    path.read_bytes()
    if read_bytes() == before:
        pytest.skip("This file system does not count what it reads.")


def npy(folder, view=lambda array: array):
    np.save(path := folder / "a.npy", VALUES)
    return path, lambda: {"x": view(np.load(path, mmap_mode="r"))}, view(VALUES)


def npz(folder):
    np.savez(path := folder / "a.npz", x=VALUES)
    return path, lambda: path, VALUES


def arrow(folder, fixed=False, open=lambda path: path):
    column = pa.FixedSizeListArray.from_arrays(VALUES.ravel(), WIDTH)
    table = pa.table({"x": column if fixed else column.cast(pa.list_(pa.int32()))})
    with pa.ipc.new_stream(path := folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, ROWS // 2)
    return path, lambda: open(str(path)), VALUES


def dataset(folder):
    return arrow(folder, open=pytest.importorskip("datasets").Dataset.from_file)


FILES = {
    "npy": npy,
    "view of npy": lambda folder: npy(folder, lambda array: array[::-1, 8:]),
    "npz": npz,
    "arrow": arrow,
    "arrow of fixed lists": lambda folder: arrow(folder, fixed=True),
    "Dataset": dataset,
}


@pytest.mark.slow
@pytest.mark.parametrize("format", FILES)
def test_shuffled_rows_cost_little_more_than_their_bytes(tmp_path, format):
    path, data, values = FILES[format](tmp_path)
    gc.collect()
    evict(path)
    source = jaxdata.as_source(data())
    rows = np.random.default_rng(0).permutation(ROWS)[:256]
    before = read_bytes()
    batch = source.read(rows)["x"]
    assert batch.nbytes / 2 < read_bytes() - before < 3 * batch.nbytes
    np.testing.assert_array_equal(batch, values[rows])


def test_an_arrow_file_is_opened_without_reading_or_copying_it(tmp_path, cache):
    table = pa.table({"x": VALUES.ravel()})
    with pa.ipc.new_file(path := tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, len(table) // 4)
    evict(path)
    before = read_bytes()
    source = jaxdata.as_source(path)
    assert not list(cache.glob("scratch/*/*"))
    assert read_bytes() - before < VALUES.nbytes / 2
    assert source[9]["x"] == 9


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (pa.int16(), lambda data: int.from_bytes(data, "little")),
        (pa.string(), bytes.decode),
        (pa.large_binary(), bytes),
        (pa.list_(pa.uint8(), 2), list),
        (pa.large_list(pa.list_(pa.uint8())), lambda data: [[], list(data)]),
        (pa.struct([("a", pa.null()), ("b", pa.binary(2))]), lambda data: {"b": data}),
    ],
    ids=lambda each: "" if callable(each) else str(each),
)
def test_the_bytes_that_are_asked_for_are_the_rows_own(kind, make):
    array = pa.array(map(make, [b"ab", b"cd", b"ef", b"gh"]), kind)[1:]
    *_, ranges = arrow_paging._levels([(arrow_paging.layout_of(array), 1, 2)])
    assert [pa.foreign_buffer(*each).to_pybytes() for each in ranges] == [b"ef"]


def test_indexing_a_pickle_waits_for_the_disk_only_a_few_times(tmp_path):
    layers = {f"layers.{n}": np.ones((1 + n % 3) << 16, np.uint8) for n in range(200)}
    (path := tmp_path / "a.pickle").write_bytes(pickle.dumps(layers))
    evict(path)
    file, went_to_disk = find_file(str(path)), []

    def fill(offset, buffer):
        before = read_bytes()
        file.read_into([(offset, buffer)])
        went_to_disk.append(read_bytes() > before)

    assert list(_Skipping(file, Skimmer(file, fill)).load()) == list(layers)
    assert len(went_to_disk) <= len(layers)
    assert sum(went_to_disk) < 20
