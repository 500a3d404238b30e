"""Timing and tables for the benchmarks."""

import ctypes
import os
import platform
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path


def keep_freed_memory() -> None:
    """Tunes glibc so that no contender pays for page faults on each allocation."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 25)


def race(contenders: dict[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """The best seconds for each. They take turns, so that a slow spell hits them all alike."""
    keep_freed_memory()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            began = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - began)
    return {name: min(seconds) for name, seconds in times.items()}


def peak_heap(run: Callable[[], object]) -> int:
    """The most bytes that Python and NumPy held at once during the call."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def in_fresh_process(*arguments: object) -> None:
    """Runs this benchmark again with arguments, for a part that needs a clean process."""
    sys.stdout.flush()
    subprocess.run([sys.executable, sys.argv[0], *map(str, arguments)], check=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def print_machine(*packages: str) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    processor = names[0] if names else platform.machine()
    print(f"{os.cpu_count()} cores of {processor}; Python {platform.python_version()}, {versions}")
