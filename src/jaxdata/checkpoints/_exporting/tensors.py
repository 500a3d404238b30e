"""From a model's arrays to the tensors that torch would have saved."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import linen, nnx

from jaxdata._tensors import views
from jaxdata._tensors.lazy import InMemory, Lazy, same_bits
from jaxdata.checkpoints._exporting import growth
from jaxdata.checkpoints._exporting.result import TorchForm
from jaxdata.checkpoints._matching.inverse import tied_but_different, to_torch_tensors
from jaxdata.checkpoints._matching.link import Link
from jaxdata.checkpoints._matching.match import Match, checked, try_to_match
from jaxdata.checkpoints._matching.models import learned_leaves
from jaxdata.checkpoints._matching.offer import ExportOffer, OpenOffer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._read import layout_by_names
from jaxdata.checkpoints._rules.conventions import Conventions, conventions_of
from jaxdata.checkpoints._rules.names import as_recurrent
from jaxdata.checkpoints._rules.recipes import Recipe
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError


def in_torch_form(
    target: Target,
    values: Mapping[str, Lazy],
    given: Conventions,
    original: Weights | None,
    vocab_size: int | None,
) -> TorchForm:
    if original is None:
        return _without_original(target, values, given, vocab_size)
    if (original.layout or layout_by_names(original.tensors)) == "flax":
        raise DataError(f"{original.path} is in Flax's layout. like is the torch checkpoint.")
    matched = try_to_match(original, target, given, ExportOffer)
    sizes = growth.new_sizes(original, matched, values, vocab_size)
    if sizes:
        sizes |= {name: sizes[twin] for name, twin in _twins(matched).items() if twin in sizes}
        original = growth.for_model(original, sizes)
        matched = try_to_match(original, target, given, ExportOffer)
    checked(matched, original, target)
    new = to_torch_tensors(matched.recipes, values, matched.offer.tensors)
    own = _kept_layers(target, values, given, matched)
    for name in own.keys() & new.keys():
        if not _are_equal(new[name], own[name], name):
            raise tied_but_different(name, *_users(matched, name))
    tensors = own | new
    _check_ties(tensors, matched)
    tensors |= {
        name: tensors[twin]
        for name, twin in _twins(matched).items()
        if twin in tensors and tensors[twin].shape == matched.offer.tensors[name].shape
    }
    tensors |= growth.cut(original.tensors | tensors, sizes)
    return TorchForm(original, matched, tensors, _displaced(matched) - tensors.keys())


def _displaced(matched: Match) -> set[str]:
    return {name for link in matched.kept.values() for name in link.found}


def _twins(matched: Match) -> dict[str, str]:
    """Maps each tensor that has no parameter to the exported tensor that it is tied to."""
    tensors, displaced = matched.offer.tensors, _displaced(matched)
    taken = displaced.union(*(link.found for link in matched.links.values()))
    kept = {tensors[name].identity: name for name in sorted(displaced & tensors.keys())}
    twins = {name: kept[x.identity] for name, x in tensors.items() if x.identity in kept}
    return {name: twin for name, twin in (twins | matched.twins).items() if name not in taken}


def _check_ties(tensors: Mapping[str, Lazy], matched: Match) -> None:
    """Refuses tied tensors that now differ, since torch would silently load only the last."""
    first: dict[Any, str] = {}
    for name, tensor in tensors.items():
        if name in matched.offer.tensors:
            other = first.setdefault((matched.offer.tensors[name].identity, tensor.shape), name)
            if other != name and not _are_equal(tensors[other], tensor, name):
                users = _users(matched, name, other)
                raise tied_but_different(f"{other}, which is tied to {name},", *users)


def _are_equal(one: Lazy, other: Lazy, name: str) -> bool:
    return same_bits(one, views.cast(other, one.dtype, name))


def _users(matched: Match, *names: str) -> list[str]:
    return [n for n, link in (matched.links | matched.kept).items() if set(names) & set(link.found)]


def _learned(target: Target, matched: Match) -> list[str]:
    """The kept arrays that are trained, as opposed to constants."""
    names = learned_leaves(target)
    return [name for name, link in matched.kept.items() if link.choice.is_typed or name in names]


def _kept_layers(
    target: Target, values: Mapping[str, Lazy], given: Conventions, matched: Match
) -> dict[str, Lazy]:
    """The kept layers to write. Constants that torch never stored are left out."""
    learned = set(_learned(target, matched))
    if not (names := [n for n, link in matched.kept.items() if link.found or n in learned]):
        return {}
    links = _open_match(target, dataclasses.replace(given, rename=None)).kept
    real = {  # With `rename`, only the original knows torch's names.
        own: theirs
        for name in names
        for own, theirs in zip(links[name].found, matched.kept[name].found, strict=False)
    }
    tensors = to_torch_tensors(_recipes({name: links[name] for name in names}), values, {})
    return {real.get(name, name): tensor for name, tensor in tensors.items()}


def _recipes(links: Mapping[str, Link]) -> dict[str, Recipe]:
    if unclear := [link.misfit for link in links.values() if link.recipe is None]:
        raise DataError(f"A kept layer cannot be exported: {unclear[0]}.")
    return {name: link.recipe for name, link in links.items() if link.recipe}


_NOTHING = Weights({}, "The rule table, with no original as like,", "torch")


def _open_match(target: Target, given: Conventions) -> Match:
    return try_to_match(_NOTHING, target, given, OpenOffer)


def torch_match(target: Target, given: Conventions, original: Weights | None) -> Match:
    """With no original, torch's names and shapes follow from the rules."""
    if original is not None:
        return checked(try_to_match(original, target, given), original, target)
    own = conventions_of(target.model)
    if given.rename is not None or (own.rename and not own.rules):
        raise DataError(
            "The model's names differ from torch's. Give the original checkpoint as like (--like)."
        )
    if target.has_shared_weights:
        raise DataError("The model shares weights among layers. For all their names, give like.")
    return checked(_open_match(target, given), _NOTHING, target)


def _without_original(
    target: Target, values: Mapping[str, Lazy], given: Conventions, vocab_size: int | None
) -> TorchForm:
    if vocab_size is not None:
        raise DataError("vocab_size needs the original checkpoint. Give it as like.")
    matched = torch_match(target, given, None)
    links = matched.links | {name: matched.kept[name] for name in _learned(target, matched)}
    new = to_torch_tensors(_recipes(links), values, {})
    unrolled = {
        tensor
        for link in links.values()
        if isinstance(target.layers.get(link.choice.layer[:-1]), nnx.RNN | linen.RNN)
        for tensor in link.found
    }
    tensors = {as_recurrent(name, name in unrolled): tensor for name, tensor in new.items()}
    for name in new:
        if name.rpartition(".")[2] == "running_var":
            counter = name.removesuffix("running_var") + "num_batches_tracked"
            tensors[counter] = InMemory(np.zeros((), np.int64))
    return TorchForm(_NOTHING, matched, tensors)
