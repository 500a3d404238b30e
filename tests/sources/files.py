"""The same small data set in every format, written by each format's own library."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

COUNT = 23
RNG = np.random.default_rng(0)
COLUMNS = {
    "x": RNG.normal(size=(COUNT, 3)).astype(np.float32),
    "label": np.arange(COUNT, dtype=np.int16),
}
PIXELS = RNG.integers(256, size=(COUNT, 6, 8, 3), dtype=np.uint8)
CLASSES = ["cat", "dog", "eel"]
LABELS = np.arange(COUNT) * 3 // COUNT


def table(columns=COLUMNS):
    return pa.table({key: list(each) if each.ndim > 1 else each for key, each in columns.items()})


def encoded(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def parquet(folder):
    for number, start in enumerate(range(0, COUNT, 2)):  # Twelve, to need natural order.
        pq.write_table(table().slice(start, 2), folder / f"part-{number}.parquet", row_group_size=1)
    return folder


def one_parquet(folder):
    pq.write_table(table(), folder / "a.parquet", row_group_size=5)
    return folder / "a.parquet"


def arrow(folder, new=pa.ipc.new_file, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new(folder / "a.arrow", table().schema, options=options) as writer:
        writer.write_table(table(), 5)
    return folder / "a.arrow"


def saved_dataset(folder):
    import datasets

    datasets.Dataset(table()).save_to_disk(folder / "saved", num_shards=3)
    return folder / "saved"


def npz(folder, save=np.savez):
    save(folder / "a.npz", **COLUMNS)
    return folder / "a.npz"


def array_records(folder, records=tuple(b"record\0%d" % number for number in range(COUNT))):
    for number, part in enumerate((records[:9], records[9:])):
        writer = ArrayRecordWriter(
            str(folder / f"a.array_record-0000{number}-of-00002"), "group_size:1"
        )
        for record in part:
            writer.write(record)
        writer.close()
    return folder


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            about = tarfile.TarInfo(name)
            about.size = len(data)
            archive.addfile(about, io.BytesIO(data))
    return path


def tars(folder, suffix=".tar", mode="w"):
    for shard, numbers in enumerate((range(9), range(9, COUNT))):
        members = {}
        for n in numbers:
            members[f"v1.0/{n}.png"] = encoded(PIXELS[n])
            members[f"v1.0/{n}.cls"] = b"%d\n" % LABELS[n]
            members[f"v1.0/{n}.json"] = json.dumps({"number": n}).encode()
        write_tar(folder / f"{shard}{suffix}", members.items(), mode)
    return folder


def image_folder(folder):
    for number, label in enumerate(LABELS):
        (path := folder / CLASSES[label] / f"{number:02}.png").parent.mkdir(exist_ok=True)
        path.write_bytes(encoded(PIXELS[number]))
    return folder


def image_table(folder):
    images = [{"bytes": encoded(each), "path": None} for each in PIXELS]
    pq.write_table(
        pa.table({"image": images, "label": LABELS}), folder / "a.parquet", row_group_size=5
    )
    return folder / "a.parquet"


IMAGES = {"image": PIXELS, "label": LABELS}
SAMPLES = {
    "__key__": np.array([f"v1.0/{number}" for number in range(COUNT)], object),
    "png": PIXELS,
    "cls": LABELS,
    "json": {"number": np.arange(COUNT)},
}
FILES = {
    "parquet": (one_parquet, COLUMNS),
    "parquet folder": (parquet, COLUMNS),
    "arrow file": (arrow, COLUMNS),
    "arrow stream": (lambda folder: arrow(folder, pa.ipc.new_stream), COLUMNS),
    "compressed arrow": (lambda folder: arrow(folder, compression="lz4"), COLUMNS),
    "save_to_disk": (saved_dataset, COLUMNS),
    "npz": (npz, COLUMNS),
    "compressed npz": (lambda folder: npz(folder, np.savez_compressed), COLUMNS),
    "array_record": (
        array_records,
        {"record": np.array([b"record\0%d" % n for n in range(COUNT)], object)},
    ),
    "tars": (tars, SAMPLES),
    "compressed tars": (lambda folder: tars(folder, ".tar.gz", "w:gz"), SAMPLES),
    "image folder": (image_folder, IMAGES),
    "image table": (image_table, IMAGES),
}
"""How to write each, and the rows that it then holds."""
