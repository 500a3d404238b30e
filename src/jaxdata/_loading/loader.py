"""The loader: a Grain dataset whose elements are whole batches."""

import dataclasses
import operator
import os
import threading
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import grain
import jax
import numpy as np

from jaxdata._loading import state as saved_state
from jaxdata._loading.batches import NEVER, Batches, Delivery
from jaxdata._loading.hosts import HostCheck, compare
from jaxdata._loading.placement import Batch
from jaxdata._loading.prefetch import Prefetcher
from jaxdata._loading.repeats import check_repeats, check_resumes_exactly, sample_users_rows
from jaxdata._loading.rows.trees import leaves_of
from jaxdata._loading.workers.processes import WorkerPool
from jaxdata.errors import DataError, warn, whole_number

_AFTER_CTRL_C = 0.5  # Seconds to wait for a prefetching thread, which a server may stall.
_MOST_WARNINGS = 10


class Loader(grain.IterDataset[Batch]):
    """A Grain `IterDataset` whose elements are whole batches. `loader` returns one.

    Each iteration gives the same batches. `iter(loader)` returns a `LoaderIterator`, which can save
    and restore its position.
    """

    def __init__(self, batches: Batches, prefetch_bytes: int, check: HostCheck | None) -> None:
        super().__init__()
        self._check = check
        self._batches = batches
        self._prefetch_bytes = prefetch_bytes
        self._idle_pools: list[WorkerPool] = []
        self._has_given_epoch = False

    def __iter__(self) -> "LoaderIterator":
        return LoaderIterator(self._batches, self._prefetch_bytes, self._check)

    def __len__(self) -> int:
        """Returns the number of batches in all epochs. With `epochs=None` it raises `TypeError`."""
        if self._batches.end == NEVER:
            raise TypeError("A loader with epochs=None has no length. Use its steps_per_epoch.")
        return self._batches.count_from(self._batches.start)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_idle_pools": []}

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in one epoch, which is `len(loader.epoch(0))`."""
        return dataclasses.replace(self._batches, end=self._batches.epoch_start(1)).count_from(0)

    def epoch(self, number: int) -> "Loader":
        """Returns a loader of one epoch alone, for code that has an outer loop over epochs.

        Its rows and their augmentation are those that the epoch has in the whole run, and it has a
        last batch of its own. Worker processes are kept from one such loader to the next, and are
        sent the data and the functions again. For a source from `bucketed`, it has the batches that
        start in that epoch.

        Args:
            number: The epoch, counted from 0.
        """
        batches, number = self._batches, whole_number("The epoch", number, 0)
        start, end = batches.epoch_start(number), batches.epoch_start(number + 1)
        if batches.source.group:
            if number * batches.epoch_rows >= len(batches.source):
                raise DataError(f"There is no epoch {number}. Give bucketed() more epochs.")
        else:
            check_repeats(batches.source, again=start > 0)
        if number and not self._has_given_epoch:  # A run that starts here is resuming.
            check_resumes_exactly(batches)
        self._has_given_epoch = True
        work = batches.work and dataclasses.replace(batches.work, idle_pools=self._idle_pools)
        one = dataclasses.replace(batches, start=start, end=end, work=work)
        return Loader(one, self._prefetch_bytes, self._check)

    def at(self, step: int) -> Batch:
        """Returns the batch of one step, without making the batches before it.

        Args:
            step: The step, counted from 0.
        """
        position = self._position_of(step)
        end = min(position + self._batches.batch_size, self._batches.end)
        one = dataclasses.replace(self._batches, end=end, worker=0, workers=1)
        ((batch, failures),) = one.starting_at(position)
        _warn_of_skipped(failures, 0)
        return batch

    def indices(self, step: int) -> np.ndarray:
        """Returns the source's row numbers for one step's global batch, leaving out filler rows.

        Args:
            step: The step, counted from 0.
        """
        position = self._position_of(step)
        end = min(position + self._batches.batch_size, self._batches.end)
        return self._batches.order.indices(np.arange(position, end))

    def _position_of(self, step: int) -> int:
        batches = self._batches
        count, step = batches.count_from(batches.start), operator.index(step)
        if not (0 if batches.end == NEVER else -count) <= step < count:
            steps = "never ends" if batches.end == NEVER else f"has {count:,} steps"
            raise IndexError(f"There is no step {step}. The loader {steps}, counted from 0.")
        return batches.start + batches.worker * batches.batch_size + step % count * batches.step

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Grain calls this in each worker of `mp_prefetch`."""
        if sequential_slice:
            raise DataError("sequential_slice would change the order of batches. Leave it out.")
        self._batches = dataclasses.replace(
            self._batches, worker=sl.start or 0, workers=sl.step or 1
        )

    def __str__(self) -> str:
        return f"jaxdata.loader(batch_size={self._batches.batch_size})"


