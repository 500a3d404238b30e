"""Counts the target tokens that have loss in a source's rows, for `mix(..., by="tokens")`."""

from fractions import Fraction

import numpy as np

from jaxdata._loading.permutation import keys_for, permute
from jaxdata._loading.source import BaseSource
from jaxdata.errors import DataError

# These numbers decide a mixture's order, so changing one would break saved loader states.
_FEWEST_ROWS, _MOST_ROWS, _PLACES = 256, 1 << 14, 1 << 25
_PLACES_AT_ONCE = 1 << 20


def mean_targets(source: BaseSource, name: str) -> Fraction:
    """The mean count in a row, over all of a small source or a fixed sample of a large one."""
    row = source[0]
    keys = [key for key in row if str(key).endswith("target_ids")]
    if not keys:
        raise DataError(
            f"Source {name!r} has no target_ids, so it cannot be mixed by tokens. Make its rows "
            "with tokens.blocks, pack, pad or pairs, or mix by rows."
        )
    width = max(sum(row[key].size for key in keys), 1)
    count = min(len(source), max(_FEWEST_ROWS, min(_MOST_ROWS, _PLACES // width)))
    sample = np.sort(permute(np.arange(count), len(source), keys_for("targets", 0)))
    total = 0
    for indices in np.array_split(sample, min(count, -(-count * width // _PLACES_AT_ONCE))):
        rows = source.read(indices)
        for key in keys:
            weights = rows.get(key.removesuffix("ids") + "weights", 1)
            total += int(np.count_nonzero((rows[key] >= 0) & (weights != 0)))
    if not total:
        raise DataError(
            f"Source {name!r} has no target with loss in {count:,} rows, so it cannot be mixed by "
            "tokens. Check its masks, or mix by rows."
        )
    return Fraction(total, count)
