"""Packing

Log-normal documents (median 300 tokens, sigma 1) into rows of 2048. jaxdata's time covers opening
the file, planning with an empty cache, and a shuffled epoch of all five arrays. The peers get the
same pieces, already split and in memory.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import headline, in_fresh_process, peak_heap, print_table, race

import jaxdata
from jaxdata import tokens

LENGTH, BATCH = 2048, 32


def document_lengths(count: int) -> np.ndarray:
    return np.maximum(np.random.default_rng(0).lognormal(np.log(300), 1, count).astype(np.int64), 2)


def write_corpus(path: Path, lengths: np.ndarray, stream: np.ndarray | None) -> None:
    """A datatrove file. With no `stream`, it is all holes: planning reads no tokens."""
    with path.open("wb") as file:
        file.truncate(2 * lengths.sum()) if stream is None else stream.tofile(file)
    np.cumsum(lengths).astype("<u8").tofile(f"{path}.index")
    os.sync()


def pack_afresh(path: Path):
    with tempfile.TemporaryDirectory() as cache:  # So that every round scans and plans.
        os.environ["JAXDATA_CACHE"] = cache
        return tokens.pack(tokens.load(path), LENGTH)


def split_pieces(lengths: np.ndarray, stream: np.ndarray) -> list[np.ndarray]:
    """The inputs of the pieces that jaxdata makes, so that all pack the same sizes."""
    documents = np.split(stream.astype(np.int32), np.cumsum(lengths)[:-1])
    return [
        document[:-1][start : start + LENGTH]
        for document in documents
        for start in range(0, len(document) - 1, LENGTH)
    ]


def beside_peers(folder: Path) -> None:
    import datasets
    import grain
    import pyarrow
    from trl import pack_dataset

    datasets.disable_progress_bars()
    lengths = document_lengths(200_000)
    stream = np.random.default_rng(1).integers(50257, size=lengths.sum(), dtype=np.uint16)
    write_corpus(folder / "a.ds", lengths, stream)
    pieces = split_pieces(lengths, stream)
    offsets = np.cumsum([0, *map(len, pieces)], dtype=np.int32)
    column = pyarrow.ListArray.from_arrays(offsets, np.concatenate(pieces))
    dataset = datasets.Dataset(pyarrow.table({"input_ids": column}))
    records = grain.MapDataset.source([{"input_ids": piece} for piece in pieces])
    rows = {}

    def ours() -> int:
        packed = pack_afresh(folder / "a.ds")
        for _ in jaxdata.loader(packed, BATCH, seed=0):
            pass
        return len(packed)

    def trl(batch_size: int) -> int:
        return len(pack_dataset(dataset, LENGTH, "bfd", {"batch_size": batch_size}))

    def grain_first_fit() -> int:
        packed = grain.experimental.FirstFitPackIterDataset(
            records.to_iter_dataset(grain.ReadOptions(0, 0)),
            length_struct={"input_ids": LENGTH},
            num_packing_bins=128,
        )
        return sum(1 for _ in packed)

    def memory_fill() -> int:
        batch = np.empty((5, BATCH, LENGTH), np.int32)
        for _ in range(offsets[-1] // (BATCH * LENGTH)):
            batch.fill(1)
        return -(-offsets[-1] // LENGTH)

    contenders = {
        "jaxdata: plan, and a shuffled epoch": ours,
        "TRL `pack_dataset`, in groups of 1,000": lambda: trl(1000),
        "TRL `pack_dataset`, in one group": lambda: trl(len(pieces)),
        "Grain first fit, 128 bins": grain_first_fit,
        "Only filling five arrays": memory_fill,
    }
    counted = {name: lambda n=name, f=f: rows.update({n: f()}) for name, f in contenders.items()}
    seconds = race(counted, rounds=4)
    own = next(iter(seconds.values()))
    table = [
        (name, f"{time:.3f}", f"{time / own:.1f}x", f"{offsets[-1] / rows[name] / LENGTH:.3%}")
        for name, time in seconds.items()
    ]
    trl_best = min(time for name, time in seconds.items() if name.startswith("TRL"))
    headline(
        "Packing",
        own,
        {"TRL": trl_best},
        {"Filling the arrays": seconds["Only filling five arrays"]},
    )
    print_table("200,000 documents", ("Packer", "Seconds", "Against jaxdata", "Fill"), table)


def planning(folder: Path) -> None:
    table = []
    for count in (1_000_000, 10_000_000):
        path = folder / f"{count}.ds"
        write_corpus(path, document_lengths(count), None)
        seconds = race({"plan": lambda path=path: pack_afresh(path)}, rounds=3)["plan"]
        heap = peak_heap(lambda path=path: pack_afresh(path))
        os.environ["JAXDATA_CACHE"] = str(folder / "cache")
        fill = tokens.pack(tokens.load(path), LENGTH).stats.fill
        began = time.perf_counter()
        tokens.pack(tokens.load(path), LENGTH)
        cached = time.perf_counter() - began
        table.append(
            (f"{count:,}", f"{seconds:.2f}", f"{heap / 1e6:.0f}", f"{cached:.3f}", f"{fill:.3%}")
        )
    header = "Documents", "Seconds", "Peak heap, MB", "Seconds when cached", "Fill"
    print_table("Planning", header, table)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        planning(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            beside_peers(Path(scratch))
            in_fresh_process(scratch)
