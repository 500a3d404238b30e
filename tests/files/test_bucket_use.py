"""What opening a corpus in a bucket costs, and what a user is told when a bucket says no."""

import os
import pickle

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError, checkpoints, models, tokens
from jaxdata._files import claims, lookups
from jaxdata._files.access import Access
from jaxdata._files.remote.clients import file_system
from tests.files.test_buckets import arrays, buckets, gcs, place, s3  # noqa: F401
from tests.helpers import assert_same, run_python, write_megatron, write_raw

# ruff: noqa: F811


def on_each_request(place, monkeypatch, look):
    """Calls `look` with the text of each request that jaxdata's client makes."""
    system = file_system(place.url, Access(**place.options))
    name = "_call_s3" if place.url.startswith("s3") else "_call"
    call = getattr(system, name)

    async def watched(*arguments, **options):
        look(f"{arguments[:2]} {options.get('Key', '')}")
        return await call(*arguments, **options)

    monkeypatch.setattr(system, name, watched)


@buckets
@pytest.mark.parametrize(
    ("documents", "pattern", "most"), [(None, "", 5), (500, "/*.bin", 6), (30_000, "", 9)]
)
def test_opening_takes_few_requests_for_each_shard(
    place, tmp_path, monkeypatch, documents, pattern, most
):
    ids = np.random.default_rng(0).integers(50_000, size=(4, 300_000), dtype=np.uint16)
    for number, each in enumerate(ids):
        if documents:
            write_megatron(tmp_path / str(number), each.reshape(documents, -1))
        else:
            write_raw(tmp_path / f"{number}.bin", each)
    place.upload(tmp_path)
    on_each_request(place, monkeypatch, (requests := []).append)
    corpus = tokens.load(place.url + pattern, **place.options)
    reads = [each for each in requests if "get_object" in each or "alt=media" in each]
    assert 4 * 5 <= len(reads) <= 4 * most
    assert len(requests) - len(reads) <= 8
    assert corpus.fingerprint == tokens.load(tmp_path).fingerprint


@buckets
def test_nothing_is_remembered_once_a_corpus_is_open(place):
    place.system.pipe(f"{place.url}/a.bin", np.full(99, 1, "<u2").tobytes())
    corpus = tokens.load(place.url, **place.options)
    pickled = pickle.dumps(corpus)
    place.system.pipe(f"{place.url}/a.bin", np.full(99, 2, "<u2").tobytes())
    with pytest.raises(DataError, match="rewritten|replaced"):
        corpus[0]
    with pytest.raises(DataError, match="changed after it was opened"):
        pickle.loads(pickled)


@given(st.integers(1, 600_000), st.lists(st.tuples(st.floats(0, 1), st.integers(1, 9000))))
def test_remembered_reads_give_the_bytes_of_the_file(size, ranges):
    def fetch(start, stop):
        assert 0 <= start < stop <= size
        return content[start:stop]

    content, remembered = np.random.default_rng(0).bytes(size), lookups.Lookups()
    for where, count in ranges * 2:
        start = int(where * (size - 1))
        stop = min(start + count, size)
        assert remembered.read(("a", ""), size, start, stop, fetch) == content[start:stop]


@buckets
def test_an_interrupted_export_says_so_and_can_be_run_again(place, tmp_path, monkeypatch):
    def interrupted(url, *arguments, **options):
        if url.endswith(".safetensors"):
            raise KeyboardInterrupt
        return upload(url, *arguments, **options)

    def export():
        checkpoints.export(arrays(2), place.url, like=tmp_path / "model", **place.options)

    checkpoints.write(arrays(1), tmp_path / "model/model.safetensors")
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    upload = claims.upload
    with monkeypatch.context() as patch:
        patch.setattr(claims, "upload", interrupted)
        with pytest.raises(KeyboardInterrupt):
            export()
    assert place.system.cat_file(f"{place.url}/config.json")
    for read in checkpoints.read, models.from_pretrained:
        with pytest.raises(DataError, match="was interrupted.*run it again"):
            read(place.url, **place.options)
    export()
    assert_same(dict(checkpoints.read(place.url, **place.options)), arrays(2))


def test_a_run_whose_only_step_is_half_written_says_so(tmp_path):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{url}/3/_UNFINISHED": b"", f"{url}/3/default/a/0": b"1"})
    with pytest.raises(DataError, match="/3 is unfinished: a write to it was interrupted"):
        checkpoints.read(url)


def deny(place, monkeypatch, *words):
    def look(request):
        if any(word in request for word in words):
            raise PermissionError("Access Denied")

    on_each_request(place, monkeypatch, look)


@buckets
def test_a_denied_delete_is_named(place, monkeypatch):
    deny(place, monkeypatch, "delete_object", "DELETE")
    with pytest.raises(DataError, match="_UNFINISHED is denied, so it cannot be deleted.*marker"):
        checkpoints.write(arrays(1), place.url, **place.options)


@buckets
def test_without_permission_to_list_an_absent_index_is_not_blamed(place, monkeypatch):
    place.system.pipe(f"{place.url}/a.bin", np.full(99, 1, "<u2").tobytes())
    deny(place, monkeypatch, "list_objects", "'b/{}/o'")
    with pytest.raises(DataError, match=r"cannot tell whether .* optional file a\.idx.*may list"):
        tokens.load(f"{place.url}/a.bin", **place.options)


@buckets
@pytest.mark.parametrize("name", ["orbax", "a.safetensors"])
def test_a_write_to_a_missing_bucket_names_it(place, name):
    url = place.url.replace("//bucket/", "//missing/")
    with pytest.raises(DataError, match="the bucket missing was not found"):
        checkpoints.write(arrays(1), f"{url}/{name}", **place.options)


def test_only_a_local_glob_points_to_the_working_directory(tmp_path):
    with pytest.raises(DataError, match="Check the pattern and the address"):
        tokens.load("memory://nothing/*.bin")
    with pytest.raises(DataError, match="Check the pattern and the working directory"):
        tokens.load(tmp_path / "*.bin")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_an_unpacked_tensor_outlives_a_fork_and_not_its_owner(tmp_path):
    code = """
import os, sys
from jaxdata import checkpoints
lazy = checkpoints.read(sys.argv[1])
assert lazy["a"].sum() == 9 and os.listdir(os.environ["TMPDIR"])
if not os.fork():
    sys.exit()
os.wait()
assert lazy["a"].sum() == 9
"""
    np.savez_compressed(tmp_path / "a.npz", a=np.ones(9))
    (scratch := tmp_path / "scratch").mkdir()
    assert run_python(code, str(tmp_path / "a.npz"), TMPDIR=str(scratch)).returncode == 0
    assert not list(scratch.iterdir())
