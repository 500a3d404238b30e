import gc
import json
import pickle
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxdata import DataError, DataWarning, as_source, loader, split
from tests.helpers import assert_good_source, assert_same, every_row, run_python
from tests.servers import serving
from tests.sizes import shrink
from tests.sources import files
from tests.sources.files import COLUMNS, COUNT, FILES


@pytest.mark.parametrize("name", FILES)
def test_each_format_on_a_disk_in_a_bucket_and_on_a_server(tmp_path, name):
    write, expected = FILES[name]
    (folder := tmp_path / "data").mkdir()
    path = write(folder).relative_to(tmp_path)
    source = as_source(tmp_path / path)
    assert_same(every_row(source), expected)
    if expected is COLUMNS:
        assert [each.dtype for each in every_row(source).values()] == [np.float32, np.int16]
    assert_good_source(source)
    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}/data", recursive=True)
    with serving(tmp_path) as server:
        for root in f"memory://{tmp_path.name}", server.url:
            remote = as_source(f"{root}/{path}")
            assert remote.fingerprint == source.fingerprint
            assert_same(list(loader(remote, 5, seed=0)), list(loader(source, 5, seed=0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_workers_give_the_same_batches_of_each_format(tmp_path, name):
    source = as_source(FILES[name][0](tmp_path))
    expected = list(loader(source, 5, seed=0))
    for workers in {"threads": 3}, {"processes": 1}:
        assert_same(
            list(loader(source, 5, seed=0, transform=lambda row, _: row, **workers)), expected
        )


@pytest.mark.parametrize("name", FILES)
def test_inspect_shows_each_format(tmp_path, command, name):
    write, expected = FILES[name]
    status, printed, _ = command("inspect", path := write(tmp_path), "--json")
    listing = json.loads(printed)
    assert (status, listing["rows"]) == (0, COUNT)
    shapes = {each["name"]: each["shape"] for each in listing["columns"]}
    assert all(
        shapes[key] == list(each.shape[1:]) for key, each in expected.items() if key != "json"
    )
    assert "23 rows" in command("inspect", path)[1]


def test_inspect_shows_dtypes_ragged_axes_and_nulls(tmp_path, command):
    rows = {"ids": pa.array([[], [1, 2]], pa.list_(pa.int8())), "text": [None, "a"], "n": [None, 1]}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    lines = [line.split() for line in command("inspect", tmp_path / "a.parquet")[1].splitlines()]
    assert lines[1:4] == [["ids", "int8", "[varies]"], ["text", "str", "[]"], ["n", "int64", "[]"]]


@pytest.mark.parametrize("name", ["parquet", "arrow file", "save_to_disk", "npz"])
def test_columns_are_chosen_and_change_the_fingerprint(tmp_path, name):
    path = FILES[name][0](tmp_path)
    assert_same(every_row(as_source(path, columns=["label"])), {"label": COLUMNS["label"]})
    assert as_source(path, columns="label").fingerprint != as_source(path).fingerprint
    with pytest.raises(DataError, match=r"has no column 'y'. It has: \['x', 'label'\]"):
        as_source(path, columns=["y"])


@pytest.mark.parametrize("write", [files.one_parquet, files.arrow, files.npz])
def test_other_values_have_another_fingerprint(tmp_path, monkeypatch, write):
    before = as_source(write(tmp_path)).fingerprint
    monkeypatch.setitem(COLUMNS, "label", COLUMNS["label"][::-1].copy())
    assert as_source(write(tmp_path)).fingerprint != before


def test_parquet_beyond_the_memory_budget_goes_to_the_disk_only_for_a_shuffle(
    tmp_path, cache, monkeypatch
):
    shrink(monkeypatch, parquet_memory=1000, table_window=100)
    pq.write_table(pa.table({"n": np.arange(5000)}), tmp_path / "a.parquet", row_group_size=200)
    source = as_source(tmp_path / "a.parquet")
    assert np.concatenate([batch["n"] for batch in loader(source, 50)]).tolist() == [*range(5000)]
    assert not [path for path in cache.rglob("*") if path.is_file()]
    assert_same(list(loader(source, 50, seed=0)), list(loader({"n": np.arange(5000)}, 50, seed=0)))
    assert len([path for path in cache.rglob("*") if path.is_file()]) > 20
    assert pickle.loads(pickle.dumps(source))[4321]["n"] == 4321
    del source
    gc.collect()
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_the_copies_of_a_killed_run_are_removed_by_the_next(tmp_path, cache):
    path = files.npz(tmp_path, np.savez_compressed)
    run_python(
        "import jaxdata, os, sys; rows = jaxdata.as_source(sys.argv[1]); os._exit(0)",
        path,
        JAXDATA_CACHE=str(cache),
    )
    (left,) = (cache / "scratch").iterdir()
    assert len(as_source(path)) == COUNT
    assert not left.exists()


def test_a_null_names_its_row_and_file_or_is_skipped_or_filled(tmp_path):
    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"n": [3, None]}), tmp_path / "2.parquet")
    for options in {}, {"on_error": "raise", "transform": lambda row, _: {"n": row["n"] + 1}}:
        with pytest.raises((DataError, TypeError), match=r"row 3 \(row 1 of .*2.parquet\)"):
            list(loader(tmp_path, 4, **options))
    with pytest.warns(DataWarning, match="Skipped row 3"):
        assert_same(
            next(iter(loader(tmp_path, 4, on_error="skip"))),
            {"n": [1, 2, 3, 0], "valid": [1, 1, 1, 0]},
        )
    filled = loader(tmp_path, 4, transform=lambda row, _: {"n": row["n"] or -1})
    assert filled.at(0)["n"].tolist() == [1, 2, 3, -1]


