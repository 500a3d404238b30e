"""Gives each parameter of a model its recipe, or reports everything that does not fit."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from jaxdata._loading.rows.trees import dotted
from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.given import Traced
from jaxdata._tensors.lazy import Lazy, same_bits
from jaxdata.checkpoints._layers.registry import is_embedding
from jaxdata.checkpoints._matching.coverage import uneven_uses
from jaxdata.checkpoints._matching.link import FACTORS_DO_NOT_FOLLOW, Link
from jaxdata.checkpoints._matching.linker import Linker
from jaxdata.checkpoints._matching.offer import LORA, FlaxOffer, Offer
from jaxdata.checkpoints._matching.report import Mismatch
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._published.derived import refuse_other_schemes
from jaxdata.checkpoints._published.quantized import is_fp8
from jaxdata.checkpoints._published.refusals import has_scale, refuse_codes
from jaxdata.checkpoints._read import layout_by_names, was_converted_for_a_model
from jaxdata.checkpoints._rules import names
from jaxdata.checkpoints._rules.conventions import Conventions, conventions_of
from jaxdata.checkpoints._rules.expression_base import expressions_in
from jaxdata.checkpoints._rules.recipes import Affine, Call, Recipe, Share, Take
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError, warn

_OUTPUT_HEADS = ("lm_head.weight", "embed_out.weight")


@dataclasses.dataclass(frozen=True)
class Match:
    offer: Offer
    links: dict[str, Link]
    """The link of each parameter that is loaded, by its name in the model."""
    kept: dict[str, Link]
    """The link of each parameter in `keep`."""
    twins: dict[str, str]
    """Tensors that no parameter takes, and the ones that they are tied to."""
    mismatch: Mismatch

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {name: link.recipe for name, link in self.links.items() if link.recipe}

    def tensors(self) -> dict[str, Lazy]:
        return {name: recipe.make(self.offer.tensors) for name, recipe in self.recipes.items()}


def is_in_flax_layout(weights: Weights, target: Target) -> bool:
    if weights.layout is not None or layout_by_names(weights.tensors) == "flax":
        return weights.layout != "torch"
    # Equinox has torch's names but not all its layouts, so the names alone do not tell.
    # Nor do those of Linen's own parameters, but torch has no collections in front of them.
    may_be_own = weights.is_orbax or bool(target.collections)
    return may_be_own and target.leaves.keys() <= weights.tensors.keys()


def checked(
    matched: Match, weights: Weights, target: Target, likely_rules: Sequence[str] = ()
) -> Match:
    """Returns the match, after raising or warning about anything that is wrong with it."""
    if matched.mismatch:
        refuse_other_schemes(weights.tensors, weights.config, weights.path)
        raise DataError(matched.mismatch.report(weights.path, likely_rules))
    _refuse_codes_as_weights(matched, weights, target)
    _warn_of_shifted_biases(matched)
    _warn_of_untransposed_kernels(matched, target)
    return matched


def _refuse_codes_as_weights(matched: Match, weights: Weights, target: Target) -> None:
    """Refuses to load quantized values as floats, unless the model loads their scales too."""
    offer, tensors = matched.offer, weights.tensors
    taken = {n: tensors[n] for each in matched.recipes.values() for n in each.names if n in tensors}
    plain = set(offer.derived).union(*(parts for parts in offer.undone if parts <= taken.keys()))
    for name, recipe in matched.recipes.items():
        leaf = target.leaves[name]
        if not is_float(dtype := leaf.value.dtype) or _has(recipe, Call):
            continue
        for stored in (each for each in recipe.names if each in taken and each not in plain):
            own = tensors[stored].dtype
            if own == dtype:
                is_suspect = is_fp8(own) and has_scale(stored, tensors) > has_scale(stored, taken)
            else:  # A buffer's bytes are plain numbers, such as a mask or a palette.
                is_suspect = not (leaf.is_buffer and own.name == "uint8") or has_scale(
                    stored, tensors
                )
            if is_suspect:
                refuse_codes(stored, tensors, weights.config, weights.path)


def try_to_match(
    weights: Weights,
    target: Target,
    given: Conventions,
    kind: type[Offer] = Offer,
    keeps: bool = True,
) -> Match:
    """Matches without raising on a mismatch. With `keeps=False`, `keep` is ignored."""
    own = conventions_of(target.model)
    kept = kept_by(target, given.keep, own.keep) if keeps else set()
    if kind is Offer and is_in_flax_layout(weights, target):
        return _match_flax(weights, target, given, own, kept, is_saved_from_model=not keeps)
    matched = _match(kind(weights, given, own), target, given, own, kept)
    if direct := _taken_as_stored(matched, target):
        return _match(kind(weights, given, own, direct), target, given, own, kept)
    return matched


def _match_flax(
    weights: Weights,
    target: Target,
    given: Conventions,
    own: Conventions,
    kept: set[str],
    is_saved_from_model: bool,
) -> Match:
    """The rules may be meant for this checkpoint, or for the torch one that it came from."""
    wanted = [*target.leaves, *(".".join(leaf.place) for leaf in target.leaves.values())]
    offer = FlaxOffer(weights, given, own, wanted)
    plain = _match(offer, target, Conventions(), Conventions(), kept)
    if not (given.rules or given.rename) or (
        not plain.mismatch
        and (is_saved_from_model or was_converted_for_a_model(weights.checkpoint))
    ):
        return plain
    ruled = _match(offer, target, given, Conventions(), kept) if given.rules else plain
    start = f"{weights.path} is in Flax's layout"
    if given.rename and not is_saved_from_model:
        said = f"{start}, and rename applies only to torch's. Map its names with rules."
        if plain.mismatch and ruled.mismatch:
            raise DataError(f"{said}\n{ruled.mismatch.report(weights.path)}")
        warn(said)
    if plain.mismatch:
        return ruled
    start += ", and fits the model as it is"
    if not ruled.mismatch:
        if ruled.recipes != plain.recipes:
            warn(
                f"{start}. The rules are applied too, and change the result. If you wrote them for "
                "the original torch checkpoint, leave them out."
            )
        return ruled
    if not any(link.missing for link in ruled.links.values()):  # They may be meant for it.
        warn(
            f"{start}, so the rules are left out. If they were applied, "
            f"{ruled.mismatch.report('the checkpoint')}"
        )
    return plain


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
        raise DataError(
            f"keep={unmatched} matches no parameter of the model. It takes Flax's names, such as "
            f"{next(iter(target.leaves), '')!r}, and not torch's."
        )
    return set().union(*found.values())


def _match(
    offer: Offer, target: Target, given: Conventions, own: Conventions, keep: set[str]
) -> Match:
    linker = Linker(target, offer, given, own)
    links = {name: linker.link(name) for name in target.leaves}
    # A typo in either of these could leave a square kernel transposed, and nothing would tell.
    if globs := list(linker.choices.unmatched):
        raise DataError(f"layouts {globs} match no layer with such parameters. Fix the glob.")
    _refuse_factors_left_behind(links)
    loaded = {each for name, link in links.items() if name not in keep for each in link.found}
    # An adapter's factors are not kept, unless the weight that they adapt is.
    supplied = {factor for factor, weight in offer.factors.items() if weight in loaded}
    keep = {name for name in keep if supplied.isdisjoint(links[name].found)}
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
    uneven = list(uneven_uses(whole, {n for n in whole if _may_share(links[n], target)}))
    mismatch = Mismatch(target, offer, links, unused, uneven, list(linker.rules.unmatched))
    return Match(offer, links, kept, twins, mismatch)


def _refuse_factors_left_behind(links: Mapping[str, Link]) -> None:
    """A kernel's own rule does not reach the LoRA factors beside it."""

    def changes(link: Link) -> bool:
        steps = expressions_in(link.rule.source) if link.rule else ()
        return any(each.name not in ("transpose", "tied") for each in steps)

    followed: dict[str, bool] = {}
    for link in links.values():
        for lora in filter(None, map(LORA.fullmatch, link.found)):
            weight = names.join(lora["layer"], "weight")
            followed[weight] = followed.get(weight, False) or changes(link)
    for name, link in links.items():
        if link.rule and any(followed.get(each) is False for each in link.found) and changes(link):
            link.recipe = None
            link.misfit = f"{name} cannot be {link.rule.source}: {FACTORS_DO_NOT_FOLLOW}"


