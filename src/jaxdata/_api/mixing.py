"""The public `mix` function, and the checks on its sources and weights."""

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxdata._api.counting import mean_targets
from jaxdata._api.views import rows_of_one_shape
from jaxdata._loading.mix import Mixture
from jaxdata._loading.rows.trees import dotted, leaves_of
from jaxdata._loading.schedule import Weights
from jaxdata._loading.source import BaseSource, Source
from jaxdata._sources.tables import TableSource
from jaxdata._util.tokenizer_identity import warn_of_other_tokenizers
from jaxdata.errors import DataError, check_choice, warn, whole_number


def mix(
    sources: Mapping[str, Any],
    weights: Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]],
    *,
    size: int,
    by: str = "rows",
    seed: int = 0,
    shuffle_block: int | None = None,
) -> Source:
    """Makes one source from several, drawing rows from each in the given proportions.

    At every point, each source's count of rows is within about two of what its weight asks for.
    Each source is shuffled, and shuffled anew whenever it runs out, so give the loader no seed.

    Args:
        sources: A dict from name to source. All must have the same keys and shapes.
        weights: A dict from name to share, on any scale. To change the shares during a run, give a
            list of stages, each a pair of (first row, such a dict). A source that a stage leaves
            out pauses, and later continues from where it stopped.
        size: The number of rows in the mixture. A resumed run may raise it, or add a later stage.
        by: What the weights are shares of: `"rows"`, or `"tokens"` for the target tokens that have
            loss. A source's share of rows then follows from its mean number of those in a row.
            `size` and the stages always count rows.
        seed: The seed for the order within each source.
        shuffle_block: Shuffles each source in blocks of this many rows, as `loader` does.

    Returns:
        A source of `size` rows. Each has the extra key `source_id`, which is the position of its
        source in `sources`.

    >>> rows = mix({"a": [{"x": 1}], "b": [{"x": 2}]}, {"a": 3, "b": 1}, size=8)
    >>> rows.read(range(8))["x"]
    array([1, 2, 1, 1, 1, 2, 1, 1])
    """
    if not isinstance(sources, Mapping) or not sources:
        raise DataError("sources must be a dict from name to source, with at least one.")
    parts = {name: rows_of_one_shape(source, "mix") for name, source in sources.items()}
    _check_alike(parts)
    stages = _stages(weights, list(parts))
    check_choice("by", by, ("rows", "tokens"))
    if by == "tokens":
        means = [mean_targets(part, name) for name, part in parts.items()]
        stages = [(first, _as_shares_of_rows(shares, means)) for first, shares in stages]
    size, seed = whole_number("size", size), whole_number("seed", seed, 0)
    block = None if shuffle_block is None else whole_number("shuffle_block", shuffle_block)
    return Mixture(list(parts.values()), stages, size, seed, block)


def _as_shares_of_rows(shares: Weights, means: list[Fraction]) -> Weights:
    rows = [share / mean for share, mean in zip(shares, means, strict=True)]
    return [each / sum(rows) for each in rows]


def _check_alike(parts: dict[str, BaseSource]) -> None:
    """Checks that the sources' rows match. Ragged ones may differ in shape, to be padded later."""
    forms = {}
    ragged = any(part.may_be_ragged for part in parts.values())
    are_tables = any(
        isinstance(each, TableSource) for part in parts.values() for each in part.lineage()
    )
    for name, part in parts.items():
        if not len(part):
            raise DataError(f"Source {name!r} has no rows. Leave it out of the mixture.")
        forms[name] = {
            dotted(path): f"{_kind(value.dtype)} of rank {value.ndim - 1}"
            if ragged
            else f"{_kind(value.dtype) if are_tables else value.dtype}{list(value.shape[1:])}"
            for path, value in leaves_of(part.read([])).items()
        }
        if "source_id" in forms[name]:
            raise DataError(f"Source {name!r} has a source_id. Mix all sources in one call.")
    if len({tuple(getattr(part, "classes", ())) for part in parts.values()} - {()}) > 1:
        warn(
            "The sources have different classes, so the same label means different things in "
            "them. Open each with the same as_source(..., classes=...)."
        )
    warn_of_other_tokenizers(
        {
            repr(name): next(filter(None, (x.tokenizer for x in part.lineage())), None)
            for name, part in parts.items()
        }
    )
    (first, expected), *others = forms.items()
    for name, form in others:
        for key in expected | form:
            if form.get(key) != expected.get(key):
                raise DataError(
                    f"{key!r} is {form.get(key, 'missing')} in source {name!r}, but "
                    f"{expected.get(key, 'missing')} in {first!r}. Give them the same keys and "
                    "length; tokens.blocks(..., segments=True) has the keys of pack and pad."
                )


def _kind(dtype: np.dtype) -> str:
    """Names a dtype without its width, since a mixture of tables widens numbers as needed."""
    if dtype.kind in "iu" and dtype != np.uint64:
        return "an integer"
    return "a float" if dtype.kind == "f" else str(dtype)


def _stages(weights: Any, names: list[str]) -> list[tuple[int, Weights]]:
    given = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not isinstance(given, Sequence) or not all(
        isinstance(stage, Sequence) and len(stage) == 2 and isinstance(stage[1], Mapping)
        for stage in given
    ):
        raise DataError("weights must be a dict by name, or a list of (first row, such a dict).")
    firsts = [whole_number("A stage's first row", first, 0) for first, _ in given]
    if firsts[:1] != [0] or firsts != sorted(set(firsts)):
        raise DataError(
            f"Stages begin at rows {firsts}. Begin at 0, and list them in increasing order."
        )
    if unused := [name for name in names if not any(name in shares for _, shares in given)]:
        raise DataError(f"No weight is given for {unused}. Give one, or 0.")
    return [(first, _shares(stage[1], names)) for first, stage in zip(firsts, given, strict=True)]


def _shares(weights: Mapping[str, Any], names: list[str]) -> Weights:
    for name, weight in weights.items():
        if name not in names:
            raise DataError(f"There is a weight for {name!r}, but the sources are {names}.")
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise DataError(
                f"The weight of {name!r} must be a number of at least 0, not {weight!r}."
            )
    # Converted through text, so that 0.7 and 0.3 are the same mixture as 7 and 3.
    exact = [Fraction(str(weights.get(name, 0) + 0)) for name in names]
    if not any(exact):
        raise DataError(f"The weights {dict(weights)} are all 0. Raise at least one.")
    return [weight / sum(exact) for weight in exact]
