"""Gives each parameter of a model its recipe, or says all that is wrong."""

import dataclasses
from collections.abc import Collection

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.given import Traced
from jaxdata._tensors.lazy import Lazy, same_bits
from jaxdata.checkpoints._matching.coverage import uneven_uses
from jaxdata.checkpoints._matching.link import Link
from jaxdata.checkpoints._matching.linker import Linker
from jaxdata.checkpoints._matching.offer import FlaxOffer, Offer
from jaxdata.checkpoints._matching.report import Mismatch
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._published.derived import refuse_codes, refuse_other_schemes
from jaxdata.checkpoints._rules import names
from jaxdata.checkpoints._rules.conventions import Conventions, conventions_of
from jaxdata.checkpoints._rules.recipes import Affine, Call, Recipe, Share, Take
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError, warn

_OUTPUT_HEADS = ("lm_head.weight", "embed_out.weight")


@dataclasses.dataclass(frozen=True)
class Match:
    offer: Offer
    links: dict[str, Link]
    """By the name of the model's parameter."""
    kept: dict[str, Link]
    """The same for parameters that stay as the model has them."""
    twins: dict[str, str]
    """Tensors that no parameter takes, and the ones that they are tied to."""
    mismatch: Mismatch

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {name: link.recipe for name, link in self.links.items() if link.recipe}

    def tensors(self) -> dict[str, Lazy]:
        return {name: recipe.make(self.offer.tensors) for name, recipe in self.recipes.items()}


def _last_names(weights: Weights) -> set[str]:
    return {name.rpartition(".")[2] for name in weights.tensors}


def has_flax_names(weights: Weights) -> bool:
    return "weight" not in (last := _last_names(weights)) and bool(last & {"kernel", "embedding"})


def is_in_flax_layout(weights: Weights, target: Target) -> bool:
    if weights.layout is not None or has_flax_names(weights):
        return weights.layout != "torch"
    # Equinox has torch's names but not all its layouts, so the names alone do not tell.
    is_orbax = weights.checkpoint is not None and weights.checkpoint.format == "orbax"
    may_be_own = is_orbax or "weight" not in _last_names(weights)
    return may_be_own and target.leaves.keys() <= weights.tensors.keys()


def match(weights: Weights, target: Target, given: Conventions, keeps: bool = True) -> Match:
    """Without `keeps`, even the parameters in `keep` must be in the checkpoint."""
    return checked(try_to_match(weights, target, given, keeps=keeps), weights, target)


def checked(matched: Match, weights: Weights, target: Target) -> Match:
    if matched.mismatch:
        refuse_other_schemes(weights.tensors, weights.config, weights.path)
        raise DataError(matched.mismatch.report(weights.path))
    plain = matched.offer.derived.keys() | matched.offer.mirrored
    for name, recipe in matched.recipes.items():
        if is_float(dtype := target.leaves[name].value.dtype) and not _has(recipe, Call):
            for stored in recipe.names:
                if (
                    stored in weights.tensors
                    and stored not in plain
                    and weights.tensors[stored].dtype != dtype
                ):
                    refuse_codes(stored, weights.tensors, weights.config, weights.path)
    _warn_of_shifted_biases(matched)
    return matched


def try_to_match(
    weights: Weights,
    target: Target,
    given: Conventions,
    kind: type[Offer] = Offer,
    keeps: bool = True,
) -> Match:
    own = conventions_of(target.model)
    kept = kept_by(target, given.keep, own.keep) if keeps else set()
    if kind is Offer and is_in_flax_layout(weights, target):
        # What `convert` wrote is already in the model's form, so the same rules have nothing to do.
        wanted = [*target.leaves, *(".".join(leaf.place) for leaf in target.leaves.values())]
        offer = FlaxOffer(weights, given, own, wanted)
        plain = _match(offer, target, Conventions(), Conventions(), kept)
        is_converted = weights.layout == "flax" and not plain.mismatch
        return (
            plain
            if is_converted or not given.rules
            else _match(offer, target, given, Conventions(), kept)
        )
    matched = _match(kind(weights, given, own), target, given, own, kept)
    if direct := _taken_as_stored(matched, target):
        return _match(kind(weights, given, own, direct), target, given, own, kept)
    return matched


