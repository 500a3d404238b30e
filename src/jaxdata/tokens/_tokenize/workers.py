"""Runs tasks on threads, processes or any executor, and gives their outcomes in order."""

import collections
import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import types
import uuid
import zlib
from collections.abc import Generator, Iterator
from concurrent import futures
from typing import Any

from jaxdata._text import tokenizers
from jaxdata._util.threads import map_ahead
from jaxdata._version import __version__
from jaxdata.errors import DataError, whole_number
from jaxdata.tokens._tokenize import batches
from jaxdata.tokens._tokenize.tasks import TokenRecipe, TokenTask

_TASK_BYTES = 1 << 18
_MOST_TASKS = 2048
_KEPT_RECIPES = 4


class LocalThreads:
    """Runs tasks on two threads, so the tokenizer works while Python unpacks the last result."""

    def __init__(self, recipe: TokenRecipe) -> None:
        self._recipe = recipe

    def task_size(self) -> int:
        return batches.CHARACTERS

    def map(self, tasks: Iterator[TokenTask]) -> Generator[tuple[TokenTask, Any]]:
        def work(task: TokenTask | Exception) -> tuple[TokenTask, Any]:
            if isinstance(task, Exception):
                raise task
            return task, self._recipe(task)

        return map_ahead(work, _or_error(tasks), ahead=3, threads=2)


class Workers:
    """Runs tasks on an executor, with about two in flight for each worker that recently answered.

    An executor does not say how many workers it has, and those of a cluster come and go. So workers
    are counted by their answers. A task is usually sent without the recipe, which is large, and is
    sent again with it if its worker has none yet.
    """

    def __init__(self, recipe: TokenRecipe, executor: futures.Executor, expected: int) -> None:
        self._executor = executor
        self._recipe = zlib.compress(pickle.dumps(recipe), 1)
        self._run = uuid.uuid4().hex, _versions()
        self._recipes_to_send = self._expected = expected
        self._answered: collections.deque[str] = collections.deque(maxlen=2 * _MOST_TASKS)
        self._window = 2 * expected + 2

    def task_size(self) -> int:
        """Many workers get larger tasks, so that their scheduler keeps up."""
        return min(batches.CHARACTERS, _TASK_BYTES) * min(1 + self._window // 16, 8)

    def map(self, tasks: Iterator[TokenTask]) -> Generator[tuple[TokenTask, Any]]:
        upcoming = _or_error(tasks)
        pending: collections.deque[_Sent] = collections.deque()
        finished: queue.SimpleQueue[_Sent] = queue.SimpleQueue()
        try:
            while True:
                while len(pending) < self._window and (task := next(upcoming, None)):
                    pending.append(sent := _Sent(task))
                    if not sent.is_answered:
                        self._submit(sent, finished, with_recipe=self._recipes_to_send > 0)
                if not pending:
                    return
                while not (pending[0].is_answered and finished.empty()):
                    self._receive(finished.get(), finished)
                yield pending.popleft().result()
        except (futures.BrokenExecutor, futures.CancelledError) as error:
            raise DataError(
                f"The workers were lost ({error!r}). If they ran out of memory, use fewer or give "
                "each more. Run the same command again to continue."
            ) from error
        finally:
            for sent in pending:
                sent.future.cancel()

    def _submit(self, sent: "_Sent", finished: Any, with_recipe: bool) -> None:
        self._recipes_to_send -= with_recipe
        recipe = self._recipe if with_recipe else None
        # As bytes, or Dask would search every record for futures.
        sent.future = self._executor.submit(run_task, *self._run, recipe, pickle.dumps(sent.task))
        sent.future.add_done_callback(lambda _: finished.put(sent))

    def _receive(self, sent: "_Sent", finished: Any) -> None:
        if not sent.future.cancelled() and sent.future.exception() is None:
            worker, outcome = sent.future.result()
            self._answered.append(worker)
            workers = max(len(set(self._answered)), self._expected)
            self._window = min(2 * workers + 2, _MOST_TASKS)
            if outcome is None:
                self._submit(sent, finished, with_recipe=True)
                return
        sent.is_answered = True


class _Sent:
    def __init__(self, task: TokenTask | Exception) -> None:
        self.task = task
        self.future: futures.Future[Any] = futures.Future()
        self.is_answered = isinstance(task, Exception)

    def result(self) -> tuple[TokenTask, Any]:
        if isinstance(self.task, Exception):
            raise self.task
        # The future's callback refers to this object, and the cycle would keep the tokens alive.
        future, self.future = self.future, futures.Future()
        return self.task, future.result()[1]


def _or_error(tasks: Iterator[TokenTask]) -> Iterator[TokenTask | Exception]:
    """Yields an error from reading as the last task, so that all before it is written first."""
    try:
        yield from tasks
    except Exception as error:
        yield error


def _versions() -> str:
    return f"jaxdata {__version__} and tokenizers {tokenizers.library().__version__}"


_recipes: dict[str, TokenRecipe] = {}
_unpacking = threading.Lock()
_PROCESS = uuid.uuid4().hex


def run_task(run: str, versions: str, packed: bytes | None, task: bytes) -> tuple[str, Any]:
    """Runs in a worker, and returns its name and the outcome, or None if it lacks the recipe."""
    if versions != _versions():
        raise DataError(
            f"A worker has {_versions()}, and this process has {versions}, so their tokens may "
            "differ. Install the same versions on all machines."
        )
    with _unpacking:
        recipe = _recipes.pop(run, None) or (packed and pickle.loads(zlib.decompress(packed)))
        if recipe:
            _recipes[run] = recipe
        if len(_recipes) > _KEPT_RECIPES:
            del _recipes[next(iter(_recipes))]
    name = f"{_PROCESS} {os.getpid()} {threading.get_ident()}"
    return name, recipe(pickle.loads(task)) if recipe else None


@contextlib.contextmanager
def chosen_executor(processes: int, executor: Any) -> Iterator[futures.Executor | None]:
    """The user's executor, which is left open; or new processes; or None for this process."""
    if whole_number("processes", processes, 0) and executor is not None:
        raise DataError("processes and executor each say where the work is done. Give only one.")
    if executor is not None and not isinstance(executor, futures.Executor):
        raise DataError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For Dask, give client.get_executor()."
        )
    if not processes:
        yield executor
        return
    pool = futures.ProcessPoolExecutor(int(processes), _Spawning(), _start_worker)
    try:
        for _ in range(processes):  # They start up while the tokenizer is loaded here.
            pool.submit(_versions)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class _BareProcess(multiprocessing.context.SpawnProcess):
    """A process that does not import the user's script, which may load JAX or lack a main guard."""

    def start(self) -> None:
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


class _Spawning(multiprocessing.context.SpawnContext):
    Process = _BareProcess


def _start_worker() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each process has one core.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's to handle.
    threading.Thread(target=_end_with_driver, daemon=True).start()


def _end_with_driver() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
