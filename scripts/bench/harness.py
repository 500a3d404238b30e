"""Timing and tables for the benchmarks."""

import ctypes
import json
import os
import platform
import subprocess
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

HEADLINES = "BENCH_HEADLINES"


def keep_freed_memory() -> None:
    """Tunes glibc so that no contender pays for page faults on each allocation."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 25)


def race(
    contenders: dict[str, Callable[[], object]],
    rounds: int = 9,
    *,
    tuned: bool = True,
    before_each: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """The best seconds for each. They take turns, so that a slow spell hits them all alike."""
    if tuned:
        keep_freed_memory()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            before_each()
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


def anonymous_bytes() -> int:
    """All memory that no file backs, whichever library took it."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


def measured(run: Callable[[], object]) -> tuple[float, int, int]:
    """The seconds that a call takes, and the anonymous memory before it and at its peak."""
    before = peak = anonymous_bytes()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, anonymous_bytes())

    done = threading.Event()
    threading.Thread(target=watch).start()
    began = time.perf_counter()
    try:
        _result = run()  # Kept, so that its memory counts.
        return time.perf_counter() - began, before, max(peak, anonymous_bytes())
    finally:
        done.set()


def headline(task: str, seconds: float, peers: dict[str, float], limit: dict[str, float]) -> None:
    """Gives the page's first table a row."""
    with open(os.environ.get(HEADLINES, os.devnull), "a") as stream:
        print(json.dumps([task, seconds, peers, limit]), file=stream)


def print_table(
    title: str | None, header: Sequence[str], rows: Iterable[Sequence[str]], level: int = 3
) -> None:
    print(f"\n{'#' * level} {title}\n" if title else "")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"


def print_versions(*packages: str) -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"The versions are Python {platform.python_version()}, {versions}.")