def test_webdataset_members(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2))
    black = np.zeros((2, 2, 3), np.uint8)
    members = [
        ("README", b"Not a row."),
        ("./._a.jpg", b"From macOS."),
        ("./a.JPG", files.encoded(black, "JPEG")),
        ("./a.txt", "naïve".encode()),
        ("./a.depth.npy", (tmp_path / "a.npy").read_bytes()),
        ("./a.pkl", pickle.dumps(print)),
        ("./" + "b" * 200 + ".png", files.encoded(black)),
        ("./" + "b" * 200 + ".txt", b""),
    ]
    path = files.write_tar(tmp_path / "a.tar", members)
    first = {
        "__key__": "a",
        "jpg": black,
        "txt": "naïve",
        "depth.npy": np.eye(2),
        "pkl": pickle.dumps(print),
    }
    assert_same(as_source(path)[0], first)
    assert_same(
        every_row(as_source(path, columns=["jpg", "txt"])),
        {"jpg": [black] * 2, "txt": ["naïve", ""]},
    )
    with pytest.raises(DataError, match=r"sample 1 of .*a.tar\): b+ has no .depth.npy"):
        list(loader(path, 2))


def test_a_tar_is_refused_wherever_it_is_cut_and_its_index_is_cached(tmp_path, cache, monkeypatch):
    path = files.write_tar(tmp_path / "a.tar", [(f"{n}.cls", b"1") for n in range(4)])
    whole = path.read_bytes()
    for size in range(0, 4 * 1024 + 1, 256):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match="a.tar is cut"):
            as_source(path)
    path.write_bytes(whole)
    shrink(monkeypatch, tar_cached_from=0)
    assert len(as_source(path)) == len(as_source(path)) == 4
    assert len(list(cache.glob("tar-*"))) == 1


def test_a_split_by_a_stored_key_reads_only_that_column(tmp_path):
    folder = files.image_folder(tmp_path)
    (folder / "cat/01.png").write_bytes(b"Never decoded.")
    train, held_out = split(folder, 0.3, groups="label")
    assert train.classes == files.CLASSES
    assert len(held_out) in np.bincount(files.LABELS)


def two_schemas(folder):
    pq.write_table(pa.table({"n": [1]}), folder / "1.parquet")
    pq.write_table(pa.table({"n": [0.5]}), folder / "2.parquet")


def two_splits(folder):
    for name in "train", "test":
        shutil.move(files.one_parquet(folder), folder / f"{name}.parquet")


def dataset_dict(folder):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset(files.table())).save_to_disk(folder)


def cut_stream(folder):
    path = files.arrow(folder, pa.ipc.new_stream)
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder: None, "does not exist or is empty"),
        (lambda folder: (folder / "a.csv").touch(), r"load_dataset\('csv'"),
        (lambda folder: (folder / "a.bin").touch(), "tokens.blocks"),
        (lambda folder: [files.npz(folder), files.arrow(folder)], "Choose one format"),
        (two_schemas, "'n' is double in .*2.parquet, but int64 in"),
        (two_splits, "both training and held-out"),
        (dataset_dict, "Give one of its splits: .*/train"),
        (cut_stream, "a.arrow is cut"),
        (lambda folder: np.savez(folder / "a.npz", x_train=[1, 2], x_test=[1]), "with columns="),
        (lambda folder: np.savez(folder / "a.npz", x=[{}, {}]), "Python objects in 'x'"),
    ],
)
def test_what_is_no_data_set(tmp_path, write, message):
    write(tmp_path)
    with pytest.raises(DataError, match=message):
        as_source(tmp_path)


def test_partition_keys_are_not_lost_silently(tmp_path):
    pq.write_to_dataset(pa.table({"n": [1, 2], "year": [7, 8]}), tmp_path, ["year"])
    with pytest.warns(DataWarning, match=r"partitioned by \['year'\]"):
        assert len(as_source(tmp_path)) == 2


@pytest.mark.parametrize("dtype", ["int8", "uint16", "float16", "int64"])
@pytest.mark.parametrize("lengths", [(0, 1), (3, 4), (0, 5), (5000, 5001)], ids=str)
@pytest.mark.parametrize("kind", [pa.list_, pa.large_list], ids=["list", "large"])
def test_scattered_rows_of_many_sliced_chunks_are_arrows_own(dtype, lengths, kind):
    rng, chunks = np.random.default_rng(0), []
    for size in rng.integers(2, 9, 12):
        rows = [rng.integers(99, size=n).astype(dtype) for n in rng.integers(*lengths, size)]
        lists = pa.array(rows, kind(pa.from_numpy_dtype(dtype)))
        numbers = rng.integers(99, size=size).astype(dtype)
        chunks.append(pa.table({"ids": lists, "number": numbers}).slice(1))
    table = pa.concat_tables(chunks)
    indices = rng.integers(len(table), size=40)
    (found,) = as_source(table).read_ragged(indices[None])
    assert (found["ids"].values.dtype, found["number"].dtype) == (dtype, dtype)
    assert [row.tolist() for row in found["ids"]] == table["ids"].take(indices).to_pylist()
    assert found["number"].tolist() == table["number"].take(indices).to_pylist()


@pytest.mark.parametrize("offset", [-1, 5, 2**31 - 1])
def test_offsets_that_lead_outside_a_column_are_refused(offset):
    offsets = np.int32([0, 2, 4])
    buffers, values = [None, pa.py_buffer(offsets)], pa.array([1, 2, 3, 4])
    lists = pa.Array.from_buffers(pa.list_(values.type), 2, buffers, children=[values])
    source = as_source(pa.table({"ids": lists}))
    offsets[1] = offset
    for row in 0, 1:
        with pytest.raises(DataError, match="'ids' .* damaged offsets"):
            source[row]
