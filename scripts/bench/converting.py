"""Converting

A 2 GB float32 torch file in the page cache to Orbax, each way in a fresh process and timed until
its result is on the disk. jaxdata checks CRCs and does not compress. Load-then-save is
`torch.load(mmap=True)` and an Orbax save, by default with zstd. Peak heap is the process's
anonymous memory, imports included. "Transposing" converts into `nnx.Linear` layers. "Through
TensorStore" is jaxdata with its chunk writer replaced by TensorStore's uncompressed zarr driver.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import headline, measured, print_table

LAYERS, WIDTH, ROUNDS = 30, 4096, 3


def make_files(folder: Path) -> None:
    import torch

    weight = torch.randn(WIDTH, WIDTH)
    torch.save({f"{i}.weight": weight + i for i in range(LAYERS)}, folder / "layers.pt")
    torch.save({"0.weight": weight.repeat(LAYERS, 1)}, folder / "single.pt")


def flax_model(source: Path):
    from flax import nnx

    sizes = [WIDTH * LAYERS] if source.stem == "single" else [WIDTH] * LAYERS
    return nnx.eval_shape(
        lambda: nnx.Sequential(
            *(nnx.Linear(WIDTH, n, use_bias=False, rngs=nnx.Rngs(0)) for n in sizes)
        )
    )


def through_tensorstore(source: Path, destination: Path):
    """The same chunks, threads and CRC checks, so that only the writer differs."""
    import tensorstore

    from jaxdata import checkpoints
    from jaxdata._tensors.checksums import checking, checks_of
    from jaxdata._tensors.lazy import box_shape, tiles
    from jaxdata._util.threads import map_ahead

    def jobs(tensors):
        for name, tensor in tensors.items():
            chunks = box_shape(tensor)
            about = {"shape": tensor.shape, "chunks": chunks, "dtype": "<f4", "compressor": None}
            spec = {"driver": "zarr", "kvstore": f"file://{destination}/{name}", "metadata": about}
            array = tensorstore.open(spec, create=True).result()
            yield from ((array, tensor, box) for box in tiles(tensor.shape, chunks))

    def write(job) -> None:
        array, tensor, box = job
        array[box].write(tensor.read_box(box), can_reference_source_data_indefinitely=True).result()

    def convert() -> None:
        tensors = checkpoints.read(source).tensors
        with checking(checks_of(tensors.values())):
            list(map_ahead(write, jobs(tensors), ahead=12, threads=6))

    return convert


def contender(name: str, source: Path, destination: Path):
    """Imports what it needs, which is not timed, and returns what is."""
    if name == "cp":
        return lambda: subprocess.run(["cp", "--reflink=never", source, destination], check=True)
    if name == "through TensorStore":
        return through_tensorstore(source, destination)
    if name.startswith("jaxdata"):
        from jaxdata import checkpoints

        like = flax_model(source) if "transposing" in name else None
        return lambda: checkpoints.convert(source, destination, like=like)

    import orbax.checkpoint as ocp
    import torch

    handler = ocp.PyTreeCheckpointHandler(use_compression="uncompressed" not in name)

    def load_then_save() -> None:
        state = torch.load(source, weights_only=True, mmap=True)
        tree = {key.split(".")[0]: {"weight": value.numpy()} for key, value in state.items()}
        ocp.Checkpointer(handler).save(destination, tree)

    return load_then_save


def measure(name: str, source: Path, destination: Path) -> None:
    run = contender(name, source, destination)
    seconds, _, peak = measured(lambda: (run(), os.sync()))
    print(json.dumps([seconds, peak]))


def main() -> None:
    names = [
        "jaxdata",
        "jaxdata, transposing",
        "load-then-save",
        "load-then-save, uncompressed",
        "through TensorStore",
        "cp",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_files(folder)
        for title, file in (
            ("30 tensors of 67 MB", "layers.pt"),
            ("One tensor of 2 GB", "single.pt"),
        ):
            results: dict[str, list] = {name: [] for name in names}
            for name in names * ROUNDS:
                (folder / "out").mkdir()
                os.sync()
                command = [sys.executable, __file__, name, folder / file, folder / "out/result"]
                done = subprocess.run(command, check=True, capture_output=True)
                results[name].append(json.loads(done.stdout))
                shutil.rmtree(folder / "out")
            seconds = {name: min(time for time, _ in each) for name, each in results.items()}
            rows = [
                (
                    name,
                    f"{seconds[name]:.2f}",
                    f"{seconds[name] / seconds['jaxdata']:.2f}x",
                    "" if name == "cp" else f"{max(peak for _, peak in each) / 1e9:.2f}",
                )
                for name, each in results.items()
            ]
            peers = {"Load-then-save": seconds[names[2]], "Uncompressed": seconds[names[3]]}
            limit = {"`cp`": seconds["cp"]}
            if file == "layers.pt":
                headline("Converting", seconds["jaxdata"], peers, limit)
                headline("Converting, with transposing", seconds[names[1]], {}, limit)
            print_table(title, ("Way", "Seconds", "Against jaxdata", "Peak heap, GB"), rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        main()
