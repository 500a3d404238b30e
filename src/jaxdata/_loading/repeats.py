"""Warns of randomness that repeats where it should not, or does not repeat where it should."""

import numpy as np

from jaxdata._loading.batches import Batches
from jaxdata._loading.source import BaseSource
from jaxdata._loading.workers.making import Task
from jaxdata.errors import DataError, warn

_TRIED_ROWS = 4


def check_repeats(source: BaseSource, *, again: bool) -> None:
    """Warns of what would be identical in each epoch. `again` says that there are several."""
    if again and source.group:
        raise DataError("A bucketed source has its own epochs. Give epochs to bucketed() instead.")
    if again and source.is_shuffled:
        warn(
            "Each epoch replays the mixture, or Megatron's rows: the same rows in the same order. "
            "For new rows, raise the source's size or num_samples, and give the loader one epoch."
        )
    repeats = again or source.is_shuffled
    if repeats and any(each.repeats_its_randomness for each in source.lineage()):
        warn(
            "The Grain source has a random_map, which gives a row the same result in every epoch "
            "here. Give that function to the loader as transform instead."
        )


def sample_users_rows(source: BaseSource) -> None:
    """Takes the fingerprint of each source that runs a user's code, which also sets `is_random`."""
    _ = [each.fingerprint for each in source.lineage() if each.runs_users_code]


def check_resumes_exactly(batches: Batches) -> None:
    """Warns if rows are random in a way that a resumed run cannot repeat.

    Only rows made in this process need the check, since it cannot seed the global generators for
    each row as worker processes do.
    """
    if (work := batches.work) is None or work.processes:
        return
    positions = np.arange(min(_TRIED_ROWS, batches.batch_size, len(batches.source)))
    task, maker = Task(positions, batches.order.indices(positions)), work.maker
    sample_users_rows(batches.source)
    if any(each.is_random for each in batches.source.lineage()):
        culprit = "source"
    elif (maker.transform or maker.collate) and not maker.is_repeatable(task):
        culprit = "transform or the collate"
    else:
        return
    warn(
        f"The {culprit} gives different values each time that a row is read. The run resumes at "
        "the right row, but not with the same augmentation. To resume exactly, give the loader "
        "processes=, or take random numbers only from the rng that its transform gets."
    )
