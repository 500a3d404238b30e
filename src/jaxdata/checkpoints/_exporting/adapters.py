"""A model's LoRA layers on export: merged into the weights, or written for PEFT."""

import dataclasses

import numpy as np

from jaxdata._files.access import Access
from jaxdata._tensors.lazy import Lazy, same_bits
from jaxdata._tensors.views import cast
from jaxdata.checkpoints._exporting.result import TorchForm
from jaxdata.checkpoints._matching.offer import LORA
from jaxdata.checkpoints._published.lora import Adapter, LowRank, write_adapter
from jaxdata.checkpoints._rules.names import join, without_wrappers
from jaxdata.checkpoints._rules.recipes import Affine, Load, Permute, Recipe
from jaxdata.errors import DataError


def _layers(result: TorchForm) -> dict[str, LowRank]:
    """By the torch module's path. Factors that the original has too are plain tensors."""
    tensors, layers = result.tensors, {}
    recipes = {name: each for each in result.match.recipes.values() for name in each.names}
    for name in tensors:
        found = LORA.fullmatch(name)
        if found and found["factor"] == "A" and name not in result.original.tensors:
            weight, b = (join(found["layer"], each) for each in ("weight", "lora_B.weight"))
            is_conv1d = weight in recipes and not _transpositions(recipes[weight]) % 2
            layers[found["layer"]] = LowRank(tensors[name], tensors[b], 1.0, is_conv1d)
    return layers


def _transpositions(recipe: Recipe) -> int:
    return isinstance(recipe, Permute) + (_transpositions(recipe.inputs[0]) if recipe.inputs else 0)


def _without_factors(result: TorchForm) -> dict[str, Lazy]:
    stored = result.original.tensors
    return {n: x for n, x in result.tensors.items() if n in stored or not LORA.fullmatch(n)}


def merged(result: TorchForm) -> dict[str, Lazy]:
    tensors = _without_factors(result)
    for layer, lora in _layers(result).items():
        if (weight := join(layer, "weight")) not in tensors:
            raise DataError(f"The LoRA layer {layer} has no weight to go into. Give adapter=True.")
        tensors[weight] = lora.merged(tensors[weight])
    return tensors


def write(
    result: TorchForm,
    path: str,
    like: Adapter | None,
    base_name: str | None,
    floats: np.dtype | None,
    overwrite: bool,
    access: Access,
) -> None:
    """Besides the factors, it saves each module that is no longer as the original has it."""
    if not (layers := _layers(result)) or not result.original.tensors:
        raise DataError(
            "An adapter is made of nnx.LoRALinear layers, and needs the base model as like. To "
            "write the whole model, leave adapter out."
        )
    plain, before = _without_factors(result), result.match.offer.tensors
    changed = {
        name.rpartition(".")[0]
        for name, tensor in plain.items()
        if name not in before or not same_bits(tensor, cast(before[name], tensor.dtype, name))
    }
    known = [*like.layers, *(name.rpartition(".")[0] for name in like.replaced)] if like else []
    # The file of a bare model lacks the first name, such as `transformer`. PEFT's names have it.
    prefixes = {name.partition(".")[0] for name in known if name.partition(".")[2] in layers}
    short = without_wrappers([*result.tensors, *layers, *changed])

    def in_peft(name: str) -> str:
        is_outside = short[name] in known or name.rpartition(".")[0] in known
        return short[name] if is_outside else join(*list(prefixes)[:1], short[name])

    def final(tensor: Lazy) -> Lazy:
        return tensor if floats is None else cast(tensor, floats, path)

    written = {}
    for layer, lora in layers.items():
        if like and (old := like.layers.get(in_peft(layer))) and old.b.shape == lora.b.shape:
            step = Affine((Load((), old.b.shape, "b"),), old.b.shape, old.scale)
            (b,) = step.backward(lora.b, lambda recipe, b=old.b: recipe.make({"b": b}))  # type: ignore[misc]
            lora = dataclasses.replace(lora, b=b, scale=old.scale)
        written[in_peft(layer)] = dataclasses.replace(lora, a=final(lora.a), b=final(lora.b))
    replaced = {in_peft(n): final(x) for n, x in plain.items() if n.rpartition(".")[0] in changed}
    write_adapter(
        written, replaced, path, like=like, base_name=base_name, overwrite=overwrite, access=access
    )