def kept_by(target: Target, given: Collection[str], own: Collection[str]) -> set[str]:
    def matching(glob: str) -> set[str]:
        return {
            name
            for name, leaf in target.leaves.items()
            if any(
                names.matches(each, [glob, f"{glob}.*"]) for each in (name, ".".join(leaf.place))
            )
        }

    found = {glob: matching(glob) for glob in (*given, *own)}
    if unmatched := [glob for glob in given if not found[glob]]:
        raise DataError(f"keep={unmatched} matches no parameter of the model. Fix the glob.")
    return set().union(*found.values())


def _match(
    offer: Offer, target: Target, given: Conventions, own: Conventions, keep: set[str]
) -> Match:
    linker = Linker(target, offer, given, own)
    links = {name: linker.link(name) for name in target.leaves}
    # A typo in either of these could leave a square kernel transposed, and nothing would tell.
    if globs := list(linker.choices.unmatched):
        raise DataError(f"layouts {globs} match no layer with such parameters. Fix the glob.")
    kept = {name: links.pop(name) for name in target.leaves if name in keep}
    used = {name for link in links.values() for name in link.found}
    twins = _twins(offer, used)
    taken = used | twins.keys() | {name for link in kept.values() for name in link.found}
    unused = {name: new for name, new in offer.expected.items() if name not in taken}
    recipes = {name: link.recipe for name, link in links.items() if link.recipe}
    # Where a part has no recipe, the rest of its tensor would only be reported again.
    partners = [*(link for link in links.values() if link.recipe is None), *kept.values()]
    failed = {name for link in partners for name in link.found}
    whole = {name: each for name, each in recipes.items() if failed.isdisjoint(each.names)}
    uneven = list(uneven_uses(whole, {n for n in whole if _may_share(n, links[n], target)}))
    mismatch = Mismatch(target, offer, links, unused, uneven, list(linker.rules.unmatched))
    return Match(offer, links, kept, twins, mismatch)


def _has(recipe: Recipe, kind: type[Recipe]) -> bool:
    return any(isinstance(step, kind) for step in recipe.steps())


def _may_share(name: str, link: Link, target: Target) -> bool:
    """Embeddings are often tied to a head. A layer's own rule may take a whole tensor twice."""
    assert link.recipe is not None
    layer = type(target.layers.get(link.choice.layer)).__name__
    is_embedding = "embed" in f"{name} {layer}".lower() and not _has(link.recipe, Take)
    return is_embedding or _has(link.recipe, Share) or not (link.rule or _has(link.recipe, Take))


def _taken_as_stored(matched: Match, target: Target) -> set[str]:
    """What the model takes, if that includes codes, scales or other parts of a derived weight."""
    derived, direct, taken = matched.offer.derived, set[str](), set[str]()
    for name, link in matched.links.items():
        dtype = target.leaves[name].value.dtype
        holds_codes = not is_float(dtype) or dtype.itemsize == 1
        direct.update(each for each in link.found if holds_codes or each not in derived)
        taken.update(link.found)
    undone = {n for n, each in derived.items() if not direct.isdisjoint(each.stored)}
    quantized = {n for n in undone & taken if "adapter" not in derived[n].how}
    return direct | quantized if undone else set()


def _twins(offer: Offer, used: set[str]) -> dict[str, str]:
    """Ties are shared memory. A language model's head is also often stored as a copy."""
    tensors, in_order = offer.tensors, sorted(used & offer.tensors.keys())
    by_identity = {tensors[name].identity: name for name in in_order}
    twins = {}
    for name, short in names.without_wrappers(tensors).items():
        if name in used:
            continue
        twin = by_identity.get(tensors[name].identity)
        if twin is None and short in _OUTPUT_HEADS and not isinstance(tensors[name], Traced):
            twin = next((n for n in in_order if same_bits(tensors[name], tensors[n])), None)
        if twin:
            twins[name] = twin
    return twins


def _warn_of_shifted_biases(matched: Match) -> None:
    shifted = [
        name
        for name, link in matched.links.items()
        if link.rule and link.rule.depth <= len(link.choice.layer)
        if link.recipe and link.choice.layout.source == "bias"
        if any(isinstance(step, Affine) and step.offset for step in link.recipe.steps())
    ]
    if shifted:
        warn(f"shifted adds to {shifted[0]} too. To shift only the weight, give that its own rule.")
