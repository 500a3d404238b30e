"""In every format, a reader whose files change goes on with the old ones, or raises."""

import itertools
import json
import os
import pickle
import warnings
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata
from jaxdata import DataError, checkpoints, pythia
from jaxdata._text.records.opening import open_records
from tests.sources import files

ROWS = 12
LONG = 1 << 18  # So that a stream has not yet buffered the last records.


def table(value):
    return pa.table({"x": np.full(ROWS, value)})


def arrow(folder, value, count=1):
    for number in range(count):
        with pa.ipc.new_file(folder / f"{number}.arrow", table(0).schema) as writer:
            writer.write_table(table(value), 2)


def saved_dataset(folder, value):
    import datasets

    datasets.Dataset(table(value), fingerprint="a").save_to_disk(folder, num_shards=6)


def parquet(folder, value):
    pq.write_table(table(value), folder / "a.parquet", row_group_size=1, compression="none")


def tar(folder, value):
    files.write_tar(folder / "a.tar", [(f"{n}.cls", b"%d" % value) for n in range(ROWS)])


def images(folder, value):
    for number in range(ROWS):
        pixels = np.full((2, 2, 3), value, np.uint8)
        (folder / f"{number}.bmp").write_bytes(files.encoded(pixels, "BMP"))


def array_records(folder, value):
    files.array_records(folder, [b"%d" % value] * ROWS)


def npz(folder, value):
    np.savez(folder / "a.npz", x=np.full(ROWS, value))


def npy(folder, value):
    np.save(folder / "a.npy", np.full((ROWS, 2), value))


def run(folder, value):
    for step in range(3):
        (place := folder / f"models/a/checkpoint_{step}").mkdir(parents=True)
        (place / "checkpoint_weights.pickle").write_bytes(pickle.dumps({"w": np.full(999, value)}))


def lines(name, line, folder, value):
    (folder / name).write_text("text\n" * name.endswith("csv") + line(str(value) * LONG) * ROWS)


