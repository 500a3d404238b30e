"""A file that changes is never blended, and two writers never both succeed."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxdata import DataError, checkpoints, tokens
from jaxdata._files import mapping
from jaxdata._files.cache import cached_integers
from jaxdata._files.destinations import new_file
from jaxdata._files.find import find_file
from tests.helpers import run_python, write_raw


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


def test_mappings_are_counted_over_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_mapped", type(mapping._mapped)())
    monkeypatch.setattr(mapping, "_MOST_FILES", 3)
    files = [find_file(str(write_raw(tmp_path / "a.bin", [1])))] * 2
    first = mapping.map_files(files)
    assert (first is not None, mapping.map_files(files)) == (True, None)
    del first
    assert mapping.map_files(files) is not None
