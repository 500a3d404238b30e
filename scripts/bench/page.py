"""Runs benchmarks, each in a process of its own, and prints them as one page.

A benchmark's docstring is its section's title and method.
"""

import ast
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import HEADLINES, machine, print_table, print_versions

NAMES = [
    "loading",
    "data_sets",
    "packing",
    "megatron_order",
    "tokenizing",
    "remote",
    "converting",
    "porting",
    "suggesting",
    "weights",
    "symmetries",
    "calibration",
    "pythia",
    "scale",
]
INTRODUCTION = """# Performance

`scripts/bench/run` prints this page, and `scripts/bench/run loading` one section. Contenders take
turns in one run, and each figure is the best of its rounds. Except under "Loading" and "Data sets",
the allocator is set to keep freed memory, so that no contender pays for fresh pages. The machine is
shared and virtual, so ratios move by up to a half from run to run. Nothing was measured on a
TPU or a GPU.
"""
PACKAGES = "numpy", "jax", "grain", "orbax-checkpoint", "torch", "tokenizers", "trl"


def section(name: str, headlines: Path) -> str:
    path = Path(__file__).with_name(f"{name}.py")
    print(f"Running {name}", file=sys.stderr)
    environment = os.environ | {HEADLINES: str(headlines)}
    done = subprocess.run(
        [sys.executable, path], env=environment, stdout=subprocess.PIPE, check=True
    )
    method = ast.get_docstring(ast.parse(path.read_text()))
    return f"\n## {method}\n\nMeasured on {machine()}.\n{done.stdout.decode()}"


def compared(seconds: float, others: dict[str, float]) -> str:
    def verdict(ratio: float) -> str:
        if 0.95 < ratio < 1.05:
            return "level"
        return f"{ratio:.1f}x faster" if ratio >= 1 else f"**{1 / ratio:.1f}x slower**"

    return "; ".join(f"{name}: {verdict(time / seconds)}" for name, time in others.items())


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"There is no benchmark {min(unknown)}. Choose among: {' '.join(NAMES)}.")
    print(INTRODUCTION)
    print_versions(*PACKAGES)
    with tempfile.NamedTemporaryFile("r") as headlines:
        sections = [section(name, Path(headlines.name)) for name in names or NAMES]
        found = list(map(json.loads, headlines))
    rows = [(task, compared(own, peer), compared(own, limit)) for task, own, peer, limit in found]
    print_table("At a glance", ("jaxdata", "Against peers", "Against the limit"), rows, 2)
    print("".join(sections), end="")


if __name__ == "__main__":
    main(sys.argv[1:])
