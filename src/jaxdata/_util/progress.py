"""Progress reports and bars for long work."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

import rich.progress
from rich.console import Console
from rich.filesize import decimal

Progress: TypeAlias = Callable[[int, int | None], object]
"""A callback that takes the amount done so far, and the total or None."""

LONG_TRANSFER = 50_000_000


@contextlib.contextmanager
def progress_bar(
    description: str, output: Console | None = None, *, in_bytes: bool = False
) -> Iterator[Progress]:
    """Shows only on a terminal or in a notebook."""
    output = output or Console(stderr=True)
    label = rich.progress.TextColumn("{task.description}", markup=False)
    amount = rich.progress.DownloadColumn() if in_bytes else rich.progress.TaskProgressColumn()
    columns = label, rich.progress.BarColumn(), amount, rich.progress.TimeRemainingColumn()
    hidden = not (output.is_terminal or output.is_jupyter)
    with rich.progress.Progress(*columns, console=output, transient=True, disable=hidden) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextlib.contextmanager
def transfer(
    total: int, progress: Progress | None, *, remote: bool
) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts bytes. A long download shows a bar even with no `progress`."""
    with contextlib.ExitStack() as stack:
        if remote and total >= LONG_TRANSFER and progress is None:
            if not sys.stderr.isatty():
                print(f"Fetching {decimal(total)}", file=sys.stderr)
            progress = stack.enter_context(progress_bar("Fetching", in_bytes=True))
        done = 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            if progress:
                progress(done, total)

        advance(0)
        yield advance


def by_increments(advance: Callable[[int], None]) -> Progress:
    """A `Progress` that calls `advance` with what was done since the last report."""
    before = 0

    def progress(done: int, _total: int | None) -> None:
        nonlocal before
        advance(done - before)
        before = done

    return progress
