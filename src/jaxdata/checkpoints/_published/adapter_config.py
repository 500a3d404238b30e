"""Reads and writes PEFT's `adapter_config.json`."""

import collections
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._util.parsing import Unsupported, damage_on, expect, parsing, validated
from jaxdata.checkpoints._published.low_rank import LowRank
from jaxdata.errors import DataError

MERGE_IN_PEFT = "Merge it in PEFT with merge_and_unload(), and load the model that this gives."


class _Followed(TypedDict, total=False):
    peft_type: str
    r: int
    lora_alpha: float
    rank_pattern: dict[str, int] | None
    alpha_pattern: dict[str, float] | None
    use_rslora: bool | None
    use_dora: bool | None
    fan_in_fan_out: bool | None
    modules_to_save: list[str] | None
    init_lora_weights: bool | str | None


_TARGET_OPTIONS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "ensure_weight_tying",
}
"""Options that select layers. We ignore them, since the tensors' names show the layers."""
_INITIALIZER_OPTIONS = {f"{each}_config" for each in ("loftq", "eva", "corda", "astra", "lora_ga")}
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "bias"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
}
_KNOWN = {*_Followed.__annotations__, *_TARGET_OPTIONS, *_INITIALIZER_OPTIONS, *_HARMLESS}
"""Any other option that is set is refused, those of later versions of PEFT too."""
_PLAIN_INITIALIZERS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other values of `init_lora_weights`, such as PiSSA, change the base model's weights."""
_LINEAR_HEADS = ("lm_head", "score", "classifier")


def read_config(file: File) -> dict[str, Any]:
    with parsing(file.path, "a PEFT adapter's configuration"):
        config = read_json(file, dict[str, Any])
        if (kind := config.get("peft_type")) != "LORA":
            fix = f"It reads LoRA. If PEFT can merge this type: {MERGE_IN_PEFT}"
            raise Unsupported(f"an adapter of type {kind}", fix)
        validated(config, _Followed)
        if options := [key for key, value in config.items() if value and key not in _KNOWN]:
            fix = f"If PEFT can merge such an adapter: {MERGE_IN_PEFT}"
            raise Unsupported(f"LoRA with {', '.join(options)}", fix)
        if (start := str(config.get("init_lora_weights")).lower()) not in _PLAIN_INITIALIZERS:
            fix = "That changed the base model's weights too. Call merge_and_unload() on the model "
            raise Unsupported(f"LoRA with init_lora_weights={start!r}", fix + "that was trained.")
        for pattern in *(config.get("rank_pattern") or ()), *(config.get("alpha_pattern") or ()):
            with damage_on(re.error):
                _matches(pattern, "")
    return config


def scale_of(config: Mapping[str, Any], module: str, rank: int) -> float:
    expected = _setting(config.get("rank_pattern"), module, config.get("r", 8))
    expect(
        rank == expected > 0, f"{module!r} has rank {rank}, and its configuration has {expected}"
    )
    alpha = _setting(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
    return alpha / _divisor(config, rank)


def is_fan_in_fan_out(config: Mapping[str, Any], module: str) -> bool:
    """PEFT stores one flag for all layers, but GPT-2's heads are Linear and not Conv1D."""
    return bool(config.get("fan_in_fan_out")) and module.rpartition(".")[2] not in _LINEAR_HEADS


def _setting(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    return next((x for key, x in (patterns or {}).items() if _matches(key, module)), default)


def _matches(pattern: str, module: str) -> bool:
    return re.match(rf"(.*\.)?({pattern})$", module) is not None


def _divisor(config: Mapping[str, Any], rank: int) -> float:
    return math.sqrt(rank) if config.get("use_rslora") else rank


def config_for(
    layers: Mapping[str, LowRank], replaced: Collection[str], like: Mapping[str, Any], path: str
) -> dict[str, Any]:
    """The config with which PEFT builds exactly these layers. Other settings follow `like`."""
    has_magnitudes = {layer.magnitude is not None for layer in layers.values()}
    if len(has_magnitudes) != 1:
        cause = "DoRA in only some layers" if layers else "no LoRA layers"
        raise DataError(
            f"{path} would have {cause}, which PEFT cannot load. Export the whole model."
        )
    ranks = {module: layer.a.shape[0] for module, layer in layers.items()}
    alphas = {m: _tidy(float(layers[m].scale) * _divisor(like, r)) for m, r in ranks.items()}
    (rank, rank_pattern), (alpha, alpha_pattern) = _with_exceptions(ranks), _with_exceptions(alphas)
    saved = _modules_to_save(replaced, layers, like.get("modules_to_save") or [])
    has_biases = any(name.endswith("bias") and not _is_in(saved, name) for name in replaced)
    bias = like.get("bias", "none")
    return {key: like[key] for key in like.keys() - _TARGET_OPTIONS - _INITIALIZER_OPTIONS} | {
        "peft_type": "LORA",
        "inference_mode": True,
        "init_lora_weights": True,
        # A list would also match every module whose path ends in one of these.
        "target_modules": "|".join(map(re.escape, layers)),
        "r": rank,
        "rank_pattern": rank_pattern,
        "lora_alpha": alpha,
        "alpha_pattern": alpha_pattern,
        "use_dora": has_magnitudes.pop(),
        "fan_in_fan_out": any(layer.fan_in_fan_out for layer in layers.values()),
        "modules_to_save": saved or None,
        "bias": ("all" if bias == "none" else bias) if has_biases else "none",
    }


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha)) else alpha


def _with_exceptions(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    usual = collections.Counter(values.values()).most_common(1)[0][0]
    return usual, {f"^{re.escape(module)}": x for module, x in values.items() if x != usual}


def _modules_to_save(
    replaced: Collection[str], layers: Collection[str], earlier: list[str]
) -> list[str]:
    """PEFT needs every tensor of such a module, and gives it no LoRA layer.

    So a lone bias, or the weight under a LoRA layer, is left out. PEFT loads it all the same.
    """
    kept = [each for each in earlier if any(_is_in([each], name) for name in replaced)]
    weights = [name for name in replaced if name.endswith(".weight") and not _is_in(kept, name)]
    modules = kept + [name.removesuffix(".weight") for name in weights]
    modules = [each for each in modules if not any(_is_in([each], f"{x}.") for x in layers)]
    return [each for each in modules if not _is_in(modules, each)]


def _is_in(modules: Collection[str], name: str) -> bool:
    """PEFT names a module by any end of its path."""
    return any(f".{module}." in f".{name}" for module in modules)
