"""Whether the shards of a `datasets.IterableDataset` together hold the same records as it does.

They do not after `take`, `skip` or `with_indices`, which start counting again in each shard. Only
private attributes of `datasets` show those steps, so a probe first checks that they still do.
"""

from typing import Any

from jaxdata.errors import require, warn


def can_be_sharded(stream: Any) -> bool:
    if not _steps_are_visible():
        warn(
            "This version of `datasets` does not show whether a stream uses take, skip or "
            "with_indices. So the stream is read as one shard, and a seed draws other records than "
            "under earlier versions. Upgrade jaxdata."
        )
        return False
    return not _counts_records(getattr(stream, "_ex_iterable", None))


def _steps_are_visible() -> bool:
    datasets = require("datasets", "hf", "Reading a stream")
    stream = datasets.Dataset.from_dict({"n": [0, 1]}).to_iterable_dataset(2)
    probes = stream.take(1), stream.skip(1), stream.map(lambda row, _: row, with_indices=True)
    return all(_counts_records(getattr(each.map(dict), "_ex_iterable", None)) for each in probes)


def _counts_records(step: Any) -> bool:
    if type(step).__name__.startswith(("Take", "Skip")) or getattr(step, "with_indices", False):
        return True
    earlier = [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    return any(_counts_records(each) for each in earlier if each is not None)
