"""Matches a model to a checkpoint, with an error that holds the rules which would make it fit."""

from jaxdata.checkpoints._matching.match import Match, checked, try_to_match
from jaxdata.checkpoints._matching.offer import FlaxOffer
from jaxdata.checkpoints._matching.report import Mismatch
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._weights import Weights

_MOST_TENSORS = 1500  # An error must come quickly.


def match(weights: Weights, target: Target, given: Conventions) -> Match:
    matched = try_to_match(weights, target, given)
    return checked(matched, weights, target, _likely_rules(matched.mismatch))


def _likely_rules(mismatch: Mismatch) -> list[str]:
    """For the layers that found no tensor, from the tensors that are left."""
    offer, target, links = mismatch.offer, mismatch.target, mismatch.links
    if isinstance(offer, FlaxOffer) or not 0 < len(mismatch.unused) <= _MOST_TENSORS:
        return []
    # SciPy takes a while to import, and a model that fits never needs it.
    from jaxdata.checkpoints._suggesting.by_names import by_names
    from jaxdata.checkpoints._suggesting.folding import open_choices, table_of
    from jaxdata.checkpoints._suggesting.options import OptionFinder, Reshapes
    from jaxdata.checkpoints._suggesting.units import units_of

    units = [each for each in units_of(target, offer, links) if links[each.leaves[0]].missing]
    finder = OptionFinder(target, offer, mismatch.unused)
    decision = by_names(units, finder, Reshapes(), {}, finder.families.order)
    decision.open = {unit: options for unit, options in decision.open.items() if options}
    rules = table_of(list(decision.chosen.values()), target, finder, hoists=False)
    lines = [f"{key!r}: {source!r},".replace("'", '"') for key, source in rules.items()]
    return lines + [f"# {line}" for line in open_choices(decision)]