def texts(value):
    return pa.table({"text": [str(value) * (LONG // 64)] * 1024})


def parquet_texts(folder, value):
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(texts(value), folder / "a.parquet", row_group_size=64, **options)


def saved_texts(folder, value):
    import datasets

    datasets.Dataset(texts(value), fingerprint="a").save_to_disk(folder)


def weights(name, folder, value):
    checkpoints.write({f"w{n}": np.full(4, value, np.float32) for n in range(3)}, folder / name)


def sharded(folder, value):
    places = {f"w{n}": f"model-{n}.safetensors" for n in range(3)}
    for name, file in places.items():
        checkpoints.write({name: np.full(4, value, np.float32)}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def distributed(folder, value):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):
        state = {f"w{n}": torch.full((4,), value) for n in range(3)}
        dcp = pytest.importorskip("torch.distributed.checkpoint")
        dcp.save(state, checkpoint_id=folder, no_dist=True)


def load_from_disk(folder):
    import datasets

    return jaxdata.as_source(datasets.load_from_disk(str(folder)))


def mapped(folder, view=lambda array: array):
    return jaxdata.as_source(view(np.load(folder / "a.npy", mmap_mode="r")))


SOURCES = {
    "parquet": (parquet, jaxdata.as_source),
    "arrow": (arrow, jaxdata.as_source),
    "many arrow files": (partial(arrow, count=20), jaxdata.as_source),
    "save_to_disk": (saved_dataset, jaxdata.as_source),
    "load_from_disk": (saved_dataset, load_from_disk),
    "array_record": (array_records, jaxdata.as_source),
    "npz": (npz, jaxdata.as_source),
    "memmap": (npy, mapped),
    "rows of a memmap": (npy, partial(mapped, view=lambda array: array[2:])),
    "column of a memmap": (npy, partial(mapped, view=lambda array: array[:, 1])),
    "tar": (tar, jaxdata.as_source),
    "images": (images, jaxdata.as_source),
    "pythia": (run, lambda folder: pythia.metrics("weights", "a", root=folder)),
}
RECORDS = {
    "text": partial(lines, "a.txt", "{}\n".format),
    "csv": partial(lines, "a.csv", "{}\n".format),
    "jsonl": partial(lines, "a.jsonl", '{{"text": "{}"}}\n'.format),
    "parquet records": parquet_texts,
    "saved records": saved_texts,
}
WEIGHTS = {
    "safetensors": (partial(weights, "a.safetensors"), "a.safetensors"),
    "torch": (partial(weights, "a.pt"), "a.pt"),
    "sharded": (sharded, ""),
    "distributed": (distributed, ""),
}


def rows(open, folder, in_worker=False):
    source = open(folder)
    yield repr(source[0])
    if in_worker:  # Pickled after the change, as for the workers of a later epoch.
        source = pickle.loads(pickle.dumps(source))
    yield from (repr(source[number]) for number in reversed(range(len(source))))


def records(folder):
    return (hash(repr(record[0])) for record in open_records(str(folder)).read())


def values(name, folder):
    lazy = checkpoints.read(folder / name)
    return (lazy[key].tolist() for key in sorted(lazy))


FORMATS = {
    **{name: (write, partial(rows, open)) for name, (write, open) in SOURCES.items()},
    **{
        f"{name} in a worker": (write, partial(rows, open, in_worker=True))
        for name, (write, open) in SOURCES.items()
    },
    **{name: (write, records) for name, write in RECORDS.items()},
    **{name: (write, partial(values, file)) for name, (write, file) in WEIGHTS.items()},
}


def in_place(new, old):
    with old.open("r+b") as stream:
        stream.write(new.read_bytes())


@pytest.mark.parametrize("change", [os.replace, in_place])
@pytest.mark.parametrize("format", FORMATS)
def test_no_new_value_is_read(tmp_path, format, change):
    write, read = FORMATS[format]
    old, new = tmp_path / "old", tmp_path / "new"
    for value, folder in enumerate((old, new), 1):
        folder.mkdir()
        write(folder, value)
    names = [each.relative_to(old) for each in old.rglob("*") if each.is_file()]
    for name in names:
        assert (old / name).stat().st_size == (new / name).stat().st_size
        os.utime(old / name, (1, 1))  # Or both versions might be from one tick of the clock.
    expected = list(read(old))
    assert expected != list(read(new))

    reader = read(old)
    found = list(itertools.islice(reader, 1))
    for name in names:
        change(new / name, old / name)
    try:
        found.extend(reader)
    except DataError as error:
        assert "was rewritten after it was opened" in str(error)  # noqa: PT017
        del expected[len(found) :]
    assert found == expected


def test_one_changed_file_of_many_is_noticed_at_once(tmp_path):
    arrow(tmp_path, 1, count=20)
    os.utime(changed := tmp_path / "13.arrow", (1, 1))
    source = jaxdata.as_source(tmp_path)
    source.read(range(len(source)))
    in_place(changed, changed)
    with pytest.raises(DataError, match=r"13\.arrow was rewritten"):
        source.read(range(len(source)))


def test_a_memmap_that_was_replaced_before_it_became_a_source(tmp_path):
    npy(tmp_path, 1)
    array = np.load(tmp_path / "a.npy", mmap_mode="r")
    (tmp_path / "a.npy").unlink()
    npy(tmp_path, 2)
    with pytest.raises(DataError, match=r"a\.npy was rewritten"):
        pickle.dumps(jaxdata.as_source(array))


def test_the_owner_of_a_writable_memmap_may_write_to_it(tmp_path):
    array = np.memmap(tmp_path / "a", np.int64, "w+", shape=4)
    os.utime(tmp_path / "a", (1, 1))
    source = jaxdata.as_source({"x": array[1:]})
    array[:] = range(4)
    array.flush()
    for each in source, pickle.loads(pickle.dumps(source)):
        assert each.read([0, 2])["x"].tolist() == [1, 3]
    array[3] = 9
    os.utime(tmp_path / "a", (2, 2))
    assert each.read([2])["x"].tolist() == [9]  # The copy is what a worker process has.


@pytest.mark.parametrize("format", SOURCES)
def test_skipping_bad_rows_does_not_skip_a_changed_file(tmp_path, format):
    write, open = SOURCES[format]
    write(tmp_path, 1)
    paths = [each for each in tmp_path.rglob("*") if each.is_file()]
    for path in paths:
        os.utime(path, (1, 1))
    source = open(tmp_path)
    batches = jaxdata.loader(source, 2, transform=lambda row, _: row, on_error="skip")
    for path in paths:
        in_place(path, path)
    with pytest.raises(DataError, match="was rewritten"):
        list(batches)


def skipping(source):
    return jaxdata.loader(source, 2, transform=lambda row, _: row, on_error="skip")


@pytest.mark.parametrize("format", ["parquet", "array_record", "tar", "images"])
def test_skipping_bad_rows_does_not_skip_a_deleted_file(tmp_path, format):
    write, open = SOURCES[format]
    write(tmp_path, 1)
    batches = skipping(open(tmp_path))
    max(tmp_path.iterdir()).unlink()
    with pytest.raises(DataError, match="is gone since it was opened"):
        list(batches)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_an_image_that_was_missing_from_the_start_is_skipped(tmp_path):
    images(tmp_path, 1)
    (tmp_path / "5.bmp").unlink()
    (tmp_path / "5.bmp").symlink_to("nowhere")
    assert sum(batch["valid"].sum() for batch in skipping(jaxdata.as_source(tmp_path))) == ROWS - 1
