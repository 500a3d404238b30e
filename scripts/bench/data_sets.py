"""Data sets

One shuffled epoch as NumPy or torch batches, from a fresh loader in a fresh process, with the
default allocator and the files in the page cache. Opening the data is timed, but not the imports
or, for the peers, converting Parquet to the Arrow cache that they read. Each loader is shown at its
best worker count, of 0 and 2 processes and 0, 2 and 16 threads where it has them.

- **Rows** of the tables are 128 int32 ids and a label. Arrays are 28 x 28 uint8 images and a label.
- **JPEGs** are 500 x 375 crops of two photographs, decoded and resized to 224 x 224. torch and
  Grain use Pillow, and SPDL its own FFmpeg decoder or Pillow, whichever is faster.
- **The limit** is one NumPy gather a batch; for JPEGs, Pillow alone in two threads; and for
  rows that wait, 16 waits at a time.
- **Memory** is the growth of anonymous memory, so it leaves out mapped files.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import headline, measured, print_table

BATCH, ROUNDS, SIZE = 256, 2, 224
ROWS = {"arrays": 300_000, "Dataset": 200_000, "Parquet": 200_000, "JPEGs": 2560, "waiting": 8192}
TITLES = {
    "arrays": "Arrays in memory",
    "Dataset": "A `datasets.Dataset`",
    "Parquet": "Parquet",
    "JPEGs": "A folder of JPEGs",
    "waiting": "Rows that wait 5 ms",
}


def write_table(folder: Path, rows: int) -> None:
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
    ids = np.random.default_rng(0).integers(30_000, size=rows * 128, dtype=np.int32)
    lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * 128, ids)
    table = pa.table({"input_ids": lists, "label": np.arange(rows) % 2})
    folder.mkdir(exist_ok=True)
    pq.write_table(table, folder / "a.parquet", row_group_size=10_000)
    datasets.Dataset(table, fingerprint="a").save_to_disk(folder / "saved")


def write_photos(folder: Path, count: int) -> None:
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        path = folder / f"photos/{number % 10}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= 256:
            os.link(folder / f"photos/{number % 256 % 10}/{number % 256}.jpg", path)
            continue
        top, left = rng.integers(50), rng.integers(140)
        Image.fromarray(photos[number % 2][top : top + 375, left : left + 500]).save(
            path, quality=90
        )


class Waiting:
    def __len__(self) -> int:
        return ROWS["waiting"]

    def __getitem__(self, index: int) -> dict:
        time.sleep(0.005)
        return {"x": np.full(16, index)}


class Photos:
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("photos/*/*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict:
        from PIL import Image

        image = Image.open(io.BytesIO(self.paths[index].read_bytes()))
        image.draft(None, (SIZE, SIZE))
        image = image if image.mode == "RGB" else image.convert("RGB")
        pixels = np.array(image.resize((SIZE, SIZE), Image.BILINEAR))
        return {"image": pixels, "label": int(self.paths[index].parent.name)}


class Pairs:
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple:
        return self.images[index], self.labels[index]


def arrays(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).integers(256, size=(rows, 28, 28), dtype=np.uint8), np.arange(
        rows
    )


def peers_data(task: str, folder: Path, format: str | None):
    """A function that opens it. `datasets` is fastest in another format for each peer."""
    if task in ("JPEGs", "waiting"):
        return (lambda: Photos(folder)) if task == "JPEGs" else Waiting
    if task == "arrays":
        columns = arrays(ROWS[task])
        return lambda: Pairs(*columns)
    import datasets

    return lambda: datasets.load_from_disk(folder / "saved").with_format(format)


def ours(task: str, folder: Path, workers: str, scale: int = 1):
    import datasets
    import grain  # noqa: F401

    import jaxdata
    from jaxdata import loader

    options = json.loads(workers)
    columns = arrays(ROWS[task] * scale) if task == "arrays" else None
    data = {
        "arrays": lambda: columns,
        "Dataset": lambda: datasets.load_from_disk(folder / "saved"),
        "Parquet": lambda: folder / "a.parquet",
        "JPEGs": lambda: jaxdata.as_source(folder / "photos", size=SIZE),
        "waiting": Waiting,
    }[task]
    return lambda: loader(data(), BATCH, seed=0, **options)


def torch(task: str, folder: Path, workers: str):
    from torch import as_tensor
    from torch.utils.data import DataLoader, TensorDataset

    data = peers_data(task, folder, "torch")
    if task == "arrays":
        tensors = TensorDataset(*map(as_tensor, vars(data()).values()))
        data = lambda: tensors  # noqa: E731
    count = json.loads(workers).get("processes", 0)
    return lambda: DataLoader(data(), BATCH, shuffle=True, num_workers=count)


def grain(task: str, folder: Path, workers: str):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    data, options = peers_data(task, folder, "numpy"), json.loads(workers)
    threads = options.get("threads", 0)

    def make():
        rows = grain.MapDataset.source(data()).shuffle(0)
        batches = rows.to_iter_dataset(grain.ReadOptions(threads, 500 * bool(threads))).batch(BATCH)
        count = options.get("processes", 0)
        return batches.mp_prefetch(grain.MultiprocessingOptions(count)) if count else batches

    return make


def spdl(task: str, folder: Path, workers: str):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    options = json.loads(workers)
    scaling = spdl.io.get_video_filter_desc(
        scale_width=SIZE, scale_height=SIZE, scale_mode=None, scale_algo="bilinear", pix_fmt="rgb24"
    )

    def make():
        photos = Photos(folder)

        def decode(index: int) -> np.ndarray:
            if options["decoder"] == "Pillow":
                return photos[index]["image"]
            return spdl.io.to_numpy(
                spdl.io.load_image(str(photos.paths[index]), filter_desc=scaling)
            )

        stages = PipelineBuilder().add_source(
            np.random.default_rng(0).permutation(len(photos)).tolist()
        )
        stages = stages.pipe(decode, concurrency=options["threads"]).aggregate(BATCH).pipe(np.stack)
        pipeline = stages.add_sink(2).build(num_threads=options["threads"] + 1)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return make


def limit(task: str, folder: Path, _workers: str):
    order = np.random.default_rng(0).permutation(ROWS[task])
    if task in ("JPEGs", "waiting"):
        rows = peers_data(task, folder, None)()
        return lambda: ThreadPoolExecutor(2 if task == "JPEGs" else 16).map(rows.__getitem__, order)
    values = arrays(len(order))[0] if task == "arrays" else np.ones((len(order), 128), np.int32)
    return lambda: (values.take(order[at : at + BATCH], 0) for at in range(0, len(order), BATCH))


def settings(task: str) -> dict:
    """Those that are worth trying for each loader."""
    none, processes = {}, {"processes": 2}
    if task == "waiting":
        return {
            ours: [{"threads": 16}],
            torch: [{"processes": 16}],
            grain: [{"threads": 16}],
            limit: [none],
        }
    if task != "JPEGs":
        return {
            ours: [none],
            torch: [none, processes],
            grain: [none, {"threads": 2}],
            limit: [none],
        }
    threads = [{"threads": 2}, {"threads": 16}]
    decoders = [
        {"threads": 2, "decoder": "Pillow"},
        {"threads": 2, "decoder": "FFmpeg"},
        {"threads": 4, "decoder": "FFmpeg"},
    ]
    return {
        ours: [*threads, processes],
        torch: [processes],
        grain: [*threads, processes],
        spdl: decoders,
        limit: [none],
    }


def run(contender, task: str, folder: Path, workers: dict, *more: int) -> tuple[float, int]:
    command = [
        sys.executable,
        __file__,
        contender.__name__,
        task,
        folder,
        json.dumps(workers),
        *map(str, more),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(
            f"{contender.__name__} failed on {task}. SPDL needs FFmpeg's libraries.\n{done.stderr}"
        )
    return tuple(json.loads(done.stdout.splitlines()[-1]))


def compare(task: str, folder: Path, known: dict) -> list[str]:
    best: dict = {}
    for _ in range(ROUNDS):
        for contender, choices in settings(task).items():
            if task == "Parquet" and contender is not ours:  # They read the same Arrow files.
                best[contender] = known[contender]
                continue
            for workers in choices:
                found = run(contender, task, folder, workers)[0], workers
                best[contender] = min(best.get(contender, found), found, key=lambda each: each[0])
    known.update(best)
    names = {torch: "torch", grain: "Grain", spdl: "SPDL"}
    peers = {name: best[each][0] for each, name in names.items() if each in best}
    headline(TITLES[task], best[ours][0], peers, {"The limit": best[limit][0]})

    def cell(contender) -> str:
        if contender not in best:
            return ""
        seconds, workers = best[contender]
        note = ", ".join(
            value if key == "decoder" else f"{value} {key}" for key, value in workers.items()
        )
        return f"{ROWS[task] / seconds:,.0f}" + f" ({note})" * bool(note)

    ratio = f"{min(peers.values()) / best[ours][0]:.2f}x"
    return [TITLES[task], *map(cell, (ours, torch, grain, spdl, limit)), ratio]


def main(tasks: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small, large, known = Path(scratch, "small"), Path(scratch, "large"), {}
        os.environ["JAXDATA_CACHE"] = f"{scratch}/cache"
        write_table(small, ROWS["Dataset"])
        write_photos(small, ROWS["JPEGs"])
        os.sync()
        header = "Data", "jaxdata", "torch", "Grain", "SPDL", "The limit", "Against the best peer"
        print_table("Rows a second", header, (compare(task, small, known) for task in tasks))
        write_table(large, 10 * ROWS["Dataset"])
        write_photos(large, 10 * ROWS["JPEGs"])
        os.sync()
        rows = []
        for task in (each for each in tasks if each != "waiting"):
            workers = settings(task)[ours][0]
            (seconds, memory), (longer, more) = (
                run(ours, task, small, workers),
                run(ours, task, large, workers, 10),
            )
            rows.append(
                (
                    TITLES[task],
                    f"{seconds:.2f}",
                    f"{longer:.2f}",
                    f"{memory / 1e6:.0f}",
                    f"{more / 1e6:.0f}",
                )
            )
        print_table(
            "Ten times the rows", ("Data", "Seconds", "At 10x", "Memory, MB", "At 10x"), rows
        )


if __name__ == "__main__":
    if len(sys.argv) > 4:
        name, task, folder, workers, *more = sys.argv[1:]
        make = globals()[name](task, Path(folder), workers, *map(int, more))
        seconds, before, peak = measured(lambda: sum(1 for _ in make()))
        print(json.dumps([seconds, peak - before]))
    else:
        main(sys.argv[1:] or list(ROWS))
