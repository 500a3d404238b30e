"""From a model's arrays to the tensors that torch would have saved."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from jax.experimental.multihost_utils import process_allgather

from jaxdata._tensors import views
from jaxdata._tensors.lazy import InMemory, Lazy, same_bits
from jaxdata.checkpoints._exporting.result import TorchForm
from jaxdata.checkpoints._exporting.vocabulary import new_vocabulary
from jaxdata.checkpoints._matching.inverse import tied_but_different, unmake
from jaxdata.checkpoints._matching.match import (
    Match,
    checked,
    has_flax_names,
    match,
    try_to_match,
)
from jaxdata.checkpoints._matching.models import arrays_of
from jaxdata.checkpoints._matching.offer import ExportOffer, OpenOffer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules.conventions import Conventions, conventions_of
from jaxdata.checkpoints._rules.names import as_recurrent
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError


def values_of(target: Target, variables: Any, conventions: Conventions) -> dict[str, Lazy]:
    if isinstance(variables, Weights):
        return match(variables, target, conventions, keeps=False).tensors()
    values: dict[str, Lazy] = {}
    for name, array in arrays_of(target, variables).items():
        is_spread = isinstance(array, jax.Array) and not array.is_fully_addressable
        values[name] = InMemory(process_allgather(array, tiled=True) if is_spread else array)
    return values


def in_torch_form(
    target: Target,
    values: Mapping[str, Lazy],
    given: Conventions,
    original: Weights | None,
    vocab_size: int | None,
) -> TorchForm:
    if original is None:
        return _without_original(target, values, given, vocab_size)
    if original.layout == "flax" or (original.layout is None and has_flax_names(original)):
        raise DataError(f"{original.path} is in Flax's layout. like is the torch checkpoint.")
    matched = try_to_match(original, target, given, ExportOffer)
    vocabulary = new_vocabulary(original, matched, values, vocab_size)
    if vocabulary:  # As if the original had always had the model's sizes.
        original = vocabulary.for_model(original)
        matched = try_to_match(original, target, given, ExportOffer)
    checked(matched, original, target)
    new = unmake(matched.recipes, values, matched.offer.tensors)
    _check_ties(new, matched)
    twins = {name: new[twin] for name, twin in matched.twins.items() if twin in new}
    displaced = {name for link in matched.kept.values() for name in link.found}
    own = _kept_layers(target, values, given, matched)
    if clashes := own.keys() & new.keys():
        raise DataError(f"keep names only a part of {min(clashes)}. Export with no keep.")
    tensors = twins | new | own
    if vocabulary:
        tensors |= vocabulary.cut(original.tensors | tensors)
    return TorchForm(
        original,
        matched,
        tensors,
        displaced - tensors.keys(),
        vocabulary.size if vocabulary else None,
    )


def _check_ties(new: Mapping[str, Lazy], matched: Match) -> None:
    """Of tied tensors, torch would silently keep the last."""
    first: dict[Any, str] = {}
    for name in new:
        other = first.setdefault(matched.offer.tensors[name].identity, name)
        if other != name and not same_bits(
            new[other], views.cast(new[name], new[other].dtype, name)
        ):
            users = [n for n, x in matched.recipes.items() if {name, other} & set(x.names)]
            raise tied_but_different(f"{other}, which is tied to {name},", *users)


def _kept_layers(
    target: Target, values: Mapping[str, Lazy], given: Conventions, matched: Match
) -> dict[str, Lazy]:
    """A new head is written. A constant that torch never stored is not."""
    names = [name for name, link in matched.kept.items() if link.choice.is_typed or link.found]
    if not names:
        return {}
    links = _open_match(target, dataclasses.replace(given, rename=None)).kept
    if unclear := [link.misfit for name in names if (link := links[name]).recipe is None]:
        raise DataError(f"A kept layer cannot be exported: {unclear[0]}.")
    recipes = {name: recipe for name in names if (recipe := links[name].recipe)}
    real = {  # With `rename`, only the original knows torch's names.
        own: theirs
        for name in names
        for own, theirs in zip(links[name].found, matched.kept[name].found, strict=False)
    }
    return {real.get(name, name): tensor for name, tensor in unmake(recipes, values, {}).items()}


_NOTHING = Weights({}, "The rule table, with no original as like,", "torch")


def _open_match(target: Target, given: Conventions) -> Match:
    return try_to_match(_NOTHING, target, given, OpenOffer)


def _without_original(
    target: Target, values: Mapping[str, Lazy], given: Conventions, vocab_size: int | None
) -> TorchForm:
    own = conventions_of(target.model)
    if given.rename is not None or (own.rename and not own.rules):
        raise DataError(
            "The model's names differ from torch's. Give the original checkpoint as like (--like)."
        )
    if target.has_shared_weights:
        raise DataError("The model shares weights among layers. For all their names, give like.")
    if vocab_size is not None:
        raise DataError("vocab_size needs the original checkpoint. Give it as like.")
    matched = checked(_open_match(target, given), _NOTHING, target)
    links = matched.links | {n: link for n, link in matched.kept.items() if link.choice.is_typed}
    new = unmake({name: x.recipe for name, x in links.items() if x.recipe}, values, {})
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