class LoaderIterator(grain.DatasetIterator[Batch]):
    """An iterator over a loader's batches, which can save and restore its position.

    The position is the number of rows handed out. Batches that were only prefetched do not count,
    and are made again after resuming.

    Attributes:
        skipped: The number of bad rows that this iterator has replaced under `on_error="skip"`, in
            this process's part of the batches.

    >>> import jaxdata
    >>> batches = jaxdata.loader({"x": np.arange(6)}, 2)
    >>> first, second = iter(batches), iter(batches)
    >>> next(first)["x"]
    array([0, 1])
    >>> second.set_state(first.get_state())
    >>> next(second)["x"]
    array([2, 3])
    """

    def __init__(self, batches: Batches, prefetch_bytes: int, check: HostCheck | None) -> None:
        super().__init__()
        self._check = check
        self._pools: list[WorkerPool] = []
        work = batches.work and dataclasses.replace(batches.work, busy_pools=self._pools)
        self._batches = dataclasses.replace(batches, work=work)
        self._prefetch_bytes = prefetch_bytes
        self._position = batches.start
        self._x64 = False
        self.skipped = 0
        self._hosts_agree = False
        self._stream_is_at_position = True
        """False if Ctrl-C came after a batch was taken from the stream, before it was counted."""
        self._state_lock = threading.RLock()
        self._process = self._process_of_lock = os.getpid()
        self._stream: Generator[Delivery] | Prefetcher[Delivery] | None = None
        self._prefetcher: Prefetcher[Delivery] | None = None

    def __next__(self) -> Batch:
        if self._stream is not None and self._process != os.getpid():
            raise DataError(
                "This iterator was started before a fork, and its threads stayed in the parent. "
                "Make a new one with iter(), and give it this one's get_state()."
            )
        before = after = None
        try:
            with self._current_lock():
                batch, failures = self._take()
                before = self._position, self.skipped
                position = min(self._position + self._batches.step, self._batches.end)
                self._position, self.skipped = after = position, self.skipped + len(failures)
                self._stream_is_at_position = True
            if self._closed:  # Another thread closed it, but could not stop the stream we held.
                self.close()
            return batch
        except BaseException:
            if before is not None:  # Ctrl-C came after the batch was counted.
                with self._state_lock:
                    if (self._position, self.skipped) == after:
                        self._stream_is_at_position = False
                        self._position, self.skipped = before
            raise

    def _take(self) -> Delivery:
        # Under another x64 setting, prefetched batches would have the other dtypes.
        if self._closed or not self._stream_is_at_position or self._x64 != jax.enable_x64.value:
            self._stop()
        self._stream_is_at_position = False
        try:
            delivery = next(self._stream or self._start())
        except BaseException as error:
            # The next call tries this batch again.
            is_interrupt = isinstance(error, KeyboardInterrupt)
            self._stop(_AFTER_CTRL_C if is_interrupt else None)
            if not is_interrupt:
                self._assert_not_closed()  # Closing must not look like the end of the data.
            raise
        if delivery[1]:
            _warn_of_skipped(delivery[1], self.skipped)
        return delivery

    def _current_lock(self) -> AbstractContextManager:
        if self._process_of_lock != os.getpid():  # A thread of the parent may have held it.
            self._state_lock, self._process_of_lock = threading.RLock(), os.getpid()
        return self._state_lock

    @property
    def epoch(self) -> int:
        """The epoch in which the next batch starts, counted from 0."""
        return self._position // self._batches.epoch_rows

    def get_state(self) -> dict[str, Any]:
        """Returns the position as a small dict that JSON can hold. It is equal on all hosts."""
        return saved_state.save(self._batches, self._position)

    def set_state(self, state: dict[str, Any]) -> None:
        """Continues from a saved position, in constant time.

        The batch size, the mesh and the number of hosts may differ from those of the saved run.

        Args:
            state: What `get_state` returned.

        Raises:
            DataError: If the state was saved on other data, or with another order.
        """
        position = saved_state.restore(self._batches, state)
        with self._current_lock():
            self._stop()
            self._position, self._hosts_agree = position, False
        check_resumes_exactly(self._batches)

    def seek(self, position: int) -> None:
        """Continues after `position` rows of the run, such as those that another program used."""
        self.set_state(saved_state.save(self._batches, whole_number("position", position, 0)))

    def start_prefetch(self) -> None:
        if self._stream is None:
            with self._current_lock():
                if self._stream is None:
                    self._stream_is_at_position = False
                    self._start()
                    self._stream_is_at_position = True
            if self._closed:
                self.close()

    def close(self) -> None:
        """Stops the prefetching thread and the workers. The iterator gives no more batches.

        This does not wait for a `next` that is running in another thread. That call either returns
        its batch or raises `ValueError`.
        """
        # The garbage collector calls this in any thread, even one that `next` is waiting for. So
        # it never waits for the lock. And it uses no global, since at exit those are cleared.
        super().close()
        if self._state_lock.acquire(blocking=False):
            try:
                self._stop()
            finally:
                self._state_lock.release()
        else:
            self._stop_workers(0)

    def _start(self) -> Generator[Delivery] | Prefetcher[Delivery]:
        self._assert_not_closed()
        if self._check and not self._hosts_agree:
            compare(self._check.gather(self._batches.facts() | {"position": self._position}))
            self._hosts_agree = True
        work = self._batches.work
        if work and not work.processes and (work.threads or self._prefetch_bytes):
            # Fingerprinting a user's rows seeds the global generators, so it must be done before
            # any thread starts to use them.
            sample_users_rows(self._batches.source)
        self._x64, self._process = jax.enable_x64.value, os.getpid()
        stream = self._batches.starting_at(self._position)
        if not self._prefetch_bytes:
            self._stream = stream
            return stream
        self._stream = self._prefetcher = prefetcher = Prefetcher[Delivery]()
        prefetcher.start(stream, _local_bytes, self._prefetch_bytes, jax.enable_x64(self._x64))
        return prefetcher

    def _stop(self, timeout: float | None = None) -> None:
        """Stops making batches. The stream is dropped last, so a retry after Ctrl-C finds it."""
        self._stream_is_at_position = False
        self._stop_workers(timeout)
        # A running generator cannot be closed. That happens if a signal handler calls us from it.
        if self._stream is not None and not getattr(self._stream, "gi_running", False):
            self._stream.close()
        self._stream = self._prefetcher = None
        self._stream_is_at_position = True

    def _stop_workers(self, timeout: float | None) -> None:
        """May be called without holding the lock."""
        for pool in self._pools.copy():
            pool.close()
        if (prefetcher := self._prefetcher) is not None:
            prefetcher.close(timeout)

    def __str__(self) -> str:
        return f"jaxdata.loader(batch_size={self._batches.batch_size})"


def _local_bytes(delivery: Delivery) -> int:
    """What a batch takes on this host or its devices, replicas included."""
    return sum(
        sum(shard.data.nbytes for shard in value.addressable_shards)
        if isinstance(value, jax.Array)
        else value.nbytes
        for value in leaves_of(delivery[0]).values()
    )


def _warn_of_skipped(failures: Sequence[str], before: int) -> None:
    for number, failure in enumerate(failures[: max(_MOST_WARNINGS - before, 0)], before + 1):
        last = " Further ones are only counted, in iterator.skipped." * (number == _MOST_WARNINGS)
        warn(f"Skipped {failure:.500}{last}")
