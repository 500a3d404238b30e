"""A file that changes is never blended, and two writers never both succeed."""

import gc
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata
from jaxdata import DataError, DataWarning, checkpoints, tokens
from jaxdata._files import mapping, mapping_budget
from jaxdata._files.atomic import atomic_write, remove_abandoned
from jaxdata._files.cache import cached_integers
from jaxdata._files.destinations import new_file
from jaxdata._files.find import find_file
from tests.helpers import run_python, write_raw
from tests.servers import Handler, serving
from tests.sizes import shrink


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz"])
@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile])
def test_a_checkpoint_that_is_saved_over(tmp_path, suffix, replace):
    paths = tmp_path / f"last.{suffix}", tmp_path / f"new.{suffix}"
    for value, path in enumerate(paths):
        tensors = {name: np.full(4, value, np.float32) for name in "ab"}
        np.savez(path, **tensors) if suffix == "npz" else checkpoints.write(tensors, path)
        os.utime(path, (0, 0))  # So that a renamed file differs only in its inode.
    lazy = checkpoints.read(paths[0])
    paths[0].chmod(0o600)
    assert lazy["a"][0] == 0
    while paths[1].stat().st_ctime_ns <= paths[0].stat().st_ctime_ns:
        paths[1].chmod(0o600)
    replace(*reversed(paths))
    with pytest.raises(DataError, match=f"last.{suffix} was rewritten"):
        lazy["b"]


def test_a_mapped_file_that_is_replaced_is_read_as_it_was(tmp_path):
    rows = tokens.blocks(tokens.load(write_raw(tmp_path / "a.bin", [1] * 99)), 8)
    rows[0]
    os.replace(write_raw(tmp_path / "b.bin", [2] * 99), tmp_path / "a.bin")
    assert rows[5]["input_ids"].tolist() == [1] * 8


def test_a_flipped_bit_in_the_cache_is_mended(cache):
    cached_integers("entry", lambda: [np.arange(4)])
    with (cache / "entry").open("r+b") as stream:
        stream.write(b"\1")
    assert cached_integers("entry", lambda: [np.arange(4)]).tolist() == [0, 1, 2, 3]


def test_of_two_writers_one_succeeds(tmp_path):
    path, has_begun = str(tmp_path / "a"), threading.Event()

    def second():
        has_begun.wait()
        with new_file(path, overwrite=False) as stream:
            stream.write(b"second")

    with ThreadPoolExecutor() as pool:
        other = pool.submit(second)
        with new_file(path, overwrite=False) as stream:
            has_begun.set()
            threading.Event().wait(0.2)  # Room for the other to get ahead.
            stream.write(b"first")
        with pytest.raises(DataError, match="exists"):
            other.result()
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"a": b"first"}


def test_a_killed_write_leaves_nothing_after_the_next(tmp_path):
    code = """
import os, sys
from jaxdata._files.destinations import new_file
with new_file(sys.argv[1], overwrite=False):
    os._exit(0)
"""
    run_python(code, tmp_path / "a")
    assert os.listdir(tmp_path)
    with new_file(str(tmp_path / "a"), overwrite=False):
        pass
    assert os.listdir(tmp_path) == ["a"]


def test_a_killed_cache_write_leaves_nothing_after_the_next_run(cache):
    code = """
import os
from jaxdata._files.cache import cached_integers
cached_integers("killed", lambda: map(os._exit, [0]))
"""
    run_python(code, JAXDATA_CACHE=str(cache))
    assert len(os.listdir(cache)) == 1
    cached_integers("another", lambda: [np.arange(4)])
    assert os.listdir(cache) == ["another"]


def test_a_write_that_may_be_alive_is_not_taken_for_killed(tmp_path):
    recent, old = (tmp_path / f".{name}.0123456789abcdef.partial" for name in ("recent", "old"))
    for of_another_machine in recent, old:
        of_another_machine.touch()
    os.utime(old, (1, 1))
    with atomic_write(str(tmp_path / "live")):
        remove_abandoned(str(tmp_path))
    assert sorted(os.listdir(tmp_path)) == [recent.name, "live"]


@pytest.mark.parametrize("make", [tokens.blocks, tokens.pack])
@pytest.mark.parametrize("count", [1, 100])
def test_a_shard_that_is_written_in_place_among_many_is_noticed_at_once(tmp_path, make, count):
    for number in range(100):
        os.utime(write_raw(tmp_path / f"{number}.bin", [1] * 63 + [0]), (1, 1))
    rows = make(tokens.load(tmp_path, eos_id=0), 64)
    everything = rows.read(np.arange(len(rows)))
    with (tmp_path / "70.bin").open("r+b") as stream:
        stream.write(b"\2\0" * 8)
    with pytest.raises(DataError, match=r"70\.bin was rewritten"):  # noqa: PT012
        for first in range(0, len(rows), count):
            some = np.arange(first, min(first + count, len(rows)))
            assert (rows.read(some)["input_ids"] == everything["input_ids"][some]).all()


def append(path):
    with path.open("ab") as stream:
        stream.write(bytes(64))