def _has(recipe: Recipe, kind: type[Recipe]) -> bool:
    return any(isinstance(step, kind) for step in recipe.steps())


def _may_share(link: Link, target: Target) -> bool:
    """Embeddings are often tied to a head. A layer's own rule may take a whole tensor twice."""
    assert link.recipe is not None
    may_be_tied = is_embedding(target.layers.get(link.choice.layer)) or link.is_tied_head
    is_whole = not _has(link.recipe, Take)
    return _has(link.recipe, Share) or (is_whole and (may_be_tied or not link.rule))


def _taken_as_stored(matched: Match, target: Target) -> set[str]:
    """The tensors to load unchanged, if the model itself holds a derived weight's parts."""
    derived, direct, taken = matched.offer.derived, set[str](), set[str]()
    for name, link in matched.links.items():
        # An fp8 parameter can hold weights, so only a scale beside it shows that it holds codes.
        holds_codes = not is_float(target.leaves[name].value.dtype)
        direct.update(each for each in link.found if holds_codes or each not in derived)
        taken.update(link.found)
    undone = {n for n, each in derived.items() if not direct.isdisjoint(each.stored)}
    quantized = {n for n in undone & taken if "adapter" not in derived[n].how}
    return direct | quantized if undone else set()


def _twins(offer: Offer, used: set[str]) -> dict[str, str]:
    """Maps unused tensors to the used ones that they share memory with, or are an exact copy of.

    Only a language model's head is checked for being a copy.
    """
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


def _warn_of_untransposed_kernels(matched: Match, target: Target) -> None:
    """Warns if a square `kernel` in a plain pytree is loaded without a transpose."""
    for name, link in matched.links.items():
        leaf, source = target.leaves[name], link.rule.source if link.rule else ""
        if (
            leaf.place[-1] == "kernel"
            and leaf.shape[-2:-1] == leaf.shape[-1:] != (1,)
            and isinstance(target.layers.get(leaf.place[:-1]), Mapping)
            and not (link.choice.is_typed or isinstance(matched.offer, FlaxOffer))
            and any(each.endswith("weight") for each in link.found)
            and not any(each.name in ("transpose", "apply") for each in expressions_in(source))
        ):
            warn(
                f"{name} gets the square matrix {link.found[0]} without a transpose, though a "
                "torch Linear stores its weight as (out, in). For Linen, give (module, *inputs) as "
                "like; otherwise use transpose in its rule. If the matrix is (in, out) already, "
                f"give layouts={{{dotted(leaf.place[:-1])!r}: 'conv1d'}}."
            )
            return
