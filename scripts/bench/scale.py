"""Ten times the size

Each task at its benchmark's size and at ten times that, as the better of two runs. Each run has a
fresh process and an empty jaxdata cache. Memory is the growth of anonymous memory after the
imports, so it leaves out mapped files. This needs about 45 GB of free disk, and the largest
checkpoint does not fit in the page cache beside its copy.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import measured, print_table

import jaxdata
from jaxdata import calibration, checkpoints, pythia, tokens, weights

Task = Callable[[], object]


def drain(rows: jaxdata.Source, batch_size: int) -> int:
    return sum(1 for _ in jaxdata.loader(rows, batch_size, seed=0))


def write_tokens(path: Path, count: int) -> None:
    block = np.random.default_rng(0).integers(50257, size=10**7, dtype=np.uint16)
    with path.open("wb") as stream:
        stream.writelines(block[: count - done] for done in range(0, count, len(block)))


def write_text(path: Path, megabytes: int) -> None:
    from tokenizing import documents

    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents(10**7))
    with path.open("w") as stream:
        stream.writelines([lines] * (megabytes // 10))


def gpt2() -> object:
    from tokenizing import TOKENIZER, AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


# Each is called in one process to write its input, and then in another for the task.
def loading(folder: Path, times: int, write: bool) -> Task:
    if write:
        write_tokens(folder / "a.bin", times * 10**8)
    return lambda: drain(tokens.blocks(tokens.load(folder / "a.bin"), 2048), 32)


def packing(folder: Path, times: int, write: bool) -> Task:
    from packing import document_lengths

    if write:
        ends = np.cumsum(document_lengths(times * 200_000))
        write_tokens(folder / "a.ds", int(ends[-1]))
        ends.astype("<u8").tofile(folder / "a.ds.index")
    return lambda: drain(tokens.pack(tokens.load(folder / "a.ds"), 2048), 32)


def tokenizing(folder: Path, times: int, write: bool) -> Task:
    if write:
        write_text(folder / "a.jsonl", times * 40)
    tokenizer = gpt2()
    return lambda: tokens.tokenize(folder / "a.jsonl", folder / "out", tokenizer)


def bucket(folder: Path, times: int, write: bool) -> Task:
    import multiprocessing

    from remote import serve

    if write:
        write_tokens(folder / "a.bin", times * 10**8)
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=serve, args=(folder, theirs), daemon=True).start()
    url = f"{pipe.recv()}/a.bin"

    def epoch(_keeps_serving: object = pipe) -> int:
        rows = tokens.blocks(tokens.load(url), 2048)
        return sum(1 for _ in jaxdata.loader(rows, 32, seed=0, shuffle_block=256))

    return epoch


def converting(folder: Path, times: int, write: bool) -> Task:
    if write:
        weight = np.random.default_rng(0).random((4096, 4096), np.float32)
        checkpoints.write({f"{i}.weight": weight[:] for i in range(times * 30)}, folder / "a.pt")
    return lambda: checkpoints.convert(folder / "a.pt", folder / "out")


def zoo(folder: Path, times: int, write: bool) -> Task:
    from weights import vit_base

    if write:
        rng = np.random.default_rng(0)
        block = {name: rng.random(shape, np.float32) for name, shape in vit_base().items()}
        model = {f"{i}.{name}": value[:] for i in range(times) for name, value in block.items()}
        for number in range(2):
            checkpoints.write(model, folder / f"{number}.pth")
    return lambda: drain(weights.zoo(folder, weights.fit(folder), window=128), 8)


def calibrating(folder: Path, times: int, write: bool) -> Task:
    if write:
        write_text(folder / "a.jsonl", times * 50)
    tokenizer = gpt2()
    return lambda: calibration.build(folder / "a.jsonl", tokenizer, num_samples=times * 128)


def layer(folder: Path, times: int, write: bool) -> Task:
    if write:
        (step := folder / "models/a/checkpoint_0").mkdir(parents=True)
        weight = np.ones((3072, 1024), np.float32)
        with open(step / "checkpoint_weights.pickle", "wb") as stream:
            pickle.dump({str(i): weight[:] for i in range(times * 64)}, stream, 5)
    return lambda: pythia.metrics("weights", "a", root=folder).get(0, "12")


TASKS = {
    "An epoch of blocks, 200 MB": loading,
    "Planning and an epoch, 200,000 documents": packing,
    "Tokenizing 40 MB": tokenizing,
    "An epoch from a server, 200 MB": bucket,
    "Converting 2 GB": converting,
    "`fit` and an epoch of windows, two models of 346 MB": zoo,
    "128 calibration rows from 50 MB; both grow": calibrating,
    "Indexing 64 layers of 805 MB, and reading one": layer,
}


def in_process(*arguments: object) -> bytes:
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def timed(name: str, folder: str, times: int) -> list[float]:
    """The seconds and the bytes of one run, which finds nothing of an earlier one."""
    for made in "out", ".cache":
        shutil.rmtree(Path(folder, made), ignore_errors=True)
    os.sync()
    return json.loads(in_process(name, folder, times, "run"))


def main() -> None:
    rows = []
    for name in TASKS:
        results = []
        for times in 1, 10:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["JAXDATA_CACHE"] = f"{folder}/.cache"
                in_process(name, folder, times, "write")
                results.append(min(timed(name, folder, times) for _ in range(2)))
        (small, low), (large, high) = results
        figures = f"{small:.3g}", f"{large:.3g}", f"{low / 1e6:.0f}", f"{high / 1e6:.0f}"
        rows.append((name, *figures))
    print_table(None, ("Task", "Seconds", "At 10x", "Memory, MB", "At 10x"), rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        writes = sys.argv[4] == "write"
        task = TASKS[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]), writes)
        if not writes:
            seconds, before, peak = measured(task)
            print(json.dumps([seconds, peak - before]))