@pytest.mark.parametrize("change", [os.utime, append])
@pytest.mark.parametrize(("mmap", "reads"), [(True, [0]), (True, []), (False, [0])])
def test_a_token_file_that_is_touched_or_appended_to_is_still_read(tmp_path, change, mmap, reads):
    os.utime(path := write_raw(tmp_path / "a.bin", np.arange(50_000)), (1, 1))
    rows = tokens.blocks(tokens.load(path, mmap=mmap), 10)
    for row in reads:
        rows[row]
    change(path)
    with pytest.warns(DataWarning, match="as after touch or an append"):
        assert rows[7]["input_ids"].tolist() == list(range(70, 80))
    assert rows[4998]["input_ids"][0] == 49_980
    with path.open("r+b") as stream:
        stream.seek(2 * 49_999)
        stream.write(b"\0\0")
    with pytest.raises(DataError, match="was rewritten|no longer has"):
        rows[7]


def test_touch_is_named_where_there_are_no_samples(tmp_path):
    checkpoints.write({"a": np.ones(4)}, path := tmp_path / "a.safetensors")
    lazy = checkpoints.read(path)
    os.utime(path, (1, 1))
    with pytest.raises(DataError, match="touch -a"):
        lazy["a"]


MONDAY, TUESDAY = "Mon, 01 Jan 2024 00:00:00 GMT", "Tue, 02 Jan 2024 00:00:00 GMT"


@pytest.mark.parametrize(
    ("first", "second", "size", "is_same"),
    [
        (('"a"', None), ('W/"a"', None), 99, True),
        (('W/"a"', None), ('"a"', None), 99, True),
        (('"a"', MONDAY), ('"b"', MONDAY), 99, True),
        (('"a"', MONDAY), (None, MONDAY), 99, True),
        ((None, MONDAY), ('"b"', MONDAY), 99, True),
        (('"a"', None), ('W/"b"', None), 99, False),
        (('"a"', MONDAY), ('"b"', TUESDAY), 99, False),
        (('"a"', MONDAY), ('"b"', MONDAY), 100, False),
        (('"a"', MONDAY), ('"b"', MONDAY), 5, False),
    ],
)
def test_which_answers_of_a_server_are_of_one_version(tmp_path, first, second, size, is_same):
    class Versioned(Handler):
        def answer(self, status, body=b"", headers=None, hang_up=False):
            headers = (headers or {}) | dict(zip(["ETag", "Last-Modified"], version, strict=True))
            super().answer(status, body, {name: each for name, each in headers.items() if each})

    write_raw(tmp_path / "a.bin", np.arange(99))
    with serving(tmp_path, handler=Versioned) as server:
        version = first
        rows = tokens.blocks(tokens.load(f"{server.url}/a.bin"), 8)
        version = second
        write_raw(tmp_path / "a.bin", np.arange(size))
        if is_same:
            assert rows[5]["input_ids"][0] == 40
        else:
            with pytest.raises(DataError, match="was rewritten"):
                rows[5]


def allow_mappings(monkeypatch, count):
    gc.collect()
    mapping_budget.reserve_mappings(set(), 0)  # Counts off those that were released.
    most = mapping_budget._used + count
    monkeypatch.setattr(mapping_budget, "most_mappings", lambda: most)


def test_arrow_and_token_files_share_one_budget_of_mappings(tmp_path, monkeypatch):
    table = pa.table({"x": [1]})
    for name in "ab":
        with pa.ipc.new_file(tmp_path / f"{name}.arrow", table.schema) as writer:
            writer.write(table)
    files = [find_file(str(tmp_path / "a.arrow"))]
    allow_mappings(monkeypatch, 3)
    source = jaxdata.as_source(tmp_path)
    assert mapping.map_files(files) is None
    with pytest.raises(DataError, match="needs 2 memory mappings.*max_map_count"):
        jaxdata.as_source(tmp_path)
    del source
    assert len(jaxdata.as_source(tmp_path)) == 2


def test_row_groups_beyond_the_budget_of_mappings_are_read(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": np.arange(100)}), tmp_path / "a.parquet", row_group_size=10)
    shrink(monkeypatch, parquet_memory=1)
    allow_mappings(monkeypatch, 3)
    rows = np.random.default_rng(0).permutation(100)
    with pytest.warns(DataWarning, match="no memory mappings left"):
        assert (jaxdata.as_source(tmp_path).read(rows)["x"] == rows).all()


def test_a_mapping_that_the_system_refuses_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError("Memory mapping file failed: Cannot allocate memory")

    with pa.ipc.new_file(tmp_path / "a.arrow", pa.schema({"x": pa.int8()})):
        pass
    monkeypatch.setattr(pa, "memory_map", refuse)
    with pytest.raises(DataError, match="a.arrow cannot be mapped.*max_map_count"):
        jaxdata.as_source(tmp_path)


def test_mappings_are_counted_over_the_process(tmp_path, monkeypatch):
    allow_mappings(monkeypatch, 6)
    files = [find_file(str(write_raw(tmp_path / "a.bin", [1])))] * 2
    first = mapping.map_files(files)
    assert (first is not None, mapping.map_files(files)) == (True, None)
    del first
    assert mapping.map_files(files) is not None
