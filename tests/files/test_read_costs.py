"""What a batch costs where reading is slow: bytes from a cold disk, and requests to a server."""

import gc
import os
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import jaxdata
from jaxdata import DataError, DataWarning, tokens
from jaxdata._loading.order import Order
from tests.helpers import write_raw
from tests.servers import serving
from tests.sizes import shrink

LENGTH = 2048


def documents(count):
    stream = np.random.default_rng(0).integers(1, 50257, count, np.uint16)
    ends = np.cumsum(np.random.default_rng(1).integers(2, 900, count // 400))
    stream[ends[ends < count]] = stream[-1] = 0
    return stream


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_raw(tmp_path_factory.mktemp("tokens") / "a.bin", documents(24_000_000))


def bytes_from_disk(path, read):
    def so_far():
        return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])

    if not Path("/proc/self/io").exists():
        pytest.skip("This system does not count the bytes that come from the disk.")
    gc.collect()  # Pages stay while a mapping holds them.
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = so_far()
    read()
    if so_far() == before:
        pytest.skip("The temporary folder is not on a disk.")
    return so_far() - before


@pytest.mark.slow
@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(("make", "most"), [(tokens.blocks, 3), (tokens.pack, 7)])
def test_shuffled_rows_of_a_cold_file_read_only_the_pages_that_they_touch(path, make, most, mmap):
    def rows():
        return make(tokens.load(path, eos_id=0, mmap=mmap), LENGTH)

    wanted = np.random.default_rng(0).choice(len(rows()), 128, replace=False)
    rows().read(wanted)  # What Python imports on first use comes from the disk too.
    fresh = rows()
    assert bytes_from_disk(path, lambda: fresh.read(wanted)) < most * 128 * 2 * LENGTH


@pytest.mark.parametrize("make", [tokens.blocks, tokens.pack])
def test_a_mapped_file_that_is_written_in_place_is_an_error(tmp_path, make):
    path = write_raw(tmp_path / "a.bin", documents(5000))
    rows = make(tokens.load(path, eos_id=0), 64)
    rows.read([0])
    with path.open("r+b") as file:
        file.write(bytes(100))
    os.utime(path, ns=(0, 0))  # The clock may not have moved on.
    with pytest.raises(DataError, match=r"a\.bin was rewritten"):
        rows.read([1])


def test_a_mapped_file_that_is_replaced_goes_on_as_it_was(tmp_path):
    path = write_raw(tmp_path / "a.bin", np.arange(5000))
    rows = tokens.blocks(tokens.load(path), 10)
    rows.read([0])
    write_raw(tmp_path / "new", np.arange(5000)[::-1]).replace(path)
    assert rows[7]["input_ids"].tolist() == list(range(70, 80))


@pytest.fixture
def server(path, monkeypatch):
    shrink(monkeypatch, small_remote_bytes=0)
    with serving(path.parent) as server:
        yield server


def packed(where):
    return tokens.pack(tokens.load(where, eos_id=0), LENGTH, group_size=256)


@pytest.mark.parametrize("interleave", [None, 32])
def test_packed_rows_in_blocks_take_at_most_two_requests_a_batch(path, server, interleave):
    options = {"seed": 0, "shuffle_block": 128, "interleave": interleave}
    remote = jaxdata.loader(packed(f"{server.url}/a.bin"), 32, **options)
    before = server.requests.total()
    for ours, local in zip(remote, jaxdata.loader(packed(path), 32, **options), strict=True):
        np.testing.assert_array_equal(ours["target_ids"], local["target_ids"])
    assert server.requests.total() - before <= 2 * len(remote)


def test_one_of_many_hosts_fetches_little_but_its_own_interleaved_blocks(server):
    rows, hosts = packed(f"{server.url}/a.bin"), 16
    steps = Order(len(rows), 0, 256, 2 * hosts).indices(np.arange(256 * 2 * hosts))
    own = steps.reshape(256, -1)[:, :2]
    requests, sent = server.requests.total(), server.sent
    assert len(list(rows.read_batches(own))) == 256
    assert server.requests.total() - requests < 8
    assert server.sent - sent < 1.5 * own.size * 2 * LENGTH


@pytest.mark.parametrize("make", [tokens.blocks, tokens.pack])
def test_a_selection_fetches_only_gaps_that_are_small_in_the_file(path, server, make):
    def rows(where):
        corpus = tokens.load(where, eos_id=0)
        chosen = np.random.default_rng(0).permutation(len(corpus))[:400]
        return make(jaxdata.select(corpus, chosen), LENGTH)

    remote, wanted = rows(f"{server.url}/a.bin"), [0, 9, 20, 31]
    before = server.requests.total()
    np.testing.assert_array_equal(
        remote.read(wanted)["target_ids"], rows(path).read(wanted)["target_ids"]
    )
    assert server.requests.total() - before <= sum(len(remote.documents(i)) + 1 for i in wanted)


def test_scattered_requests_get_one_warning_unless_there_is_a_cache(server):
    def read(**options):
        rows = tokens.blocks(tokens.load(f"{server.url}/a.bin", **options), 16)
        return list(islice(jaxdata.loader(rows, 8, seed=0), 40))

    with pytest.warns(DataWarning, match="a.bin takes .* requests.*shuffle_block") as caught:
        read()
    assert len(caught) == 1
    read(cache_bytes=1 << 26)
