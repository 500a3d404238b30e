"""The saved form of a position, and the checks on it when it comes back."""

from collections.abc import Mapping
from typing import Any

from jaxdata._loading.batches import Batches
from jaxdata._util import limits
from jaxdata._util.parsing import OverLimit
from jaxdata.errors import DataError, whole_number

VERSION = 1


def save(batches: Batches, position: int) -> dict[str, Any]:
    order = batches.order
    options = {"shuffle_block": order.block, "interleave": order.interleave}
    return {
        "version": VERSION,
        "rows": position,
        "order": {"seed": order.seed} | {name: value for name, value in options.items() if value},
        "fingerprint": batches.source.fingerprint_before(position),
    }


def restore(batches: Batches, state: object) -> int:
    """The saved position, after a check that it is of the same data and order."""
    try:
        limits.check_nesting(state)
    except OverLimit as error:
        raise DataError(
            f"This is not a loader state: {error}. Pass what get_state() gave."
        ) from None
    if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
        raise DataError(
            f"The loader state has format version {state['version']!r}, and this jaxdata reads "
            f"version {VERSION}. Upgrade jaxdata."
        )
    if not isinstance(state, Mapping) or not state.keys() >= save(batches, 0).keys():
        raise DataError(
            f"This is not a loader state: {state!r:.200}. Pass the dict that get_state() "
            "returned, from a pipeline with the same Grain steps."
        )
    position = whole_number("The loader state's 'rows'", state["rows"], 0)
    if position > limits.MOST_LOADER_ROWS:
        raise DataError(
            f"The loader state is more than {limits.MOST_LOADER_ROWS:,} rows into a run, so it is "
            "damaged. Use an earlier one."
        )
    ours = save(batches, position)
    if state["fingerprint"] != ours["fingerprint"]:
        raise DataError(
            f"The loader state was saved on other data: its fingerprint is {state['fingerprint']}, "
            f"and this source's is {ours['fingerprint']}. Use the same files and options, or "
            "start from the beginning without the state."
            + "".join({f" {each.state_hint}".rstrip() for each in batches.source.lineage()})
        )
    if state["order"] != ours["order"]:
        raise DataError(
            f"The loader state was saved under another order: {state['order']}, and this loader "
            f"has {ours['order']}. Give the loader the saved values."
        )
    if position < batches.start:
        raise DataError(
            f"The loader state is in epoch {position // batches.epoch_rows}, and this loader is "
            f"for epoch {batches.start // batches.epoch_rows}. Give it to the loader of its own "
            "epoch."
        )
    if batches.source.group and position % batches.batch_size and position < batches.end:
        raise DataError(
            f"The loader state is {position:,} rows into a run, so batches of "
            f"{batches.batch_size:,} would cross the ends of buckets. Resume with a batch size "
            "that divides that number. A run that is to be extended after its last epoch needs "
            "bucketed(..., epochs=None) from the start."
        )
    if position > batches.end:
        raise DataError(
            f"The loader state is {position:,} rows into a run, and this loader ends after "
            f"{batches.end:,}. Give it more epochs, or epochs=None."
        )
    return position
