"""Worker processes, as the parent sees them.

They are started afresh and not forked, since JAX does not survive a fork. Unlike those of
`multiprocessing`, they do not run the user's script again: its functions and classes are pickled by
value. So a script needs no `__main__` guard, and lambdas and notebooks work.
"""

import json
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref

from jaxdata._loading.workers.child import CURRENT_ROW
from jaxdata._loading.workers.making import BLANK, Made, RowMaker, Task, same_values
from jaxdata._loading.workers.sharing import Parcel, pack, shared_file, unpack
from jaxdata.errors import DataError, warn

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from jaxdata._loading.workers.child import serve; serve(*map(int, sys.argv[2:]))"
)


class WorkerPool:
    """Any number of threads may call `make`. The processes end with `close`, or with the pool."""

    def __init__(self, maker: RowMaker, count: int) -> None:
        self._maker = maker
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._workers: list[_Worker] = []
        self._setup = shared_file()
        self._first_task = threading.Lock()
        self._is_repeatable = True
        """Whether a worker gave the same values when it was asked for its first rows again."""
        self.close = weakref.finalize(self, _end_all, self._workers, self._setup, os.getpid())
        parcel = _packed(maker, self._setup)
        self._workers.extend(_Worker(self._setup, parcel) for _ in range(count))
        for worker in self._workers:
            self._idle.put(worker)

    def refresh(self) -> None:
        """Sends the data and the functions to idle workers again, since they may have changed."""
        parcel = _packed(self._maker, self._setup)
        for worker in self._workers:
            worker.unsent = parcel

    def make(self, task: Task) -> Made:
        worker = self._idle.get()
        try:
            answer = worker.ask(task)
            if isinstance(answer, Made) and self._first_task.acquire(blocking=False):
                some = task if self._maker.collate else Task(task.positions[:2], task.indices[:2])
                again = worker.ask(some)
                self._is_repeatable = isinstance(again, Exception) or same_values(answer, again)
        except (EOFError, ConnectionError):
            raise self._death_error(worker, task) from None
        finally:
            self._idle.put(worker)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def warn_once_if_not_repeatable(self) -> None:
        if not self._is_repeatable:
            self._is_repeatable = True
            warn(
                "The source, the transform or the collate gives different values each time, though "
                "the global generators are seeded. If it has a generator of its own, each worker "
                "has a copy: their values repeat, and the run will not resume exactly. Use the "
                "global generators or the transform's rng, and give a collator no seed."
            )

    def _death_error(self, worker: "_Worker", task: Task) -> DataError:
        status, index = worker.process.wait(), worker.current_row()
        ending = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        rows = f"rows {task.indices.tolist()!s:.200}"
        place = rows if index == BLANK else self._maker.source.row_name(index)
        cause = "The system may be out of memory: use fewer processes, or check that row."
        if status != -signal.SIGKILL:
            cause = "Check that row, and the code that reads and transforms it."
        return DataError(f"A worker process ended with {ending} while it made {place}. {cause}")


class _Worker:
    def __init__(self, setup: int, parcel: Parcel) -> None:
        self.unsent: Parcel | None = parcel
        self._channel, theirs = multiprocessing.Pipe()
        self._results, self._status = shared_file(), shared_file()
        weakref.finalize(self, _close_all, self._results, self._status)
        os.write(self._status, CURRENT_ROW.pack(BLANK))
        files = theirs.fileno(), setup, self._results, self._status
        # A worker that uses JAX must not take the accelerator.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "JAX_PLATFORMS": "cpu"}
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _START,
                    json.dumps(list(map(str, sys.path))),
                    *map(str, files),
                ],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=files,
                process_group=0,  # Ctrl-C is for the parent.
            )

    def ask(self, task: Task) -> Made | Exception:
        if self.unsent is not None:
            self._channel.send(self.unsent)
            self.unsent = None
        self._channel.send(task)
        return unpack(self._channel.recv(), self._results)

    def current_row(self) -> int:
        return CURRENT_ROW.unpack(os.pread(self._status, CURRENT_ROW.size, 0))[0]


def _packed(maker: RowMaker, file: int) -> Parcel:
    try:
        return pack(maker, file)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"The data, the transform and the collate must be pickled to reach a worker process, "
            f"and cannot be: {error}. Open files and connections when they are first used, "
            "and leave them out in __getstate__; or give threads= instead."
        ) from error


def _end_all(workers: list[_Worker], setup: int, owner: int) -> None:
    os.close(setup)
    if os.getpid() == owner:  # And not a fork of it.
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.wait()


def _close_all(*files: int) -> None:
    for file in files:
        os.close(file)
