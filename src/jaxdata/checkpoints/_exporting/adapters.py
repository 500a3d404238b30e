"""A model's LoRA layers on export: merged into the weights, or written for PEFT."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata._files.access import Access
from jaxdata._tensors.lazy import Lazy, same_bits
from jaxdata._tensors.views import cast
from jaxdata.checkpoints._exporting.configs import VOCABULARY, size_keys
from jaxdata.checkpoints._exporting.result import TorchForm
from jaxdata.checkpoints._matching.offer import LORA
from jaxdata.checkpoints._published.lora import Adapter, LowRank, write_adapter
from jaxdata.checkpoints._rules.names import join, without_wrappers
from jaxdata.checkpoints._rules.recipes import Affine, Load, Permute, Recipe
from jaxdata.errors import DataError, warn

_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
"""PEFT's task type, by the end of the name of transformers' class."""
_HEADS = {
    "SEQ_CLS": ("classifier", "pre_classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
"""For these tasks PEFT expects such modules in the adapter, whether they have changed or not."""
_OUTPUT = "lm_head.weight"


def _layers(result: TorchForm) -> dict[str, LowRank]:
    """The model's LoRA layers by torch path, except those that the original also has."""
    tensors, layers = result.tensors, {}
    links = (result.match.links | result.match.kept).values()
    turns = {n: _transpositions(x.recipe) % 2 for x in links if x.recipe for n in x.recipe.names}
    for name in tensors:
        found = LORA.fullmatch(name)
        if found and found["factor"] == "A" and name not in result.original.tensors:
            weight, b = (join(found["layer"], each) for each in ("weight", "lora_B.weight"))
            # The factors are always stored as a Linear's, and only Conv1D's weight is not.
            is_conv1d = {turns.get(weight), turns.get(name)} == {0, 1}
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


def _class_of(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _task_of(config: dict[str, Any]) -> str | None:
    name = _class_of(config)
    if name.endswith("ForConditionalGeneration") and config.get("is_encoder_decoder"):
        # Models of speech and images end so too, and PEFT would give them input_ids.
        takes_text = not {"num_mel_bins", "input_feat_per_channel", "vision_config"} & config.keys()
        return "SEQ_2_SEQ_LM" if takes_text else None
    return next((task for end, task in _TASKS.items() if name.endswith(end)), None)


def _tied_head(result: TorchForm, changed: set[str], path: str) -> dict[str, Lazy]:
    """The tied head, to save with a changed embedding. PEFT would leave it unchanged."""
    config, stored = result.original.config or {}, result.original.tensors
    found = [n for n, x in stored.items() if x.shape[:-1] == (config.get("vocab_size"),)]
    found = [name for name in found if size_keys(name) == VOCABULARY]
    if len(found) != 1 or _module(found[0]) not in changed or _OUTPUT in result.tensors:
        return {}
    if _task_of(config) == "CAUSAL_LM":
        return {_OUTPUT: result.tensors[found[0]]}
    if _class_of(config).endswith(("ForMaskedLM", "ForConditionalGeneration")):
        warn(
            f"{path}: {found[0]} has changed, and PEFT will not change the layers that are tied to "
            "it. To write the whole model, leave adapter out."
        )
    return {}


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def write(
    result: TorchForm,
    path: str,
    like: Adapter | None,
    base_name: str | None,
    floats: np.dtype | None,
    overwrite: bool,
    access: Access,
) -> None:
    """Writes the LoRA factors, and every other module that differs from the original."""
    if not (layers := _layers(result)) or not result.original.tensors:
        raise DataError(
            "An adapter is made of nnx.LoRALinear layers, and needs the base model as like. To "
            "write the whole model, leave adapter out."
        )
    plain, before = _without_factors(result), result.match.offer.tensors
    different = {
        name
        for name, tensor in plain.items()
        if name not in before or not same_bits(tensor, cast(before[name], tensor.dtype, name))
    }
    changed, config = set(map(_module, different)), result.original.config or {}
    plain |= (head := _tied_head(result, changed, path))
    changed.update(map(_module, head))
    known = [*like.layers, *map(_module, like.replaced)] if like else []
    # A model saved without its head lacks a prefix such as `transformer`, which PEFT's names have.
    prefixes = [name.partition(".")[0] for name in known if name.partition(".")[2] in layers]
    short = without_wrappers([*plain, *result.original.tensors, *layers])
    inside = {short[name].partition(".")[0] for name in result.original.tensors} - {"lm_head"}
    if like is None:
        task = _task_of(config)
        prefixes = ["transformer"] if task and "h" in inside else []  # GPT-2's and BLOOM's files.
        heads = _HEADS.get(task or "", ())
        # A head that the original lacks is for another task, and PEFT saves no head under LoRA.
        is_other = any(name not in before for name in different)
        if task and not is_other and not any(x.partition(".")[0] in heads for x in layers):
            like = Adapter("", {"task_type": task, "modules_to_save": list(heads)}, {}, {})
            plain = {n: x for n, x in before.items() if n.partition(".")[0] in heads} | plain
            changed.update(_module(name) for name in plain if name.partition(".")[0] in heads)

    def in_peft(name: str) -> str:
        is_known = short[name] in known or _module(name) in known
        is_inside = not is_known and short[name].partition(".")[0] in inside
        return join(*prefixes[:1], short[name]) if is_inside else short[name]

    def final(tensor: Lazy) -> Lazy:
        return tensor if floats is None else cast(tensor, floats, path)

    written = {}
    for layer, lora in layers.items():
        if like and (old := like.layers.get(in_peft(layer))) and old.b.shape == lora.b.shape:
            step = Affine((Load((), old.b.shape, "b"),), old.b.shape, old.scale)
            (b,) = step.backward(lora.b, lambda recipe, b=old.b: recipe.make({"b": b}))  # type: ignore[misc]
            lora = dataclasses.replace(lora, b=b, scale=old.scale)
        written[in_peft(layer)] = dataclasses.replace(lora, a=final(lora.a), b=final(lora.b))
    replaced = {in_peft(n): final(x) for n, x in plain.items() if _module(n) in changed}
    write_adapter(
        written, replaced, path, like=like, base_name=base_name, overwrite=overwrite, access=access
    )
    if trained := [layer for layer in layers if join(layer, "weight") in different]:
        warn(
            f"{path}: the base weights of {len(trained):,} LoRA layers, such as {trained[0]!r}, "
            f"differ from those in {result.original.path}, so the factors alone do not give this "
            "model. The weights are saved too. PEFT overwrites the base model's weights with "
            "them, and other loaders may skip them. To write the whole model, leave adapter out."
        )
